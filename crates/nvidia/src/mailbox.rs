//! A little page-locked memory, whose copies are queued now and waited for later, or not at all if
//! the caller has seen the stream finish.
#![allow(unsafe_code)]

use std::ptr::{copy_nonoverlapping, null_mut};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;

use crate::stream::is_empty_copy;
use crate::{Span, Stream};

pub struct Mailbox {
    stream: Arc<Stream>,
    memory: *mut u8,
    capacity: usize,
    /// Bytes that the last [`Mailbox::fetch`] asked for, until they are received.
    fetched: usize,
    /// Whether a queued copy may still use the memory.
    is_busy: bool,
}

// SAFETY: the memory is reached only through `&mut self`.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub fn new(stream: Arc<Stream>, capacity: usize) -> Result<Self> {
        stream.bind()?;
        let mut memory = null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemHostAlloc(&mut memory, capacity, 0)) }
            .context("cannot lock any of the host's memory; free some")?;
        Ok(Self { stream, memory: memory.cast(), capacity, fetched: 0, is_busy: false })
    }

    /// Queues a copy to the device.
    pub fn send(&mut self, from: &[u8], to: Span) -> Result<()> {
        self.check_capacity(from.len())?;
        if is_empty_copy(from, to)? {
            return Ok(());
        }
        self.settle()?;
        self.fetched = 0;
        self.is_busy = true;
        let stream = self.stream.bind()?;
        // SAFETY: the bytes fit, no copy is under way, and the host keeps off until this one ends.
        unsafe {
            copy_nonoverlapping(from.as_ptr(), self.memory, from.len());
            call!(cuMemcpyHtoDAsync_v2(to.address(), self.memory.cast(), from.len(), stream))
        }
    }

    /// Queues copies from the device, for [`Mailbox::receive`] to return end to end.
    pub fn fetch(&mut self, spans: &[Span]) -> Result<()> {
        self.check_capacity(spans.iter().map(|span| span.bytes()).sum())?;
        self.fetched = 0;
        self.is_busy = true;
        let stream = self.stream.bind()?;
        for span in spans.iter().filter(|span| !span.is_empty()) {
            let to = self.memory.wrapping_add(self.fetched).cast();
            // SAFETY: the spans fit, and the stream orders this copy after any that reads here.
            unsafe { call!(cuMemcpyDtoHAsync_v2(to, span.address(), span.bytes(), stream))? };
            self.fetched += span.bytes();
        }
        Ok(())
    }

    /// What was fetched, once.
    pub fn receive(&mut self) -> Result<&[u8]> {
        self.settle()?;
        // SAFETY: the device has written these bytes, and another copy needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.memory, std::mem::take(&mut self.fetched)) })
    }

    fn settle(&mut self) -> Result<()> {
        if self.is_busy && !self.stream.is_idle()? {
            self.stream.wait()?;
        }
        self.is_busy = false;
        Ok(())
    }

    fn check_capacity(&self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.capacity, "{bytes} bytes do not fit a mailbox of {}", self.capacity);
        Ok(())
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.settle().is_ok() && self.stream.bind().is_ok() {
            // SAFETY: the memory is ours, and no copy is left that uses it.
            unsafe { sys::cuMemFreeHost(self.memory.cast()) };
        }
    }
}
