//! Linear layers. The bias and activation are applied to each strip of the product in cache.

use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

use super::*;
use crate::groups::{GROUPS, add, add_all, group_height};
use crate::math;
use crate::matmul::{Epilogue, Product, compute_pair};
use crate::matrix::{Matrix, MatrixMut};

/// Compiles `$body` once for each activation, so that its loops hold no choice.
macro_rules! with_function {
    ($activation:expr, |$function:ident| $body:expr) => {
        with_function!($activation, $function, $body,
            GeluErf => gelu_erf, GeluTanh => gelu_tanh, Relu => relu, Tanh => tanh, Silu => tanh)
    };
    ($activation:expr, $function:ident, $body:expr, $($variant:ident => $name:ident),*) => {
        match $activation {
            $(Activation::$variant => {
                let $function = math::$name;
                $body
            })*
        }
    };
}

impl Kernel for Linear<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let LinearShape { rows, inputs, outputs } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        let input = self.input.host_read()?;
        let weight = self.weight.host_read()?;
        let bias = &*self.bias.expect("TODO").host_read::<f32>()?;
        let mut output = self.output.host_write()?;
        let input = Matrix::new(&input, inputs);
        let weight = Matrix::new(&weight, inputs);
        let Some((activation, argument)) = self.activation else {
            affine(simd, threads, input, weight, Some(bias), &mut output);
            return Ok(());
        };
        let mut argument = argument.host_write()?;
        let product = Product::new(input, weight.transposed(), Store::Overwrite);
        let shape = product.task_shape(simd, threads);
        let arguments = MatrixMut::new(&mut argument, outputs).tiles(shape);
        let tiles = arguments.zip(MatrixMut::new(&mut output, outputs).tiles(shape));
        threads.for_each(tiles, |workspace, (argument, mut output)| {
            let bias = &bias[argument.columns()];
            let epilogue: Epilogue<'_> =
                &mut |strip| activate(simd, activation, bias, strip, &mut output);
            product.part(&argument).compute_then(simd, &mut workspace.panels, argument, epilogue);
        });
        Ok(())
    }
}

/// `output = input · weightᵀ + bias`
pub fn affine(
    simd: impl Simd,
    threads: &mut Threads,
    input: Matrix<'_>,
    weight: Matrix<'_>,
    bias: Option<&[f32]>,
    output: &mut [f32],
) {
    let product = Product::new(input, weight.transposed(), Store::Overwrite);
    let shape = product.task_shape(simd, threads);
    threads.for_each(MatrixMut::new(output, weight.rows).tiles(shape), |workspace, tile| {
        let Some(bias) = bias else {
            return product.part(&tile).compute(simd, &mut workspace.panels, tile);
        };
        let bias = &bias[tile.columns()];
        product.part(&tile).compute_then(simd, &mut workspace.panels, tile, &mut |mut strip| {
            simd.vectorize(
                #[inline(always)]
                move || {
                    let bias = &bias[strip.columns()];
                    for row in 0..strip.rows().len() {
                        add(strip.row(row), bias);
                    }
                },
            );
        });
    });
}

/// Adds the bias to `strip`, and writes its activations to the same place in `output`.
fn activate(
    simd: impl Simd,
    activation: Activation,
    bias: &[f32],
    mut strip: MatrixMut<'_>,
    output: &mut MatrixMut<'_>,
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let bias = &bias[strip.columns()];
            for (index, row) in strip.rows().enumerate() {
                let output = &mut output.row(row)[strip.columns()];
                let arguments = strip.row(index);
                add(arguments, bias);
                with_function!(activation, |function| {
                    for (output, &argument) in output.iter_mut().zip(&*arguments) {
                        *output = function(simd, argument).value;
                    }
                });
            }
        },
    );
}

impl Kernel for LinearBackward<'_> {
    fn scratch_len(limits: &Limits) -> usize {
        GROUPS * limits.width
    }

    fn run(self, simd: impl Simd, threads: &mut Threads, scratch: &mut Scratch) -> Result<()> {
        let LinearShape { rows, inputs, outputs } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        let height = group_height(rows, outputs);
        let sums_len = rows.div_ceil(height) * outputs;
        scratch.require("linear_backward", sums_len)?;
        let sums = &mut scratch.get()[..sums_len];
        let input = self.input.host_read()?;
        let weight = self.weight.host_read()?;
        let mut input_grad = self.input_grad.host_write()?;
        let mut weight_grad = self.weight_grad.host_write()?;
        let mut bias_grad = self.bias_grad.expect("TODO").host_write()?;

        if let Some((activation, argument)) = self.activation {
            let arguments = argument.host_read()?;
            let mut grads = self.output_grad.host_write()?;
            let groups = grads.chunks_mut(height * outputs).zip(arguments.chunks(height * outputs));
            let groups = groups.zip(sums.chunks_mut(outputs));
            threads.for_each(groups, |_, ((grads, arguments), sums)| {
                multiply_by_slopes(simd, activation, arguments, grads);
                sum_columns(simd, grads, sums);
            });
        } else {
            let grads = self.output_grad.host_read()?;
            let groups = grads.chunks(height * outputs).zip(sums.chunks_mut(outputs));
            threads.for_each(groups, |_, (grads, sums)| sum_columns(simd, grads, sums));
        }
        add_all(&mut bias_grad, sums);

        let grads = self.output_grad.host_read()?;
        let grads = Matrix::new(&grads, outputs);
        let to_input = Product::new(grads, Matrix::new(&weight, inputs), self.input_grad_store);
        let to_weight = Product::new(grads.transposed(), Matrix::new(&input, inputs), Store::Add);
        compute_pair(simd, threads, [(to_input, &mut input_grad), (to_weight, &mut weight_grad)]);
        Ok(())
    }
}

fn multiply_by_slopes(
    simd: impl Simd,
    activation: Activation,
    arguments: &[f32],
    grads: &mut [f32],
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            with_function!(activation, |function| {
                for (grad, &argument) in grads.iter_mut().zip(arguments) {
                    *grad *= function(simd, argument).slope;
                }
            });
        },
    );
}

fn sum_columns(simd: impl Simd, rows: &[f32], sums: &mut [f32]) {
    simd.vectorize(
        #[inline(always)]
        move || {
            sums.fill(0.0);
            for row in rows.chunks_exact(sums.len()) {
                add(sums, row);
            }
        },
    );
}
