//! The loops of one task. A block of the right operand is packed to stay in the second-level
//! cache, and strips of the left operand, which stay in the first, are multiplied with all of it.

use coord_compute::ops::Store;

use super::multiplier::{Multiplier, Products};
use super::tile::{self, TILE_ROWS, tile_columns};
use super::{Epilogue, Product, pack, pairs};
use crate::matrix::{Matrix, MatrixMut, even_size, ranges};
use crate::scratch::Scratch;
use crate::simd::{LINE, Simd};

/// The words of each sum in one block.
const DEPTH: usize = 256;
/// The columns of the right operand in one block, before rounding up to whole tiles.
pub const WIDTH: usize = 256;
/// The rows of the left operand that are packed at a time, where it needs packing.
const HEIGHT: usize = 16 * TILE_ROWS;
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
        let right = right.slice_rows(terms);
        for output in output.reborrow().column_blocks(width) {
            let right = right.slice_columns(output.columns());
            let right = words(multiplier, right.transposed(), joined).transposed();
            let block = Block { multiplier, panels: pack::right(simd, right, right_panels), store };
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
}

impl<M: Multiplier> Block<'_, M> {
    fn multiply(
        &self,
        left: Matrix<'_>,
        left_panels: &mut [f32],
        output: MatrixMut<'_>,
        epilogue: Epilogue<'_>,
    ) {
        let mut finish = |left: Matrix<'_>, mut strip: MatrixMut<'_>| {
            self.multiply_strip(left, strip.reborrow());
            epilogue(strip);
        };
        let outputs = output.row_blocks(TILE_ROWS);
        if left.column_stride * left.columns < CACHED_SPAN {
            let strips = ranges(left.rows, TILE_ROWS).map(|rows| left.slice_rows(rows));
            strips.zip(outputs).for_each(|(left, strip)| finish(left, strip));
        } else {
            let strips = pack::left(self.multiplier.simd(), left, left_panels).iter();
            strips.zip(outputs).for_each(|(left, strip)| finish(left, strip));
        }
    }

    fn multiply_strip(&self, left: Matrix<'_>, mut output: MatrixMut<'_>) {
        let Self { multiplier, panels, store } = *self;
        multiplier.enable(
            #[inline(always)]
            move || {
                let simd = multiplier.simd();
                let width = tile_columns::<M::Simd>();
                let next_strip = left.data.as_ptr().wrapping_add(TILE_ROWS * left.row_stride);
                for (index, panel) in panels.chunks_exact(left.columns * width).enumerate() {
                    if left.column_stride == 1 {
                        for row in 0..TILE_ROWS {
                            for line in (0..width).step_by(LINE) {
                                let offset = row * left.row_stride + index * width + line;
                                simd.prefetch(next_strip.wrapping_add(offset));
                            }
                        }
                    }
                    tile::multiply(multiplier, left, panel, output.take_columns(width), store);
                }
            },
        );
    }
}
