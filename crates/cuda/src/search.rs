//! The folders in which NVIDIA's libraries are installed.

use std::env::{self, consts::ARCH};
use std::fs;
use std::path::{Path, PathBuf};

/// Folders to look in, the most wanted first.
pub(crate) struct Folders {
    /// Those of LD_LIBRARY_PATH, which the user chose.
    pub(crate) chosen: Vec<PathBuf>,
    pub(crate) usual: Vec<PathBuf>,
}

impl Folders {
    pub(crate) fn of_this_host() -> Self {
        let mut usual = system();
        let toolkits = matching(Path::new("/usr/local"), "cuda*").into_iter().rev();
        let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(listed_in);
        let toolkits = named.chain(["/usr/local/cuda".into(), "/opt/cuda".into()]).chain(toolkits);
        usual.extend(toolkits.map(|toolkit| toolkit.join("lib64")));
        usual.extend(listed_in("CONDA_PREFIX").iter().map(|prefix| prefix.join("lib")));
        usual.extend(pip());
        Self { chosen: listed_in("LD_LIBRARY_PATH"), usual }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.chosen.iter().chain(&self.usual)
    }
}

fn system() -> Vec<PathBuf> {
    let configured = matching(Path::new("/etc/ld.so.conf.d"), "*.conf");
    let configured = configured.iter().filter_map(|file| fs::read_to_string(file).ok());
    let text = configured.collect::<Vec<_>>().join("\n");
    let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
    let lines = text.lines().map(str::trim).filter(|line| line.starts_with('/'));
    lines.chain([&multiarch, "/usr/lib64", "/usr/lib"]).map(PathBuf::from).collect()
}

/// The library folders of pip's `nvidia` packages, in every Python that the user can reach.
fn pip() -> Vec<PathBuf> {
    let mut prefixes = [listed_in("VIRTUAL_ENV"), listed_in("CONDA_PREFIX")].concat();
    prefixes.extend(listed_in("PATH").iter().filter_map(|bin| Some(bin.parent()?.to_owned())));
    prefixes.extend(listed_in("HOME").iter().map(|home| home.join(".local")));
    prefixes.extend(["/usr/local".into(), "/usr".into()]);
    let sites = prefixes.iter().flat_map(|prefix| matching(prefix, "lib*/python3*/*-packages"));
    let sites = listed_in("PYTHONPATH").into_iter().chain(sites);
    sites.flat_map(|site| matching(&site, "nvidia/*/lib")).collect()
}

fn listed_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter_map(|path| std::path::absolute(path).ok()).collect()
}

/// The paths under `folder` that match `pattern`, sorted.
pub(crate) fn matching(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    glob::glob(&format!("{folder}/{pattern}")).into_iter().flatten().flatten().collect()
}
