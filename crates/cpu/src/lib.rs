//! The backend for processors. Its results have the same bits for any number of threads.

mod activation;
mod column_sums;
mod groups;
mod isa;
mod mask;
mod math;
mod matmul;
mod matrix;
mod normalise;
mod ops;
mod pool;
mod position_bias;
mod reduce;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;

use anyhow::Result;
use coord_compute::{Backend, Checked, Element, Limits};
use coord_job::{Precision, refuse};

pub use isa::InstructionSet;
use isa::with_simd;
use matmul::{Panels, Products};
use pool::Pool;
use scratch::Scratch;

const MOST_THREADS: usize = 1024;

/// What one thread works in.
#[derive(Default)]
struct Workspace {
    panels: Panels,
    /// Attention's packed operands, scores and sums.
    tiles: Scratch,
}

type Threads = Pool<Workspace>;

pub struct CpuBackend {
    set: InstructionSet,
    products: Products,
    threads: Threads,
    /// Logits or partial sums, which the threads of one operation share.
    scratch: Scratch,
}

/// What a GPU's layers are checked against. It takes few threads, since the ranks of a host all check
/// at the same time.
pub const ORACLE: coord_compute::conformance::Oracle =
    || Ok(Box::new(CpuBackend::new(std::thread::available_parallelism()?.get().min(4))?));

impl CpuBackend {
    /// Uses the fastest instruction set, or the one that `COORD_CPU_ISA` names. `threads` counts
    /// the caller's own.
    pub fn new(threads: usize) -> Result<Self> {
        Self::with_instruction_set(threads, InstructionSet::from_environment()?)
    }

    pub fn with_instruction_set(threads: usize, set: InstructionSet) -> Result<Self> {
        if !(1..=MOST_THREADS).contains(&threads) {
            refuse!("cannot compute on {threads} threads; give --threads from 1 to {MOST_THREADS}");
        }
        let threads = Threads::new(threads)?;
        let backend = Self { set, products: Products::F32, threads, scratch: Scratch::default() };
        backend.in_precision(Precision::F32)
    }

    /// In bf16, the factors of dense layers are rounded to it. Buffers and sums stay in `f32`.
    pub fn in_precision(mut self, precision: Precision) -> Result<Self> {
        self.products = match precision {
            Precision::F32 => Products::F32,
            Precision::Bf16 => self.set.bf16_products(),
            Precision::Fp16 => refuse!("the CPU does not compute in fp16; give --precision f32"),
        };
        for mut workspace in self.threads.workspaces() {
            workspace.panels = Panels::new(self.products)?;
        }
        Ok(self)
    }
}

impl Backend for CpuBackend {
    fn description(&self) -> String {
        let threads = self.threads.threads();
        let plural = if threads == 1 { "" } else { "s" };
        let products = match self.products {
            Products::F32 => "",
            Products::EmulatedBf16 => ", bf16 emulated and slower than f32",
            #[cfg(target_arch = "x86_64")]
            Products::NativeBf16(_) => ", bf16",
        };
        format!("CPU ({}, {threads} thread{plural}{products})", self.set)
    }

    fn precision(&self) -> Precision {
        if matches!(self.products, Products::F32) { Precision::F32 } else { Precision::Bf16 }
    }

    fn product_fingerprint(&self) -> String {
        self.set.to_string()
    }

    fn compute_type(&self) -> Element {
        Element::Word
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        let tiles = Scratch::bytes(ops::attention::tiles_len(limits.head_size));
        Scratch::bytes(ops::scratch_len(limits)) + tiles * self.threads.threads() as u64
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let tiles = ops::attention::tiles_len(limits.head_size);
        self.threads.workspaces().try_for_each(|mut own| own.tiles.reserve(tiles))?;
        self.scratch.reserve(ops::scratch_len(limits))
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        with_simd!(self.set, |simd| ops::run(op.op(), simd, &mut self.threads, &mut self.scratch))
    }
}
