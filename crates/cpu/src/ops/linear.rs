//! Linear layers. The bias, activation and gate are applied to each strip of the product in cache.

use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

use super::*;
use crate::activation::{activate, through_activation, through_gate};
use crate::column_sums::{add_column_sums, each_group};
use crate::groups::{GROUPS, add};
use crate::matmul::{Panels, Product, compute_pair};
use crate::matrix::{Matrix, MatrixMut};

/// `input · weightᵀ + bias`
#[derive(Clone, Copy)]
pub struct Affine<'a> {
    product: Product<'a>,
    bias: Option<&'a [f32]>,
}

impl<'a> Affine<'a> {
    pub fn new(input: Matrix<'a>, weight: Matrix<'a>, bias: Option<&'a [f32]>) -> Self {
        Self { product: Product::new(input, weight.transposed(), Store::Overwrite), bias }
    }

    pub fn compute(self, simd: impl Simd, threads: &mut Threads, output: MatrixMut<'_>) {
        let shape = self.product.task_shape(simd, threads);
        threads.for_each(output.tiles(shape), |workspace, tile| {
            self.compute_tile(simd, &mut workspace.panels, tile, |_, _, _| {});
        });
    }

    /// `then` is given each finished run of a row, after its row and column within the tile.
    fn compute_tile(
        self,
        simd: impl Simd,
        panels: &mut Panels,
        tile: MatrixMut<'_>,
        mut then: impl FnMut(usize, usize, &[f32]),
    ) {
        let bias = self.bias.map(|bias| &bias[tile.columns()]);
        self.product.part(&tile).compute_then(simd, panels, tile, &mut |mut strip| {
            simd.vectorize(
                #[inline(always)]
                || {
                    let columns = strip.columns();
                    for (index, row) in strip.rows().enumerate() {
                        let run = strip.row(index);
                        if let Some(bias) = bias {
                            add(run, &bias[columns.clone()]);
                        }
                        then(row, columns.start, run);
                    }
                },
            );
        });
    }
}

impl Kernel for Linear<'_> {
    fn run(self, simd: impl Simd, threads: &mut Threads, _: &mut Scratch) -> Result<()> {
        let LinearShape { rows, inputs, outputs } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        let input = self.input.host_read()?;
        let weight = self.weight.host_read()?;
        let bias = self.bias.map(Buffer::host_read).transpose()?;
        let mut output = self.output.host_write()?;
        let weight = Matrix::new(&weight, inputs);
        let affine = Affine::new(Matrix::new(&input, inputs), weight, bias.as_deref());
        let Some((activation, argument)) = self.activation else {
            affine.compute(simd, threads, MatrixMut::new(&mut output, outputs));
            return Ok(());
        };
        let width = if self.gated { outputs / 2 } else { outputs };
        let shape = affine.product.first_columns(width).task_shape(simd, threads);
        let mut argument = argument.host_write()?;
        let mut second_half = MatrixMut::new(&mut argument, outputs);
        let arguments = second_half.take_columns(width).tiles(shape);
        let mut values = second_half.tiles(shape);
        let tiles = arguments.zip(MatrixMut::new(&mut output, width).tiles(shape));
        let tasks = tiles.map(|tiles| (tiles, values.next()));
        threads.for_each(tasks, |workspace, ((argument, mut output), values)| {
            affine.compute_tile(
                simd,
                &mut workspace.panels,
                argument,
                #[inline(always)]
                |row, column, run| activate(simd, activation, run, &mut output.row(row)[column..]),
            );
            let Some(values) = values else { return };
            affine.compute_tile(
                simd,
                &mut workspace.panels,
                values,
                #[inline(always)]
                |row, column, run| {
                    for (output, value) in output.row(row)[column..].iter_mut().zip(run) {
                        *output *= value;
                    }
                },
            );
        });
        Ok(())
    }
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
        let grads = match self.activation {
            Some((activation, argument)) if self.gated => {
                let grads = &*self.output_grad.host_read::<f32>()?;
                each_group(
                    simd,
                    threads,
                    scratch,
                    (argument, outputs),
                    self.bias_grad,
                    #[inline(always)]
                    |at, arguments| {
                        let grads = grads[at / 2..].chunks(outputs / 2);
                        for (row, grads) in arguments.chunks_exact_mut(outputs).zip(grads) {
                            through_gate(simd, activation, row, grads);
                        }
                    },
                )?;
                argument
            }
            Some(activation) => {
                let grads = (self.output_grad, outputs);
                apply_slopes(simd, threads, scratch, activation, grads, self.bias_grad)?;
                self.output_grad
            }
            None => {
                add_column_sums(simd, threads, scratch, self.output_grad, self.bias_grad)?;
                self.output_grad
            }
        };

        let input = self.input.host_read()?;
        let weight = self.weight.host_read()?;
        let mut input_grad = self.input_grad.host_write()?;
        let mut weight_grad = self.weight_grad.host_write()?;
        let grads = grads.host_read()?;
        let grads = Matrix::new(&grads, outputs);
        let to_input = Product::new(grads, Matrix::new(&weight, inputs), self.input_grad_store);
        let to_weight = Product::new(grads.transposed(), Matrix::new(&input, inputs), Store::Add);
        compute_pair(simd, threads, [(to_input, &mut input_grad), (to_weight, &mut weight_grad)]);
        drop(input_grad);
        let Some(activation) = self.input_activation else { return Ok(()) };
        let grads = (self.input_grad, inputs);
        apply_slopes(simd, threads, scratch, activation, grads, self.input_bias_grad)
    }
}

/// Turns the gradient of an activation into its argument's, and adds to that of the bias before it.
fn apply_slopes(
    simd: impl Simd,
    threads: &mut Threads,
    scratch: &mut Scratch,
    (activation, argument): (Activation, &Buffer),
    (grads, width): (&Buffer, usize),
    bias_grad: Option<&Buffer>,
) -> Result<()> {
    let arguments = &*argument.host_read::<f32>()?;
    each_group(
        simd,
        threads,
        scratch,
        (grads, width),
        bias_grad,
        #[inline(always)]
        |at, grads| {
            through_activation(simd, activation, &arguments[at..][..grads.len()], grads);
        },
    )
}
