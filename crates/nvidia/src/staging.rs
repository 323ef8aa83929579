//! Copies through page-locked memory, which the GPU reads and writes while the host goes on.
#![allow(unsafe_code)]

use std::ptr::{copy_nonoverlapping, null_mut};
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys;

use crate::stream::is_empty_copy;
use crate::{Event, Span, Stream};

const SEGMENTS: usize = 4;
/// Several micro-batches of input.
const SEGMENT_BYTES: usize = 4 << 20;
/// For the few numbers that a step reads back.
const RETURN_BYTES: usize = 64 << 10;
const ALIGNMENT: usize = 256;

/// A ring of segments for uploads, followed by a buffer for small downloads.
pub struct Staging {
    stream: Arc<Stream>,
    memory: *mut u8,
    /// For each segment, the end of the copies from it.
    emptied: Vec<Event>,
    segment: usize,
    used: usize,
}

// SAFETY: the memory is reached only through `&mut self`.
unsafe impl Send for Staging {}

impl Staging {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        let emptied = (0..SEGMENTS).map(|_| Event::new(stream.device())).collect::<Result<_>>()?;
        let mut memory = null_mut();
        let bytes = SEGMENTS * SEGMENT_BYTES + RETURN_BYTES;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuMemHostAlloc(&mut memory, bytes, 0)) }.with_context(|| {
            format!("cannot lock {} MiB of the host's memory; free some", bytes >> 20)
        })?;
        Ok(Self { stream, memory: memory.cast(), emptied, segment: 0, used: 0 })
    }

    /// Queues a copy. It waits only when the host is a whole ring ahead of the GPU.
    pub fn upload(&mut self, from: &[u8], to: Span) -> Result<()> {
        is_empty_copy(from, to)?;
        let stream = self.stream.bind()?;
        for (index, part) in from.chunks(SEGMENT_BYTES).enumerate() {
            let staged = self.claim(part.len())?;
            let address = to.address() + (index * SEGMENT_BYTES) as u64;
            // SAFETY: no queued copy reads what was claimed, and it stays untouched until this
            // one is done.
            unsafe {
                copy_nonoverlapping(part.as_ptr(), staged, part.len());
                call!(cuMemcpyHtoDAsync_v2(address, staged.cast(), part.len(), stream))?;
            }
        }
        Ok(())
    }

    fn claim(&mut self, bytes: usize) -> Result<*mut u8> {
        if self.used + bytes > SEGMENT_BYTES {
            let next = (self.segment + 1) % SEGMENTS;
            self.emptied[self.segment].record(&self.stream)?;
            self.emptied[next].wait()?;
            self.segment = next;
            self.used = 0;
        }
        let start = self.segment * SEGMENT_BYTES + self.used;
        self.used += bytes.next_multiple_of(ALIGNMENT);
        Ok(self.memory.wrapping_add(start))
    }

    /// Waits for the copies, and so for all earlier work; only once, if they are small.
    pub fn download(&mut self, copies: &mut [(Span, &mut [u8])]) -> Result<()> {
        if copies.iter().map(|(_, to)| to.len()).sum::<usize>() > RETURN_BYTES {
            return copies.iter_mut().try_for_each(|(from, to)| self.stream.download(*from, to));
        }
        let first = self.memory.wrapping_add(SEGMENTS * SEGMENT_BYTES);
        let stream = self.stream.bind()?;
        let mut staged = first;
        for (from, to) in &*copies {
            if !is_empty_copy(to, *from)? {
                // SAFETY: the copies together fit the buffer, which the host reads after the wait.
                unsafe {
                    call!(cuMemcpyDtoHAsync_v2(staged.cast(), from.address(), to.len(), stream))?;
                }
            }
            staged = staged.wrapping_add(to.len());
        }
        self.stream.wait()?;
        staged = first;
        for (_, to) in copies {
            // SAFETY: the GPU has written these bytes, and is done with them.
            unsafe { copy_nonoverlapping(staged, to.as_mut_ptr(), to.len()) };
            staged = staged.wrapping_add(to.len());
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if self.stream.wait().is_ok() {
            // SAFETY: the memory is ours, and no copy is left that uses it.
            unsafe { sys::cuMemFreeHost(self.memory.cast()) };
        }
    }
}
