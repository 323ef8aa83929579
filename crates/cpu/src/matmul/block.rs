//! The loops of one task. A block of the right operand is packed to stay in the second-level
//! cache, and strips of the left operand, which stay in the first, are multiplied with all of it.

use coord_compute::ops::Store;

use super::multiplier::{Multiplier, Products};
use super::tile::{self, TILE_ROWS, tile_columns};
use super::upcoming::{HEIGHT, Upcoming};
use super::{Epilogue, Product, pack, pairs};
use crate::matrix::{Matrix, MatrixMut, even_size, ranges};
use crate::scratch::Scratch;
use crate::simd::LINE;

/// The words of each sum in one block.
const DEPTH: usize = 256;
/// The columns of the right operand in one block, before rounding up to whole tiles.
pub const WIDTH: usize = 256;
/// A transposed left operand that spans fewer elements than this is read where it lies.
const CACHED_SPAN: usize = 32 * 1024;

const LEFT_LEN: usize = DEPTH * HEIGHT;
const RIGHT_LEN: usize = DEPTH * (WIDTH + LINE);

/// One thread's buffer for operands, and the way in which it multiplies them.
#[derive(Default)]
pub struct Panels {
    pub(super) products: Products,
    buffer: Scratch,
}

impl Panels {
    pub fn new(products: Products) -> anyhow::Result<Self> {
        let mut buffer = Scratch::default();
        buffer.reserve(LEFT_LEN + 2 * RIGHT_LEN)?;
        Ok(Self { products, buffer })
    }
}

pub fn compute<M: Multiplier>(
    multiplier: M,
    product: Product<'_>,
    panels: &mut Panels,
    mut output: MatrixMut<'_>,
    epilogue: Epilogue<'_>,
) {
    let Product { left, right, store, .. } = product;
    let simd = multiplier.simd();
    let (left_panels, rest) = panels.buffer.get().split_at_mut(LEFT_LEN);
    let (right_panels, joined) = rest.split_at_mut(RIGHT_LEN);
    let width = WIDTH.next_multiple_of(tile_columns::<M::Simd>());
    for terms in ranges(left.columns, even_size(left.columns, DEPTH * M::TERMS, 8)) {
        let store = if terms.start == 0 { store } else { Store::Add };
        let epilogue: Epilogue<'_> =
            if terms.end == left.columns { &mut *epilogue } else { &mut |_| {} };
        let left = left.slice_columns(terms.clone());
        let later = terms.end..right.rows.min(terms.end + terms.len());
        let next = (!later.is_empty()).then(|| right.slice_rows(later));
        let right = right.slice_rows(terms);
        for output in output.reborrow().column_blocks(width) {
            let right = right.slice_columns(output.columns());
            let right = words(multiplier, right.transposed(), joined).transposed();
            let block = Block {
                multiplier,
                panels: pack::right(simd, right, right_panels),
                store,
                next: next.map(|next| next.slice_columns(output.columns())),
            };
            for output in output.row_blocks(HEIGHT) {
                let left = words(multiplier, left.slice_rows(output.rows()), joined);
                block.multiply(left, left_panels, output, epilogue);
            }
        }
    }
}

/// An operand whose columns are the terms of sums, in the words that `multiplier` takes.
fn words<'a, M: Multiplier>(
    multiplier: M,
    matrix: Matrix<'a>,
    buffer: &'a mut [f32],
) -> Matrix<'a> {
    if M::TERMS == 1 { matrix } else { pairs::join_columns(multiplier.simd(), matrix, buffer) }
}

/// A packed block of the right operand.
struct Block<'a, M> {
    multiplier: M,
    panels: &'a [f32],
    store: Store,
    /// The block that will be packed after it.
    next: Option<Matrix<'a>>,
}

impl<M: Multiplier> Block<'_, M> {
    fn multiply(
        &self,
        left: Matrix<'_>,
        left_panels: &mut [f32],
        output: MatrixMut<'_>,
        epilogue: Epilogue<'_>,
    ) {
        let mut finish = |left: Matrix<'_>, next_left, mut strip: MatrixMut<'_>| {
            let next_right = Upcoming::share_of(self.next, strip.rows().start / TILE_ROWS);
            self.multiply_strip(left, next_left, next_right, strip.reborrow());
            epilogue(strip);
        };
        let outputs = output.row_blocks(TILE_ROWS);
        if left.column_stride * left.columns < CACHED_SPAN {
            for (rows, output) in ranges(left.rows, TILE_ROWS).zip(outputs) {
                let strip = left.slice_rows(rows);
                finish(strip, Upcoming::next_strip(strip), output);
            }
        } else {
            let strips = pack::left(self.multiplier.simd(), left, left_panels).iter();
            for (index, (strip, output)) in strips.zip(outputs).enumerate() {
                finish(strip, Upcoming::next_rows(left, index), output);
            }
        }
    }

    fn multiply_strip(
        &self,
        left: Matrix<'_>,
        next_left: Upcoming<TILE_ROWS>,
        next_right: Upcoming<2>,
        mut output: MatrixMut<'_>,
    ) {
        let Self { multiplier, panels, store, .. } = *self;
        multiplier.enable(
            #[inline(always)]
            move || {
                let width = tile_columns::<M::Simd>();
                let tiles = output.columns().len().div_ceil(width);
                for (index, panel) in panels.chunks_exact(left.columns * width).enumerate() {
                    next_left.prefetch(multiplier.simd(), index, tiles);
                    next_right.prefetch(multiplier.simd(), index, tiles);
                    tile::multiply(multiplier, left, panel, output.take_columns(width), store);
                }
            },
        );
    }
}
