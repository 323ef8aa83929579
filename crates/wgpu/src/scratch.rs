//! The memory that operations use between their kernels.

use coord_compute::ops::{PositionBias, Sequences};
use coord_compute::{Buffer, Element, Limits};

/// Column sums take fewer parts where these would not hold them.
const PARTIAL_SUMS: usize = 1 << 18;
/// More rows of logits at once would be no faster.
const MOST_LOGITS: usize = 64 << 20;
/// Rows that a scatter links at once. Each is compared with all the others.
pub const LINKED_ROWS: usize = 4096;

#[derive(Clone)]
pub struct Scratch {
    /// For column sums alone, which any operation may call.
    pub partial_sums: Buffer,
    pub words: Buffer,
    /// In the compute type.
    pub logits: Buffer,
}

/// The lengths of a [`Scratch`]'s buffers, in the order of its fields.
pub fn lens(limits: &Limits, compute_type: Element, largest_span: usize) -> [usize; 3] {
    let Limits { rows, heads, .. } = *limits;
    let tiles = Sequences::most_tiles(rows, limits.sequences);
    let bias_sums = usize::from(limits.position_bias) * tiles * PositionBias::MAX_BUCKETS * heads;
    let attention = 4 * heads * rows + bias_sums + 2 * heads * limits.head_size;
    let words = attention.max(2 * limits.classified_rows).max(LINKED_ROWS);
    let most_logits = MOST_LOGITS.min(largest_span / compute_type.bytes());
    let logits = (limits.classified_rows * limits.classes).min(most_logits).max(limits.classes);
    [PARTIAL_SUMS.min(largest_span / 4), words, logits]
}

/// The first `len` elements of a scratch buffer.
pub fn take(buffer: &Buffer, len: usize) -> anyhow::Result<Buffer> {
    anyhow::ensure!(len <= buffer.len(), "an operation is beyond the limits that were reserved");
    Ok(buffer.prefix(len))
}
