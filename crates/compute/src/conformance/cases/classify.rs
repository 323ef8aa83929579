//! The classifier.

use anyhow::Result;

use super::{Case, Data, case, describe};
use crate::Buffer;
use crate::conformance::trial::{Expect, Trial};
use crate::ops::{Classify, ClassifyGrads, LinearShape};

/// Logits of about 4 are rounded, and `exp` turns their absolute error into a relative one.
const OF_GRADS: Expect = Expect::Rounded(16);

#[derive(Clone, Copy)]
pub struct Classifier {
    pub shape: LinearShape,
    pub training: bool,
    pub biased: bool,
    /// How the loss and the count of right guesses must compare.
    pub totals: Expect,
}

impl Classifier {
    pub fn new(rows: usize, inputs: usize, outputs: usize) -> Self {
        let shape = LinearShape { rows, inputs, outputs };
        Self { shape, training: true, biased: true, totals: Expect::Rounded(1) }
    }

    pub fn evaluating(self) -> Self {
        Self { training: false, ..self }
    }

    pub fn unbiased(self) -> Self {
        Self { biased: false, ..self }
    }

    pub fn classify(self, data: Data) -> Case {
        let Self { shape, training, biased, totals } = self;
        let LinearShape { rows, inputs, outputs } = shape;
        let name = format!("classify {} training={training} bias={biased}", describe(shape));
        case(name, move |trial| {
            let [input, weight, bias, labels] = &layer(trial, shape, data)?;
            let row_weights: Vec<f32> = (1..=rows).map(|row| (row % 5) as f32 / 4.0).collect();
            let row_weights = &trial.buffer("row_weights", Expect::Exact, &row_weights)?;
            let totals = &trial.buffer("totals", totals, &[1.5f32, 2.5])?;
            let bias_grad = &trial.random("bias_grad", OF_GRADS, outputs, 0.1)?;
            let grads = ClassifyGrads {
                scale: 0.7,
                input_grad: &trial.real_output("input_grad", OF_GRADS, rows * inputs)?,
                weight_grad: &trial.random("weight_grad", OF_GRADS, outputs * inputs, 0.1)?,
                bias_grad: biased.then_some(bias_grad),
            };
            let (bias, grads) = (biased.then_some(bias), training.then_some(grads));
            let op = Classify { shape, input, weight, bias, labels, row_weights, totals, grads };
            trial.backend.classify(op)
        })
        .with(data)
    }
}

/// Inputs, weights, biases and labels, of which a good share are predicted and a good share not.
fn layer(trial: &mut Trial<'_>, shape: LinearShape, data: Data) -> Result<[Buffer; 4]> {
    let LinearShape { rows, inputs, outputs } = shape;
    let mut input = trial.values(rows * inputs, 1.0);
    let weight = trial.values(outputs * inputs, 1.0);
    let mut bias = trial.values(outputs, 0.5);
    let mut labels = trial.indices(rows, outputs);
    // The last class has a product of its own on a GPU.
    labels.last_mut().into_iter().for_each(|label| *label = outputs as u32 - 1);
    for (row, &label) in input.chunks_mut(inputs).zip(&labels).step_by(2) {
        row.copy_from_slice(&weight[label as usize * inputs..][..inputs]);
    }
    let factor = match data {
        Data::Plain => 12.0 / (inputs as f32).max(12.0),
        Data::Large => 600.0 / inputs as f32,
        Data::Ties => 0.0,
    };
    input.iter_mut().for_each(|value| *value *= factor);
    if data == Data::Ties {
        let tied = [outputs / 3, outputs / 3 + 1, outputs - 1];
        tied.iter().for_each(|&class| bias[class] = 1.0);
        labels = (0..rows).map(|row| tied[row % 3] as u32).collect();
    }
    Ok([
        trial.real("input", Expect::Exact, &input)?,
        trial.real("weight", Expect::Exact, &weight)?,
        trial.real("bias", Expect::Exact, &bias)?,
        trial.buffer("labels", Expect::Exact, &labels)?,
    ])
}
