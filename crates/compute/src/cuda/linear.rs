//! Linear layers and the classifier.

use std::ops::Range;

use anyhow::Result;
use coord_cuda::{Matrix, Span};

use super::CudaBackend;
use super::launch::{flat, warp_per_row};
use super::rows::add_column_sums;
use super::scratch::take;
use crate::Buffer;
use crate::ops::{Activation, Classify, Linear, LinearBackward, LinearShape, Store};

/// The rows of logits that are held at once: enough to fill a card, in 120 MiB for BERT.
pub(super) const CLASSIFIED_AT_ONCE: usize = 1024;

/// `enum Activation` of linear.cu.
fn activation_code(activation: Activation) -> usize {
    match activation {
        Activation::GeluErf => 0,
        Activation::GeluTanh => 1,
        Activation::Relu => 2,
        Activation::Tanh => 3,
    }
}

fn multiply(gpu: &CudaBackend, factors: [Matrix; 2], output: Matrix, store: Store) -> Result<()> {
    gpu.blas.multiply(factors, output, store == Store::Add, gpu.scratch()?.workspace.span())
}

/// A layer's input and weight, or their gradients.
#[derive(Clone, Copy)]
struct Layer {
    input: Matrix,
    weight: Matrix,
}

impl Layer {
    fn new(gpu: &CudaBackend, shape: LinearShape, input: &Buffer, weight: &Buffer) -> Result<Self> {
        Ok(Self {
            input: gpu.matrix(input, [shape.rows, shape.inputs])?,
            weight: gpu.matrix(weight, [shape.outputs, shape.inputs])?,
        })
    }

    fn rows(self, rows: &Range<usize>) -> Result<Self> {
        let [_, width] = self.input.shape();
        let span = self.input.span().slice(rows.start * width..rows.end * width)?;
        Ok(Self { input: Matrix::new(span, rows.len(), width)?, ..self })
    }

    fn apply(self, gpu: &CudaBackend, output: Matrix) -> Result<()> {
        multiply(gpu, [self.input, self.weight.transpose()], output, Store::Overwrite)
    }

    fn propagate(
        self,
        gpu: &CudaBackend,
        output_grad: Matrix,
        (grads, bias_grad): (Self, Span),
        input_store: Store,
    ) -> Result<()> {
        multiply(gpu, [output_grad, self.weight], grads.input, input_store)?;
        multiply(gpu, [output_grad.transpose(), self.input], grads.weight, Store::Add)?;
        add_column_sums(gpu, output_grad, None, bias_grad)
    }
}

pub(super) fn forward(gpu: &CudaBackend, op: Linear<'_>) -> Result<()> {
    op.validate()?;
    let LinearShape { rows, outputs, .. } = op.shape;
    let bias = gpu.span(op.bias)?;
    let output = gpu.matrix(op.output, [rows, outputs])?;
    let (product, activated, code) = match op.activation {
        Some((activation, argument)) => (
            gpu.matrix(argument, [rows, outputs])?,
            Some(output.span()),
            activation_code(activation),
        ),
        None => (output, None, 0),
    };
    Layer::new(gpu, op.shape, op.input, op.weight)?.apply(gpu, product)?;
    launch!(gpu, c"add_bias", warp_per_row(rows);
        product.span(), bias, activated, rows, outputs, code)
}

pub(super) fn backward(gpu: &CudaBackend, op: LinearBackward<'_>) -> Result<()> {
    op.validate()?;
    let LinearShape { rows, outputs, .. } = op.shape;
    let layer = Layer::new(gpu, op.shape, op.input, op.weight)?;
    let grads = Layer::new(gpu, op.shape, op.input_grad, op.weight_grad)?;
    let bias_grad = gpu.span(op.bias_grad)?;
    let output_grad = gpu.matrix(op.output_grad, [rows, outputs])?;
    if let Some((activation, argument)) = op.activation {
        let len = rows * outputs;
        let argument = gpu.span(argument)?;
        launch!(gpu, c"activation_backward", flat(len);
            output_grad.span(), argument, len, activation_code(activation))?;
    }
    layer.propagate(gpu, output_grad, (grads, bias_grad), op.input_grad_store)
}

pub(super) fn classify(gpu: &CudaBackend, op: Classify<'_>) -> Result<()> {
    op.validate()?;
    let LinearShape { rows, outputs: classes, .. } = op.shape;
    let layer = Layer::new(gpu, op.shape, op.input, op.weight)?;
    let unbiased = || anyhow::anyhow!("the GPU has no classifier without a bias; use --device cpu");
    let bias = gpu.span(op.bias.ok_or_else(unbiased)?)?;
    let labels = gpu.span(op.labels)?;
    let row_weights = gpu.span(op.row_weights)?;
    let totals = gpu.span(op.totals)?;
    let (scratch, scale) = (gpu.scratch()?, op.grads.map_or(0.0, |grads| grads.scale));
    for first in (0..rows).step_by(CLASSIFIED_AT_ONCE) {
        let part = first..rows.min(first + CLASSIFIED_AT_ONCE);
        let (layer, count) = (layer.rows(&part)?, part.len());
        let logits = Matrix::new(take(&scratch.values, count * classes)?, count, classes)?;
        let scores = Matrix::new(take(&scratch.scores, 2 * count)?, count, 2)?;
        layer.apply(gpu, logits)?;
        launch!(gpu, c"cross_entropy", [count, 1, 1];
            logits.span(), bias, labels.slice(part.clone())?, row_weights.slice(part.clone())?,
            scores.span(), classes, op.grads.is_some(), scale, gpu.fault.span())?;
        add_column_sums(gpu, scores, None, totals)?;
        if let Some(grads) = op.grads {
            let bias_grad = gpu.span(grads.bias_grad.ok_or_else(unbiased)?)?;
            let grads = Layer::new(gpu, op.shape, grads.input_grad, grads.weight_grad)?;
            layer.propagate(gpu, logits, (grads.rows(&part)?, bias_grad), Store::Overwrite)?;
        }
    }
    Ok(())
}
