//! LayerNorm.

use super::{Case, Data, ROUNDED_ONCE, case, dropout_at, origins};
use crate::ops::{AddNorm, AddNormBackward};

#[derive(Clone, Copy)]
pub struct Norm {
    pub rows: usize,
    pub width: usize,
    pub dropout: bool,
    pub residual: bool,
    /// As a pre-LayerNorm block calls it.
    pub sum: bool,
}

impl Norm {
    /// As BERT calls it in training.
    pub fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, dropout: true, residual: true, sum: false }
    }

    fn describe(self) -> String {
        let Self { rows, width, dropout, sum, .. } = self;
        format!("rows={rows} width={width} dropout={dropout} sum={sum}")
    }

    pub fn forward(self, data: Data) -> Case {
        let Self { rows, width, dropout, residual, sum } = self;
        case(format!("add_norm {} residual={residual}", self.describe()), move |trial| {
            let mut input = trial.values(rows * width, 1.0);
            match data {
                Data::Plain => {}
                Data::Large => input.iter_mut().for_each(|value| *value += 200.0),
                Data::Ties => input.fill(0.0),
            }
            let origins = origins(trial, rows)?;
            let added = trial.real_input("residual", rows * width, 1.0)?;
            let kept = trial.real_output("sum", ROUNDED_ONCE, rows * width)?;
            let op = AddNorm {
                width,
                epsilon: 1e-3,
                input: &trial.real("input", ROUNDED_ONCE, &input)?,
                dropout: dropout.then(|| dropout_at(&origins)),
                residual: residual.then_some(&added),
                sum: sum.then_some(&kept),
                gain: &trial.input("gain", width, 2.0)?,
                bias: &trial.input("bias", width, 1.0)?,
                inverse_deviation: &trial.output("inverse_deviation", rows)?,
                output: &trial.real_output("output", ROUNDED_ONCE, rows * width)?,
            };
            trial.backend.add_norm(op)
        })
        .with(data)
    }

    pub fn backward(self) -> Case {
        let Self { rows, width, dropout, sum, .. } = self;
        case(format!("add_norm_backward {}", self.describe()), move |trial| {
            let sum_grad = trial.real_input("sum_grad", rows * width, 1.0)?;
            let origins = origins(trial, rows)?;
            let op = AddNormBackward {
                width,
                normalised: &trial.real_input("normalised", rows * width, 1.7)?,
                inverse_deviation: &trial.input("inverse_deviation", rows, 2.0)?,
                dropout: dropout.then(|| dropout_at(&origins)),
                gain: &trial.input("gain", width, 2.0)?,
                grad: &trial.real_random("grad", ROUNDED_ONCE, rows * width, 1.0)?,
                sum_grad: sum.then_some(&sum_grad),
                input_grad: &trial.real_output("input_grad", ROUNDED_ONCE, rows * width)?,
                gain_grad: &trial.updated("gain_grad", width, 1.0)?,
                bias_grad: &trial.updated("bias_grad", width, 1.0)?,
            };
            trial.backend.add_norm_backward(op)
        })
    }
}
