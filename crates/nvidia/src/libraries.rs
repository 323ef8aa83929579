//! Choosing NVRTC, cuBLASLt and NCCL for a rank. cudarc looks for them under names that pip's and
//! CUDA 13's files do not have, so a rank gets a folder of links at the head of its search path.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::search::{Folders, SEARCH_PATH, Surroundings, dlls, matching};
use crate::{driver, inventory};

/// Names the folder in which compiled kernels are kept.
pub const KERNEL_CACHE_VARIABLE: &str = "COORD_KERNEL_CACHE";

pub const NCCL: &str = "libnccl.so.2";

/// What a rank gets whatever it would inherit, and why.
pub const FIXED_VARIABLES: [(&str, &str, &str); 3] = [
    ("NVIDIA_TF32_OVERRIDE", "0", "--precision decides the arithmetic"),
    ("CUBLAS_EMULATE_SINGLE_PRECISION", "0", "--precision decides the arithmetic"),
    ("NCCL_COMM_BLOCKING", "0", "a call that blocks cannot be aborted when a rank is lost"),
];

/// The libraries that suit this host's driver and cards. NCCL may be missing, which only a job of
/// several ranks notices.
///
/// This calls the driver and NVML, which may hang, so a process that lives long asks a child.
pub fn rank_libraries() -> Result<Vec<PathBuf>> {
    let folders = Folders::of(&Surroundings::current());
    let driver = driver::installed()?;
    let mut files = choose(&folders, driver.major_version, inventory::has_card_before_turing)?;
    // cudarc tries `libcuda.so` first, which may otherwise be a toolkit's stub.
    files.extend(driver.file);
    Ok(files)
}

/// Whether this process's environment leaves NCCL on.
pub fn is_nccl_allowed() -> bool {
    env::var_os(coord_job::NCCL_VARIABLE).is_none_or(|it| it != "0")
}

/// The variables with which a process finds the `files` of [`rank_libraries`].
pub fn rank_environment(files: &[PathBuf], state_dir: &Path) -> Result<Vec<(OsString, OsString)>> {
    let state_dir = std::path::absolute(state_dir)?;
    let mut ours = vec![link(files, &state_dir)?];
    if cfg!(windows) {
        // Few files are linked there, and NVRTC looks for its builtins on the path.
        ours.extend(files.iter().filter_map(|file| Some(file.parent()?.into())));
    }
    let inherited = env::var_os(SEARCH_PATH).unwrap_or_default();
    let inherited = env::split_paths(&inherited).filter(|folder| !folder.as_os_str().is_empty());
    let search_path = env::join_paths(ours.into_iter().chain(inherited))
        .with_context(|| format!("the name of {} must not hold a colon", state_dir.display()))?;
    let cache = env::var_os(KERNEL_CACHE_VARIABLE).filter(|folder| !folder.is_empty());
    let cache = cache.unwrap_or_else(|| state_dir.join("cuda/kernels").into());
    let fixed = FIXED_VARIABLES.map(|(name, value, _)| (name, value.into()));
    let variables = [(SEARCH_PATH, search_path), (KERNEL_CACHE_VARIABLE, cache)].into_iter();
    Ok(variables.chain(fixed).map(|(name, value)| (name.into(), value)).collect())
}

/// NVRTC and cuBLASLt of one major version of CUDA.
struct Toolkit {
    major: u32,
    nvrtc: PathBuf,
    blas: PathBuf,
}

/// The name of a library on this system, from the parts of its name on Linux.
pub(crate) fn file_name(stem: &str, version: impl std::fmt::Display) -> String {
    let version = version.to_string();
    if cfg!(windows) { dlls::file_name(stem, &version) } else { format!("{stem}.so.{version}") }
}

pub(crate) fn find<'a>(
    folders: impl IntoIterator<Item = &'a PathBuf>,
    name: &str,
) -> Option<PathBuf> {
    folders.into_iter().map(|folder| folder.join(name)).find(|file| file.is_file())
}

fn toolkits(folders: &[&PathBuf], driver: u32) -> Vec<Toolkit> {
    let toolkit = |major| {
        let nvrtc = find(folders.iter().copied(), &file_name("libnvrtc", major))?;
        let blas = find(folders.iter().copied(), &file_name("libcublasLt", major))?;
        Some(Toolkit { major, nvrtc, blas })
    };
    [13, 12].into_iter().filter(|&major| major <= driver).filter_map(toolkit).collect()
}

