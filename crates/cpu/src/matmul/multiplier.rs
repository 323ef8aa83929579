//! The ways in which a product multiplies: in `f32`, or in bf16 with sums in `f32`.

use super::pairs;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx512, Avx512Bf16};
use crate::simd::{LINE, Simd};

/// Which [`Multiplier`] a backend's products use.
#[derive(Clone, Copy, Default)]
pub enum Products {
    #[default]
    F32,
    EmulatedBf16,
    #[cfg(target_arch = "x86_64")]
    NativeBf16(Avx512Bf16),
}

pub type Vector<M> = <<M as Multiplier>::Simd as Simd>::Vector;

pub trait Multiplier: Copy {
    type Simd: Simd;
    /// The terms of a sum that one word of an operand holds.
    const TERMS: usize;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::vectorize`], for a kernel that calls [`Multiplier::accumulate`].
    #[inline(always)]
    fn enable(self, kernel: impl FnOnce()) {
        self.simd().vectorize(kernel);
    }

    fn accumulate(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self>;
}

#[derive(Clone, Copy)]
pub struct Plain<S>(pub S);

impl<S: Simd> Multiplier for Plain<S> {
    type Simd = S;
    const TERMS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn accumulate(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, sums)
    }
}

/// Gives the bits of `vdpbf16ps` on any processor, unless a product or a sum is out of the range
/// of normal numbers.
#[derive(Clone, Copy)]
pub struct Emulated<S>(pub S);

impl<S: Simd> Multiplier for Emulated<S> {
    type Simd = S;
    const TERMS: usize = 2;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn accumulate(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        let simd = self.0;
        let mut lanes = [[0.0; LINE]; 3];
        let [left, right, totals] = &mut lanes;
        simd.store(a, left);
        simd.store(b, right);
        simd.store(sums, totals);
        for lane in 0..S::LANES {
            totals[lane] = pairs::mul_add(simd, left[lane], right[lane], totals[lane]);
        }
        simd.load(totals)
    }
}

#[cfg(target_arch = "x86_64")]
impl Multiplier for Avx512Bf16 {
    type Simd = Avx512;
    const TERMS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.base()
    }

    #[inline(always)]
    fn enable(self, kernel: impl FnOnce()) {
        self.vectorize(kernel);
    }

    #[inline(always)]
    fn accumulate(self, a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self> {
        self.dot_pairs(a, b, sums)
    }
}
