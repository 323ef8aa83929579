//! How work on rows, or on one run of elements, is shared among threads.

use crate::simd::LINE;

/// The most groups that rows are divided into.
pub const GROUPS: usize = 64;
/// Fewer elements than this do not pay for waking a thread.
const GROUP_ELEMENTS: usize = 16 * 1024;

/// The rows in a group. It ignores the thread count, so sums over groups keep their bits.
pub fn group_height(rows: usize, width: usize) -> usize {
    rows.div_ceil(GROUPS).max(GROUP_ELEMENTS.div_ceil(width))
}

/// The elements in one task.
pub fn run_len(len: usize) -> usize {
    group_height(len.div_ceil(LINE), LINE) * LINE
}

#[inline(always)]
pub fn add(sums: &mut [f32], values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += value;
    }
}

/// Adds every row of `partial_sums`, in order, to `sums`.
pub fn add_all(sums: &mut [f32], partial_sums: &[f32]) {
    for row in partial_sums.chunks_exact(sums.len()) {
        add(sums, row);
    }
}
