//! Which instruction set the kernels run with.

use std::fmt;

use anyhow::Result;
use coord_job::refuse;

use super::matmul::Products;
use super::simd;

const VARIABLE: &str = "COORD_CPU_ISA";

/// An instruction set that this machine can run. It displays as `avx512`, `avx2`, `neon` or
/// `portable`.
#[derive(Clone, Copy)]
pub struct InstructionSet(pub(super) Proof);

#[derive(Clone, Copy)]
pub(super) enum Proof {
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    Portable(simd::Portable),
}

/// Evaluates `$body` with `$simd` bound to the set's implementation of `Simd`.
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Proof::Neon($simd) => $body,
            $crate::isa::Proof::Portable($simd) => $body,
        }
    };
}
pub(super) use with_simd;

impl InstructionSet {
    /// The fastest comes first, and `portable` last.
    pub fn available() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Proof::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Proof::Avx2),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Proof::Neon),
            Some(Proof::Portable(simd::Portable)),
        ];
        detected.into_iter().flatten().map(Self).collect()
    }

    /// The one that `COORD_CPU_ISA` names, or else the fastest.
    pub fn from_environment() -> Result<Self> {
        Self::choose(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    /// With the processor's own instruction, if this set is the one that it extends.
    pub(super) fn bf16_products(self) -> Products {
        #[cfg(target_arch = "x86_64")]
        if let Proof::Avx512(base) = self.0
            && let Some(native) = simd::Avx512Bf16::detect(base)
        {
            return Products::NativeBf16(native);
        }
        Products::EmulatedBf16
    }

    fn choose(name: &str) -> Result<Self> {
        let available = Self::available();
        if let Some(set) = available.iter().find(|set| name.is_empty() || set.to_string() == name) {
            return Ok(*set);
        }
        let names = available.iter().map(Self::to_string).collect::<Vec<_>>().join(", ");
        refuse!("{VARIABLE} is {name:?}, which this processor lacks; unset it or use: {names}")
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self.0 {
            #[cfg(target_arch = "x86_64")]
            Proof::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Proof::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Proof::Neon(_) => "neon",
            Proof::Portable(_) => "portable",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_is_chosen_by_name_and_an_unknown_name_is_refused() {
        for set in InstructionSet::available() {
            let name = set.to_string();
            assert_eq!(InstructionSet::choose(&name).unwrap().to_string(), name);
        }
        let error = InstructionSet::choose("mmx").err().unwrap();
        assert!(error.is::<coord_job::Refusal>());
        assert!(error.to_string().contains("portable"), "{error}");
    }
}
