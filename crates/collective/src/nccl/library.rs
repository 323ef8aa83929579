//! NCCL's functions. cudarc's own wrapper hides the handle that polling needs, and can panic.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use coord_job::Precision;
use coord_nvidia::{Span, Stream};
use cudarc::nccl::sys::ncclDataType_t::{ncclBfloat16, ncclFloat32, ncclUint8, ncclUint64};
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use cudarc::nccl::sys::{self, ncclResult_t};

/// 2.19. Before it, only the thread that had made a call could abort it.
const OLDEST_VERSION: i32 = 21900;

fn load() -> Result<()> {
    // SAFETY: loading NVIDIA's library has no preconditions.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present,
        "cannot load NCCL: run `pip install nvidia-nccl-cu12` (or -cu13 for CUDA 13), or add the \
         folder of a sound libnccl.so.2 to LD_LIBRARY_PATH"
    );
    let mut version = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { sys::ncclGetVersion(&mut version) };
    ensure!(version >= OLDEST_VERSION, "NCCL {version} is too old: install 2.19 or newer");
    static SUITS_DRIVER: OnceLock<()> = OnceLock::new();
    if SUITS_DRIVER.get().is_none() {
        coord_nvidia::check_nccl_suits_driver()?;
        SUITS_DRIVER.get_or_init(|| ());
    }
    Ok(())
}

/// Whatever is wrong with the library is reported when it is first needed.
pub fn preload() {
    let _ = load();
}

fn check(call: &str, result: ncclResult_t) -> Result<()> {
    let is_well = matches!(result, ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress);
    ensure!(is_well, "{}", failure(call, result));
    Ok(())
}

fn failure(call: &str, result: ncclResult_t) -> String {
    // SAFETY: both return static strings, and the second ignores its argument.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(result), sys::ncclGetLastError(null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    format!("{call} failed: {kind}: {}", detail.trim())
}

/// Opens a meeting point in this process, which must live until all ranks have connected.
pub fn unique_id() -> Result<Vec<u8>> {
    load()?;
    let mut id = sys::ncclUniqueId { internal: [0; 128] };
    // SAFETY: the pointer is valid for the call.
    check("ncclGetUniqueId", unsafe { sys::ncclGetUniqueId(&mut id) })?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// Of `f32` or `bf16`, for one rank or for all.
    Sum {
        root: Option<usize>,
    },
    SumCounters,
    Broadcast {
        root: usize,
    },
}

/// The fields of `ncclConfig_t` that every release has. NCCL reads as many bytes as `size` says,
/// and keeps its defaults for the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

const NOT_BLOCKING: Config = Config {
    size: offset_of!(Config, blocking) + size_of::<c_int>(),
    magic: 0xcafe_beef,
    version: OLDEST_VERSION as c_uint,
    blocking: 0,
};

/// A call has taken effect, and the next may start, only once [`Communicator::is_ready`].
pub(super) struct Communicator {
    handle: sys::ncclComm_t,
    stream: Arc<Stream>,
}

// SAFETY: a communicator belongs to no thread.
unsafe impl Send for Communicator {}

impl Communicator {
    pub(super) fn start_joining(
        stream: Arc<Stream>,
        id: &[u8],
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        load()?;
        let internal = bytemuck::cast_slice(id).try_into().context("NCCL's id is not 128 bytes")?;
        let rank = i32::try_from(rank)?;
        let ranks = i32::try_from(ranks)?;
        // NCCL takes the device whose context is current.
        stream.bind()?;
        let mut handle = null_mut();
        let id = sys::ncclUniqueId { internal };
        let mut config = NOT_BLOCKING;
        // SAFETY: the pointers are valid for the call, which copies `size` bytes of the second.
        let result = unsafe {
            sys::ncclCommInitRankConfig(&mut handle, ranks, id, rank, (&raw mut config).cast())
        };
        // A join that has failed already still has a handle to abort, and tells when polled.
        ensure!(!handle.is_null(), "{}", failure("ncclCommInitRankConfig", result));
        Ok(Self { handle, stream })
    }

    /// Queues `operation` on `span`, in place.
    pub(super) fn start(&self, operation: Operation, span: Span) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let handle = self.handle;
        let stream = self.stream.bind()?.cast();
        let data = span.address() as *mut c_void;
        let len = span.len();
        let floats = if span.format() == Precision::Bf16 { ncclBfloat16 } else { ncclFloat32 };
        // SAFETY: the communicator is alive, and the counts cover exactly the span.
        let result = unsafe {
            match operation {
                Operation::Sum { root: None } => {
                    sys::ncclAllReduce(data, data, len, floats, ncclSum, handle, stream)
                }
                Operation::Sum { root: Some(root) } => {
                    sys::ncclReduce(data, data, len, floats, ncclSum, root as i32, handle, stream)
                }
                Operation::SumCounters => {
                    sys::ncclAllReduce(data, data, len / 2, ncclUint64, ncclSum, handle, stream)
                }
                Operation::Broadcast { root } => sys::ncclBroadcast(
                    data,
                    data,
                    span.bytes(),
                    ncclUint8,
                    root as i32,
                    handle,
                    stream,
                ),
            }
        };
        check("starting a collective", result)
    }

    /// Fails if anything has failed in the background.
    pub(super) fn is_ready(&self) -> Result<bool> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is alive, and the pointer is valid for the call.
        let result = unsafe { sys::ncclCommGetAsyncError(self.handle, &mut state) };
        check("ncclCommGetAsyncError", result)?;
        check("a collective", state).map(|()| state == ncclResult_t::ncclSuccess)
    }

    pub(super) fn destroy(self) {
        let _ = self.stream.bind();
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { sys::ncclCommDestroy(self.handle) };
    }

    pub(super) fn abort(self) {
        // NCCL's kernels must be stopped even on a device that no longer binds.
        let _ = self.stream.bind();
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { sys::ncclCommAbort(self.handle) };
    }
}
