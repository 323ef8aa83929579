//! A flag in page-locked memory, which a stream reads when it gets there, not when it is queued.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use crate::{Span, Stream};

const BYTES: usize = size_of::<u64>();

pub struct Flag {
    stream: Arc<Stream>,
    memory: *mut u64,
}

// SAFETY: the host reaches the memory only as an atomic.
unsafe impl Send for Flag {}
// SAFETY: as for `Send`.
unsafe impl Sync for Flag {}

impl Flag {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        stream.bind()?;
        let mut memory = null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemHostAlloc(&mut memory, BYTES, 0)) }
            .context("cannot lock any of the host's memory; free some")?;
        let flag = Self { stream, memory: memory.cast() };
        flag.store(0);
        Ok(flag)
    }

    /// It does not call the driver, which another thread may be holding.
    pub fn raise(&self) {
        self.store(1);
    }

    fn store(&self, value: u64) {
        // SAFETY: the memory is ours until the drop, and the driver aligns it for any type.
        unsafe { AtomicU64::from_ptr(self.memory) }.store(value, Ordering::SeqCst);
    }

    /// Queues a copy of a `u64`, which is 1 if the flag is raised by the time that the copy runs.
    pub fn send(&self, to: Span) -> Result<()> {
        ensure!(to.bytes() == BYTES, "a flag does not fill {} bytes", to.bytes());
        let stream = self.stream.bind()?;
        // SAFETY: the drop waits for the copy.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.address(), self.memory.cast(), BYTES, stream)) }
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        if self.stream.wait().is_ok() {
            // SAFETY: the memory is ours, and no copy is left that uses it.
            unsafe { sys::cuMemFreeHost(self.memory.cast()) };
        }
    }
}
