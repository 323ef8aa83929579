//! After `reserve`, the CPU backend allocates nothing. The count covers every thread of the
//! process, so this file holds one test.
#![allow(unsafe_code)]

#[path = "../../compute/tests/operations/intercept.rs"]
mod intercept;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};

use coord_compute::conformance::{Depth, check};
use coord_compute::{Backend, Limits};
use coord_cpu::CpuBackend;
use intercept::{Hook, Intercepted};

static BYTES: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it only passes calls on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BYTES.fetch_add(layout.size() as u64, Ordering::Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn counted<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = BYTES.load(Ordering::Relaxed);
    (work(), BYTES.load(Ordering::Relaxed) - before)
}

#[test]
fn reserve_allocates_what_it_says_and_operations_nothing() {
    let hook: Hook = |call, backend| {
        let (result, bytes) = counted(|| backend.run(call));
        anyhow::ensure!(bytes == 0 || result.is_err(), "it allocated {bytes} bytes");
        result
    };
    let mut backend = Intercepted(CpuBackend::new(3).unwrap(), hook);
    // The first run gives the new threads, and the test harness, time to finish starting.
    check(&mut backend.0, Depth::Full).unwrap();
    check(&mut backend, Depth::Full).unwrap();

    let limits = Limits {
        rows: 4096,
        width: 1024,
        sequences: 32,
        sequence_length: 128,
        heads: 4,
        head_size: 64,
        position_bias: true,
        classified_rows: 640,
        classes: 3000,
    };
    let (result, bytes) = counted(|| backend.reserve(&limits));
    result.unwrap();
    assert_eq!(bytes, backend.scratch_bytes(&limits));
}
