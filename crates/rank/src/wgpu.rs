//! The wgpu backend, which a build may leave out.

use anyhow::Result;
use coord_compute::Backend;
use coord_job::{Adapter, Precision};

#[cfg(feature = "wgpu")]
pub fn adapters() -> Option<Vec<Adapter>> {
    Some(coord_wgpu::adapters())
}

#[cfg(feature = "wgpu")]
pub fn open(id: &str, precision: Precision) -> Result<Box<dyn Backend>> {
    Ok(Box::new(coord_wgpu::WgpuBackend::open(id, precision)?))
}

#[cfg(not(feature = "wgpu"))]
pub fn adapters() -> Option<Vec<Adapter>> {
    None
}

#[cfg(not(feature = "wgpu"))]
pub fn open(_: &str, _: Precision) -> Result<Box<dyn Backend>> {
    anyhow::bail!(coord_job::BUILT_WITHOUT_WGPU)
}
