//! The classifier and its loss, for as many rows at a time as the scratch holds logits.

use anyhow::ensure;
use coord_compute::Buffer;
use coord_compute::ops::{Classify, Linear, LinearBackward, LinearShape, Store};

use super::*;
use crate::column_sums::add_rows;
use crate::kernels::CrossEntropy;
use crate::scratch::take;

/// The largest of the equal parts in which the rows are taken.
pub fn at_once(gpu: &Gpu, shape: LinearShape) -> Result<LinearShape> {
    let most = gpu.scratch()?.logits.len() / shape.outputs;
    ensure!(most > 0, "classify: there are more classes than were reserved for");
    Ok(LinearShape { rows: shape.rows.div_ceil(shape.rows.div_ceil(most).max(1)), ..shape })
}

impl Run for Classify<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let Self { weight, bias, grads, .. } = self;
        let scratch = gpu.scratch()?;
        let terms = &take(&scratch.words, 2 * self.shape.rows)?;
        let most = at_once(gpu, self.shape)?.rows.max(1);
        for first in (0..self.shape.rows).step_by(most) {
            let shape = LinearShape { rows: most.min(self.shape.rows - first), ..self.shape };
            let part = |of: &Buffer, width| of.slice(first * width..(first + shape.rows) * width);
            let input = &part(self.input, shape.inputs);
            let logits = &scratch.logits.prefix(shape.rows * shape.outputs);
            let (activation, gated) = (None, false);
            Linear { shape, input, weight, bias, activation, gated, output: logits }.run(gpu)?;
            let call = CrossEntropy {
                logits,
                labels: &part(self.labels, 1),
                row_weights: &part(self.row_weights, 1),
                terms: &part(terms, 2),
                classes: shape.outputs,
                is_training: grads.is_some(),
                scale: grads.map_or(0.0, |it| it.scale),
                z_loss: grads.map_or(0.0, |it| it.z_loss),
            };
            gpu.launch_groups(shape.rows, call)?;
            let Some(grads) = grads else { continue };
            let backward = LinearBackward {
                shape,
                input,
                weight,
                activation,
                gated,
                output_grad: logits,
                input_grad: &part(grads.input_grad, shape.inputs),
                input_grad_store: Store::Overwrite,
                weight_grad: grads.weight_grad,
                bias_grad: grads.bias_grad,
                input_activation: None,
                input_bias_grad: None,
            };
            backward.run(gpu)?;
        }
        add_rows(gpu, terms, Some(self.totals))
    }
}
