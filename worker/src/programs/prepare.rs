//! Sees that the worker's user can run a program, before any rank of it starts.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use coord_proto::wire::{Preparation, Prepared};
use rustix::fs::{Access, access};

use super::{bytes_of, environment, path_from};

const NO_SHARED_FILES: &str = "Put it there, or send a folder of code to the hosts with --copy";

pub fn prepare(wanted: Preparation, code: &Path, shards: &Path) -> Result<Prepared> {
    let folder: PathBuf = code.join(path_from(&wanted.working_folder)).components().collect();
    fs::read_dir(folder.join(".")).map_err(|error| {
        let fix = "Name another with --workdir, or send one to the hosts with --copy";
        unreadable("the working folder ", &folder, &error, fix)
    })?;
    let variables = environment::resolve(wanted.environment.unwrap_or_default());
    let search_path = variables.get("PATH").map(|path| path_from(path).into());
    let search_path = search_path.or_else(|| std::env::var_os("PATH")).unwrap_or_default();
    let folders: Vec<_> = std::env::split_paths(&search_path).map(|it| folder.join(it)).collect();
    let program = find_program(&wanted.programs, &folder, &folders)?;
    for path in wanted.needed.iter().map(|path| folder.join(path_from(path))) {
        check_readable(&path).map_err(|error| unreadable("", &path, &error, NO_SHARED_FILES))?;
    }
    for path in wanted.mentioned.iter().map(|path| folder.join(path_from(path))) {
        if let Err(error) = check_readable(&path)
            && error.kind() == ErrorKind::PermissionDenied
        {
            return Err(unreadable("", &path, &error, NO_SHARED_FILES));
        }
    }
    let checkpoints = wanted.checkpoint_folder.map(|path| writable(&folder.join(path_from(&path))));
    Ok(Prepared {
        program: bytes_of(program),
        checkpoint_folder: checkpoints.transpose()?.map(bytes_of).unwrap_or_default(),
        working_folder: bytes_of(folder),
        shards_folder: bytes_of(shards),
        master_port: wanted.master_port.map(free_port).transpose()?.unwrap_or_default(),
        gpu_numbers: vec![],
    })
}

/// Only a plain file is opened: opening a pipe or a device may block, or disturb it.
fn check_readable(path: &Path) -> io::Result<()> {
    match fs::metadata(path)? {
        found if found.is_file() => File::open(path).map(drop),
        found if found.is_dir() => fs::read_dir(path.join(".")).map(drop),
        _ => Ok(()),
    }
}

fn user() -> String {
    format!("the worker's user (uid {})", rustix::process::getuid().as_raw())
}

fn unreadable(what: &str, path: &Path, error: &io::Error, fix_if_missing: &str) -> anyhow::Error {
    let path = path.display();
    match error.kind() {
        ErrorKind::NotFound => anyhow!("{what}{path} does not exist there. {fix_if_missing}"),
        _ => anyhow!(
            "{} cannot read {what}{path}: {error}. Let that user read it, or send your code to the hosts with --copy",
            user()
        ),
    }
}

fn check_runnable(path: &Path) -> io::Result<()> {
    match fs::metadata(path)?.is_file() {
        true => Ok(access(path, Access::EXEC_OK)?),
        false => Err(ErrorKind::IsADirectory.into()),
    }
}

/// Links are kept as they are, since Python finds its virtual environment by them.
fn find_program(names: &[Vec<u8>], working_folder: &Path, folders: &[PathBuf]) -> Result<PathBuf> {
    let first = names.first().context("no program is named")?;
    if first.contains(&b'/') {
        let path = working_folder.join(path_from(first));
        return match check_runnable(&path) {
            Ok(()) => Ok(path),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(unreadable("the program ", &path, &error, NO_SHARED_FILES))
            }
            Err(error) => Err(anyhow!(
                "{} cannot run {}: {error}. Let that user reach it, and make it executable",
                user(),
                path.display()
            )),
        };
    }
    let mut candidates =
        folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(path_from(name))));
    candidates.find(|path| check_runnable(path).is_ok()).with_context(|| {
        format!(
            "{} finds no program {1} on its PATH. Install it there, or give its path, such as ./{1}",
            user(),
            path_from(first).display()
        )
    })
}

fn writable(folder: &Path) -> Result<PathBuf> {
    let check = || -> io::Result<PathBuf> {
        fs::create_dir_all(folder)?;
        access(folder, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK)?;
        folder.canonicalize()
    };
    check().map_err(|error| {
        anyhow!(
            "{} cannot write {}: {error}. Name another --checkpoint_dir",
            user(),
            folder.display()
        )
    })
}

/// PyTorch's store listens on all addresses, of both families where the host has them.
fn free_port(wanted: u32) -> Result<u32> {
    let port = u16::try_from(wanted)?;
    let listener = match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
        Err(error) if error.kind() != ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
        }
        other => other,
    };
    let address = listener.and_then(|listener| listener.local_addr()).map_err(|error| {
        anyhow!(
            "port {port} cannot be used: {error}. Leave --master_port out, and a free one is chosen"
        )
    })?;
    Ok(address.port().into())
}
