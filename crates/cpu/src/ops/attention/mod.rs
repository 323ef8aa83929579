//! Attention in tiles that stay in cache, as in FlashAttention, and how threads share them. Tiles
//! in which no query sees a key are skipped. Its products are in `f32` in every precision.

mod backward;
mod forward;
mod head;
mod prepare;

use std::ops::Range;

use coord_compute::ops::{Attention, AttentionBackward, PositionBias, Store};

use self::backward::{PART, Saved, Task};
use self::head::{Head, Shared, Sight, within};
use super::*;
use crate::column_sums::add_column_sums;
use crate::mask::{Masks, read_origins};
use crate::matrix::{Matrix, MatrixMut};
use crate::position_bias::{Bias, Biases};

/// What each thread reserves.
pub fn tiles_len(head_size: usize) -> usize {
    forward::layout(head_size).len().max(backward::layout(head_size).len())
}

fn require_scratch(threads: &mut Threads, op: Attention<'_>) -> Result<()> {
    let len = tiles_len(op.head_size);
    threads.workspaces().try_for_each(|workspace| workspace.tiles.require("attention", len))
}

fn sequences(op: Attention<'_>) -> impl Iterator<Item = Range<usize>> {
    op.sequences.starts.windows(2).map(|bounds| bounds[0] as usize..bounds[1] as usize)
}

impl Kernel for Attention<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let rows = self.sequences.rows();
        if rows == 0 {
            return Ok(());
        }
        require_scratch(threads, self)?;
        prepare::forward(simd, threads, self)?;
        let qkv = self.qkv.host_read()?;
        let origins = read_origins(self.dropout)?;
        let biases = Biases::of(self)?;
        let shared = Shared {
            op: self,
            qkv: Matrix::new(&qkv, self.qkv_width()),
            masks: &Masks::new(self.dropout, origins.as_deref()),
            bias: biases.as_ref().map(Biases::borrow),
        };
        let mut output = self.output.host_write()?;
        let mut totals = self.log_sum_exp.host_write()?;
        let mut output = MatrixMut::new(&mut output, self.heads * self.head_size);
        let mut totals = MatrixMut::new(&mut totals, rows);
        let tasks = sequences(self).flat_map(|sequence| {
            let outputs =
                output.take_rows(sequence.len()).tiles((forward::QUERIES, self.head_size));
            let totals = totals.take_columns(sequence.len()).column_blocks(forward::QUERIES);
            let tiles = outputs.zip(totals.flat_map(|totals| totals.row_blocks(1)));
            tiles.map(move |tiles| (sequence.clone(), tiles))
        });
        threads.for_each(tasks, |workspace, (sequence, (output, mut totals))| {
            let head = Head::new(simd, shared, &sequence, totals.rows().start);
            let queries = within(&output.rows(), &sequence);
            let scratch = workspace.tiles.get();
            simd.vectorize(
                #[inline(always)]
                move || forward::forward(head, queries, scratch, output, totals.row(0)),
            );
        });
        Ok(())
    }
}

impl Kernel for AttentionBackward<'_> {
    fn scratch_len(limits: &Limits) -> usize {
        // Each head of each part sums the bias's gradients apart, so that their order is fixed.
        let parts = limits.sequences + limits.rows / PART;
        let buckets = if limits.position_bias { PositionBias::MAX_BUCKETS } else { 0 };
        (parts * limits.heads * buckets).max(prepare::scratch_len(limits.head_size))
    }

    fn run(self, simd: impl Simd, threads: &mut Threads, scratch: &mut Scratch) -> Result<()> {
        let op = self.forward;
        if op.sequences.rows() == 0 {
            return Ok(());
        }
        require_scratch(threads, op)?;
        let qkv = op.qkv.host_read()?;
        let origins = read_origins(op.dropout)?;
        let biases = Biases::of(op)?;
        let bias = biases.as_ref().map(Biases::borrow);
        let masks = &Masks::new(op.dropout, origins.as_deref());
        let shared = Shared { op, qkv: Matrix::new(&qkv, op.qkv_width()), masks, bias };
        let totals = op.log_sum_exp.host_read()?;
        let output = op.output.host_read()?;
        let output_grad = self.output_grad.host_read()?;
        let saved = Saved {
            totals: Matrix::new(&totals, op.sequences.rows()),
            output: Matrix::new(&output, op.heads * op.head_size),
            output_grad: Matrix::new(&output_grad, op.heads * op.head_size),
        };
        let parts = || op.sequences.lengths().map(|length| length.div_ceil(PART));
        let buckets = bias.map_or(0, Bias::bucket_count);
        let sums_len = parts().sum::<usize>() * op.heads * buckets;
        scratch.require("attention_backward", sums_len)?;
        let bias_sums = &mut scratch.get()[..sums_len];
        bias_sums.fill(0.0);

        for round in 0..parts().max().unwrap_or(0) {
            let mut grads = self.qkv_grad.host_write()?;
            let grads = MatrixMut::new(&mut grads, op.qkv_width());
            threads.for_each(tasks(op, round, grads, bias_sums, buckets), |workspace, task| {
                let scratch = workspace.tiles.get();
                simd.vectorize(
                    #[inline(always)]
                    move || backward::backward(simd, shared, saved, task, scratch),
                );
            });
        }
        if let Some((bias, grad)) = bias.zip(self.position_bias_grad) {
            bias.add_sums(bias_sums, grad)?;
        }
        prepare::backward(simd, threads, scratch, self)?;
        add_column_sums(simd, threads, scratch, self.qkv_grad, self.qkv_bias_grad)
    }
}

/// Each sequence is cut into parts. In a round, the queries of each part meet the keys that lie
/// `round` parts before them, counted in a circle. So a round has a task for each part and
/// head of keys, no two tasks write the same gradient, and the order of its terms is fixed.
fn tasks<'a>(
    op: Attention<'a>,
    round: usize,
    mut grads: MatrixMut<'a>,
    bias_sums: &'a mut [f32],
    buckets: usize,
) -> impl Iterator<Item = Task<'a>> {
    let size = op.head_size;
    let group = op.heads / op.key_value_heads;
    // Every query sees itself, so the first round reaches every gradient.
    let store = if round == 0 { Store::Overwrite } else { Store::Add };
    let mut bias_sums = bias_sums.chunks_mut((group * buckets).max(1));
    let tiles = sequences(op).flat_map(move |sequence| {
        let parts = sequence.len().div_ceil(PART);
        let mut rest = grads.take_rows(sequence.len());
        let queries = rest.take_columns(op.heads * size).tiles((PART, group * size));
        let [keys, values] = [(); 2].map(|()| {
            let mut later = rest.take_columns(op.key_value_heads * size);
            let earlier = later.take_rows(parts.saturating_sub(round) * PART);
            later.tiles((PART, size)).chain(earlier.tiles((PART, size)))
        });
        queries.zip(keys.zip(values)).map(move |tiles| (sequence.clone(), tiles))
    });
    tiles.filter_map(move |(sequence, (query_grads, (key_grad, value_grad)))| {
        let bias_sums = bias_sums.next().unwrap_or_default();
        let [queries, keys] = [&query_grads, &key_grad].map(|it| within(&it.rows(), &sequence));
        let is_due = round * PART < sequence.len()
            && !Sight::new(op, sequence.len()).keys(&queries, &keys).is_empty();
        is_due.then_some(Task { sequence, query_grads, key_grad, value_grad, bias_sums, store })
    })
}
