//! Muon's update.

use coord_compute::ops::MuonUpdate;
use coord_compute::ops::muon::{COEFFICIENTS, ITERATIONS, SMALLEST_NORM};
use coord_nvidia::{Matrix, Product};

use super::*;
use crate::launch::{FLAT_BLOCKS, WIDE, Work, flat, in_runs};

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
        let parameters = gpu.words(self.parameters)?;
        let grads = gpu.words(self.grads)?;
        let momentum = gpu.words(self.momentum)?;
        let working = gpu.optional_tensor(self.working)?;
        let [rows, columns] = self.shape;
        let side = rows.min(columns);
        let [x, next, gram, square] = &self.scratch_parts();
        let (mut x, mut next) = (gpu.matrix(x, self.shape)?, gpu.matrix(next, self.shape)?);
        let (gram, square) = (gpu.matrix(gram, [side; 2])?, gpu.matrix(square, [side; 2])?);

        let len = parameters.len();
        let spans = [Some(parameters), Some(grads), Some(momentum), working, Some(x.span())];
        let wide = gpu.wide(WIDE, &spans);
        let grid = in_runs(len, MUON_BLOCKS);
        let partial = take(gpu.scratch()?.partial_sums, 2 * grid[0])?;
        launch!(gpu, c"muon_direct", grid;
            updated(grads), updated(momentum), len, packs(wide), self.grad_scale, self.beta, partial)?;
        launch!(gpu, c"muon_normalise", grid;
            grads, x.span(), len, packs(wide), SMALLEST_NORM as f32, partial)?;

        let multiply = |left, right, output| match self.is_portable {
            true => portable_product(gpu, left, right, output),
            // Every rank must get the same bits, also one whose check has turned tuning off.
            false => {
                let product = Product { is_tunable: false, ..Product::new(left, right, output) };
                gpu.multiply("matmul_muon", product)
            }
        };
        let [a, b, c] = COEFFICIENTS;
        for _ in 0..ITERATIONS {
            let lying = if rows > columns { x.transpose() } else { x };
            multiply(lying, lying.transpose(), gram)?;
            multiply(gram, gram, square)?;
            launch!(gpu, c"muon_polynomial", flat(side * side);
                updated(gram.span()), square.span(), side, a, b, c)?;
            if rows > columns { multiply(x, gram, next) } else { multiply(gram, x, next) }?;
            std::mem::swap(&mut x, &mut next);
        }
        launch!(gpu, c"muon_descend", grid;
            updated(parameters), updated(grads), working, x.span(), len, packs(wide),
            self.learning_rate, self.step_size, self.weight_decay)
    }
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
