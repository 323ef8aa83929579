//! The products that a job's layers will ask cuBLASLt for, as a ledger lists them.

use anyhow::Result;
use coord_compute::ops::linear::Dense;
use coord_compute::ops::{Classify, ClassifyGrads, Linear, LinearBackward, LinearShape, Store};
use coord_compute::{Backend, Buffer, LayerShape};
use coord_nvidia::Product;

use crate::gpu::Gpu;
use crate::ledger::Ledger;

/// Their spans lie in no memory.
pub fn products(gpu: &Gpu, layers: &[LayerShape]) -> Result<Vec<Product>> {
    let mut ledger = Ledger::of(gpu.hardware, gpu.precision, gpu.paths, gpu.scratch);
    for &layer in layers {
        match layer {
            LayerShape::Linear(layer) => both_passes(&mut ledger, layer)?,
            LayerShape::Classifier(shape) => classify(&mut ledger, shape)?,
            LayerShape::Norm { .. } | LayerShape::Attention { .. } => {}
        }
    }
    Ok(ledger.products())
}

fn tensor(ledger: &mut Ledger, len: usize) -> Result<Buffer> {
    ledger.allocate_as(ledger.compute_type(), len)
}

fn both_passes(ledger: &mut Ledger, layer: Dense) -> Result<()> {
    let Dense { shape, biased, activation, gated, after } = layer;
    let LinearShape { rows, inputs, outputs } = shape;
    let input = &tensor(ledger, rows * inputs)?;
    let weight = &tensor(ledger, outputs * inputs)?;
    let output = &tensor(ledger, rows * layer.output_width())?;
    let argument = &tensor(ledger, rows * outputs)?;
    let activation = activation.map(|activation| (activation, argument));
    let bias = &tensor(ledger, outputs)?;
    let bias = biased.then_some(bias);
    ledger.linear(Linear { shape, input, weight, bias, activation, gated, output })?;
    let weight_grad = &ledger.allocate(outputs * inputs)?;
    ledger.linear_backward(LinearBackward {
        shape,
        input,
        weight,
        activation,
        gated,
        output_grad: output,
        input_grad: input,
        input_grad_store: Store::Overwrite,
        weight_grad,
        bias_grad: None,
        input_activation: after.map(|activation| (activation, input)),
        input_bias_grad: None,
    })
}

fn classify(ledger: &mut Ledger, shape: LinearShape) -> Result<()> {
    let LinearShape { rows, inputs, outputs } = shape;
    let input = &tensor(ledger, rows * inputs)?;
    let weight = &tensor(ledger, outputs * inputs)?;
    let weight_grad = &ledger.allocate(outputs * inputs)?;
    let labels = &ledger.allocate(rows)?;
    let totals = &ledger.allocate(2)?;
    let grads =
        ClassifyGrads { scale: 1.0, z_loss: 0.0, input_grad: input, weight_grad, bias_grad: None };
    ledger.classify(Classify {
        shape,
        input,
        weight,
        bias: None,
        labels,
        row_weights: labels,
        totals,
        grads: Some(grads),
    })
}
