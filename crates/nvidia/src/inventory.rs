//! The GPUs of this host.

use std::env;

use anyhow::{Result, anyhow, bail};
use coord_job::Gpu;
use cudarc::driver::sys::CUresult;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use crate::driver::{self, DriverError};
use crate::visibility::{Card, Selection, select};

/// The GPUs that this process may use, in the order of CUDA_VISIBLE_DEVICES if that is set.
///
/// A host without NVIDIA's driver or cards has none; one whose GPUs cannot be used is an error.
/// This may initialise CUDA, so a process that lives long asks a child.
pub fn visible_gpus() -> Result<Vec<Gpu>> {
    let variable = env::var_os("CUDA_VISIBLE_DEVICES");
    let variable = variable.as_ref().map(|value| value.to_string_lossy());
    let variable = variable.as_deref();
    if variable.is_some_and(|list| list.trim().is_empty() || list.trim().starts_with('-')) {
        return Ok(Vec::new());
    }
    let by_bus = env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
    match cards() {
        Ok(cards) => match select(&cards, variable, by_bus)? {
            Selection::Gpus(gpus) => Ok(gpus),
            Selection::AskDriver => match driver_gpus() {
                Err(error) if code(&error) == Some(CUresult::CUDA_ERROR_NO_DEVICE) => {
                    Ok(Vec::new())
                }
                gpus => gpus,
            },
        },
        Err(NvmlError::LibRmVersionMismatch) => bail!(
            "this host's GPUs cannot be used: NVIDIA's kernel module and libraries differ in \
             version (driver/library version mismatch); reboot the host"
        ),
        Err(nvml_error) => without_nvml(&nvml_error, variable.is_some()),
    }
}

fn without_nvml(nvml_error: &NvmlError, restricted: bool) -> Result<Vec<Gpu>> {
    let error = match driver_gpus() {
        Ok(gpus) => return Ok(gpus),
        Err(error) => error,
    };
    let no_driver =
        matches!(nvml_error, NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded);
    let no_sign_of_a_gpu = no_driver && !has_device_files();
    let has_none = match code(&error) {
        Some(CUresult::CUDA_ERROR_NO_DEVICE) => no_sign_of_a_gpu || (no_driver && restricted),
        Some(CUresult::CUDA_ERROR_STUB_LIBRARY) => no_sign_of_a_gpu,
        _ => no_sign_of_a_gpu && !driver::is_installed(),
    };
    if has_none {
        return Ok(Vec::new());
    }
    Err(anyhow!("this host's GPUs cannot be used: {error:#} (NVML: {nvml_error})"))
}

fn code(error: &anyhow::Error) -> Option<CUresult> {
    error.downcast_ref::<DriverError>().map(|error| error.code)
}

fn has_device_files() -> bool {
    glob::glob("/dev/nvidia[0-9]*").is_ok_and(|mut files| files.next().is_some())
}

fn driver_gpus() -> Result<Vec<Gpu>> {
    (0..driver::initialise()?).map(|ordinal| Ok(driver::describe(ordinal)?.1)).collect()
}

/// Those that NVML lists, whatever CUDA_VISIBLE_DEVICES says.
pub fn all_gpus() -> Result<Vec<Gpu>> {
    Ok(cards()?.into_iter().map(|card| card.gpu).collect())
}

/// Every card, in the order of the bus.
fn cards() -> Result<Vec<Card>, NvmlError> {
    let nvml = Nvml::init()?;
    let card = |index| {
        let device = nvml.device_by_index(index)?;
        let capability = device.cuda_compute_capability()?;
        let architecture = (capability.major * 10 + capability.minor) as u32;
        Ok(Card { gpu: describe(&device, architecture)?, slices: slices(&device, architecture)? })
    };
    (0..nvml.device_count()?).map(card).collect()
}

fn describe(device: &Device<'_>, architecture: u32) -> Result<Gpu, NvmlError> {
    let memory_bytes = device.memory_info()?.total;
    Ok(Gpu { uuid: device.uuid()?, name: device.name()?, memory_bytes, architecture, wgpu: None })
}

fn slices(device: &Device<'_>, architecture: u32) -> Result<Option<Vec<Gpu>>, NvmlError> {
    if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(None);
    }
    // The count is of places for a slice, and some may be empty.
    let places = 0..device.mig_device_count()?;
    let slices = places.filter_map(|index| device.mig_device_by_index(index).ok());
    slices.map(|slice| describe(&slice, architecture)).collect::<Result<_, _>>().map(Some)
}

/// Whether a card is older than any that CUDA 13 supports.
pub fn has_card_before_turing() -> bool {
    let Ok(nvml) = Nvml::init() else { return false };
    (0..nvml.device_count().unwrap_or(0))
        .filter_map(|index| nvml.device_by_index(index).ok()?.cuda_compute_capability().ok())
        .any(|capability| (capability.major, capability.minor) < (7, 5))
}
