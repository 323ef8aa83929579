//! Linear layers. The bias, activation and gate are applied to each strip of the product in cache.

use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

use super::*;
use crate::activation::{activate, through_activation, through_gate};
use crate::groups::{GROUPS, add, add_all, group_height};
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
        let height = group_height(rows, outputs);
        let groups = if self.bias_grad.is_some() { rows.div_ceil(height) } else { 0 };
        scratch.require("linear_backward", groups * outputs)?;
        let sums = &mut scratch.get()[..groups * outputs];
        let grads = match self.activation {
            Some((activation, argument)) if self.gated => {
                gate_grads(simd, threads, self, activation, argument, sums)?;
                argument
            }
            Some((activation, argument)) => {
                activation_grads(simd, threads, self, activation, argument, sums)?;
                self.output_grad
            }
            None => {
                let grads = self.output_grad.host_read()?;
                let groups = grads.chunks(height * outputs).zip(sums.chunks_mut(outputs));
                threads.for_each(groups, |_, (grads, sums)| sum_columns(simd, grads, Some(sums)));
                self.output_grad
            }
        };
        if let Some(bias_grad) = self.bias_grad {
            add_all(&mut bias_grad.host_write()?, sums);
        }

        let input = self.input.host_read()?;
        let weight = self.weight.host_read()?;
        let mut input_grad = self.input_grad.host_write()?;
        let mut weight_grad = self.weight_grad.host_write()?;
        let grads = grads.host_read()?;
        let grads = Matrix::new(&grads, outputs);
        let to_input = Product::new(grads, Matrix::new(&weight, inputs), self.input_grad_store);
        let to_weight = Product::new(grads.transposed(), Matrix::new(&input, inputs), Store::Add);
        compute_pair(simd, threads, [(to_input, &mut input_grad), (to_weight, &mut weight_grad)]);
        Ok(())
    }
}

/// Leaves the argument's gradient in `output_grad`, and each group's part of the bias's in `sums`.
fn activation_grads(
    simd: impl Simd,
    threads: &mut Threads,
    op: LinearBackward<'_>,
    activation: Activation,
    argument: &Buffer,
    sums: &mut [f32],
) -> Result<()> {
    let width = op.shape.outputs;
    let len = group_height(op.shape.rows, width) * width;
    let arguments = argument.host_read()?;
    let mut grads = op.output_grad.host_write()?;
    let mut sums = sums.chunks_mut(width);
    let groups = grads.chunks_mut(len).zip(arguments.chunks(len)).map(|it| (it, sums.next()));
    threads.for_each(groups, |_, ((grads, arguments), sums)| {
        simd.vectorize(
            #[inline(always)]
            || through_activation(simd, activation, arguments, grads),
        );
        sum_columns(simd, grads, sums);
    });
    Ok(())
}

/// As [`activation_grads`], but the gradient is left in `argument`, which alone is wide enough.
fn gate_grads(
    simd: impl Simd,
    threads: &mut Threads,
    op: LinearBackward<'_>,
    activation: Activation,
    argument: &Buffer,
    sums: &mut [f32],
) -> Result<()> {
    let width = op.shape.outputs;
    let len = group_height(op.shape.rows, width) * width;
    let mut arguments = argument.host_write()?;
    let grads = op.output_grad.host_read()?;
    let mut sums = sums.chunks_mut(width);
    let groups = arguments.chunks_mut(len).zip(grads.chunks(len / 2)).map(|it| (it, sums.next()));
    threads.for_each(groups, |_, ((arguments, grads), sums)| {
        simd.vectorize(
            #[inline(always)]
            || {
                for (row, grads) in arguments.chunks_exact_mut(width).zip(grads.chunks(width / 2)) {
                    through_gate(simd, activation, row, grads);
                }
            },
        );
        sum_columns(simd, arguments, sums);
    });
    Ok(())
}

fn sum_columns(simd: impl Simd, rows: &[f32], sums: Option<&mut [f32]>) {
    let Some(sums) = sums else { return };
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
