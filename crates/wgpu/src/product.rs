//! Matrix products. One that is too large for a binding, or too long for a dispatch, is halved.

use std::ops::Range;

use anyhow::{Result, ensure};
use coord_compute::ops::{Activation, Store};
use coord_compute::{Buffer, Element};

use crate::gpu::{Gpu, Grid};
use crate::kernel::Call;
use crate::kernels::{PortableProduct, TiledProduct};

/// As in `panels.wgsl`.
pub const BLOCK: usize = 64;
/// About how many instructions a multiply-add takes in `softfloat.wgsl`.
const PORTABLE_COST: u64 = 128;

/// A matrix with at least one element. Its buffer reaches from the first to the last.
#[derive(Clone)]
pub struct Matrix {
    buffer: Buffer,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl Matrix {
    pub fn new(buffer: &Buffer, [rows, columns]: [usize; 2]) -> Self {
        Self {
            buffer: buffer.prefix(rows * columns),
            shape: [rows, columns],
            strides: [columns, 1],
        }
    }

    pub fn transposed(&self) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        Self { buffer: self.buffer.clone(), shape: [columns, rows], strides: [across, down] }
    }

    fn part(&self, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        let at = |row, column| row * self.strides[0] + column * self.strides[1];
        let elements = at(rows.start, columns.start)..at(rows.end - 1, columns.end - 1) + 1;
        let shape = [rows.len(), columns.len()];
        Self { buffer: self.buffer.slice(elements), shape, strides: self.strides }
    }

    /// The side along which it has to be cut, if it cannot be bound.
    fn side_to_cut(&self, gpu: &Gpu) -> Result<Option<usize>> {
        let reach = |side: usize| (self.shape[side] - 1) * self.strides[side];
        let fits = gpu.bindings.room(&self.buffer)? == self.buffer.len();
        Ok((!fits).then_some(usize::from(reach(1) > reach(0))))
    }
}

/// What becomes of a sum, after its bias. The matrix is laid out as the output.
#[derive(Clone)]
pub enum Epilogue {
    /// The matrix receives the sum, and the output its activation.
    Activate(Activation, Matrix),
    /// The sum is multiplied by the activation's slope at the matrix.
    Slope(Activation, Matrix),
}

/// `output = left · right`
#[derive(Clone)]
pub struct Product {
    pub left: Matrix,
    pub right: Matrix,
    pub output: Matrix,
    pub store: Store,
    pub bias: Option<Buffer>,
    pub epilogue: Option<Epilogue>,
    /// Whether its bits must be the same on every adapter. Then it has no bias or epilogue.
    pub is_portable: bool,
}

// A product's three sides.
const ROWS: usize = 0;
const COLUMNS: usize = 1;
const DEPTH: usize = 2;

impl Product {
    pub fn new(left: &Matrix, right: &Matrix, output: &Matrix, store: Store) -> Self {
        let [left, right, output] = [left, right, output].map(Matrix::clone);
        Self { left, right, output, store, bias: None, epilogue: None, is_portable: false }
    }

    pub fn run(&self, gpu: &mut Gpu) -> Result<()> {
        let sides = self.sides();
        let Some(side) = self.side_to_cut(gpu)? else { return self.launch(gpu) };
        let len = sides[side];
        ensure!(len > 1, "a product of {sides:?} is more than this adapter can bind");
        let middle = if len > 4 * BLOCK { (len / 2).next_multiple_of(2 * BLOCK) } else { len / 2 };
        let [mut first, mut second] = [0..middle, middle..len].map(|range| {
            let mut ranges = sides.map(|len| 0..len);
            ranges[side] = range;
            self.part(&ranges)
        });
        if side == DEPTH {
            (first.bias, first.epilogue) = (None, None);
            second.store = Store::Add;
        }
        first.run(gpu)?;
        second.run(gpu)
    }

    fn sides(&self) -> [usize; 3] {
        [self.output.shape[0], self.output.shape[1], self.left.shape[1]]
    }

    fn work(&self) -> u64 {
        let cost = if self.is_portable { PORTABLE_COST } else { 1 };
        self.sides().iter().map(|&len| len as u64).product::<u64>() * cost
    }

    fn argument(&self) -> Option<(Activation, &Matrix)> {
        let (Epilogue::Activate(activation, matrix) | Epilogue::Slope(activation, matrix)) =
            self.epilogue.as_ref()?;
        Some((*activation, matrix))
    }

    fn side_to_cut(&self, gpu: &Gpu) -> Result<Option<usize>> {
        let operands = [
            (Some(&self.left), [ROWS, DEPTH]),
            (Some(&self.right), [DEPTH, COLUMNS]),
            (Some(&self.output), [ROWS, COLUMNS]),
            (self.argument().unzip().1, [ROWS, COLUMNS]),
        ];
        for (matrix, sides) in operands {
            if let Some(side) = matrix.map(|it| it.side_to_cut(gpu)).transpose()?.flatten() {
                return Ok(Some(sides[side]));
            }
        }
        // Each half of the depth would round a 16-bit output.
        let last = if self.output.buffer.element() == Element::Word { DEPTH } else { COLUMNS };
        let longest = (ROWS..=last).max_by_key(|&side| self.sides()[side]);
        Ok(longest.filter(|_| self.work() > gpu.queue.most_work))
    }

    fn part(&self, [rows, columns, depth]: &[Range<usize>; 3]) -> Self {
        let mut epilogue = self.epilogue.clone();
        if let Some(Epilogue::Activate(_, matrix) | Epilogue::Slope(_, matrix)) = &mut epilogue {
            *matrix = matrix.part(rows, columns);
        }
        Self {
            left: self.left.part(rows, depth),
            right: self.right.part(depth, columns),
            output: self.output.part(rows, columns),
            bias: self.bias.as_ref().map(|bias| bias.slice(columns.clone())),
            epilogue,
            ..*self
        }
    }

    fn launch(&self, gpu: &mut Gpu) -> Result<()> {
        let [rows, columns, depth] = self.sides();
        let [left, right, output] = [&self.left, &self.right, &self.output].map(|it| &it.buffer);
        let ([a, b], [c, d]) = (self.left.strides, self.right.strides);
        let strides = [a, b, c, d].map(|stride| stride as u32);
        let (output_stride, adds, work) = (self.output.strides[0], self.store, self.work());
        if self.is_portable {
            let groups = (rows * columns).div_ceil(PortableProduct::KERNEL.threads);
            let call = PortableProduct {
                left,
                right,
                output,
                rows,
                columns,
                depth,
                strides,
                output_stride,
                adds,
            };
            return gpu.launch(Grid { groups, is_large: false, work }, call);
        }
        let tiles = |side| rows.div_ceil(side) * columns.div_ceil(side);
        let is_large = tiles(2 * BLOCK) >= gpu.fewest_large_tiles;
        let groups = tiles(if is_large { 2 * BLOCK } else { BLOCK });
        let (activation, argument) = self.argument().unzip();
        let call = TiledProduct {
            left,
            right,
            output,
            bias: self.bias.as_ref(),
            argument: argument.map(|it| &it.buffer),
            rows,
            columns,
            depth,
            strides,
            output_stride,
            adds,
            activation,
            takes_slope: matches!(self.epilogue, Some(Epilogue::Slope(..))),
        };
        gpu.launch(Grid { groups, is_large, work }, call)
    }
}
