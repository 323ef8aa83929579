//! The folders in which NVIDIA's libraries are installed.

pub(crate) mod dlls;

use std::collections::HashMap;
use std::env::{self, consts::ARCH};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

/// The variable that lists the folders in which the loader looks first.
pub(crate) const SEARCH_PATH: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };

/// A file system and a process's variables.
pub struct Surroundings {
    root: PathBuf,
    variables: HashMap<OsString, OsString>,
}

impl Surroundings {
    pub fn current() -> Self {
        // Windows ignores the case of names, and writes `Path`.
        let usual = |name: OsString| if cfg!(windows) { name.to_ascii_uppercase() } else { name };
        Self::under("/".into(), env::vars_os().map(|(name, value)| (usual(name), value)).collect())
    }

    /// Those of a host whose files are under `root`.
    pub fn under(root: PathBuf, variables: HashMap<OsString, OsString>) -> Self {
        Self { root, variables }
    }

    /// Where the host's absolute `path` is.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    pub fn listed_in(&self, variable: &str) -> Vec<PathBuf> {
        let paths = env::split_paths(self.variable(variable).unwrap_or_default());
        paths.filter_map(|path| Some(self.path(std::path::absolute(path).ok()?))).collect()
    }

    /// Where a CUDA toolkit may be, the most wanted first.
    pub fn toolkits(&self) -> Vec<PathBuf> {
        let mut toolkits = [self.listed_in("CUDA_HOME"), self.listed_in("CUDA_PATH")].concat();
        if cfg!(windows) {
            return [toolkits, dlls::toolkits(self)].concat();
        }
        toolkits.extend(["/usr/local/cuda", "/opt/cuda"].map(|folder| self.path(folder)));
        toolkits.extend(matching(&self.path("/usr/local"), "cuda*").into_iter().rev());
        toolkits
    }

    /// The folders of packages of every Python that the user can reach.
    pub fn python_sites(&self) -> Vec<PathBuf> {
        let mut prefixes = [self.listed_in("VIRTUAL_ENV"), self.listed_in("CONDA_PREFIX")].concat();
        let programs = self.listed_in("PATH");
        prefixes.extend(programs.iter().filter_map(|bin| Some(bin.parent()?.to_owned())));
        if cfg!(windows) {
            return [self.listed_in("PYTHONPATH"), dlls::python_sites(self, prefixes)].concat();
        }
        prefixes.extend(self.listed_in("HOME").iter().map(|home| home.join(".local")));
        prefixes.extend(["/usr/local", "/usr"].map(|prefix| self.path(prefix)));
        let sites = prefixes.iter().flat_map(|prefix| matching(prefix, "lib*/python3*/*-packages"));
        self.listed_in("PYTHONPATH").into_iter().chain(sites).collect()
    }

    pub(crate) fn system_folders(&self) -> Vec<PathBuf> {
        let configured = matching(&self.path("/etc/ld.so.conf.d"), "*.conf");
        let configured = configured.iter().filter_map(|file| fs::read_to_string(file).ok());
        let text = configured.collect::<Vec<_>>().join("\n");
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let lines = text.lines().map(str::trim).filter(|line| line.starts_with('/'));
        lines.chain([&multiarch, "/usr/lib64", "/usr/lib"]).map(|line| self.path(line)).collect()
    }

    pub(crate) fn pip_folders(&self) -> Vec<PathBuf> {
        self.python_sites().iter().flat_map(|site| matching(site, "nvidia/*/lib")).collect()
    }
}

/// Folders to look in, the most wanted first.
pub(crate) struct Folders {
    /// Those of [`SEARCH_PATH`], which the user chose.
    pub(crate) chosen: Vec<PathBuf>,
    pub(crate) usual: Vec<PathBuf>,
}

impl Folders {
    pub(crate) fn of(host: &Surroundings) -> Self {
        if cfg!(windows) {
            return dlls::folders(host);
        }
        let mut usual = host.system_folders();
        usual.extend(host.toolkits().iter().map(|toolkit| toolkit.join("lib64")));
        usual.extend(host.listed_in("CONDA_PREFIX").iter().map(|prefix| prefix.join("lib")));
        usual.extend(host.pip_folders());
        Self { chosen: host.listed_in(SEARCH_PATH), usual }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.chosen.iter().chain(&self.usual)
    }
}

/// The paths under `folder` that match `pattern`, sorted.
pub fn matching(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    glob::glob(&format!("{folder}/{pattern}")).into_iter().flatten().flatten().collect()
}
