//! QK-norm and the rotation of queries and keys.

use anyhow::Result;
use coord_compute::ops::QkNorm;
use coord_nvidia::{Argument, Matrix, Span};

use super::plan::Plan;
use crate::launch::{WARP, WIDE, moving, packs, warp_per_row};
use crate::paths::Path;
use crate::scratch::{Sizing, Words, take};
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

/// For the gradient of the gains.
pub fn scratch(sizing: &Sizing) -> Words {
    let width = 2 * sizing.limits.heads * sizing.limits.head_size;
    Words { partial_sums: FirstStage::most_words(sizing.multiprocessors, width), values: width }
}

/// What both kernels of prepare.cu take after the heads' shape.
struct Teams {
    /// `struct QkNorm`
    norm: Argument,
    /// The lanes that share a head.
    lanes: usize,
    wide: bool,
}

impl Teams {
    fn new(plan: &Plan<'_>, matrix: Span, norm: Option<QkNorm<'_>>) -> Result<Self> {
        let Plan { gpu, head_size, .. } = *plan;
        let gains = gpu.optional_words(norm.map(|norm| norm.gains))?;
        let normalised = gpu.optional_tensor(norm.map(|norm| norm.normalised))?;
        let inverses = gpu.optional_words(norm.map(|norm| norm.inverse_deviation))?;
        // The check before step 1 tries these packs with the rest of attention's fast path.
        let wide = gpu.paths.has(Path::FusedAttention)
            && head_size.is_multiple_of(2)
            && gpu.wide(head_size / 2, &[Some(matrix), plan.rotary, gains, normalised]);
        let pairs = head_size.div_ceil(if wide { 2 * WIDE } else { 2 });
        let norm = [gains, normalised, inverses].map(|span| span.unwrap_or_default().address());
        Ok(Self { norm: Argument(norm), lanes: pairs.next_power_of_two().min(WARP), wide })
    }
}

/// Of the queries and keys.
fn prepared_bytes(plan: &Plan<'_>) -> usize {
    plan.output.bytes() / plan.heads * (plan.heads + plan.key_value_heads)
}

fn pass(plan: &Plan<'_>, matrix: Span, norm: Option<QkNorm<'_>>, direction: f32) -> Result<()> {
    if norm.is_none() && plan.rotary.is_none() {
        return Ok(());
    }
    let epsilon = norm.map_or(0.0, |norm| norm.epsilon);
    let passes = if norm.is_some() { 3 } else { 2 };
    let Teams { norm, lanes, wide } = Teams::new(plan, matrix, norm)?;
    launch!(plan.gpu, c"prepare_heads", warp_per_row(plan.rows);
        moving(passes * prepared_bytes(plan), matrix), plan.rows, plan.shape(), norm, lanes,
        packs(wide), epsilon, direction)
}

pub fn forward(plan: &Plan<'_>, norm: Option<QkNorm<'_>>) -> Result<()> {
    pass(plan, plan.qkv, norm, 1.0)
}

pub fn rotate_back(plan: &Plan<'_>, qkv_grad: Span) -> Result<()> {
    pass(plan, qkv_grad, None, -1.0)
}

/// `qkv_grad` has been rotated back.
pub fn norm_backward(
    plan: &Plan<'_>,
    norm: QkNorm<'_>,
    qkv_grad: Span,
    gains_grad: Span,
) -> Result<()> {
    let Plan { gpu, rows, heads, key_value_heads, head_size, .. } = *plan;
    let normed_heads = heads + key_value_heads;
    let width = normed_heads * head_size;
    let grads = Matrix::new(qkv_grad, rows, qkv_grad.len() / rows)?.columns(0..width)?;
    // The gains' gradient is summed over the rows first, and then over the heads.
    let of_heads = take(gpu.scratch()?.values, width)?;
    gpu.queue.zero(of_heads)?;
    add_column_sums(gpu, grads, Some(gpu.matrix(norm.normalised, [rows, width])?), of_heads)?;
    let of_heads = Matrix::new(of_heads, normed_heads, head_size)?;
    for (gain, heads) in [0..heads, heads..normed_heads].into_iter().enumerate() {
        let sums = gains_grad.slice(gain * head_size..(gain + 1) * head_size)?;
        add_partial_sums(gpu, of_heads.rows(heads)?, &[sums])?;
    }
    let Teams { norm, lanes, wide } = Teams::new(plan, qkv_grad, Some(norm))?;
    launch!(gpu, c"qk_norm_backward", warp_per_row(rows);
        moving(3 * prepared_bytes(plan), qkv_grad), rows, plan.shape(), norm, lanes, packs(wide))
}
