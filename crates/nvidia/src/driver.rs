//! The driver's library: its version, its errors and the devices that it numbers.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coord_job::Gpu;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// The loader knows of it only if WSL2 is allowed to write its configuration.
const LIBRARY_IN_WSL: &str = "/usr/lib/wsl/lib/libcuda.so.1";

pub(crate) const MISSING: &str = if cfg!(windows) {
    "cannot load NVIDIA's driver library, nvcuda.dll: install the driver"
} else {
    "cannot load NVIDIA's driver library, libcuda.so.1: install the driver, or in a container ask \
     for GPUs with the `compute` capability"
};

/// A call that the driver refused.
#[derive(Debug)]
pub(crate) struct DriverError {
    call: &'static str,
    pub(crate) code: CUresult,
}

impl fmt::Display for DriverError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match self.code {
            CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
                ": NVIDIA's kernel module and libraries differ in version; reboot the host"
            }
            CUresult::CUDA_ERROR_SYSTEM_NOT_READY => ": start nvidia-fabricmanager",
            CUresult::CUDA_ERROR_STUB_LIBRARY => ": take CUDA's stubs folder off LD_LIBRARY_PATH",
            CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE => ": another process holds this GPU alone",
            _ => "",
        };
        // The number is printed as well, since a newer driver has codes that we have no name for.
        write!(formatter, "{} failed with error {}", self.call, self.code as u32)?;
        let mut name = std::ptr::null();
        // SAFETY: the driver points `name` at a static string, or leaves it null.
        unsafe {
            if sys::cuGetErrorName(self.code, &mut name) == CUresult::CUDA_SUCCESS {
                write!(formatter, " ({})", CStr::from_ptr(name).to_string_lossy())?;
            }
        }
        formatter.write_str(advice)
    }
}

impl std::error::Error for DriverError {}

pub(crate) fn check(call: &'static str, code: CUresult) -> Result<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(DriverError { call, code }.into()) }
}

/// Calls a driver function, and makes its failure an error that names it.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

pub(crate) fn is_installed() -> bool {
    // SAFETY: loading NVIDIA's library has no preconditions.
    unsafe {
        // Once it is loaded, the loader knows it by its name alone.
        sys::is_culib_present()
            || Library::new(LIBRARY_IN_WSL).map(std::mem::forget).is_ok() && sys::is_culib_present()
    }
}

pub struct Installed {
    /// The newest version of CUDA that the driver runs.
    pub major_version: u32,
    pub minor_version: u32,
    /// What `libcuda.so.1` leads to.
    pub file: Option<PathBuf>,
}

/// The driver, if a rank can run on it.
pub(crate) fn installed() -> Result<Installed> {
    let driver = any_installed()?;
    let major = driver.major_version;
    ensure!(major >= 12, "NVIDIA's driver runs CUDA {major} at most: install driver 525 or newer");
    Ok(driver)
}

/// CUDA is not initialised, and the library is let go again.
pub fn any_installed() -> Result<Installed> {
    let mut version = 0;
    // SAFETY: the type is that of cuda.h, and the library outlives the call.
    let (code, file) = unsafe {
        let library = Library::new(LIBRARY);
        let library = library
            .or_else(|error| Library::new(LIBRARY_IN_WSL).or(Err(error)))
            .context(MISSING)?;
        let function =
            library.get::<unsafe extern "C" fn(*mut c_int) -> u32>("cuDriverGetVersion")?;
        (function(&mut version), file_mapped_at(*function as usize))
    };
    ensure!(code == 0, "cuDriverGetVersion failed with error {code}: reinstall NVIDIA's driver");
    let version = version as u32;
    Ok(Installed { major_version: version / 1000, minor_version: version % 1000 / 10, file })
}

fn file_mapped_at(address: usize) -> Option<PathBuf> {
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        let path = &line[line.find('/')?..];
        range.contains(&address).then(|| path.into())
    })
}

/// Initialises CUDA, and counts the devices that CUDA_VISIBLE_DEVICES leaves.
pub(crate) fn initialise() -> Result<usize> {
    ensure!(is_installed(), MISSING);
    let mut version = 0;
    let mut count = 0;
    // SAFETY: the pointers are valid for the calls.
    unsafe {
        call!(cuInit(0))?;
        call!(cuDriverGetVersion(&mut version))?;
        ensure!(version >= 12000, "NVIDIA's driver is too old: install driver 525 or newer");
        call!(cuDeviceGetCount(&mut count))?;
    }
    Ok(count as usize)
}

/// The device that CUDA numbers `ordinal`, after [`initialise`].
pub(crate) fn describe(ordinal: usize) -> Result<(sys::CUdevice, Gpu)> {
    let mut device = 0;
    let mut memory_bytes = 0;
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    let mut name = [0_u8; 256];
    // SAFETY: the pointers are valid for the calls, and `name` is longer than we say.
    unsafe {
        call!(cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
    }
    let major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let architecture = (major * 10 + minor) as u32;
    let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
    let mut text = String::from(if name.contains(" MIG ") { "MIG" } else { "GPU" });
    for (index, byte) in uuid.bytes.iter().enumerate() {
        let dash = if [0, 4, 6, 8, 10].contains(&index) { "-" } else { "" };
        text += &format!("{dash}{byte:02x}");
    }
    Ok((
        device,
        Gpu { uuid: text, name, memory_bytes: memory_bytes as u64, architecture, wgpu: None },
    ))
}

pub(crate) fn attribute(device: sys::CUdevice, name: sys::CUdevice_attribute) -> Result<c_int> {
    let mut value = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { call!(cuDeviceGetAttribute(&mut value, name, device))? };
    Ok(value)
}

#[test]
fn code_is_traced_to_its_file() {
    let address = file_mapped_at as fn(usize) -> Option<PathBuf> as usize;
    assert_eq!(file_mapped_at(address), Some(std::env::current_exe().unwrap()));
}
