//! Queues of work on a GPU, and the events that order one against another.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::sys::{self, CUevent_flags, CUresult, CUstream_flags};

use crate::driver::check;
use crate::{Device, Span};

pub struct Stream {
    device: Arc<Device>,
    handle: sys::CUstream,
}

// SAFETY: the driver locks its streams, and every call binds the context first.
unsafe impl Send for Stream {}
// SAFETY: as for `Send`.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// A stream whose kernels start ahead of those that wait in ordinary streams.
    pub fn urgent(device: &Arc<Device>) -> Result<Self> {
        Self::with_priority(device, -1)
    }

    fn with_priority(device: &Arc<Device>, priority: i32) -> Result<Self> {
        device.bind()?;
        let mut handle = null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuStreamCreateWithPriority(&mut handle, flags, priority))? };
        Ok(Self { device: device.clone(), handle })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The driver's handle, ready for a call on this thread.
    pub fn bind(&self) -> Result<sys::CUstream> {
        self.device.bind().map(|()| self.handle)
    }

    pub fn zero(&self, span: Span) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let stream = self.bind()?;
        // SAFETY: only device memory is written.
        unsafe {
            match span.element_bytes() {
                2 => call!(cuMemsetD16Async(span.address(), 0, span.len(), stream)),
                _ => call!(cuMemsetD32Async(span.address(), 0, span.len(), stream)),
            }
        }
    }

    /// Waits for the copy, and so for all earlier work.
    pub fn upload(&self, from: &[u8], to: Span) -> Result<()> {
        if is_empty_copy(from, to)? {
            return Ok(());
        }
        let stream = self.bind()?;
        // SAFETY: `from` is borrowed until the copy is done.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(to.address(), from.as_ptr().cast(), from.len(), stream))?;
            call!(cuStreamSynchronize(stream))
        }
    }

    /// Waits for the copy, and so for all earlier work.
    pub fn download(&self, from: Span, to: &mut [u8]) -> Result<()> {
        if is_empty_copy(to, from)? {
            return Ok(());
        }
        let stream = self.bind()?;
        // SAFETY: `to` is borrowed until the copy is done.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.address(), to.len(), stream))?;
            call!(cuStreamSynchronize(stream))
        }
    }

    /// Waits for all work so far.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.bind()?)) }
    }

    /// Whether all work is done. It never waits.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.bind()?) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check("cuStreamQuery", code).map(|()| true),
        }
    }

    /// Holds back this stream's later work until what `other` has been given so far is done.
    pub fn follow(&self, other: &Self, event: &mut Event) -> Result<()> {
        event.record(other)?;
        // SAFETY: the stream and the event are alive.
        unsafe { call!(cuStreamWaitEvent(self.bind()?, event.handle, 0)) }
    }
}

pub(crate) fn is_empty_copy(host: &[u8], device: Span) -> Result<bool> {
    let bytes = host.len();
    let elements = device.len();
    ensure!(bytes == device.bytes(), "cannot copy between {bytes} bytes and {elements} elements");
    Ok(bytes == 0)
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(handle) = self.bind() {
            // SAFETY: the stream is ours; the driver lets its work finish.
            unsafe { sys::cuStreamDestroy_v2(handle) };
        }
    }
}

/// A place in a stream. It can be used again at once.
pub struct Event {
    device: Arc<Device>,
    handle: sys::CUevent,
}

// SAFETY: an event belongs to no thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Self::with_flags(device, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// An event that also notes when the stream reaches it.
    pub fn timed(device: &Arc<Device>) -> Result<Self> {
        Self::with_flags(device, CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn with_flags(device: &Arc<Device>, flags: CUevent_flags) -> Result<Self> {
        device.bind()?;
        let mut handle = null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(cuEventCreate(&mut handle, flags as u32))? };
        Ok(Self { device: device.clone(), handle })
    }

    /// Marks the end of what `stream` has been given so far.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream and the event are alive.
        unsafe { call!(cuEventRecord(self.handle, stream.bind()?)) }
    }

    /// Waits until the stream has reached the mark, if there is one.
    pub fn wait(&self) -> Result<()> {
        self.device.bind()?;
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.handle)) }
    }

    /// Whether the stream has reached the mark. It never waits.
    pub fn is_reached(&self) -> Result<bool> {
        self.device.bind()?;
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    /// Both events are [`Self::timed`], and have been reached.
    pub fn milliseconds_since(&self, start: &Self) -> Result<f32> {
        self.device.bind()?;
        let mut time = 0.0;
        // SAFETY: the events are alive, and the pointer is valid for the call.
        unsafe { call!(cuEventElapsedTime(&mut time, start.handle, self.handle))? };
        Ok(time)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.device.bind().is_ok() {
            // SAFETY: the event is ours; waits that were queued on it still hold.
            unsafe { sys::cuEventDestroy_v2(self.handle) };
        }
    }
}
