//! Kernels that are loaded on a GPU.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use crate::{Device, Span, Stream, cache, nvrtc};

pub const MOST_ARGUMENTS: usize = 16;
/// Capacity for every kernel's handle, so that a launch never allocates.
const KERNELS: usize = 96;

/// A kernel's parameter in little-endian words, of which the driver reads as many bytes as the
/// kernel declares. So a `usize` serves an integer of any width.
#[derive(Clone, Copy, Default)]
pub struct Argument(pub [u64; 3]);

impl From<usize> for Argument {
    fn from(value: usize) -> Self {
        Self([value as u64, 0, 0])
    }
}

impl From<bool> for Argument {
    fn from(value: bool) -> Self {
        usize::from(value).into()
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self([value.to_bits().into(), 0, 0])
    }
}

impl From<Span> for Argument {
    fn from(span: Span) -> Self {
        Self([span.address(), 0, 0])
    }
}

/// `None` is the null pointer.
impl From<Option<Span>> for Argument {
    fn from(span: Option<Span>) -> Self {
        span.unwrap_or_default().into()
    }
}

/// What each block of a grid gets.
#[derive(Clone, Copy)]
pub struct Block {
    pub threads: usize,
    /// Of dynamic shared memory. A kernel is always launched with the same.
    pub shared_bytes: usize,
}

pub struct Module {
    device: Arc<Device>,
    handle: sys::CUmodule,
    functions: Mutex<HashMap<&'static CStr, sys::CUfunction>>,
}

// SAFETY: a module belongs to its context, not to a thread.
unsafe impl Send for Module {}
// SAFETY: as for `Send`; the driver locks it.
unsafe impl Sync for Module {}

impl Module {
    /// Compiles CUDA C++ for the device, or takes it from the cache, and loads it.
    pub fn compile(device: &Arc<Device>, source: &str) -> Result<Self> {
        let compiler = nvrtc::Compiler::for_architecture(device.architecture())?;
        let key = format!("{compiler:?}\n{source}");
        let cubin = cache::get_or_make("cubin", &key, || compiler.compile(source))?;
        device.bind()?;
        let mut handle = null_mut();
        // SAFETY: the image is whole, as NVRTC made it, and the driver copies it.
        unsafe { call!(cuModuleLoadData(&mut handle, cubin.as_ptr().cast())) }.with_context(
            || {
                let (major, minor) = compiler.version;
                format!("the driver refuses the kernels that NVRTC {major}.{minor} compiled")
            },
        )?;
        let functions = Mutex::new(HashMap::with_capacity(KERNELS));
        Ok(Self { device: device.clone(), handle, functions })
    }

    fn function(&self, kernel: &'static CStr, shared_bytes: u32) -> Result<sys::CUfunction> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&function) = functions.get(kernel) {
            return Ok(function);
        }
        let mut function = null_mut();
        // SAFETY: the pointers are valid for the call.
        unsafe { call!(cuModuleGetFunction(&mut function, self.handle, kernel.as_ptr()))? };
        if shared_bytes > 0 {
            // A block gets more than 48 KiB only if its kernel has asked for them.
            let name = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is this module's.
            unsafe { call!(cuFuncSetAttribute(function, name, shared_bytes.try_into()?))? };
        }
        functions.insert(kernel, function);
        Ok(function)
    }

    /// Queues an `extern "C"` kernel on a grid of blocks. An empty grid does nothing.
    pub fn launch(
        &self,
        stream: &Stream,
        kernel: &'static CStr,
        grid: [usize; 3],
        block: Block,
        arguments: &[Argument],
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        ensure!(arguments.len() <= MOST_ARGUMENTS, "{kernel:?} has too many arguments");
        let mut values = [Argument::default(); MOST_ARGUMENTS];
        values[..arguments.len()].copy_from_slice(arguments);
        let mut pointers = values.each_mut().map(|value| value.0.as_mut_ptr().cast::<c_void>());
        let pointers = pointers.as_mut_ptr();
        // The driver refuses a grid or a block that is too large.
        let saturated = |count| u32::try_from(count).unwrap_or(u32::MAX);
        let [x, y, z] = grid.map(saturated);
        let [threads, shared] = [block.threads, block.shared_bytes].map(saturated);
        let stream = stream.bind()?;
        // SAFETY: the driver copies the parameters during the call, and a kernel reaches only
        // device memory.
        let launch = |function| unsafe {
            call!(cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                pointers,
                null_mut()
            ))
        };
        self.function(kernel, shared)
            .and_then(launch)
            .with_context(|| format!("cannot launch {kernel:?} on a grid of {grid:?}"))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if self.device.bind().is_ok() {
            // SAFETY: the module is ours, and none of its kernels runs after the wait.
            unsafe {
                sys::cuCtxSynchronize();
                sys::cuModuleUnload(self.handle);
            }
        }
    }
}
