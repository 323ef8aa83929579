//! NCCL's functions. cudarc's own wrapper hides the handle that polling needs, and can panic.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use coord_cuda::{Span, Stream};
use cudarc::nccl::sys::ncclDataType_t::{ncclFloat32, ncclUint32, ncclUint64};
use cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use cudarc::nccl::sys::{self, ncclResult_t};

/// 2.16, the first release for CUDA 12.
const OLDEST_VERSION: i32 = 21600;

fn load() -> Result<()> {
    // SAFETY: loading NVIDIA's library has no preconditions.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present,
        "cannot load NCCL, which a job on several GPUs needs: run `pip install nvidia-nccl-cu12` \
         (or -cu13 for CUDA 13), or add the folder of libnccl.so.2 to LD_LIBRARY_PATH"
    );
    let mut version = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { sys::ncclGetVersion(&mut version) };
    ensure!(version >= OLDEST_VERSION, "NCCL {version} is too old: install 2.16 or newer");
    static SUITS_DRIVER: OnceLock<()> = OnceLock::new();
    if SUITS_DRIVER.get().is_none() {
        coord_cuda::check_nccl_suits_driver()?;
        SUITS_DRIVER.get_or_init(|| ());
    }
    Ok(())
}

fn check(call: &str, result: ncclResult_t) -> Result<()> {
    if result == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    // SAFETY: both return static strings, and the second ignores its argument.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(result), sys::ncclGetLastError(null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    bail!("{call} failed: {kind}: {}", detail.trim())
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
    SumFloats,
    SumCounters,
    Broadcast { root: usize },
}

/// No call may start after [`Communicator::abort`] or [`Communicator::destroy`].
pub(super) struct Communicator {
    handle: sys::ncclComm_t,
    stream: Arc<Stream>,
}

// SAFETY: a communicator belongs to no thread.
unsafe impl Send for Communicator {}
// SAFETY: one thread enqueues, and NCCL lets another poll and abort.
unsafe impl Sync for Communicator {}

impl Communicator {
    pub(super) fn join(stream: Arc<Stream>, id: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        load()?;
        let internal = bytemuck::cast_slice(id).try_into().context("NCCL's id is not 128 bytes")?;
        let (rank, ranks) = (i32::try_from(rank)?, i32::try_from(ranks)?);
        // NCCL takes the device whose context is current.
        stream.bind()?;
        let (mut handle, id) = (null_mut(), sys::ncclUniqueId { internal });
        // SAFETY: the pointer is valid for the call.
        check("ncclCommInitRank", unsafe { sys::ncclCommInitRank(&mut handle, ranks, id, rank) })
            .context(
            "NCCL cannot connect the ranks; see that NCCL_SOCKET_IFNAME names an interface that \
             joins the hosts",
        )?;
        Ok(Self { handle, stream })
    }

    /// Queues `operation` on `span`, in place.
    pub(super) fn enqueue(&self, operation: Operation, span: Span) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        let (handle, stream) = (self.handle, self.stream.bind()?.cast());
        let (data, len) = (span.address() as *mut c_void, span.len());
        // SAFETY: the communicator is alive, and the counts cover exactly the span.
        let result = unsafe {
            match operation {
                Operation::SumFloats => {
                    sys::ncclAllReduce(data, data, len, ncclFloat32, ncclSum, handle, stream)
                }
                Operation::SumCounters => {
                    sys::ncclAllReduce(data, data, len / 2, ncclUint64, ncclSum, handle, stream)
                }
                Operation::Broadcast { root } => {
                    sys::ncclBroadcast(data, data, len, ncclUint32, root as i32, handle, stream)
                }
            }
        };
        check("starting a collective", result)
    }

    pub(super) fn check(&self) -> Result<()> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is alive, and the pointer is valid for the call.
        let result = unsafe { sys::ncclCommGetAsyncError(self.handle, &mut state) };
        check("ncclCommGetAsyncError", result)?;
        check("a collective", state)
    }

    pub(super) fn destroy(&self) {
        let _ = self.stream.bind();
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { sys::ncclCommDestroy(self.handle) };
    }

    pub(super) fn abort(&self) {
        // NCCL's kernels must be stopped even on a device that no longer binds.
        let _ = self.stream.bind();
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { sys::ncclCommAbort(self.handle) };
    }
}
