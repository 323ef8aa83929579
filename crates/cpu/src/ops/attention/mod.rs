//! Attention. A task is one head of one sequence, whose scores never leave the cache.

mod prepare;

use std::ops::Range;

use coord_compute::ops::Store::{Add, Overwrite};
use coord_compute::ops::{Attention, AttentionBackward, PositionBias};

use super::*;
use crate::Workspace;
use crate::mask::{Masks, read_origins};
use crate::math::exp;
use crate::matmul::Product;
use crate::matrix::{Matrix, MatrixMut, even_size};
use crate::position_bias::{Bias, Biases};
use crate::reduce::{dot, max, sum};
use crate::simd::LINE;

/// The most queries whose scores are held at once.
const QUERIES: usize = 132;

/// An odd number of cache lines, so that a column of scores spreads over the whole cache.
fn stride(keys: usize) -> usize {
    (keys.div_ceil(LINE) | 1) * LINE
}

/// What each thread reserves.
pub fn scores_len(sequence_length: usize) -> usize {
    2 * QUERIES * stride(sequence_length)
}

fn view(scores: &[f32], keys: usize) -> Matrix<'_> {
    Matrix::new(scores, stride(keys)).slice_columns(0..keys)
}

fn view_mut(scores: &mut [f32], keys: usize) -> MatrixMut<'_> {
    MatrixMut::new(scores, stride(keys)).take_columns(keys)
}

fn require_scratch(threads: &mut Threads, op: Attention<'_>) -> Result<()> {
    let len = scores_len(op.sequences.lengths().max().unwrap_or(0));
    threads.workspaces().try_for_each(|workspace| workspace.scores.require("attention", len))
}

/// Cuts `[rows, heads · head_size]` into one tile for each head of each sequence.
fn tiles<'a>(op: Attention<'a>, mut matrix: MatrixMut<'a>) -> impl Iterator<Item = MatrixMut<'a>> {
    op.sequences
        .lengths()
        .flat_map(move |length| matrix.take_rows(length).column_blocks(op.head_size))
}

/// What all heads share.
#[derive(Clone, Copy)]
struct Shared<'a> {
    qkv: Matrix<'a>,
    masks: &'a Masks<'a>,
    op: Attention<'a>,
    bias: Option<Bias<'a>>,
}

/// One head of one sequence.
struct Head<'a, S> {
    simd: S,
    index: usize,
    rows: Range<usize>,
    queries: Matrix<'a>,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    shared: Shared<'a>,
    scale: f32,
}