/// The files to link, for a driver that runs CUDA `driver` and older.
pub(crate) fn choose(
    folders: &Folders,
    driver: u32,
    needs_12: impl Fn() -> bool,
) -> Result<Vec<PathBuf>> {
    let mut found = toolkits(&folders.chosen.iter().collect::<Vec<_>>(), driver);
    if found.is_empty() {
        found = toolkits(&folders.all().collect::<Vec<_>>(), driver);
    }
    if found.len() > 1 && needs_12() {
        found.retain(|toolkit| toolkit.major == 12);
    }
    let Some(Toolkit { nvrtc, blas, .. }) = found.into_iter().next() else {
        let (major, suffix) = if driver == 12 { (12, "-cu12") } else { (13, "") };
        let [nvrtc, blas] = ["libnvrtc", "libcublasLt"].map(|stem| file_name(stem, major));
        let nccl = if cfg!(windows) { String::new() } else { format!(" nvidia-nccl-cu{major}") };
        bail!(
            "cannot find both {nvrtc} and {blas}, which suit this host's driver: run `pip install \
             nvidia-cuda-nvrtc{suffix} nvidia-cublas{suffix}{nccl}`, or add their folders to \
             {SEARCH_PATH}"
        );
    };
    let mut files = matching(nvrtc.parent().unwrap_or(&nvrtc), "libnvrtc-builtins.so.*");
    files.extend(find(&folders.chosen, NCCL).or_else(|| nccl_nearest(&nvrtc, &folders.usual)));
    files.extend([nvrtc, blas]);
    Ok(files)
}

/// NCCL's name does not say which CUDA it was built for; the one installed with NVRTC suits it.
fn nccl_nearest(nvrtc: &Path, folders: &[PathBuf]) -> Option<PathBuf> {
    let shared = |file: &PathBuf| file.iter().zip(nvrtc).take_while(|(a, b)| a == b).count();
    // Of equals the last is taken, hence the reversal.
    folders.iter().rev().filter_map(|folder| find([folder], NCCL)).max_by_key(shared)
}

/// The folder is named after the files, so a running rank's links never change.
fn link(files: &[PathBuf], state_dir: &Path) -> Result<PathBuf> {
    let digest = xxhash_rust::xxh3::xxh3_64(format!("{files:?}").as_bytes());
    let folder = state_dir.join(format!("cuda/lib-{digest:016x}"));
    let failed = || format!("cannot link NVIDIA's libraries into {}", folder.display());
    fs::create_dir_all(&folder).with_context(failed)?;
    for file in files {
        for name in link_names(file) {
            match coord_os::files::link(file, &folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                result => result.with_context(failed)?,
            }
        }
    }
    Ok(folder)
}

/// A file's own name, and that without its version.
fn link_names(file: &Path) -> Vec<String> {
    if cfg!(windows) {
        return Vec::from_iter(dlls::alias(file));
    }
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    vec![name.to_string(), format!("{stem}.so")]
}

#[cfg(test)]
mod tests {
    use super::*;

    const CUDA_12: [&str; 3] = ["libnvrtc.so.12", "libcublasLt.so.12", NCCL];
    const CUDA_13: [&str; 3] = ["libnvrtc.so.13", "libnvrtc-builtins.so.13.2", "libcublasLt.so.13"];

    fn install(root: &Path, folder: &str, names: &[&str]) -> PathBuf {
        let path = root.join(folder);
        fs::create_dir_all(&path).unwrap();
        for name in names {
            fs::write(path.join(name), folder).unwrap();
        }
        path
    }

    #[test]
    fn the_newest_libraries_that_the_driver_and_cards_run_are_linked() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let system = install(root, "system", &CUDA_12);
        let pip = [install(root, "pip/cu13", &CUDA_13), install(root, "pip/nccl", &[NCCL])];
        let mut folders = Folders { chosen: Vec::new(), usual: vec![system.clone()] };
        folders.usual.extend(pip);
        let sources = |folders: &Folders, driver, needs_12| {
            let links = link(&choose(folders, driver, || needs_12).unwrap(), root).unwrap();
            ["libnvrtc.so", "libnvrtc-builtins.so.13.2", "libcublasLt.so", "libnccl.so"]
                .map(|name| fs::read_to_string(links.join(name)).unwrap_or_default())
        };
        let older = ["system", "", "system", "system"];
        assert_eq!(sources(&folders, 13, false), ["pip/cu13", "pip/cu13", "pip/cu13", "pip/nccl"]);
        assert_eq!(sources(&folders, 12, false), older);
        assert_eq!(sources(&folders, 13, true), older);
        folders.chosen.push(system);
        assert_eq!(sources(&folders, 13, false), older);
    }

    #[test]
    fn only_nccl_may_be_missing() {
        let root = tempfile::tempdir().unwrap();
        let folders = Folders { chosen: vec![install(root.path(), "", &CUDA_13)], usual: vec![] };
        assert_eq!(choose(&folders, 13, || false).unwrap().len(), 3);
        let error = choose(&folders, 12, || false).unwrap_err().to_string();
        assert!(error.contains("pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12"), "{error}");
    }
}
