//! The forward pass of some queries of one head. Each block of keys is packed once for all of them,
//! and their softmax is carried from block to block, so nothing that is held grows with the length.

use std::f32::consts::LN_2;
use std::ops::Range;

use coord_compute::ops::Store;

use super::head::{Head, runs, within};
use crate::mask::PanelMask;
use crate::math::exp2;
use crate::matmul::packed::{self, Strided};
use crate::matmul::{MOST_COLUMNS, TILE_ROWS, pack, tile_columns};
use crate::matrix::{MatrixMut, even_size};
use crate::scratch::Layout;
use crate::simd::Simd;

/// The most queries in a task.
pub const QUERIES: usize = 512;
/// The most keys in a block. Their scores with one panel stay in the first-level cache.
const KEYS: usize = 264;

pub fn layout(head_size: usize) -> Layout<7> {
    let queries = QUERIES + MOST_COLUMNS;
    let size = head_size + TILE_ROWS;
    Layout([
        queries * head_size,
        queries * size,
        2 * queries,
        KEYS * head_size,
        KEYS * size,
        (KEYS + TILE_ROWS) * MOST_COLUMNS,
        MOST_COLUMNS * (head_size + MOST_COLUMNS),
    ])
}

/// `output` and `totals` are those of `queries` alone.
#[inline(always)]
pub fn forward<S: Simd>(
    head: Head<'_, S>,
    queries: Range<usize>,
    scratch: &mut [f32],
    output: MatrixMut<'_>,
    totals: &mut [f32],
) {
    let simd = head.simd;
    let width = tile_columns::<S>();
    let size = head.size();
    let [panels, sums, softmaxes, key_rows, value_strips, scores, spare] =
        layout(size).split(scratch);
    let panels = head.pack_queries(&queries, panels);
    let count = queries.len().div_ceil(width);
    let sums_len = size.next_multiple_of(TILE_ROWS) * width;
    sums[..count * sums_len].fill(0.0);
    for softmax in softmaxes.chunks_exact_mut(2 * width).take(count) {
        // It is finite, so that a block in which a query sees no key makes no NaN.
        softmax[..width].fill(f32::MIN);
        softmax[width..].fill(0.0);
    }

    let seen = head.sight.keys(&queries, &head.sight.all());
    for block in runs(&seen, even_size(seen.len(), KEYS, TILE_ROWS)) {
        let key_rows = pack::rows(simd, head.keys.slice_rows(block.clone()), key_rows);
        let values = head.values.slice_rows(block.clone()).transposed();
        let values = pack::left(simd, values, value_strips);
        for (index, queries) in runs(&queries, width).enumerate() {
            let keys = head.sight.keys(&queries, &block);
            if keys.is_empty() {
                continue;
            }
            let panel = &panels[index * size * width..][..size * width];
            let key_rows = key_rows.slice_rows(within(&keys, &block));
            let to = Strided { data: &mut *scores, stride: width };
            head.score((&queries, panel), (&keys, key_rows), to);
            let scores = &mut scores[..keys.len() * width];
            let sums = &mut sums[index * sums_len..][..sums_len];
            extend_softmax(simd, scores, &mut softmaxes[index * 2 * width..], sums);
            if let Some(mask) = head.mask(&queries) {
                drop_out::<S>(&mask, keys.start, scores);
            }
            let probabilities = Strided { data: &*scores, stride: width };
            packed::add_product(simd, values, within(&keys, &block), probabilities, sums);
        }
    }

    let blocks = output.row_blocks(width).zip(totals.chunks_mut(width));
    for (index, (output, totals)) in blocks.enumerate() {
        let (largest, total) = softmaxes[index * 2 * width..][..2 * width].split_at_mut(width);
        for (lane, log_sum_exp) in totals.iter_mut().enumerate() {
            *log_sum_exp = simd.fma(largest[lane], LN_2, libm::logf(total[lane]));
            total[lane] = 1.0 / total[lane];
        }
        let sums = &mut sums[index * sums_len..][..size * width];
        scale_lanes(simd, sums, total);
        pack::unpack_transposed(simd, sums, spare, 1.0, output, Store::Overwrite);
    }
}

/// Turns `scores` into their exponentials, relative to the largest so far. `softmax` holds that of
/// each query, and then their totals. Those totals, and the `sums` of values, are rescaled to it.
#[inline(always)]
fn extend_softmax<S: Simd>(simd: S, scores: &mut [f32], softmax: &mut [f32], sums: &mut [f32]) {
    let width = tile_columns::<S>();
    let (earlier, totals) = softmax[..2 * width].split_at_mut(width);
    let mut largest = [0.0; MOST_COLUMNS];
    let mut vectors = [simd.splat(0.0); packed::MOST_VECTORS];
    for (index, vector) in vectors[..S::TILE_VECTORS].iter_mut().enumerate() {
        *vector = simd.load(&earlier[index * S::LANES..]);
    }
    for row in scores.chunks_exact(width) {
        for (index, vector) in vectors[..S::TILE_VECTORS].iter_mut().enumerate() {
            *vector = simd.max(*vector, simd.load(&row[index * S::LANES..]));
        }
    }
    for (index, vector) in vectors[..S::TILE_VECTORS].iter_mut().enumerate() {
        simd.store(*vector, &mut largest[index * S::LANES..]);
    }
    let mut added = [0.0; MOST_COLUMNS];
    for row in scores.chunks_exact_mut(width) {
        for lane in 0..width {
            row[lane] = exp2(simd, row[lane] - largest[lane]);
            added[lane] += row[lane];
        }
    }
    let mut factors = [0.0; MOST_COLUMNS];
    for lane in 0..width {
        factors[lane] = exp2(simd, earlier[lane] - largest[lane]);
        totals[lane] = simd.fma(totals[lane], factors[lane], added[lane]);
        earlier[lane] = largest[lane];
    }
    scale_lanes(simd, sums, &factors);
}

#[inline(always)]
fn scale_lanes<S: Simd>(simd: S, rows: &mut [f32], factors: &[f32]) {
    let width = tile_columns::<S>();
    for row in rows.chunks_exact_mut(width) {
        for (run, factors) in row.chunks_exact_mut(S::LANES).zip(factors[..width].chunks(S::LANES))
        {
            simd.store(simd.mul_add(simd.load(run), simd.load(factors), simd.splat(0.0)), run);
        }
    }
}

#[inline(always)]
fn drop_out<S: Simd>(mask: &PanelMask, first_key: usize, probabilities: &mut [f32]) {
    let width = tile_columns::<S>();
    for (key, row) in (first_key..).zip(probabilities.chunks_exact_mut(width)) {
        for (lane, probability) in row.iter_mut().enumerate() {
            *probability *= mask.factor(lane, key);
        }
    }
}
