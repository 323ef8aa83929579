//! One head of one sequence, and the scores that both passes compute of it.
//!
//! Scores are held transposed. A *panel* of queries is as wide as a tile of a product, and each
//! key has one row of scores against it. So a softmax needs no sums across a vector, and its result
//! is already packed for the next product. Queries and keys count from their sequence's start.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use coord_compute::ops::{Attention, Store};

use crate::mask::{Masks, PanelMask};
use crate::matmul::packed::{self, Strided};
use crate::matmul::{pack, tile_columns};
use crate::matrix::Matrix;
use crate::position_bias::Bias;
use crate::simd::Simd;

/// What all heads share.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub op: Attention<'a>,
    pub qkv: Matrix<'a>,
    pub masks: &'a Masks<'a>,
    pub bias: Option<Bias<'a>>,
}

/// Which queries and keys of a sequence meet.
#[derive(Clone, Copy)]
pub struct Sight {
    length: usize,
    behind: usize,
    ahead: usize,
}

impl Sight {
    pub fn new(op: Attention<'_>, length: usize) -> Self {
        let behind = op.window.map_or(length, |window| length.min(window - 1));
        Self { length, behind, ahead: if op.causal { 0 } else { behind } }
    }

    pub fn all(self) -> Range<usize> {
        0..self.length
    }

    /// Those of `keys` that some of `queries` sees.
    #[inline(always)]
    pub fn keys(self, queries: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        keys.start.max(queries.start.saturating_sub(self.behind))
            ..keys.end.min(queries.end + self.ahead)
    }

    /// Those of `queries` that see some of `keys`.
    #[inline(always)]
    pub fn queries(self, queries: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        Self { behind: self.ahead, ahead: self.behind, ..self }.keys(keys, queries)
    }
}

#[derive(Clone, Copy)]
pub struct Head<'a, S> {
    pub simd: S,
    pub index: usize,
    /// The row at which the sequence starts.
    pub start: usize,
    pub sight: Sight,
    pub queries: Matrix<'a>,
    pub keys: Matrix<'a>,
    pub values: Matrix<'a>,
    pub shared: Shared<'a>,
}

impl<'a, S: Simd> Head<'a, S> {
    pub fn new(simd: S, shared: Shared<'a>, sequence: &Range<usize>, index: usize) -> Self {
        let Attention { heads, key_value_heads, head_size, .. } = shared.op;
        let key_head = heads + index / (heads / key_value_heads);
        let [queries, keys, values] = [index, key_head, key_head + key_value_heads].map(|head| {
            let columns = head * head_size..(head + 1) * head_size;
            shared.qkv.slice_rows(sequence.clone()).slice_columns(columns)
        });
        let sight = Sight::new(shared.op, sequence.len());
        Self { simd, index, start: sequence.start, sight, queries, keys, values, shared }
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.queries.columns
    }

    #[inline(always)]
    pub fn scale(&self) -> f32 {
        1.0 / (self.size() as f32).sqrt()
    }

    /// Into panels, scaled so that their scores are powers of two, which are quicker than of `e`.
    #[inline(always)]
    pub fn pack_queries<'b>(&self, queries: &Range<usize>, panels: &'b mut [f32]) -> &'b [f32] {
        let source = self.queries.slice_rows(queries.clone()).transposed();
        let len = pack::right(self.simd, source, panels).len();
        let factor = self.scale() * LOG2_E;
        for value in &mut panels[..len] {
            *value *= factor;
        }
        &panels[..len]
    }

    #[inline(always)]
    pub fn mask(&self, queries: &Range<usize>) -> Option<PanelMask> {
        self.shared.masks.panel(self.start + queries.start..self.start + queries.end, self.index)
    }

    /// The biased scores of a `panel` of `queries` with `key_rows`, which are those of `keys`. A
    /// key that a query does not see gets −∞.
    #[inline(always)]
    pub fn score(
        &self,
        (queries, panel): (&Range<usize>, &[f32]),
        (keys, key_rows): (&Range<usize>, Matrix<'_>),
        mut scores: Strided<&mut [f32]>,
    ) {
        let width = tile_columns::<S>();
        let panel = Strided { data: panel, stride: width };
        packed::multiply(self.simd, key_rows, panel, scores.reborrow(), Store::Overwrite);
        if let Some(bias) = self.shared.bias {
            for (key, row) in keys.clone().zip(scores.rows()) {
                bias.apply(self.index, queries.start, key, LOG2_E, &mut row[..queries.len()]);
            }
        }
        let seen_by_first = self.sight.keys(&(queries.start..queries.start + 1), keys);
        let seen_by_last = self.sight.keys(&(queries.end - 1..queries.end), keys);
        let before = keys.start..seen_by_last.start.min(keys.end);
        for key in before.clone().chain(seen_by_first.end.max(before.end)..keys.end) {
            let seeing = self.sight.queries(queries, &(key..key + 1));
            let [first, end] = [seeing.start, seeing.end].map(|query| query as u32);
            let row = &mut scores.data[(key - keys.start) * scores.stride..][..width];
            for (lane, score) in row.iter_mut().enumerate() {
                let query = queries.start as u32 + lane as u32;
                *score = if (query >= first) & (query < end) { *score } else { f32::NEG_INFINITY };
            }
        }
    }
}

/// `range` in runs of `size`, of which the last may be shorter.
#[inline(always)]
pub fn runs(range: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = range.end;
    range.clone().step_by(size).map(move |start| start..end.min(start + size))
}

/// `range`, counted from the start of `whole`.
#[inline(always)]
pub fn within(range: &Range<usize>, whole: &Range<usize>) -> Range<usize> {
    range.start - whole.start..range.end - whole.start
}
