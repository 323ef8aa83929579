//! Attention that never stores its scores. `attention_blocks.wgsl` says how the work is divided.

use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, QkNorm};

use super::*;
use crate::column_sums::{add_products, add_rows};
use crate::gpu::Grid;
use crate::kernel::masks;
use crate::kernels::{Attend, AttentionStatistics, KeyGrads, Prepare, QkNormBackward, QueryGrads};
use crate::product::BLOCK;
use crate::queue::MOST_WORK;
use crate::scratch::take;
use crate::transfers;

/// The products of the kernel that has most.
const PRODUCTS: usize = 4;

/// The call of a tiled kernel, from the arguments that all three take and its own.
macro_rules! tiled {
    ($call:ident, $op:expr, $($own:tt)*) => {{
        let op: Attention<'_> = $op;
        let behind = reach(op);
        $call {
            qkv: op.qkv,
            bias_table: op.position_bias.map(|bias| bias.table),
            buckets: op.position_bias.map(|bias| bias.buckets),
            rows: op.sequences.rows(),
            heads: op.heads,
            key_value_heads: op.key_value_heads,
            head_size: op.head_size,
            behind,
            ahead: if op.causal { 0 } else { behind },
            bias_reach: op.position_bias.map_or(0, |bias| bias.buckets.len() / 2),
            scale: (op.head_size as f32).sqrt().recip(),
            masks: masks(op.dropout),
            $($own)*
        }
    }};
}

impl Run for Attention<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        prepare(gpu, self, self.qkv, self.qk_norm, 1.0)?;
        let (log_sum_exp, origins) = (self.log_sum_exp, self.dropout.map(|it| it.origins));
        for tiles in &tiles_of_dispatches(self) {
            let call = tiled!(Attend, self, tiles, log_sum_exp, origins, result: self.output);
            gpu.launch(grid(self, tiles, self.heads), call)?;
        }
        Ok(())
    }
}

impl Run for AttentionBackward<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let Self { forward, output_grad, qkv_grad: result, position_bias_grad, .. } = self;
        let Attention { heads, head_size, output, log_sum_exp, dropout, .. } = forward;
        let rows = forward.sequences.rows();
        let words = gpu.scratch()?.words;
        let statistics = &take(&words, 4 * heads * rows)?;
        let spare = &words.slice(statistics.len()..words.len());
        let call = AttentionStatistics {
            output,
            output_grad,
            log_sum_exp,
            statistics,
            origins: dropout.map(|it| it.origins),
            rows,
            heads,
            head_size,
            masks: masks(dropout),
        };
        gpu.launch_threads(rows * heads, call)?;

        let bias_len = position_bias_grad.map_or(0, Buffer::len);
        for tiles in &tiles_of_dispatches(forward) {
            let of_tiles = &take(spare, tiles.len() / 3 * bias_len)?;
            let (bias_sums, bucket_count) =
                (position_bias_grad.and(Some(of_tiles)), bias_len / heads);
            let call = tiled!(
                QueryGrads,
                forward,
                tiles,
                output_grad,
                statistics,
                result,
                bias_sums,
                bucket_count
            );
            gpu.launch(grid(forward, tiles, heads), call)?;
            add_rows(gpu, of_tiles, position_bias_grad)?;
            let call = tiled!(KeyGrads, forward, tiles, output_grad, statistics, result);
            gpu.launch(grid(forward, tiles, forward.key_value_heads), call)?;
        }

        prepare(gpu, forward, result, None, -1.0)?;
        if let Some((norm, gains_grad)) = forward.qk_norm.zip(self.qk_gains_grad) {
            propagate_norm(gpu, self, norm, gains_grad, spare)?;
        }
        add_rows(gpu, result, self.qkv_bias_grad)
    }
}

/// How far from a query its keys can be.
fn reach(op: Attention<'_>) -> usize {
    let longest = op.sequences.lengths().max().unwrap_or(0);
    op.window.map_or(longest, |window| longest.min(window - 1))
}

/// At most, in multiply-adds.
fn work_of_tile(op: Attention<'_>) -> u64 {
    let longest = op.sequences.lengths().max().unwrap_or(0);
    let met = longest.min(2 * reach(op)) + BLOCK;
    (PRODUCTS * BLOCK * met * op.heads * op.head_size.next_multiple_of(BLOCK)) as u64
}

fn tiles_of_dispatches(op: Attention<'_>) -> Vec<Buffer> {
    let all = op.sequences.device_tiles;
    let step = 3 * (MOST_WORK / work_of_tile(op)).max(1) as usize;
    (0..all.len())
        .step_by(step)
        .map(|first| all.slice(first..all.len().min(first + step)))
        .collect()
}

fn grid(op: Attention<'_>, tiles: &Buffer, heads: usize) -> Grid {
    let is_large = op.head_size > BLOCK;
    let parts = op.head_size.div_ceil(2 * BLOCK);
    let count = tiles.len() / 3;
    Grid { groups: count * heads * parts, is_large, work: count as u64 * work_of_tile(op) }
}

/// Normalises and rotates the queries and keys in `qkv`.
fn prepare(
    gpu: &mut Gpu,
    op: Attention<'_>,
    qkv: &Buffer,
    norm: Option<QkNorm<'_>>,
    direction: f32,
) -> Result<()> {
    if norm.is_none() && op.rotary.is_none() {
        return Ok(());
    }
    let call = Prepare {
        qkv,
        gains: norm.map(|it| it.gains),
        normalised: norm.map(|it| it.normalised),
        inverse_deviation: norm.map(|it| it.inverse_deviation),
        rotary: op.rotary,
        heads: op.heads,
        prepared_heads: op.heads + op.key_value_heads,
        head_size: op.head_size,
        qkv_width: op.qkv_width(),
        epsilon: norm.map_or(0.0, |it| it.epsilon),
        direction,
    };
    gpu.launch_groups(op.sequences.rows() * call.prepared_heads, call)
}

fn propagate_norm(
    gpu: &mut Gpu,
    op: AttentionBackward<'_>,
    QkNorm { gains, normalised, inverse_deviation, .. }: QkNorm<'_>,
    gains_grad: &Buffer,
    spare: &Buffer,
) -> Result<()> {
    let Attention { heads, key_value_heads, head_size, .. } = op.forward;
    let (grad, prepared_heads, qkv_width) =
        (op.qkv_grad, heads + key_value_heads, op.forward.qkv_width());
    // A gain's gradient is summed over the rows, and then over the heads that share it.
    let of_heads = &take(spare, prepared_heads * head_size)?;
    transfers::zero(gpu, of_heads)?;
    add_products(gpu, grad, qkv_width, normalised, of_heads)?;
    for (gain, heads) in [0..heads, heads..prepared_heads].into_iter().enumerate() {
        let terms = &of_heads.slice(heads.start * head_size..heads.end * head_size);
        add_rows(gpu, terms, Some(&gains_grad.slice(gain * head_size..(gain + 1) * head_size)))?;
    }
    let call = QkNormBackward {
        grad,
        gains,
        normalised,
        inverse_deviation,
        heads,
        prepared_heads,
        head_size,
        qkv_width,
    };
    gpu.launch_groups(inverse_deviation.len(), call)
}
