//! Linear layers. The bias and the activation are the product's epilogue; a gate is a pass of its own.

use coord_compute::Buffer;
use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};

use super::*;
use crate::column_sums::{add_argument_grads, add_rows};
use crate::kernels::{Gate, Slopes};
use crate::product::{Epilogue, Matrix, Product};

impl Run for Linear<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let LinearShape { rows, inputs, outputs } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        let matrix = |buffer| Matrix::new(buffer, [rows, outputs]);
        let (gate, activation) =
            if self.gated { (self.activation, None) } else { (None, self.activation) };
        let product = Product::new(
            &Matrix::new(self.input, [rows, inputs]),
            &Matrix::new(self.weight, [outputs, inputs]).transposed(),
            &matrix(gate.map_or(self.output, |(_, argument)| argument)),
            Store::Overwrite,
        );
        let epilogue =
            activation.map(|(kind, argument)| Epilogue::Activate(kind, matrix(argument)));
        Product { bias: self.bias.cloned(), epilogue, ..product }.run(gpu)?;
        gate.map_or(Ok(()), |gate| pass_gate(gpu, gate, self.output, rows, false))
    }
}

impl Run for LinearBackward<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let LinearShape { rows, inputs, outputs } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        match self.activation.zip(self.bias_grad) {
            Some((activation, sums)) => {
                add_argument_grads(gpu, activation, self.output_grad, sums)?
            }
            None => add_rows(gpu, self.output_grad, self.bias_grad)?,
        }
        let grad = match self.activation {
            None => self.output_grad,
            Some(gate) if self.gated => {
                pass_gate(gpu, gate, self.output_grad, rows, true).map(|()| gate.1)?
            }
            Some((kind, argument)) => {
                let (grad, len) = (self.output_grad, argument.len());
                gpu.launch_threads(len, Slopes { argument, grad, len, activation: Some(kind) })?;
                grad
            }
        };
        let grad = &Matrix::new(grad, [rows, outputs]);
        let as_input = |buffer| Matrix::new(buffer, [rows, inputs]);
        let as_weight = |buffer| Matrix::new(buffer, [outputs, inputs]);
        let of_input = Product::new(
            grad,
            &as_weight(self.weight),
            &as_input(self.input_grad),
            self.input_grad_store,
        );
        let epilogue = self.input_activation.map(|(kind, at)| Epilogue::Slope(kind, as_input(at)));
        Product { epilogue, ..of_input }.run(gpu)?;
        add_rows(gpu, self.input_grad, self.input_bias_grad)?;
        Product::new(
            &grad.transposed(),
            &as_input(self.input),
            &as_weight(self.weight_grad),
            Store::Add,
        )
        .run(gpu)
    }
}

fn pass_gate(
    gpu: &mut Gpu,
    (kind, argument): (Activation, &Buffer),
    gated: &Buffer,
    rows: usize,
    is_backward: bool,
) -> Result<()> {
    let width = gated.len() / rows;
    gpu.in_windows(&[Some(argument)], 2 * width, |gpu, window| {
        let gated = &gated.slice(window.start / 2..window.end / 2);
        let (argument, len) = (&argument.slice(window), gated.len());
        gpu.launch_threads(
            len,
            Gate { argument, gated, len, width, activation: Some(kind), is_backward },
        )
    })
}
