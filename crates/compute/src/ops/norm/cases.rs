//! The conformance cases of the norms.

use crate::case::{ROUNDED_ONCE, ROWS};
use crate::ops::*;

pub fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    let both = |norm: Norm| [norm.forward(Data::Plain), norm.backward()];
    let mut all = Vec::new();
    match depth {
        Depth::Quick => {
            for (width, on) in [(19, false), (19, true), (24, false), (24, true)] {
                all.extend(both(Norm {
                    dropout: on,
                    residual: on,
                    sum: !on,
                    input_bias: on,
                    ..Norm::new(7, width)
                }));
            }
            for width in [19, 24] {
                all.extend(both(Norm::rms(7, width)));
                all.extend(both(Norm { biased: false, ..Norm::new(7, width) }));
            }
            all.extend(both(Norm::rms(2, 1032)));
        }
        Depth::Full => {
            for width in [130, 136] {
                let undropped = Norm { dropout: false, ..Norm::new(5, width) };
                all.push(undropped.forward(Data::Large));
                all.push(Norm { residual: false, ..undropped }.forward(Data::Ties));
            }
            for (rows, width) in [(0, 8), (3, 1100), (270, 26), (9, 776), (3, 1032)] {
                all.extend(both(Norm { sum: true, ..Norm::new(rows, width) }));
            }
            for (rows, width) in [(1, 3), (33, 64), (270, 8), (5, 1024)] {
                all.extend(both(Norm::new(rows, width)));
            }
            for (rows, width) in [(0, 8), (270, 26), (9, 576), (3, 1100), (5, 1096)] {
                all.extend(both(Norm::rms(rows, width)));
            }
            for (rows, width) in [(9, 8192), (80, 2056), (2, 8200)] {
                all.extend(both(Norm::new(rows, width)));
            }
            all.push(Norm { residual: false, ..Norm::rms(5, 136) }.forward(Data::Ties));
        }
        Depth::Production => {
            for (width, sum) in [(768, false), (1024, false), (1280, true)] {
                all.extend(both(Norm { sum, ..Norm::new(ROWS, width) }));
            }
            // The wider a row, the fewer of them fill a card.
            for (rows, width) in [(ROWS, 576), (2051, 2048), (1027, 4096), (515, 8192)] {
                all.extend(both(Norm::rms(rows, width)));
            }
            all.extend(both(Norm { biased: false, dropout: false, ..Norm::new(ROWS, 768) }));
        }
    }
    all
}

#[derive(Clone, Copy)]
pub struct Norm {
    pub kind: NormKind,
    pub biased: bool,
    pub rows: usize,
    pub width: usize,
    pub dropout: bool,
    pub residual: bool,
    /// As a pre-norm block calls it.
    pub sum: bool,
    /// Whether its backward pass sums the gradient of the bias of the layer before.
    pub input_bias: bool,
}

impl Norm {
    /// As BERT calls it in training.
    pub fn new(rows: usize, width: usize) -> Self {
        let kind = NormKind::Layer;
        Self {
            kind,
            biased: true,
            rows,
            width,
            dropout: true,
            residual: true,
            sum: false,
            input_bias: true,
        }
    }

    /// As Llama calls it.
    pub fn rms(rows: usize, width: usize) -> Self {
        let kind = NormKind::Rms;
        Self {
            kind,
            biased: false,
            rows,
            width,
            dropout: false,
            residual: true,
            sum: true,
            input_bias: false,
        }
    }

    fn describe(self) -> String {
        let Self { kind, biased, rows, width, dropout, sum, .. } = self;
        format!("rows={rows} width={width} dropout={dropout} sum={sum} {kind:?} bias={biased}")
    }

    pub fn forward(self, data: Data) -> Case {
        let Self { kind, biased, rows, width, dropout, residual, sum, .. } = self;
        case(format!("add_norm {} residual={residual}", self.describe()), move |trial| {
            let mut input = trial.values(rows * width, 1.0);
            match data {
                Data::Plain => {}
                Data::Large => input.iter_mut().for_each(|value| *value += 200.0),
                Data::Ties => input.fill(0.0),
            }
            let origins = trial.origins(rows)?;
            let added = trial.input("residual", rows * width, 1.0)?;
            let kept = trial.output("sum", ROUNDED_ONCE, rows * width)?;
            let bias = trial.f32_input("bias", width, 1.0)?;
            let op = AddNorm {
                kind,
                width,
                epsilon: 1e-3,
                input: &trial.tensor("input", ROUNDED_ONCE, &input)?,
                dropout: dropout.then(|| Trial::dropout(&origins)),
                residual: residual.then_some(&added),
                sum: sum.then_some(&kept),
                gain: &trial.f32_input("gain", width, 2.0)?,
                bias: biased.then_some(&bias),
                inverse_deviation: &trial.f32_output("inverse_deviation", rows)?,
                output: &trial.output("output", ROUNDED_ONCE, rows * width)?,
            };
            trial.backend.add_norm(op)
        })
        .with(data)
    }

    pub fn backward(self) -> Case {
        let Self { kind, biased, rows, width, dropout, sum, input_bias, .. } = self;
        case(
            format!("add_norm_backward {} input_bias={input_bias}", self.describe()),
            move |trial| {
                let sum_grad = trial.input("sum_grad", rows * width, 1.0)?;
                let origins = trial.origins(rows)?;
                let bias_grad = trial.f32_updated("bias_grad", width, 1.0)?;
                let op = AddNormBackward {
                    kind,
                    width,
                    normalised: &trial.input("normalised", rows * width, 1.7)?,
                    inverse_deviation: &trial.f32_input("inverse_deviation", rows, 2.0)?,
                    dropout: dropout.then(|| Trial::dropout(&origins)),
                    gain: &trial.f32_input("gain", width, 2.0)?,
                    grad: &trial.random("grad", ROUNDED_ONCE, rows * width, 1.0)?,
                    sum_grad: sum.then_some(&sum_grad),
                    input_grad: &trial.output("input_grad", ROUNDED_ONCE, rows * width)?,
                    gain_grad: &trial.f32_updated("gain_grad", width, 1.0)?,
                    bias_grad: biased.then_some(&bias_grad),
                    input_bias_grad: None,
                };
                let sums = &trial.f32_random("input_bias_grad", Expect::Rounded(3), width, 1.0)?;
                let input_bias_grad = input_bias.then_some(sums);
                trial.backend.add_norm_backward(AddNormBackward { input_bias_grad, ..op })
            },
        )
    }
}