impl<'a, S: Simd> Head<'a, S> {
    /// The head that `tile` of the output, or of the queries' gradient, belongs to.
    fn new(simd: S, shared: Shared<'a>, tile: &MatrixMut<'_>) -> Self {
        let qkv = shared.qkv;
        let rows = tile.rows();
        let columns = tile.columns();
        let op = shared.op;
        let index = columns.start / columns.len();
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let head = if part == 0 {
                index
            } else {
                op.heads + (part - 1) * op.key_value_heads + index / (op.heads / op.key_value_heads)
            };
            qkv.slice_rows(rows.clone())
                .slice_columns(head * op.head_size..(head + 1) * op.head_size)
        });
        let scale = 1.0 / (columns.len() as f32).sqrt();
        Self { simd, index, rows, queries, keys, values, shared, scale }
    }

    fn block_height(&self) -> usize {
        even_size(self.rows.len(), QUERIES, 6)
    }

    /// The keys and values that some query of `block` attends to.
    fn visible(&self, block: &Range<usize>) -> [Matrix<'a>; 2] {
        let count = self.shared.op.visible(block.end - 1, self.rows.len()).end;
        [self.keys, self.values].map(|all| all.slice_rows(0..count))
    }

    /// Biases a query's products with `keys` keys, and hides the keys that it may not see. The
    /// row runs on to a whole number of vectors, which is quicker than a scalar tail.
    #[inline(always)]
    fn prepare<'b>(&self, query: usize, keys: usize, row: &'b mut [f32]) -> &'b mut [f32] {
        let seen = self.shared.op.visible(query, self.rows.len());
        let row = &mut row[..keys.next_multiple_of(LINE)];
        row[seen.end..].fill(f32::NEG_INFINITY);
        row[..seen.start].fill(f32::NEG_INFINITY);
        if let Some(bias) = self.shared.bias {
            bias.apply(self.index, query, 1.0 / self.scale, &mut row[..seen.end]);
        }
        row
    }

    fn forward(&self, workspace: &mut Workspace, mut output: MatrixMut<'_>, totals: &mut [f32]) {
        let simd = self.simd;
        let panels = &mut workspace.panels;
        for output in output.reborrow().row_blocks(self.block_height()) {
            let block = output.rows();
            let [keys, values] = self.visible(&block);
            let scores = &mut workspace.scores.get()[..block.len() * stride(keys.rows)];
            Product::new(self.queries.slice_rows(block.clone()), keys.transposed(), Overwrite)
                .compute(simd, panels, view_mut(scores, keys.rows));
            self.softmax(block.start, keys.rows, scores, &mut totals[block]);
            Product::new(view(scores, keys.rows), values, Overwrite).compute(simd, panels, output);
        }
    }

    /// Turns the products of the queries from `first` on into probabilities after dropout.
    fn softmax(&self, first: usize, keys: usize, scores: &mut [f32], totals: &mut [f32]) {
        let Self { simd, scale, .. } = *self;
        simd.vectorize(
            #[inline(always)]
            move || {
                for (query, row) in scores.chunks_exact_mut(stride(keys)).enumerate() {
                    let row = self.prepare(first + query, keys, row);
                    let largest = max(simd, row);
                    for score in &mut *row {
                        *score = exp(simd, (*score - largest) * scale);
                    }
                    let total = sum(simd, row);
                    let mask = self.shared.masks.row(self.rows.start + first + query, self.index);
                    mask.apply(row, 1.0 / total);
                    totals[query] = largest * scale + libm::logf(total);
                }
            },
        );
    }

    fn backward(
        &self,
        workspace: &mut Workspace,
        saved: Saved<'_>,
        grads: [MatrixMut<'_>; 3],
        bias_sums: &mut [f32],
    ) {
        let simd = self.simd;
        let panels = &mut workspace.panels;
        let [mut query_grad, mut key_grad, mut value_grad] = grads;
        for query_grad in query_grad.reborrow().row_blocks(self.block_height()) {
            let block = query_grad.rows();
            let [keys, values] = self.visible(&block);
            let count = keys.rows;
            let len = block.len() * stride(count);
            let (scores, score_grads) = workspace.scores.get()[..2 * len].split_at_mut(len);
            let queries = self.queries.slice_rows(block.clone());
            let output_grad = saved.output_grad.slice_rows(block.clone());
            let mut multiply = |left: Matrix<'_>, right: Matrix<'_>, store, to: MatrixMut<'_>| {
                Product::new(left, right, store).compute(simd, panels, to);
            };
            multiply(queries, keys.transposed(), Overwrite, view_mut(scores, count));
            multiply(output_grad, values.transposed(), Overwrite, view_mut(score_grads, count));
            self.softmax_backward(block.clone(), count, saved, scores, score_grads);
            let probabilities = view(scores, count);
            let score_grads = view(score_grads, count);
            if let Some(bias) = self.shared.bias {
                for (row, query) in block.clone().enumerate() {
                    bias.collect(query, 1.0 / self.scale, score_grads.row(row), bias_sums);
                }
            }
            let store = Add;
            let value_grad = value_grad.reborrow().take_rows(count);
            let key_grad = key_grad.reborrow().take_rows(count);
            multiply(probabilities.transposed(), output_grad, store, value_grad);
            multiply(score_grads.transposed(), queries, store, key_grad);
            multiply(score_grads, keys, Overwrite, query_grad);
        }
    }

    /// Turns `scores` into probabilities after dropout, and their `grads` into those of the scores.
    fn softmax_backward(
        &self,
        block: Range<usize>,
        keys: usize,
        saved: Saved<'_>,
        scores: &mut [f32],
        grads: &mut [f32],
    ) {
        let Self { simd, scale, .. } = *self;
        let rows = scores.chunks_exact_mut(stride(keys)).zip(grads.chunks_exact_mut(stride(keys)));
        simd.vectorize(
            #[inline(always)]
            move || {
                for (query, (scores, grads)) in block.zip(rows) {
                    simd.prefetch_after(saved.output.row(query), 4 * saved.output.row_stride);
                    let mean_grad =
                        dot(simd, saved.output.row(query), saved.output_grad.row(query));
                    let mask = self.shared.masks.row(self.rows.start + query, self.index);
                    let total = saved.totals[query];
                    // What this computes past the last key is never read.
                    let scores = self.prepare(query, keys, scores);
                    for (key, (score, grad)) in scores.iter_mut().zip(grads).enumerate() {
                        let probability = exp(simd, simd.fma(*score, scale, -total));
                        let factor = mask.factor(key);
                        *grad = probability * scale * simd.fma(*grad, factor, -mean_grad);
                        *score = probability * factor;
                    }
                }
            },
        );
    }
}

