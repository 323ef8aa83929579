//! The functions that may follow a linear layer.

use std::f64::consts::{FRAC_2_PI, PI, SQRT_2};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    GeluErf,
    GeluTanh,
    Relu,
    Tanh,
    Silu,
}

impl Activation {
    /// The value and the slope at `x`.
    pub(crate) fn reference(self, x: f64) -> (f64, f64) {
        match self {
            Self::GeluErf => {
                let below = 0.5 * libm::erfc(-x / SQRT_2);
                let density = (-0.5 * x * x).exp() / (2.0 * PI).sqrt();
                (x * below, below + x * density)
            }
            Self::GeluTanh => {
                let tanh = (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh();
                let inner_slope = FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
                let below = 0.5 * (1.0 + tanh);
                (x * below, below + 0.5 * x * (1.0 - tanh * tanh) * inner_slope)
            }
            Self::Relu if x <= 0.0 => (0.0, 0.0),
            Self::Relu => (x, 1.0),
            Self::Tanh => (x.tanh(), 1.0 - x.tanh().powi(2)),
            Self::Silu => {
                let logistic = 1.0 / (1.0 + (-x).exp());
                (x * logistic, logistic * (1.0 + x * (1.0 - logistic)))
            }
        }
    }
}
