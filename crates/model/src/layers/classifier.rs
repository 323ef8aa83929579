//! A projection onto classes, with softmax cross-entropy.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Classify, ClassifyGrads, LinearShape};

use crate::{Blueprint, Context, Init, Parameter};

/// The right answer for each row.
pub struct Labels {
    /// `u32 [rows]`, checked against the number of classes.
    pub classes: Buffer,
    /// `[rows]`, how much each row counts.
    pub weights: Buffer,
}

pub struct Classifier {
    pub(crate) inputs: usize,
    pub(crate) classes: usize,
    pub(crate) weight: Parameter,
    pub(crate) bias: Option<Parameter>,
}

impl Classifier {
    /// `weight` is `[classes, inputs]`, and may be an embedding's table.
    pub fn new(
        blueprint: &mut Blueprint,
        weight: Parameter,
        bias_name: &str,
        [classes, inputs]: [usize; 2],
    ) -> Self {
        let bias = blueprint.parameter(vec![bias_name.into()], &[classes], Init::Constant(0.0));
        Self { inputs, classes, weight, bias: Some(bias) }
    }

    pub fn unbiased(weight: Parameter, [classes, inputs]: [usize; 2]) -> Self {
        Self { inputs, classes, weight, bias: None }
    }

    /// Adds the weighted loss and the weight of the right guesses to `totals`. The backward pass
    /// is part of it, if `backward` gives the loss's scale and room for the input's gradient.
    pub fn compute(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        labels: &Labels,
        totals: &Buffer,
        backward: Option<(f32, &Buffer)>,
    ) -> Result<()> {
        let weights = context.weights;
        let (weight_grad, bias_grad) =
            (&weights.grad(self.weight), self.bias.map(|it| weights.grad(it)));
        let rows = labels.classes.len();
        context.backend.classify(Classify {
            shape: LinearShape { rows, inputs: self.inputs, outputs: self.classes },
            input,
            weight: &weights.value(self.weight),
            bias: self.bias.map(|bias| weights.value(bias)).as_ref(),
            labels: &labels.classes,
            row_weights: &labels.weights,
            totals,
            grads: backward.map(|(scale, input_grad)| ClassifyGrads {
                scale: scale * context.loss_scale,
                input_grad,
                weight_grad,
                bias_grad: bias_grad.as_ref(),
            }),
        })
    }
}
