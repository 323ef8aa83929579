//! The backward pass between some queries and some keys of one sequence, for all the heads that
//! share those keys.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use coord_compute::ops::Store;

use super::head::{Head, Shared, runs, within};
use crate::mask::PanelMask;
use crate::math::exp2;
use crate::matmul::pack::{self, Strips};
use crate::matmul::packed::{self, Strided};
use crate::matmul::{MOST_COLUMNS, TILE_ROWS, tile_columns};
use crate::matrix::{Matrix, MatrixMut, even_size};
use crate::reduce::dot;
use crate::scratch::Layout;
use crate::simd::{LINE, Simd};

/// The most queries, and the most keys, in a task.
pub const PART: usize = 512;
/// The most queries, and the most keys, whose scores are held at once.
const QUERIES: usize = 128;
const KEYS: usize = 22 * TILE_ROWS;
/// Of the rows of scores: an odd number of cache lines, so that a panel spreads over the cache.
const STRIDE: usize = QUERIES + LINE;

/// What the backward pass is given, for all heads and rows.
#[derive(Clone, Copy)]
pub struct Saved<'a> {
    pub totals: Matrix<'a>,
    pub output: Matrix<'a>,
    pub output_grad: Matrix<'a>,
}

pub struct Task<'a> {
    pub sequence: Range<usize>,
    /// Of a group of heads.
    pub query_grads: MatrixMut<'a>,
    pub key_grad: MatrixMut<'a>,
    pub value_grad: MatrixMut<'a>,
    /// `[heads of the group, buckets]`
    pub bias_sums: &'a mut [f32],
    pub store: Store,
}

pub fn layout(head_size: usize) -> Layout<6> {
    let part = (PART + TILE_ROWS) * (head_size + MOST_COLUMNS);
    let rows = PART * head_size;
    Layout([rows, rows, PART * (head_size + TILE_ROWS), part, part, block_layout(head_size).len()])
}

fn block_layout(head_size: usize) -> Layout<7> {
    let block = STRIDE * (head_size + MOST_COLUMNS);
    let scores = (KEYS + TILE_ROWS) * STRIDE;
    Layout([block, block, block, block, block, scores, scores])
}

/// A task's keys and values, packed, and the sums of their gradients, in panels.
struct Keys<'a> {
    range: Range<usize>,
    rows: Matrix<'a>,
    transposed: Strips<'a>,
    values: Matrix<'a>,
    grad: &'a mut [f32],
    value_grad: &'a mut [f32],
}

#[inline(always)]
pub fn backward<S: Simd>(
    simd: S,
    shared: Shared<'_>,
    saved: Saved<'_>,
    mut task: Task<'_>,
    scratch: &mut [f32],
) {
    let size = shared.op.head_size;
    let heads = task.query_grads.columns().start / size..task.query_grads.columns().end / size;
    let first = Head::new(simd, shared, &task.sequence, heads.start);
    let all_queries = within(&task.query_grads.rows(), &task.sequence);
    let all_keys = within(&task.key_grad.rows(), &task.sequence);
    let queries = first.sight.queries(&all_queries, &all_keys);
    let range = first.sight.keys(&all_queries, &all_keys);

    let [key_rows, value_rows, strips, grad, value_grad, scratch] = layout(size).split(scratch);
    let height = range.len().next_multiple_of(TILE_ROWS);
    let len = height * size.next_multiple_of(tile_columns::<S>());
    let rows = pack::rows(simd, first.keys.slice_rows(range.clone()), key_rows);
    let mut keys = Keys {
        rows,
        transposed: pack::left(simd, rows.transposed(), strips),
        values: pack::rows(simd, first.values.slice_rows(range.clone()), value_rows),
        grad: &mut grad[..len],
        value_grad: &mut value_grad[..len],
        range,
    };
    keys.grad.fill(0.0);
    keys.value_grad.fill(0.0);

    let buckets = task.bias_sums.len() / heads.len();
    task.query_grads.take_rows(queries.start - all_queries.start);
    let query_grads = task.query_grads.take_rows(queries.len()).column_blocks(size);
    for (member, query_grad) in query_grads.enumerate() {
        let head = Head::new(simd, shared, &task.sequence, heads.start + member);
        let bias_sums = &mut task.bias_sums[member * buckets..];
        for query_grad in query_grad.row_blocks(even_size(queries.len(), QUERIES, LINE)) {
            block(head, saved, &mut keys, (query_grad, task.store), bias_sums, scratch);
        }
    }
    for (sums, factor, mut grad) in
        [(keys.grad, first.scale(), task.key_grad), (keys.value_grad, 1.0, task.value_grad)]
    {
        grad.take_rows(keys.range.start - all_keys.start);
        pack::unpack(simd, sums, height, factor, grad.take_rows(keys.range.len()), task.store);
    }
}

