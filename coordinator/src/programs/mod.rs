//! `coord run`: a user's own program on every rank, in torchrun's environment.

mod blame;
mod changes;
mod clocks;
mod collection;
mod console;
mod crew;
mod delivery;
mod driver;
mod environment;
mod group;
mod lines;
mod news;
mod outputs;
mod remote;
mod staging;
mod torn;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use coord_proto::wire::TreeEntry;
use coord_transport::tree;

use crate::folder::status;
pub use collection::COLLECTION_FOLDERS;
pub use driver::run;
pub use environment::is_reserved;
pub use group::Rules;

/// All that the user has asked for.
pub struct Plan {
    pub program: Program,
    pub environment: Variables,
    /// `None` takes all that the hosts file gives.
    pub ranks_per_host: Option<u32>,
    /// The one worker is this run's own, and sees its files.
    pub is_local: bool,
    /// The user's own, for programs whose workers have inherited a narrower one from us.
    pub umask: Option<u32>,
    /// A relative one starts from the copy of `code`.
    pub working_folder: PathBuf,
    pub code: Option<Code>,
    pub shards: Vec<PathBuf>,
    pub checkpoints: Option<Checkpoints>,
    pub master_address: Option<String>,
    pub master_port: Option<u16>,
    pub role: String,
    pub run_id: Option<String>,
    pub rules: Rules,
    pub heartbeat_timeout: Duration,
    /// Each rank sees only its own GPU, and has 0 for `LOCAL_RANK`.
    pub virtual_local_rank: bool,
    /// The names of the signals that stop the run, as torchrun passes them on.
    pub signals_to_handle: Vec<String>,
    /// The local ranks whose output is shown. Empty for all.
    pub shown_local_ranks: Vec<u32>,
    /// torchrun's template for what goes before each line.
    pub line_prefix: String,
}

pub struct Program {
    /// The first of these that a host has is run.
    pub names: Vec<OsString>,
    pub arguments: Vec<OsString>,
    /// The script among the arguments, which must be on every host.
    pub script: Option<PathBuf>,
    /// Other paths among them.
    pub mentioned: Vec<PathBuf>,
}

/// It has no `Debug`, since the values may be secrets.
#[derive(Default)]
pub struct Variables {
    pub fixed: BTreeMap<String, OsString>,
    /// A worker's own values win over these.
    pub defaults: BTreeMap<String, OsString>,
}

pub struct Checkpoints {
    /// On the hosts, from the working folder.
    pub folder: PathBuf,
    pub interval: Duration,
}

/// A folder that is copied to every host.
pub struct Code {
    folder: PathBuf,
    files: Vec<TreeEntry>,
}

impl Code {
    /// Code is far smaller. A folder over this holds data or weights by mistake.
    const MAX_BYTES: u64 = 4 << 30;

    /// Leaves out version control, Python's caches and virtual environments, `output_dir`, and the
    /// folders of earlier runs.
    pub fn list(folder: &std::path::Path, output_dir: &std::path::Path) -> Result<Self> {
        let output_dir = output_dir.canonicalize().ok();
        let is_of_a_run = |path: &std::path::Path| {
            // Only a run that has worked in a copy has an id.
            path.join(outputs::ID_FILE).exists()
                || path.join(status::STATUS_FILE).is_file()
                    && status::read(path).is_ok_and(|it| it.restarts.is_some())
        };
        let skip = |path: &std::path::Path| {
            [".git", ".hg", "__pycache__"].iter().any(|name| path.ends_with(name))
                || is_of_a_run(path)
                || path.is_dir()
                    && (path.join("pyvenv.cfg").exists() || path.canonicalize().ok() == output_dir)
        };
        let (files, name) = (tree::list(folder, tree::Links::Follow, &skip)?, folder.display());
        let largest = files.iter().max_by_key(|file| file.size);
        let Some(largest) = largest.filter(|_| folder.is_dir()) else {
            anyhow::bail!("{name} is not a folder with files in it")
        };
        anyhow::ensure!(
            files.iter().map(|file| file.size).sum::<u64>() <= Self::MAX_BYTES,
            "{name} holds over 4 GiB, of which the largest file is {}. Name a folder of code alone, and send data with --input_file",
            largest.path
        );
        Ok(Self { folder: folder.into(), files })
    }

    /// A host that comes late must not get other code than the rest have.
    fn check_unchanged(&self) -> Result<()> {
        for entry in &self.files {
            let path = self.folder.join(&entry.path);
            let now = path.metadata().ok().map(|file| tree::entry(entry.path.clone(), &file));
            anyhow::ensure!(
                now.as_ref() == Some(entry),
                "{} has changed since the run began, so its code can be copied no more",
                path.display()
            );
        }
        Ok(())
    }
}

/// The error of a run that was stopped. As under torchrun, status 0 is only for one that finished.
pub fn stopped() -> anyhow::Error {
    anyhow::anyhow!("stopped before the program had finished")
}

fn files(count: usize) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}

fn bytes_of(text: impl AsRef<std::ffi::OsStr>) -> Vec<u8> {
    text.as_ref().as_encoded_bytes().into()
}
