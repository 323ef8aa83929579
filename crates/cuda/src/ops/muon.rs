//! Muon's update.

use coord_compute::ops::MuonUpdate;
use coord_compute::ops::muon::{COEFFICIENTS, ITERATIONS, MuonMatrix, Products, SMALLEST_NORM};
use coord_nvidia::{Matrix, Product, Span};

use super::*;
use crate::launch::{FLAT_BLOCKS, WIDE, Work, flat, in_runs};
use crate::paths::Path;

/// Every block of the second pass reads the sums of all blocks of the first.
const MUON_BLOCKS: usize = FLAT_BLOCKS / 2;
/// As in muon.cu.
const PORTABLE_TILE: usize = 64;

impl Kernel for MuonUpdate<'_> {
    const SOURCE: &'static str = source!("muon.cu");

    fn scratch(_: &Sizing) -> Words {
        Words::of_sums(2 * MUON_BLOCKS)
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let count = self.starts.len();
        let [rows, columns] = self.shape;
        let side = rows.min(columns);
        let batch = |part, shape| Matrix::batch(gpu.tensor(part)?, count, shape);
        let [x, next, gram, square] = &self.scratch_parts();
        let spacing = gram.len() / count;
        let (mut x, mut next) = (batch(x, self.shape)?, batch(next, self.shape)?);
        let (gram, square) = (batch(gram, [side; 2])?, batch(square, [side; 2])?);

        for (index, matrix) in self.matrices().enumerate() {
            normalised_direction(self, gpu, &matrix, x.nth(index)?.span())?;
        }
        let multiply = |left, right, output| multiply(gpu, self.products, [left, right, output]);
        let [a, b, c] = COEFFICIENTS;
        let grid = [flat(side * side)[0], count, 1];
        for _ in 0..ITERATIONS {
            let lying = if rows > columns { x.transpose() } else { x };
            multiply(lying, lying.transpose(), gram)?;
            multiply(gram, gram, square)?;
            launch!(gpu, c"muon_polynomial", grid;
                updated(gram.span()), square.span(), side, spacing, a, b, c)?;
            if rows > columns { multiply(x, gram, next) } else { multiply(gram, x, next) }?;
            std::mem::swap(&mut x, &mut next);
        }
        let mut matrices = self.matrices().enumerate();
        matrices.try_for_each(|(index, matrix)| descend(self, gpu, &matrix, x.nth(index)?.span()))
    }
}

/// Moves the gradients into the momentum, and writes the matrix that the iteration starts from.
fn normalised_direction(op: MuonUpdate<'_>, gpu: &Gpu, matrix: &MuonMatrix, x: Span) -> Result<()> {
    let (grads, momentum) = (gpu.words(&matrix.grads)?, gpu.words(&matrix.momentum)?);
    let wide = gpu.wide(WIDE, &[Some(grads), Some(momentum), Some(x)]);
    let grid = in_runs(x.len(), MUON_BLOCKS);
    let partial = take(gpu.scratch()?.partial_sums, 2 * grid[0])?;
    launch!(gpu, c"muon_direct", grid;
        updated(grads), updated(momentum), x.len(), packs(wide), op.grad_scale, op.beta, partial)?;
    launch!(gpu, c"muon_normalise", grid;
        grads, x, x.len(), packs(wide), SMALLEST_NORM as f32, partial)
}

fn descend(op: MuonUpdate<'_>, gpu: &Gpu, matrix: &MuonMatrix, x: Span) -> Result<()> {
    let (parameters, grads) = (gpu.words(&matrix.parameters)?, gpu.words(&matrix.grads)?);
    let working = gpu.optional_tensor(matrix.working.as_ref())?;
    let wide = gpu.wide(WIDE, &[Some(parameters), Some(grads), working, Some(x)]);
    launch!(gpu, c"muon_descend", in_runs(x.len(), MUON_BLOCKS);
        updated(parameters), updated(grads), working, x, x.len(), packs(wide),
        op.learning_rate, op.step_size, op.weight_decay)
}

/// The product of one matrix is too small to fill a card, so a batch takes one launch if it can.
fn multiply(gpu: &Gpu, products: Products, [left, right, output]: [Matrix; 3]) -> Result<()> {
    // Every rank must get the same bits, also one whose check has turned tuning off.
    let product =
        |left, right, output| Product { is_tunable: false, ..Product::new(left, right, output) };
    let is_batched = products == Products::Batched && gpu.paths.has(Path::BatchedProducts);
    if is_batched && gpu.queue.multiply("matmul_muon", &product(left, right, output))? {
        return Ok(());
    }
    (0..output.count()).try_for_each(|index| {
        let (left, right, output) = (left.nth(index)?, right.nth(index)?, output.nth(index)?);
        match products == Products::Portable {
            true => portable_product(gpu, left, right, output),
            false => gpu.multiply("matmul_muon", product(left, right, output)),
        }
    })
}

/// Of whole matrices. cuBLASLt's bits depend on the card and on its own version, and these do not.
fn portable_product(gpu: &Gpu, left: Matrix, right: Matrix, output: Matrix) -> Result<()> {
    let [rows, columns] = output.shape();
    let depth = left.shape()[1];
    let grid = [columns.div_ceil(PORTABLE_TILE), rows.div_ceil(PORTABLE_TILE), 1];
    launch!(gpu, c"portable_product", grid; left.span(), left.is_transposed(), right.span(),
        right.is_transposed(), output.span(), rows, columns, depth;
        Work::without_tensor_cores((2 * rows * columns * depth) as u64))
}
