//! Zeroed host memory, on huge pages where the system lends them.
#![allow(unsafe_code)]

use anyhow::{Context, Result};
use bytemuck::Pod;

const HUGE_PAGE: usize = 2 << 20;

/// Its pages take up memory only once they are written.
pub fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let mut memory = bytemuck::allocation::try_zeroed_vec(len).ok().with_context(|| {
        format!("cannot allocate {} MiB of host memory", (len >> 20) * size_of::<T>())
    })?;
    ask_for_huge_pages(bytemuck::cast_slice_mut(&mut memory));
    Ok(memory)
}

/// With small pages, nearly every row of a matrix needs an address translation of its own.
fn ask_for_huge_pages(bytes: &mut [u8]) {
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let whole = bytes[skip..].as_chunks_mut::<HUGE_PAGE>().0.as_flattened_mut();
    if !whole.is_empty() {
        #[cfg(target_os = "linux")]
        // SAFETY: the range is borrowed, and the advice leaves its contents alone. If the system
        // declines, the pages stay small.
        unsafe {
            libc::madvise(whole.as_mut_ptr().cast(), whole.len(), libc::MADV_HUGEPAGE)
        };
    }
}
