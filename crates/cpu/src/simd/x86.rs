//! AVX2 with FMA, and AVX-512.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::{Simd, Square};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> __m256 {
        // SAFETY: `self` proves the instruction set, and slicing checks the length.
        unsafe { _mm256_loadu_ps(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, vector: __m256, to: &mut [f32]) {
        // SAFETY: `self` proves the instruction set, and slicing checks the length.
        unsafe { _mm256_storeu_ps(to[..Self::LANES].as_mut_ptr(), vector) }
    }

    #[inline(always)]
    fn add(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_max_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn transpose(self, square: Square) -> Square {
        let mut result = [[0.0; 8]; 8];
        for first in [0, 4] {
            // SAFETY: `self` proves the instruction set, and each load is half of a row.
            let columns = unsafe {
                // Each vector holds two rows, so what is left is a 4 by 4 transpose in each half.
                let half = |row: usize| square[row][first..].as_ptr();
                let a = _mm256_loadu2_m128(half(4), half(0));
                let b = _mm256_loadu2_m128(half(5), half(1));
                let c = _mm256_loadu2_m128(half(6), half(2));
                let d = _mm256_loadu2_m128(half(7), half(3));
                let ab_low = _mm256_unpacklo_ps(a, b);
                let ab_high = _mm256_unpackhi_ps(a, b);
                let cd_low = _mm256_unpacklo_ps(c, d);
                let cd_high = _mm256_unpackhi_ps(c, d);
                [
                    _mm256_shuffle_ps::<0b01_00_01_00>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0b11_10_11_10>(ab_low, cd_low),
                    _mm256_shuffle_ps::<0b01_00_01_00>(ab_high, cd_high),
                    _mm256_shuffle_ps::<0b11_10_11_10>(ab_high, cd_high),
                ]
            };
            for offset in 0..4 {
                self.store(columns[offset], &mut result[first + offset]);
            }
        }
        result
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avx512f")).map(Self)
    }
}

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f")]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> __m512 {
        // SAFETY: `self` proves the instruction set, and slicing checks the length.
        unsafe { _mm512_loadu_ps(from[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn store(self, vector: __m512, to: &mut [f32]) {
        // SAFETY: `self` proves the instruction set, and slicing checks the length.
        unsafe { _mm512_storeu_ps(to[..Self::LANES].as_mut_ptr(), vector) }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn max(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves the instruction set.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn transpose(self, square: Square) -> Square {
        self.0.transpose(square)
    }

    #[inline(always)]
    fn prefetch(self, address: *const f32) {
        self.0.prefetch(address);
    }
}

/// AVX-512 with its instruction for products of bf16.
#[derive(Clone, Copy)]
pub struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub fn detect(base: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512bf16").then_some(Self(base))
    }

    pub fn base(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    pub fn vectorize(self, kernel: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn enabled(kernel: impl FnOnce()) {
            kernel();
        }
        // SAFETY: `self` proves the instruction set.
        unsafe { enabled(kernel) }
    }

    /// Each lane of `a` and `b` holds two bf16 numbers, whose two products are added to `sums`.
    #[inline(always)]
    pub fn dot_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        use std::mem::transmute;
        // SAFETY: `self` proves the instruction set, and any bits are valid in both types.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                transmute::<__m512, __m512bh>(a),
                transmute::<__m512, __m512bh>(b),
            )
        }
    }
}
