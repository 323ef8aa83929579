//! The format that a job computes in.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The format of activations and their gradients. Master weights, their gradients and the
/// optimizer's state are `f32` in every precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    F32,
    Bf16,
    /// With dynamic loss scaling.
    Fp16,
}

impl Precision {
    /// The first architecture (80 for `sm_80`) whose tensor cores take this format.
    pub fn first_architecture(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::Fp16 => 70,
            Self::Bf16 => 80,
        }
    }

    /// What `--precision auto` means on a GPU of `architecture`.
    pub fn best_for(architecture: u32) -> Self {
        let available = |precision: &Self| precision.first_architecture() <= architecture;
        [Self::Bf16, Self::Fp16].into_iter().find(available).unwrap_or(Self::F32)
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
        })
    }
}

/// How `fp16` keeps small gradients from vanishing. A step whose gradients overflow is computed
/// again at half the scale.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScaling {
    pub initial: f64,
    /// The scale doubles after this many updates without an overflow.
    pub window: u64,
}

impl Default for LossScaling {
    fn default() -> Self {
        Self { initial: 65536.0, window: 2000 }
    }
}
