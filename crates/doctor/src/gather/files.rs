//! What the file system tells of the system, its driver and its toolkits.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use coord_nvidia::survey::{Surroundings, matching, nccl_version_in_banner};
use serde::{Deserialize, Serialize};

use crate::Version;
use crate::facts::{Installed, Link, System, WINDOWS};

/// Only the start of a longer file is read.
const MAX_FILE_BYTES: u64 = 1 << 20;
const NVIDIA_VENDOR: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";
/// It is not on root's path.
pub const WSL_FOLDER: &str = "/usr/lib/wsl/lib";

#[derive(Default, Serialize, Deserialize)]
pub struct Files {
    pub system: System,
    pub kernel_module: Option<Version>,
    pub toolkits: Vec<Installed>,
    pub cuda_link: Option<Link>,
    pub nvcc: Option<PathBuf>,
    pub nvidia_smi: Option<PathBuf>,
}

/// Empty for a file that cannot be read.
pub fn text(path: impl AsRef<Path>) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    coord_os::text::decode_lossy(&bytes).trim().into()
}

/// Keeps the first of the paths that lead to one place.
pub fn distinct(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    paths.retain(|path| path.canonicalize().is_ok_and(|real| seen.insert(real)));
    paths
}

pub fn read(host: &Surroundings) -> Files {
    let nvcc = program(host.listed_in("PATH"), "nvcc");
    let mut folders = host.listed_in("PATH");
    folders.push(host.path(WSL_FOLDER));
    Files {
        system: system(host),
        kernel_module: kernel_module(&text(host.path("/proc/driver/nvidia/version"))),
        toolkits: toolkits(host, nvcc.as_deref()),
        cuda_link: link(&host.path("/usr/local/cuda")),
        nvcc,
        nvidia_smi: program(folders, "nvidia-smi"),
    }
}

fn program(folders: Vec<PathBuf>, name: &str) -> Option<PathBuf> {
    let name = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    folders.into_iter().map(|folder| folder.join(&name)).find(|file| {
        file.metadata().is_ok_and(|it| it.is_file() && coord_os::files::mode(&it) & 0o111 != 0)
    })
}

fn system(host: &Surroundings) -> System {
    let release = text(host.path("/etc/os-release"));
    let field = |name: &str| {
        let value = release.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or_default().trim_matches(['"', '\''])
    };
    let kernel = text(host.path("/proc/sys/kernel/osrelease"));
    let is_card = |device: &&PathBuf| {
        text(device.join("vendor")) == NVIDIA_VENDOR
            && text(device.join("class")).starts_with(DISPLAY_CLASS)
    };
    let families = [field("ID"), field("ID_LIKE")].into_iter().flat_map(str::split_whitespace);
    let system = System {
        machine: text(host.path("/proc/sys/kernel/hostname")),
        name: field("PRETTY_NAME").into(),
        families: families.map(String::from).collect(),
        is_wsl: kernel.contains("microsoft") || host.path("/dev/dxg").exists(),
        kernel,
        cards_on_bus: matching(&host.path("/sys/bus/pci/devices"), "*")
            .iter()
            .filter(is_card)
            .count(),
        cuda_visible_devices: host
            .variable("CUDA_VISIBLE_DEVICES")
            .map(|list| list.to_string_lossy().into_owned()),
    };
    if !cfg!(windows) {
        return system;
    }
    let machine = host.variable("COMPUTERNAME").unwrap_or_default().to_string_lossy().into();
    System { machine, name: "Windows".into(), families: vec![WINDOWS.into()], ..system }
}

/// The open and the closed module word their first line differently.
fn kernel_module(text: &str) -> Option<Version> {
    let words = text.lines().next()?.split_whitespace();
    words.filter(|word| word.contains('.')).find_map(Version::parse)
}

fn link(path: &Path) -> Option<Link> {
    let first_hop = path.with_file_name(fs::read_link(path).ok()?);
    let end = path.canonicalize().ok();
    Some(Link { is_broken: end.is_none(), target: end.unwrap_or(first_hop) })
}

