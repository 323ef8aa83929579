//! Memory on a GPU.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_job::Precision;
use cudarc::driver::sys;

use crate::Device;

/// An allocation of four-byte words, whose contents are undefined at first.
pub struct Memory {
    device: Arc<Device>,
    span: Span,
}

/// A range of a [`Memory`], which it does not keep alive. The host never follows its address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    address: u64,
    len: usize,
    /// `F32` stands for any word.
    format: Precision,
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
        Ok(Self { device: device.clone(), span: Span { address, len, format: Precision::F32 } })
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
    /// Words that lie as an allocation's would, but are none: for work that is planned and not run.
    pub fn unallocated(len: usize) -> Self {
        Self { address: 256, len, format: Precision::F32 }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn format(self) -> Precision {
        self.format
    }

    pub fn bytes(self) -> usize {
        self.len * self.element_bytes()
    }

    pub(crate) fn element_bytes(self) -> usize {
        if self.format == Precision::F32 { 4 } else { 2 }
    }

    /// The same memory, as many whole elements of another format as it holds.
    pub fn cast(self, format: Precision) -> Self {
        let cast = Self { format, ..self };
        Self { len: self.bytes() / cast.element_bytes(), ..cast }
    }

    /// The largest power of two, up to an allocation's 256, that divides the address.
    pub fn alignment(self) -> u32 {
        1 << self.address.trailing_zeros().min(8)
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
        let address = self.address + (self.element_bytes() * range.start) as u64;
        Ok(Self { address, len: range.len(), ..self })
    }
}
