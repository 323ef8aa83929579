//! What is installed, for those who only look. A library may crash or hang as it loads, so
//! [`load`] and [`driver`] belong in a process of their own.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use anyhow::Result;
use libloading::Library;

pub use crate::driver::{Installed, any_installed as driver};
pub use crate::inventory::{all_gpus, has_card_before_turing};
use crate::libraries::{NCCL, choose, file_name, find};
pub use crate::nccl_build::nccl_version_in_banner;
pub use crate::nvrtc::target as compilation_target;
use crate::search::Folders;
pub use crate::search::dlls::stem_and_major as dll_stem_and_major;
pub use crate::search::{Surroundings, matching};

/// The major versions that the names of NVRTC, cuBLASLt and cuDNN have had, the newest first.
const CUDA_SUFFIXES: [&str; 4] = ["13", "12", "11.2", "11"];
const CUDNN_SUFFIXES: [&str; 3] = ["9", "8", "7"];

pub struct Choice {
    /// Whether a rank would start with these. If not, they are the nearest that there is.
    pub is_usable: bool,
    pub nvrtc: Option<PathBuf>,
    pub blas: Option<PathBuf>,
    pub nccl: Option<PathBuf>,
    /// No rank loads it. The frameworks take their own from pip, unless LD_LIBRARY_PATH has one.
    pub cudnn: Option<PathBuf>,
}

/// The libraries that a rank gets under a driver that runs CUDA `driver` and older.
pub fn libraries(host: &Surroundings, driver: u32, needs_12: impl Fn() -> bool) -> Choice {
    let folders = Folders::of(host);
    let chosen = choose(&folders, driver, needs_12).ok();
    let pick = |stem: &str, suffixes: &[&str]| {
        let names = suffixes.iter().map(|suffix| file_name(stem, suffix));
        let mut found = names.filter_map(|name| match &chosen {
            Some(files) => files.iter().find(|file| file.ends_with(&name)).cloned(),
            None => find(folders.all(), &name),
        });
        found.next()
    };
    let pip = host.pip_folders();
    let cudnn = folders.chosen.iter().chain(&pip).chain(&folders.usual).find_map(|folder| {
        CUDNN_SUFFIXES.iter().find_map(|suffix| find([folder], &file_name("libcudnn", suffix)))
    });
    Choice {
        is_usable: chosen.is_some(),
        nvrtc: pick("libnvrtc", &CUDA_SUFFIXES),
        blas: pick("libcublasLt", &CUDA_SUFFIXES),
        nccl: NCCL.split_once(".so.").and_then(|(stem, suffix)| pick(stem, &[suffix])),
        cudnn,
    }
}

/// The names of the files that match `pattern` in any folder that is searched.
pub fn library_names(host: &Surroundings, pattern: &str) -> Vec<String> {
    let folders = Folders::of(host);
    let files = folders.all().flat_map(|folder| matching(folder, pattern));
    files.filter_map(|file| Some(file.file_name()?.to_str()?.to_owned())).collect()
}

/// The library through which NCCL reaches InfiniBand. It asks the loader, which looks in fewer
/// folders than we do for NVIDIA's.
pub fn libibverbs(host: &Surroundings) -> Option<PathBuf> {
    let named = host.variable("NCCL_IBVERBS_LIB").map(|file| host.path(file));
    let folders = [host.listed_in("LD_LIBRARY_PATH"), host.system_folders()].concat();
    let usual = || ["libibverbs.so", "libibverbs.so.1"].iter().find_map(|it| find(&folders, it));
    named.filter(|file| file.is_file()).or_else(usual)
}

/// What a library says of itself. What it does not say is empty.
#[derive(Default)]
pub struct Loaded {
    pub version: Vec<u32>,
    /// The major version of CUDA that it was built for.
    pub cuda: Option<u32>,
    /// What NVRTC compiles for: 80 for 8.0.
    pub architectures: Vec<i32>,
}

/// Loads one of a [`Choice`]. None of the calls needs a driver.
pub fn load(file: &Path) -> Result<Loaded> {
    // SAFETY: these are the libraries that a rank would load.
    let library = unsafe { Library::new(file) }?;
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let name = dll_stem_and_major(file).map_or(name, |(stem, _)| stem.into());
    let loaded = match name.split('.').next().unwrap_or_default() {
        "libnvrtc" => nvrtc(&library),
        "libnccl" => nccl(&library, file),
        stem => with_properties(&library, stem.trim_start_matches("lib")),
    };
    // Unloading takes time, and the process is about to end.
    std::mem::forget(library);
    Ok(loaded.unwrap_or_default())
}

fn nvrtc(library: &Library) -> Option<Loaded> {
    type One = unsafe extern "C" fn(*mut c_int) -> c_int;
    type Two = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let mut major = 0;
    let mut minor = 0;
    let mut count = 0;
    // SAFETY: the types are those of nvrtc.h, and the list is as long as NVRTC said.
    let architectures = unsafe {
        library.get::<Two>("nvrtcVersion").ok()?(&mut major, &mut minor);
        library.get::<One>("nvrtcGetNumSupportedArchs").ok()?(&mut count);
        let mut known = vec![0; usize::try_from(count).ok()?];
        library.get::<One>("nvrtcGetSupportedArchs").ok()?(known.as_mut_ptr());
        known
    };
    let version = vec![major as u32, minor as u32];
    Some(Loaded { version, cuda: Some(major as u32), architectures })
}

fn nccl(library: &Library, file: &Path) -> Option<Loaded> {
    let mut code = 0;
    // SAFETY: the type is that of nccl.h.
    unsafe {
        library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion").ok()?(&mut code)
    };
    // Up to 2.8 the minor version had one digit.
    let scale = if code < 10_000 { 1000 } else { 10_000 };
    let code = code as u32;
    let version = vec![code / scale, code % scale / 100, code % 100];
    Some(Loaded { version, cuda: crate::nccl_build::major_version(file), ..Loaded::default() })
}

/// cuBLASLt and cuDNN have the same two calls, each under its own prefix.
fn with_properties(library: &Library, prefix: &str) -> Option<Loaded> {
    type Property = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
    // SAFETY: the types are those of cublasLt.h and cudnn.h, and 0 to 2 name a version's parts.
    unsafe {
        let property = library.get::<Property>(format!("{prefix}GetProperty").as_str()).ok()?;
        let part = |kind| {
            let mut value = 0;
            (property(kind, &mut value) == 0).then_some(value as u32)
        };
        let version = (0..3).map(part).collect::<Option<_>>()?;
        let name = format!("{prefix}GetCudartVersion");
        let runtime = library.get::<unsafe extern "C" fn() -> usize>(name.as_str()).ok();
        let cuda = runtime.map(|runtime| runtime() as u32 / 1000).filter(|&major| major > 0);
        Some(Loaded { version, cuda, ..Loaded::default() })
    }
}