fn toolkits(host: &Surroundings, nvcc: Option<&Path>) -> Vec<Installed> {
    let mut folders = host.toolkits();
    folders.extend(host.listed_in("CONDA_PREFIX"));
    folders
        .extend(nvcc.and_then(|nvcc| Some(nvcc.canonicalize().ok()?.parent()?.parent()?.into())));
    let toolkit = |folder: PathBuf| {
        let path = folder.canonicalize().ok()?;
        let version = toolkit_version(&folder);
        let has_parts = version.is_some() || path.join("bin/nvcc").is_file();
        has_parts.then_some(Installed { path, version })
    };
    distinct(folders).into_iter().filter_map(toolkit).collect()
}

/// `version.json` replaced `version.txt` in CUDA 11.1. A runtime image has neither, but the name of
/// its runtime's file has the release.
fn toolkit_version(folder: &Path) -> Option<Version> {
    let in_json = || {
        let json: serde_json::Value =
            serde_json::from_str(&text(folder.join("version.json"))).ok()?;
        Version::parse(json["cuda"]["version"].as_str()?)
    };
    let in_name = || {
        let runtime = matching(folder, "lib64/libcudart.so.*.*.*").pop()?;
        Some(Version::after(".so.", runtime.file_name()?.to_str()?)?.release())
    };
    let in_text = || Version::after("CUDA Version", &text(folder.join("version.txt")));
    in_json().or_else(in_text).or_else(in_name)
}

pub fn rdma_adapters(host: &Surroundings) -> Vec<String> {
    if host.variable("NCCL_IB_DISABLE").is_some_and(|value| value == "1") {
        return vec![];
    }
    let mut adapters = matching(&host.path("/sys/class/infiniband"), "*");
    let is_active = |state: &PathBuf| text(state).ends_with(": ACTIVE");
    adapters.retain(|adapter| matching(adapter, "ports/*/state").iter().any(is_active));
    adapters.iter().filter_map(|it| Some(it.file_name()?.to_str()?.into())).collect()
}

/// What the name of the real file says, or pip's record, or NCCL's banner. Loading a library tells
/// for sure, but on a cold disk that takes too long.
pub fn library_version(file: &Path) -> Option<Version> {
    let name = file.file_name()?.to_str()?;
    let in_name = || {
        let real = file.canonicalize().ok()?;
        Version::after(".so.", real.file_name()?.to_str()?)
            .filter(|it| it.to_string().contains('.'))
    };
    let in_record = || {
        let site = file.ancestors().nth(4)?;
        let entry = format!("{},", file.strip_prefix(site).ok()?.display());
        let mut records = matching(site, "nvidia_*.dist-info");
        records.retain(|folder| text(folder.join("RECORD")).contains(&entry));
        // Where two packages have installed one file, either may have come last.
        let [record] = &records[..] else { return None };
        Version::after("-", record.file_stem()?.to_str()?)
    };
    let in_banner =
        || Version::parse(&name.starts_with("libnccl").then(|| nccl_version_in_banner(file))??);
    let version = in_name().or_else(in_record).or_else(in_banner)?;
    Some(version.first_parts(if name.starts_with("libnvrtc") { 2 } else { 3 }))
}

/// A name, or the number of a user who is not in `/etc/passwd`.
pub fn users(host: &Surroundings, pids: &[u32]) -> Vec<Option<String>> {
    let accounts = text(host.path("/etc/passwd"));
    let user = |pid: &u32| {
        let status = text(host.path(format!("/proc/{pid}/status")));
        let uid =
            status.lines().find_map(|it| it.strip_prefix("Uid:")?.split_whitespace().next())?;
        let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(uid));
        Some(account.and_then(|line| line.split(':').next()).unwrap_or(uid).to_owned())
    };
    pids.iter().map(user).collect()
}
