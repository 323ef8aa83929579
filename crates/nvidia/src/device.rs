//! One GPU and its context.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_job::Gpu;
use cudarc::driver::sys;
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};

use crate::driver;

const OLDEST_ARCHITECTURE: u32 = 60;

/// A GPU's primary context, which cuBLASLt and NCCL share with us.
pub struct Device {
    handle: sys::CUdevice,
    context: sys::CUcontext,
    gpu: Gpu,
    multiprocessors: usize,
    most_shared_bytes: usize,
}

// SAFETY: any thread may make a context current, and the driver locks it.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the GPU at `ordinal` within CUDA_VISIBLE_DEVICES.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let count = driver::initialise()?;
        let visible = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let advice = if visible.contains("MIG-") {
            "; a job can use one MIG slice only: name one, or whole GPUs, in CUDA_VISIBLE_DEVICES"
        } else {
            ""
        };
        ensure!(ordinal < count, "there is no GPU {ordinal}: CUDA sees {count}{advice}");
        let (handle, gpu) = driver::describe(ordinal)?;
        ensure!(
            gpu.architecture >= OLDEST_ARCHITECTURE,
            "{} (sm_{}) is too old: use a card of the Pascal generation (sm_60) or later, hide \
             this one with CUDA_VISIBLE_DEVICES, or train with --device cpu",
            gpu.name,
            gpu.architecture
        );
        let count = driver::attribute(handle, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let shared =
            driver::attribute(handle, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        let mut context = null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, handle)) }
            .with_context(|| format!("cannot open {} ({})", gpu.name, gpu.uuid))?;
        Ok(Arc::new(Self {
            handle,
            context,
            gpu,
            multiprocessors: count as usize,
            most_shared_bytes: shared as usize,
        }))
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The compute capability: 80 for 8.0.
    pub fn architecture(&self) -> i32 {
        self.gpu.architecture as i32
    }

    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The shared memory that a block may ask for.
    pub fn most_shared_bytes(&self) -> usize {
        self.most_shared_bytes
    }

    /// Makes this the calling thread's GPU.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { call!(cuCtxSetCurrent(self.context)) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything that was made in the context holds this device, so it is gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.handle) };
    }
}