/// All that one block of one head's queries adds to the gradients.
#[inline(always)]
fn block<S: Simd>(
    head: Head<'_, S>,
    saved: Saved<'_>,
    keys: &mut Keys<'_>,
    (query_grad, store): (MatrixMut<'_>, Store),
    bias_sums: &mut [f32],
    scratch: &mut [f32],
) {
    let simd = head.simd;
    let width = tile_columns::<S>();
    let size = head.size();
    let rows = query_grad.rows();
    let queries = rows.start - head.start..rows.end - head.start;
    let [panels, query_rows, grad_panels, grad_rows, sums, probabilities, score_grads] =
        block_layout(size).split(scratch);
    let [output, output_grad] = [saved.output, saved.output_grad]
        .map(|all| all.slice_rows(rows.clone()).slice_columns(query_grad.columns()));
    let query_panels = pack::right(simd, head.queries.slice_rows(queries.clone()), query_rows);
    let panels = head.pack_queries(&queries, panels);
    let grad_rows = pack::right(simd, output_grad, grad_rows);
    let grad_panels = pack::right(simd, output_grad.transposed(), grad_panels);
    let mut totals = [0.0; STRIDE];
    let mut mean_grads = [0.0; STRIDE];
    for (query, total) in saved.totals.row(head.index)[rows].iter().enumerate() {
        simd.prefetch_after(output.row(query), 8 * output.row_stride);
        totals[query] = total * LOG2_E;
        mean_grads[query] = dot(simd, output.row(query), output_grad.row(query));
    }
    let sums_len = size.next_multiple_of(TILE_ROWS) * width;
    sums[..queries.len().div_ceil(width) * sums_len].fill(0.0);

    let seen = whole_strips(head.sight.keys(&queries, &keys.range), &keys.range);
    for block in runs(&seen, even_size(seen.len(), KEYS, TILE_ROWS)) {
        for (index, panel) in runs(&queries, width).enumerate() {
            let seen = head.sight.keys(&panel, &block);
            if seen.is_empty() {
                continue;
            }
            let seen = whole_strips(seen, &block);
            let packed = within(&seen, &keys.range);
            let corner = (seen.start - block.start) * STRIDE + index * width;
            let mut scores = Strided { data: &mut probabilities[corner..], stride: STRIDE };
            let mut grads = Strided { data: &mut score_grads[corner..], stride: STRIDE };
            let own = index * size * width..(index + 1) * size * width;
            let key_rows = keys.rows.slice_rows(packed.clone());
            head.score((&panel, &panels[own.clone()]), (&seen, key_rows), scores.reborrow());
            let output_grad = Strided { data: &grad_panels[own], stride: width };
            let values = keys.values.slice_rows(packed.clone());
            packed::multiply(simd, values, output_grad, grads.reborrow(), Store::Overwrite);
            let lanes = [&totals[index * width..], &mean_grads[index * width..]];
            let mask = head.mask(&panel);
            through_softmax(simd, lanes, mask.as_ref(), &seen, scores, grads.reborrow());
            if let Some(bias) = head.shared.bias {
                for (key, row) in seen.clone().zip(grads.rows()) {
                    bias.collect(panel.start, key, &row[..panel.len()], bias_sums);
                }
            }
            let grads = Strided { data: &*grads.data, stride: STRIDE };
            packed::add_product(
                simd,
                keys.transposed,
                packed,
                grads,
                &mut sums[index * sums_len..],
            );
        }
        let place = (&queries, &block, &keys.range);
        add_to_keys(head, place, probabilities, grad_rows, keys.value_grad);
        add_to_keys(head, place, score_grads, query_panels, keys.grad);
    }
    for (sums, query_grad) in sums.chunks(sums_len).zip(query_grad.row_blocks(width)) {
        let sums = &sums[..size * width];
        pack::unpack_transposed(simd, sums, query_rows, head.scale(), query_grad, store);
    }
}

/// Widens `keys` to the strips, counted from the start of `whole`, that they touch. A strip is
/// multiplied with every query that sees any of it, so all of its scores must have been computed.
#[inline(always)]
fn whole_strips(keys: Range<usize>, whole: &Range<usize>) -> Range<usize> {
    let own = within(&keys, whole);
    keys.start - own.start % TILE_ROWS
        ..whole.end.min(whole.start + own.end.next_multiple_of(TILE_ROWS))
}

/// The total of huge scores may be rounded to far below the largest, which must not overflow.
#[inline(always)]
fn probability(simd: impl Simd, score: f32, total: f32) -> f32 {
    let exponent = score - total;
    exp2(simd, if exponent > 0.0 { 0.0 } else { exponent })
}

/// Turns `scores` into probabilities after dropout, and their `grads` into those of the scores.
#[inline(always)]
fn through_softmax<S: Simd>(
    simd: S,
    [totals, mean_grads]: [&[f32]; 2],
    mask: Option<&PanelMask>,
    keys: &Range<usize>,
    mut scores: Strided<&mut [f32]>,
    mut grads: Strided<&mut [f32]>,
) {
    let width = tile_columns::<S>();
    let totals = &totals[..width];
    let mean_grads = &mean_grads[..width];
    let rows = keys.clone().zip(scores.rows().zip(grads.rows()));
    if let Some(mask) = mask {
        for (key, (scores, grads)) in rows {
            for lane in 0..width {
                let share = probability(simd, scores[lane], totals[lane]);
                let factor = mask.factor(lane, key);
                grads[lane] = share * simd.fma(grads[lane], factor, -mean_grads[lane]);
                scores[lane] = share * factor;
            }
        }
    } else {
        for (_, (scores, grads)) in rows {
            for lane in 0..width {
                scores[lane] = probability(simd, scores[lane], totals[lane]);
                grads[lane] = scores[lane] * (grads[lane] - mean_grads[lane]);
            }
        }
    }
}

/// Adds `scores · panels` to the rows of `sums`, which is for `all_keys`, that belong to `block`.
#[inline(always)]
fn add_to_keys<S: Simd>(
    head: Head<'_, S>,
    (queries, block, all_keys): (&Range<usize>, &Range<usize>, &Range<usize>),
    scores: &[f32],
    panels: &[f32],
    sums: &mut [f32],
) {
    let width = tile_columns::<S>();
    let sums_len = all_keys.len().next_multiple_of(TILE_ROWS) * width;
    let panels_len = queries.len() * width;
    for index in 0..head.size().div_ceil(width) {
        for strip in runs(block, TILE_ROWS) {
            let terms = within(&head.sight.queries(queries, &strip), queries);
            let left = Matrix::new(scores, STRIDE).slice_rows(within(&strip, block));
            let panel = &panels[index * panels_len + terms.start * width..];
            let sums = &mut sums[index * sums_len + (strip.start - all_keys.start) * width..];
            packed::multiply_strip(
                head.simd,
                left.slice_columns(terms),
                Strided { data: panel, stride: width },
                Strided { data: sums, stride: width },
                Store::Add,
            );
        }
    }
}
