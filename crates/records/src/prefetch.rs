//! Fetches memory ahead of its use.
#![allow(unsafe_code)]

/// Asks the processor for each cache line of `items`, without waiting for any.
#[inline]
pub fn prefetch<T>(items: &[T]) {
    const LINE_BYTES: usize = 64;
    let start = items.as_ptr().cast::<i8>();
    let lead = start.addr() % LINE_BYTES;
    for offset in (0..lead + size_of_val(items)).step_by(LINE_BYTES) {
        ask_for(start.wrapping_add(offset));
    }
}

#[inline]
fn ask_for(_place: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address is only a hint.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_place);
    }
}
