//! Attention that never stores its scores. `attention_blocks.wgsl` says how the work is divided.

use std::ops::Range;

use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, QkNorm, Sequences};

use super::*;
use crate::column_sums::{add_products, add_rows};
use crate::gpu::Grid;
use crate::kernel::masks;
use crate::kernels::{Attend, AttentionStatistics, KeyGrads, Prepare, QkNormBackward, QueryGrads};
use crate::product::BLOCK;
use crate::scratch::take;
use crate::transfers;

/// The call of a tiled kernel, from the arguments that all three take and its own.
macro_rules! tiled {
    ($call:ident, $op:expr, $($own:tt)*) => {{
        let op: Attention<'_> = $op;
        let [behind, ahead] = reach(op);
        $call {
            qkv: op.qkv,
            bias_table: op.position_bias.map(|bias| bias.table),
            buckets: op.position_bias.map(|bias| bias.buckets),
            rows: op.sequences.rows(),
            heads: op.heads,
            key_value_heads: op.key_value_heads,
            head_size: op.head_size,
            behind,
            ahead,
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
        for (tiles, grid) in &dispatches(gpu, self, Owner::Queries, 2) {
            let call = tiled!(Attend, self, tiles, log_sum_exp, origins, result: self.output);
            gpu.launch(*grid, call)?;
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
        for (tiles, grid) in &dispatches(gpu, forward, Owner::Queries, 3) {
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
            gpu.launch(*grid, call)?;
            add_rows(gpu, of_tiles, position_bias_grad)?;
        }
        for (tiles, grid) in &dispatches(gpu, forward, Owner::Keys, 4) {
            let call = tiled!(KeyGrads, forward, tiles, output_grad, statistics, result);
            gpu.launch(*grid, call)?;
        }

        prepare(gpu, forward, result, None, -1.0)?;
        if let Some((norm, gains_grad)) = forward.qk_norm.zip(self.qk_gains_grad) {
            propagate_norm(gpu, self, norm, gains_grad, spare)?;
        }
        add_rows(gpu, result, self.qkv_bias_grad)
    }
}

/// How far before and after a query its keys can be.
fn reach(op: Attention<'_>) -> [usize; 2] {
    let longest = op.sequences.lengths().max().unwrap_or(0);
    let behind = op.window.map_or(longest, |window| longest.min(window - 1));
    [behind, if op.causal { 0 } else { behind }]
}

/// What the rows of a workgroup's own tile are.
#[derive(Clone, Copy)]
enum Owner {
    Queries,
    Keys,
}

/// Cuts the tiles into runs of as much work as a dispatch may have, for a kernel of so many `products`.
fn dispatches(gpu: &Gpu, op: Attention<'_>, owner: Owner, products: usize) -> Vec<(Buffer, Grid)> {
    let [behind, ahead] = reach(op);
    let (heads, before, after) = match owner {
        Owner::Queries => (op.heads, behind, ahead),
        Owner::Keys => (op.key_value_heads, ahead, behind),
    };
    let groups = heads * op.head_size.div_ceil(2 * BLOCK);
    let mut runs: Vec<(Range<usize>, u64)> = Vec::new();
    for (index, tile) in Sequences::tiles(op.sequences.starts).enumerate() {
        let [_, length, first] = tile.map(|it| it as usize);
        let met = (length.min(first + BLOCK + after) - first.saturating_sub(before)).max(BLOCK);
        let work = (products * BLOCK * met * op.heads * op.head_size.max(BLOCK)) as u64;
        match runs.last_mut().filter(|(_, so_far)| so_far + work <= gpu.queue.most_work) {
            Some((tiles, so_far)) => (tiles.end, *so_far) = (index + 1, *so_far + work),
            None => runs.push((index..index + 1, work)),
        }
    }
    let dispatch = |(tiles, work): (Range<usize>, u64)| {
        let grid = Grid { groups: tiles.len() * groups, is_large: op.head_size > BLOCK, work };
        (op.sequences.device_tiles.slice(3 * tiles.start..3 * tiles.end), grid)
    };
    runs.into_iter().map(dispatch).collect()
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
