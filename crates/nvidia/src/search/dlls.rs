//! What NVIDIA's libraries are called on Windows, and where they lie. There is no NCCL.

use std::path::{Path, PathBuf};

use super::{Folders, Surroundings, matching};

/// The file of `libnvrtc`, `libcublasLt` or `libcudnn` whose Linux name ends in `version`.
pub(crate) fn file_name(stem: &str, version: &str) -> String {
    let major = version.split('.').next().unwrap_or_default();
    match (stem.trim_start_matches("lib"), version) {
        ("nvrtc", "11.2") => "nvrtc64_112_0.dll".into(),
        ("nvrtc", _) => format!("nvrtc64_{major}0_0.dll"),
        (stem, _) => format!("{stem}64_{major}.dll"),
    }
}

/// Undoes [`file_name`], as far as the major version.
pub fn stem_and_major(file: &Path) -> Option<(String, u32)> {
    let (stem, version) = file.file_name()?.to_str()?.strip_suffix(".dll")?.split_once("64_")?;
    let major = if stem == "nvrtc" { version.get(..2)? } else { version };
    Some((format!("lib{stem}"), major.parse().ok()?))
}

/// The name under which cudarc finds a library, unless it finds CUDA 12's own name first.
pub(crate) fn alias(file: &Path) -> Option<String> {
    let (stem, _) = stem_and_major(file).filter(|(_, major)| *major != 12)?;
    Some(format!("{}.dll", stem.trim_start_matches("lib")))
}

pub(crate) fn folders(host: &Surroundings) -> Folders {
    let mut prefixes = host.toolkits();
    prefixes.extend(under(host.listed_in("CONDA_PREFIX"), &["Library"]));
    let mut usual = under(prefixes, &["bin/x64", "bin"]);
    // PyTorch's package has them inside it.
    usual.extend(under(host.python_sites(), &["nvidia/*/bin/x86_64", "nvidia/*/bin", "torch/lib"]));
    Folders { chosen: host.listed_in("PATH"), usual }
}

/// The newest first.
pub(crate) fn toolkits(host: &Surroundings) -> Vec<PathBuf> {
    let all = under(host.listed_in("PROGRAMFILES"), &["NVIDIA GPU Computing Toolkit/CUDA/v*"]);
    all.into_iter().rev().collect()
}

pub(crate) fn python_sites(host: &Surroundings, mut prefixes: Vec<PathBuf>) -> Vec<PathBuf> {
    // Outside a virtual environment, python.exe lies in the prefix itself.
    prefixes.extend(host.listed_in("PATH"));
    let mut sites = under(prefixes, &["Lib/site-packages"]);
    sites.extend(under(host.listed_in("APPDATA"), &["Python/Python3*/site-packages"]));
    sites
}

fn under(folders: Vec<PathBuf>, patterns: &[&str]) -> Vec<PathBuf> {
    let within = |folder| patterns.iter().flat_map(move |pattern| matching(folder, pattern));
    folders.iter().map(PathBuf::as_path).flat_map(within).collect()
}

#[test]
fn the_names_are_those_in_nvidias_packages() {
    for (stem, major, name, expected_alias) in [
        ("libnvrtc", 12, "nvrtc64_120_0.dll", None),
        ("libnvrtc", 13, "nvrtc64_130_0.dll", Some("nvrtc.dll")),
        ("libcublasLt", 12, "cublasLt64_12.dll", None),
        ("libcublasLt", 13, "cublasLt64_13.dll", Some("cublasLt.dll")),
    ] {
        assert_eq!(file_name(stem, &major.to_string()), name);
        assert_eq!(stem_and_major(name.as_ref()), Some((stem.into(), major)));
        assert_eq!(alias(name.as_ref()).as_deref(), expected_alias);
    }
}
