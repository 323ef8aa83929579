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
        if device == DeviceKind::Wgpu {
            return self.on_adapters(stored, gpus);
        }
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

    /// WGSL has no `bf16`. Without tensor cores `fp16` saves memory rather than time, so it is not
    /// taken unasked.
    fn on_adapters(self, stored: Option<Precision>, gpus: &[Gpu]) -> Result<Precision> {
        let lacks_f16 = gpus.iter().find(|gpu| !gpu.wgpu.is_some_and(|it| it.has_f16));
        let (wanted, reason) = match (self, stored) {
            (Self::Exactly(asked), _) => (asked, "--precision is"),
            (Self::Sixteen, _) if lacks_f16.is_none() => return Ok(Precision::Fp16),
            (Self::Sixteen, _) | (_, None) => return Ok(Precision::F32),
            (_, Some(stored)) => (stored, "this job has so far trained in"),
        };
        match (wanted, lacks_f16) {
            (Precision::Bf16, _) => refuse!(
                "{reason} bf16, but wgpu computes in f32 or fp16 only. Give --precision f32, or \
                 --device cpu"
            ),
            (Precision::Fp16, Some(gpu)) => {
                refuse!("{reason} fp16, which {} does not have. Give --precision f32", gpu.name)
            }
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
            wgpu: None,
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
    fn adapters_compute_in_f32_unless_all_have_f16_and_it_is_asked_for() {
        let on = |have_f16: &[bool], request: PrecisionRequest, stored| {
            let gpu = |&has_f16| Gpu {
                uuid: String::new(),
                name: "card".into(),
                memory_bytes: 0,
                architecture: 0,
                wgpu: Some(crate::WgpuTraits { has_f16, is_software: false }),
            };
            let gpus = Vec::from_iter(have_f16.iter().map(gpu));
            request.resolve(stored, DeviceKind::Wgpu, &gpus).map_err(|error| error.to_string())
        };
        assert_eq!(on(&[true], Auto, None), Ok(F32));
        assert_eq!(on(&[true], Auto, Some(Fp16)), Ok(Fp16));
        assert_eq!(on(&[true], Sixteen, None), Ok(Fp16));
        assert_eq!(on(&[true, false], Sixteen, None), Ok(F32));
        assert!(
            on(&[true, false], Exactly(Fp16), None).unwrap_err().contains("card does not have")
        );
        assert!(on(&[true], Auto, Some(Bf16)).unwrap_err().contains("so far trained in bf16"));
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
