//! Memory on a GPU, counted in four-byte elements.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use crate::Device;

/// An allocation, whose contents are undefined at first.
pub struct Memory {
    device: Arc<Device>,
    span: Span,
}

/// A range of a [`Memory`], which it does not keep alive. The host never follows its address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    address: u64,
    len: usize,
}

impl Memory {
    pub fn allocate(device: &Arc<Device>, len: usize) -> Result<Self> {
        device.bind()?;
        let mut address = 0;
        // The driver refuses to allocate nothing.
        let bytes = len.max(1).saturating_mul(4);
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }.with_context(|| {
            format!("cannot allocate {} MiB on {}; free the card of other programs, or lower --micro_batch_size", bytes >> 20, device.gpu().name)
        })?;
        Ok(Self { device: device.clone(), span: Span { address, len } })
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn is_on(&self, device: &Device) -> bool {
        self.device.gpu().uuid == device.gpu().uuid
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.device.bind().is_ok() {
            // SAFETY: the allocation is ours, and the driver waits for work that may use it.
            unsafe { sys::cuMemFree_v2(self.span.address) };
        }
    }
}

impl Span {
    pub fn address(self) -> u64 {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    pub fn slice(self, range: Range<usize>) -> Result<Self> {
        ensure!(
            range.start <= range.end && range.end <= self.len,
            "range {range:?} leaves a buffer of {} elements",
            self.len
        );
        Ok(Self { address: self.address + 4 * range.start as u64, len: range.len() })
    }
}
