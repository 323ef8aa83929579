//! Muon's update. Its products are in `f32`, whatever the job's precision.

use coord_compute::ops::muon::{COEFFICIENTS, ITERATIONS, MuonMatrix, Products, SMALLEST_NORM};
use coord_compute::ops::{MuonUpdate, Store};

use super::sum_of_squares::sum_run;
use super::*;
use crate::groups::{GROUPS, run_len};
use crate::matmul::{Product, compute};
use crate::matrix::Matrix;
use crate::simd::Portable;

impl Kernel for MuonUpdate<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        self.matrices().try_for_each(|matrix| update(self, &matrix, simd, threads))
    }
}

/// Every matrix works in the scratch of the first, which is still in the cache.
fn update(
    op: MuonUpdate<'_>,
    matrix: &MuonMatrix,
    simd: impl Simd,
    threads: &mut Threads,
) -> Result<()> {
    let parts = op.scratch_parts();
    let [x, next, gram, square] = parts.each_ref().map(Buffer::host_write::<f32>);
    let (mut x, mut next, mut gram, mut square) = (x?, next?, gram?, square?);
    let (mut x, mut next) = (&mut x[..op.matrix_len()], &mut next[..op.matrix_len()]);
    let side = op.shape[0].min(op.shape[1]);
    let (gram, square) = (&mut gram[..side * side], &mut square[..side * side]);
    normalised_direction(op, matrix, simd, threads, x)?;
    for _ in 0..ITERATIONS {
        let last = Matrix::new(x, op.shape[1]);
        match op.products == Products::Portable {
            true => iterate(Portable, threads, last, [next, gram, square]),
            false => iterate(simd, threads, last, [next, gram, square]),
        }
        std::mem::swap(&mut x, &mut next);
    }
    let len = run_len(x.len());
    let mut parameters = matrix.parameters.host_write::<f32>()?;
    threads.for_each(parameters.chunks_mut(len).zip(x.chunks(len)), |_, (p, x)| {
        for (p, x) in p.iter_mut().zip(x) {
            *p -= op.learning_rate * (op.step_size * x + op.weight_decay * *p);
        }
    });
    Ok(())
}

/// Moves the gradients into the momentum, and writes the matrix that the iteration starts from.
fn normalised_direction(
    op: MuonUpdate<'_>,
    matrix: &MuonMatrix,
    simd: impl Simd,
    threads: &mut Threads,
    x: &mut [f32],
) -> Result<()> {
    let mut grads = matrix.grads.host_write::<f32>()?;
    let mut momentum = matrix.momentum.host_write::<f32>()?;
    let len = run_len(x.len());
    let mut squares = [0.0; GROUPS];
    let runs = grads.chunks_mut(len).zip(momentum.chunks_mut(len)).zip(x.chunks_mut(len));
    threads.for_each(runs.zip(&mut squares), |_, (((grads, momentum), x), squares)| {
        *squares = simd.vectorize(
            #[inline(always)]
            move || {
                for ((grad, m), x) in grads.iter_mut().zip(momentum).zip(&mut *x) {
                    let share = (1.0 - op.beta) * (std::mem::take(grad) * op.grad_scale);
                    *m = op.beta * *m + share;
                    *x = op.beta * *m + share;
                }
                sum_run(x)
            },
        );
    });
    let factor = squares.iter().sum::<f64>().sqrt().max(SMALLEST_NORM).recip() as f32;
    threads.for_each(x.chunks_mut(len), |_, x| x.iter_mut().for_each(|x| *x *= factor));
    Ok(())
}

/// One step of Newton-Schulz, from `x` to `next`.
fn iterate(
    simd: impl Simd,
    threads: &mut Threads,
    x: Matrix<'_>,
    [next, gram, square]: [&mut [f32]; 3],
) {
    let mut multiply = |left: Matrix<'_>, right: Matrix<'_>, output: &mut [f32]| {
        compute(simd, threads, Product::new(left, right, Store::Overwrite).in_f32(), output);
    };
    let is_tall = x.rows > x.columns;
    let wide = if is_tall { x.transposed() } else { x };
    let side = wide.rows;
    multiply(wide, wide.transposed(), gram);
    multiply(Matrix::new(gram, side), Matrix::new(gram, side), square);
    let [a, b, c] = COEFFICIENTS;
    gram.iter_mut().zip(square).for_each(|(g, gg)| *g = b * *g + c * *gg);
    gram.iter_mut().step_by(side + 1).for_each(|g| *g += a);
    match is_tall {
        true => multiply(x, Matrix::new(gram, side), next),
        false => multiply(Matrix::new(gram, side), x, next),
    }
}