/// One head's part of what the backward pass is given.
#[derive(Clone, Copy)]
struct Saved<'a> {
    totals: &'a [f32],
    output: Matrix<'a>,
    output_grad: Matrix<'a>,
}

impl Kernel for Attention<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let rows = self.sequences.rows();
        let width = self.heads * self.head_size;
        if rows == 0 {
            return Ok(());
        }
        require_scratch(threads, self)?;
        prepare::forward(simd, threads, self)?;
        let qkv = self.qkv.host_read()?;
        let origins = read_origins(self.dropout)?;
        let qkv = Matrix::new(&qkv, self.qkv_width());
        let masks = Masks::new(self.dropout, origins.as_deref());
        let biases = Biases::of(self)?;
        let bias = biases.as_ref().map(Biases::borrow);
        let shared = Shared { qkv, masks: &masks, op: self, bias };
        let mut output = self.output.host_write()?;
        let mut totals = self.log_sum_exp.host_write()?;
        let mut totals = MatrixMut::new(&mut totals, rows);
        let totals =
            self.sequences.lengths().flat_map(|length| totals.take_columns(length).row_blocks(1));
        let tasks = tiles(self, MatrixMut::new(&mut output, width)).zip(totals);
        threads.for_each(tasks, |workspace, (output, mut totals)| {
            Head::new(simd, shared, &output).forward(workspace, output, totals.row(0));
        });
        Ok(())
    }
}

impl Kernel for AttentionBackward<'_> {
    fn scratch_len(limits: &Limits) -> usize {
        // Each head of each sequence sums the bias's gradients apart, so that their order is fixed.
        let buckets = if limits.position_bias { PositionBias::MAX_BUCKETS } else { 0 };
        (limits.sequences * limits.heads * buckets).max(prepare::scratch_len(limits.head_size))
    }

    fn run(self, simd: impl Simd, threads: &mut Threads, scratch: &mut Scratch) -> Result<()> {
        let forward = self.forward;
        let rows = forward.sequences.rows();
        let width = forward.heads * forward.head_size;
        if rows == 0 {
            return Ok(());
        }
        require_scratch(threads, forward)?;
        let qkv = forward.qkv.host_read()?;
        let origins = read_origins(forward.dropout)?;
        let qkv = Matrix::new(&qkv, forward.qkv_width());
        let masks = Masks::new(forward.dropout, origins.as_deref());
        let biases = Biases::of(forward)?;
        let bias = biases.as_ref().map(Biases::borrow);
        let shared = Shared { qkv, masks: &masks, op: forward, bias };
        let buckets = bias.map_or(0, Bias::bucket_count);
        let sums_len = forward.sequences.lengths().count() * forward.heads * buckets;
        scratch.require("attention_backward", sums_len)?;
        let bias_sums = &mut scratch.get()[..sums_len];
        bias_sums.fill(0.0);
        let output = &*forward.output.host_read()?;
        let output_grad = &*self.output_grad.host_read()?;
        let totals = &*forward.log_sum_exp.host_read::<f32>()?;
        let mut qkv_grad = self.qkv_grad.host_write()?;
        let mut grads = MatrixMut::new(&mut qkv_grad, forward.qkv_width());
        let group = forward.heads / forward.key_value_heads;
        let queries = tiles(
            Attention { head_size: group * forward.head_size, ..forward },
            grads.take_columns(width),
        );
        let [keys, values] = [(); 2].map(|()| tiles(forward, grads.take_columns(width / group)));
        let mut sums = bias_sums.chunks_mut((group * buckets).max(1));
        let tasks =
            queries.zip(keys).zip(values).map(|task| (task, sums.next().unwrap_or_default()));
        threads.for_each(tasks, |workspace, (((queries, mut key), mut value), sums)| {
            for row in 0..key.rows().len() {
                key.row(row).fill(0.0);
                value.row(row).fill(0.0);
            }
            for (index, query) in queries.column_blocks(forward.head_size).enumerate() {
                let head = Head::new(simd, shared, &query);
                let [output, output_grad] = [output, output_grad].map(|all| {
                    Matrix::new(all, width).slice_rows(query.rows()).slice_columns(query.columns())
                });
                let totals = &totals[head.index * rows..][query.rows()];
                let saved = Saved { totals, output, output_grad };
                head.backward(
                    workspace,
                    saved,
                    [query, key.reborrow(), value.reborrow()],
                    &mut sums[index * buckets..],
                );
            }
        });
        drop(qkv_grad);
        if let Some((bias, grad)) = bias.zip(self.position_bias_grad) {
            bias.add_sums(bias_sums, grad)?;
        }
        prepare::backward(simd, threads, scratch, self)
    }
}
