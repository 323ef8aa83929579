//! Muon's update, one matrix after another. Outside its products it is the same on every adapter.

use coord_compute::Buffer;
use coord_compute::ops::muon::{COEFFICIENTS, ITERATIONS, MuonMatrix, Products, SMALLEST_NORM};
use coord_compute::ops::{MuonUpdate, Store};

use super::*;
use crate::kernel::Bits;
use crate::kernels::{Descend, MuonDirection, MuonNormalise, MuonPolynomial};
use crate::product::{Matrix, Product};
use crate::squares;

impl Run for MuonUpdate<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let [rows, columns] = self.shape;
        let side = rows.min(columns);
        let [x, next, gram, square] = self.scratch_parts();
        let [mut x, mut next] = [x, next].map(|it| it.prefix(rows * columns));
        let [gram, square] = [gram, square].map(|it| it.prefix(side * side));
        let [g, g_squared] = &[&gram, &square].map(|it| Matrix::new(it, [side; 2]));
        let is_portable = self.products == Products::Portable;
        let multiply = |gpu: &mut Gpu, left: &Matrix, right: &Matrix, output: &Matrix| {
            Product { is_portable, ..Product::new(left, right, output, Store::Overwrite) }.run(gpu)
        };
        for matrix in self.matrices() {
            start(gpu, self, &matrix, &x)?;
            for _ in 0..ITERATIONS {
                let [from, to] = &[&x, &next].map(|it| Matrix::new(it, self.shape));
                let lying = &if rows > columns { from.transposed() } else { from.clone() };
                multiply(gpu, lying, &lying.transposed(), g)?;
                multiply(gpu, g, g, g_squared)?;
                polynomial(gpu, &gram, &square, side)?;
                if rows > columns {
                    multiply(gpu, from, g, to)
                } else {
                    multiply(gpu, g, from, to)
                }?;
                std::mem::swap(&mut x, &mut next);
            }
            descend(gpu, self, &matrix, &x)?;
        }
        Ok(())
    }
}

/// Moves the gradients into the momentum, and writes the matrix that the iteration starts from.
fn start(gpu: &mut Gpu, op: MuonUpdate<'_>, matrix: &MuonMatrix, x: &Buffer) -> Result<()> {
    let buffers = [&matrix.grads, &matrix.momentum];
    let [grad_scale, beta, rest] = [op.grad_scale, op.beta, 1.0 - op.beta].map(Bits);
    gpu.in_windows(&buffers.map(Some), 1, |gpu, window| {
        let ([grads, momentum], len) = (&buffers.map(|it| it.slice(window.clone())), window.len());
        gpu.launch_update(len, MuonDirection { grads, momentum, len, grad_scale, beta, rest })
    })?;
    let inverse_norm = &squares::norm_ratio(gpu, None, &matrix.grads)?;
    let buffers = [&matrix.grads, x];
    let largest_factor = Bits(SMALLEST_NORM.recip() as f32);
    gpu.in_windows(&buffers.map(Some), 1, |gpu, window| {
        let ([grads, output], len) = (&buffers.map(|it| it.slice(window.clone())), window.len());
        gpu.launch_update(len, MuonNormalise { grads, inverse_norm, output, len, largest_factor })
    })
}

fn polynomial(gpu: &mut Gpu, gram: &Buffer, square: &Buffer, side: usize) -> Result<()> {
    let [a, b, c] = COEFFICIENTS.map(Bits);
    gpu.in_windows(&[Some(gram), Some(square)], 1, |gpu, window| {
        let [gram, square] = &[gram, square].map(|it| it.slice(window.clone()));
        let (first, len) = (window.start, window.len());
        gpu.launch_update(len, MuonPolynomial { gram, square, len, first, side, a, b, c })
    })
}

fn descend(gpu: &mut Gpu, op: MuonUpdate<'_>, matrix: &MuonMatrix, x: &Buffer) -> Result<()> {
    let MuonMatrix { parameters, grads, working, .. } = matrix;
    gpu.in_windows(&[Some(parameters), Some(grads), working.as_ref(), Some(x)], 1, |gpu, window| {
        let part = |buffer: &Buffer| buffer.slice(window.clone());
        let (working, x) = (working.as_ref().map(part), part(x));
        let call = Descend {
            parameters: &part(parameters),
            grads: &part(grads),
            working: working.as_ref(),
            trust: None,
            orthogonal: Some(&x),
            len: window.len(),
            learning_rate: Bits(op.learning_rate),
            step_size: Bits(op.step_size),
            weight_decay: Bits(op.weight_decay),
        };
        gpu.launch_update(call.len, call)
    })
}
