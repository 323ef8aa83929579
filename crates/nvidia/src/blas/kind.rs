//! What cuBLASLt is told of a product before it chooses an algorithm. Read column-major, as cuBLASLt
//! reads it, memory holds each matrix's transpose, so it computes outputᵀ = rightᵀ · leftᵀ.

use coord_job::Precision;
use xxhash_rust::xxh3::xxh3_64;

use super::faults::Extent;
use super::matrix::Batch;
use super::{Matrix, Product};
use crate::Span;

/// No load is wider. A finer distinction would keep a job from the algorithms that were timed and
/// checked on other buffers.
pub(super) const WIDEST_ALIGNMENT: u32 = 16;

fn alignment(span: Span) -> u32 {
    span.alignment().min(WIDEST_ALIGNMENT)
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Layout {
    pub format: Precision,
    pub stored: [usize; 2],
    pub stride: usize,
    pub transposed: bool,
    pub batch: Batch,
    /// cuBLASLt assumes 256 bytes unless told, and a slice may start at any element.
    pub alignment: u32,
}

impl Layout {
    pub fn of(matrix: Matrix) -> Self {
        let Matrix { span, stored, stride, transposed, batch } = matrix;
        Self {
            format: span.format(),
            stored,
            stride,
            transposed,
            batch,
            alignment: alignment(span),
        }
    }
}

/// The products that share a plan. They differ only in the stored rows of `left`, which count
/// tokens and so change with every batch. Here those are rounded up to eight sizes an octave, so
/// the algorithm never depends on what was multiplied before.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Kind {
    /// cuBLASLt's A, B, and C, which is also D.
    pub layouts: [Layout; 3],
    /// The alignments of the bias and of GELU's argument, or 0 for one that it lacks.
    epilogue: [u32; 2],
    pub is_tunable: bool,
}

pub(super) fn matrices(product: &Product) -> [Matrix; 3] {
    [product.right, product.left, product.output]
}

impl Kind {
    pub fn of(product: &Product) -> Self {
        let spans = product.epilogue.map_or([None; 2], |it| [it.bias(), it.argument()]);
        let layouts = matrices(product).map(Layout::of);
        // The check of a job's layers has no gaps between rows, so it would not see the choice.
        let is_checked = layouts.iter().all(|it| it.stride == it.stored[1] && it.batch.count == 1);
        let kind = Self {
            layouts,
            epilogue: spans.map(|span| span.map_or(0, alignment)),
            is_tunable: product.is_tunable && is_checked,
        };
        // With more rows, the matrices of a batch would overlap.
        if product.left.count() > 1 { kind } else { kind.with_tokens(rounded(kind.tokens())) }
    }

    pub fn tokens(self) -> usize {
        self.layouts[1].stored[0]
    }

    pub fn with_tokens(mut self, tokens: usize) -> Self {
        let [right, left, output] = &mut self.layouts;
        match (left.transposed, right.transposed) {
            (false, _) => output.stored[0] = tokens,
            (true, false) => right.stored[0] = tokens,
            (true, true) => return self,
        }
        left.stored[0] = tokens;
        self
    }

    /// A name for all but its tokens, on the `device`. Checkpoints store it.
    pub fn name(self, device: &str) -> u64 {
        let describe = |Layout { format, stored, stride, transposed, alignment, .. }| {
            format!("{format} {stored:?} {stride} {transposed} {alignment}")
        };
        let layouts = self.with_tokens(0).layouts.map(describe).join(", ");
        xxh3_64(format!("{device}: {layouts}, {:?}", self.epilogue).as_bytes())
    }
}

pub(super) fn extent([a, b, c]: [Layout; 3]) -> Extent {
    let spans =
        [a, b, c].map(|it| (it.batch.count - 1) * it.batch.stride + it.stored[0] * it.stride);
    Extent {
        depth: b.stored[usize::from(!b.transposed)],
        span: spans.into_iter().fold(0, usize::max),
    }
}

fn rounded(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 16).max(8))
}

#[test]
fn token_counts_share_few_sizes_close_above_them() {
    assert_eq!([1, 8, 9, 1000, 30_721, 32_768].map(rounded), [8, 8, 16, 1024, 32_768, 32_768]);
    let sizes: std::collections::HashSet<_> = (1..=65_536).map(rounded).collect();
    assert!(sizes.len() < 100);
    assert!((64..=65_536).all(|tokens| (tokens..=tokens + tokens / 8).contains(&rounded(tokens))));
}

#[test]
fn the_name_that_checkpoints_store_is_the_same_for_any_tokens() {
    let name = |tokens| {
        let matrix =
            |rows, columns| Matrix::new(Span::unallocated(rows * columns), rows, columns).unwrap();
        Kind::of(&Product::new(matrix(tokens, 3), matrix(5, 3).transpose(), matrix(tokens, 5)))
            .name("card")
    };
    let text = "card: f32 [5, 3] 3 true 16, f32 [0, 3] 3 false 16, f32 [0, 5] 5 false 16, [0, 0]";
    assert_eq!([name(7), name(700)], [xxh3_64(text.as_bytes()); 2]);
}
