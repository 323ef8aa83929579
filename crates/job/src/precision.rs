//! The format that a job computes in.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{DeviceKind, Gpu, refuse};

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

/// What a user asks for, before the job's devices are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PrecisionRequest {
    #[default]
    Auto,
    /// Like `Auto`, but a stored `f32` does not hold it back.
    Sixteen,
    Exactly(Precision),
}

impl PrecisionRequest {
    /// The one precision of a job on `gpus`. A job that resumes keeps the `stored` one unless it is
    /// told otherwise.
    pub fn resolve(
        self,
        stored: Option<Precision>,
        device: DeviceKind,
        gpus: &[Gpu],
    ) -> Result<Precision> {
        let gpus = if device == DeviceKind::Cuda { gpus } else { &[] };
        let oldest = gpus.iter().min_by_key(|gpu| gpu.architecture);
        let best = oldest.map_or(Precision::F32, |gpu| Precision::best_for(gpu.architecture));
        let (wanted, reason) = match (self, stored) {
            (Self::Exactly(asked), _) => (asked, "--precision is"),
            (Self::Sixteen, Some(Precision::F32)) | (_, None) => return Ok(best),
            (_, Some(stored)) => (stored, "this job has so far trained in"),
        };
        match oldest {
            None if wanted == Precision::Fp16 => refuse!(
                "{reason} {wanted}, but the CPU computes in f32 or bf16 only. Give --precision \
                 f32, or train on GPUs"
            ),
            Some(gpu) if gpu.architecture < wanted.first_architecture() => refuse!(
                "{reason} {wanted}, which needs sm_{} or newer, but {} is sm_{}. Give --precision \
                 {best}, or leave that card out",
                wanted.first_architecture(),
                gpu.name,
                gpu.architecture
            ),
            _ => Ok(wanted),
        }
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

#[cfg(test)]
mod tests {
    use super::Precision::{Bf16, F32, Fp16};
    use super::PrecisionRequest::{Auto, Exactly, Sixteen};
    use super::*;
    use crate::Refusal;

    fn on(
        cards: &[u32],
        request: PrecisionRequest,
        stored: Option<Precision>,
    ) -> Result<Precision> {
        let gpu = |&architecture| Gpu {
            uuid: String::new(),
            name: format!("card {architecture}"),
            memory_bytes: 0,
            architecture,
        };
        let device = if cards.is_empty() { DeviceKind::Cpu } else { DeviceKind::Cuda };
        request.resolve(stored, device, &cards.iter().map(gpu).collect::<Vec<_>>())
    }

    #[test]
    fn the_oldest_card_decides_unless_the_job_has_begun() {
        let cards: [&[u32]; 6] = [&[], &[61], &[70], &[90, 75], &[80], &[120, 86]];
        let chosen = cards.map(|cards| on(cards, Auto, None).unwrap());
        assert_eq!(chosen, [F32, F32, Fp16, Fp16, Bf16, Bf16]);
        assert_eq!(on(&[90], Auto, Some(F32)).unwrap(), F32);
        assert_eq!(on(&[90], Sixteen, Some(Fp16)).unwrap(), Fp16);
        assert_eq!(on(&[90], Sixteen, Some(F32)).unwrap(), Bf16);
        assert_eq!(on(&[], Sixteen, None).unwrap(), F32);
        assert_eq!(on(&[], Exactly(Bf16), None).unwrap(), Bf16);
        assert_eq!(on(&[], Auto, Some(Bf16)).unwrap(), Bf16);
        assert_eq!(on(&[90], Exactly(F32), Some(Bf16)).unwrap(), F32);
    }

    #[test]
    fn a_precision_that_a_device_lacks_is_refused_with_one_that_it_has() {
        for (result, words) in [
            (on(&[90, 75], Exactly(Bf16), None), "card 75 is sm_75. Give --precision fp16"),
            (on(&[61], Auto, Some(Fp16)), "so far trained in fp16"),
            (on(&[], Exactly(Fp16), None), "bf16 only. Give --precision f32"),
        ] {
            let error = result.unwrap_err();
            assert!(error.is::<Refusal>() && error.to_string().contains(words), "{error}");
        }
    }
}
