//! The little that differs between instruction sets. Kernels are written once: matrix products
//! and reductions over [`Simd::Vector`], everything else as branch-free scalar loops that the
//! compiler vectorises inside [`Simd::vectorize`].

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512, Avx512Bf16};

/// The most lanes of any instruction set, and the elements in a cache line.
pub const LINE: usize = 16;

pub type Square = [[f32; 8]; 8];

/// An instruction set. A value of the type is proof that the processor has it.
pub trait Simd: Copy + Send + Sync {
    type Vector: Copy;
    const LANES: usize;
    /// How many vectors wide a tile of a matrix product is, so that it fills the registers.
    const TILE_VECTORS: usize;

    /// Runs `kernel` compiled for this instruction set. That reaches only as far as inlining
    /// does, so the closure and what it calls are marked `#[inline(always)]`.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// Reads the first [`Simd::LANES`] elements.
    fn load(self, from: &[f32]) -> Self::Vector;

    /// Writes the first [`Simd::LANES`] elements.
    fn store(self, vector: Self::Vector, to: &mut [f32]);

    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// Instruction sets differ in whether a NaN wins.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;

    /// `a · b + c`
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// `a · b + c`, fused where that is an instruction.
    #[inline(always)]
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn transpose(self, square: Square) -> Square {
        std::array::from_fn(|row| std::array::from_fn(|column| square[column][row]))
    }

    /// A hint that the cache line at `address`, which need not be valid, is needed soon.
    #[inline(always)]
    fn prefetch(self, _address: *const f32) {}

    /// The same hint for the memory that lies `distance` elements after each of `run`.
    #[inline(always)]
    fn prefetch_after(self, run: &[f32], distance: usize) {
        for line in 0..run.len().div_ceil(LINE) {
            self.prefetch(run.as_ptr().wrapping_add(distance + line * LINE));
        }
    }
}
