//! The backend for processors. Its results have the same bits for any number of threads.

mod attention;
mod classify;
mod isa;
mod linear;
mod mask;
mod math;
mod matmul;
mod matrix;
mod norm;
mod optimizer;
mod pool;
mod position_bias;
mod reduce;
mod rows;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;

use anyhow::Result;
use coord_job::{Precision, refuse};

use coord_compute::ops::{
    AdamUpdate, AddNorm, AddNormBackward, Attention, AttentionBackward, Classify, GatherRows,
    LambUpdate, Linear, LinearBackward, ScatterAddRows,
};
use coord_compute::{Backend, Buffer, Dropout, Element, HostStorage, Limits};
pub use isa::InstructionSet;
use isa::with_simd;
use matmul::{Panels, Products};
use scratch::{Scratch, Threads};

const MOST_THREADS: usize = 1024;

pub struct CpuBackend {
    set: InstructionSet,
    products: Products,
    threads: Threads,
    /// Logits or partial sums, which the threads of one operation share.
    scratch: Scratch,
}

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
        let (threads, scratch) = (Threads::new(threads)?, Scratch::default());
        Self { set, products: Products::F32, threads, scratch }.in_precision(Precision::F32)
    }

    /// In bf16, the factors of matrix products are rounded to it. Buffers and sums stay in `f32`.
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

fn shared_scratch_len(limits: &Limits) -> usize {
    let partial_sums = linear::scratch_len(limits.width).max(norm::scratch_len(limits.width));
    let partial_sums = partial_sums.max(position_bias::scratch_len(limits));
    partial_sums.max(classify::scratch_len(limits.classified_rows, limits.classes))
}

impl Backend for CpuBackend {
    fn description(&self) -> String {
        let threads = self.threads.threads();
        let (set, plural) = (self.set, if threads == 1 { "" } else { "s" });
        let products = match self.products {
            Products::F32 => "",
            Products::EmulatedBf16 => ", bf16 emulated and slower than f32",
            #[cfg(target_arch = "x86_64")]
            Products::NativeBf16(_) => ", bf16",
        };
        format!("CPU ({set}, {threads} thread{plural}{products})")
    }

    fn precision(&self) -> Precision {
        if matches!(self.products, Products::F32) { Precision::F32 } else { Precision::Bf16 }
    }

    fn compute_type(&self) -> Element {
        Element::Word
    }

    fn memory_bytes(&self) -> Option<u64> {
        None
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        let scores = Scratch::bytes(attention::scratch_len(limits.sequence_length));
        Scratch::bytes(shared_scratch_len(limits)) + scores * self.threads.threads() as u64
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let scores = attention::scratch_len(limits.sequence_length);
        self.threads.workspaces().try_for_each(|mut own| own.scores.reserve(scores))?;
        self.scratch.reserve(shared_scratch_len(limits))
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        HostStorage::allocate(len)
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        HostStorage::upload(from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        HostStorage::download(from, to)
    }

    fn zero(&mut self, buffer: &Buffer) -> Result<()> {
        optimizer::zero(&mut self.threads, buffer)
    }

    fn gather_rows(&mut self, op: GatherRows<'_>) -> Result<()> {
        rows::gather(&mut self.threads, op)
    }

    fn scatter_add_rows(&mut self, op: ScatterAddRows<'_>) -> Result<()> {
        rows::scatter_add(&mut self.threads, op)
    }

    fn dropout(&mut self, values: &Buffer, width: usize, dropout: Dropout<'_>) -> Result<()> {
        with_simd!(self.set, |simd| rows::dropout(simd, &mut self.threads, values, width, dropout))
    }

    fn linear(&mut self, op: Linear<'_>) -> Result<()> {
        with_simd!(self.set, |simd| linear::forward(simd, &mut self.threads, op))
    }

    fn linear_backward(&mut self, op: LinearBackward<'_>) -> Result<()> {
        let Self { set, threads, scratch, .. } = self;
        with_simd!(set, |simd| linear::backward(simd, threads, scratch, op))
    }

    fn add_norm(&mut self, op: AddNorm<'_>) -> Result<()> {
        with_simd!(self.set, |simd| norm::forward(simd, &mut self.threads, op))
    }

    fn add_norm_backward(&mut self, op: AddNormBackward<'_>) -> Result<()> {
        let Self { set, threads, scratch, .. } = self;
        with_simd!(set, |simd| norm::backward(simd, threads, scratch, op))
    }

    fn attention(&mut self, op: Attention<'_>) -> Result<()> {
        with_simd!(self.set, |simd| attention::forward(simd, &mut self.threads, op))
    }

    fn attention_backward(&mut self, op: AttentionBackward<'_>) -> Result<()> {
        let Self { set, threads, scratch, .. } = self;
        with_simd!(set, |simd| attention::backward(simd, threads, scratch, op))
    }

    fn classify(&mut self, op: Classify<'_>) -> Result<()> {
        let Self { set, threads, scratch, .. } = self;
        with_simd!(set, |simd| classify::classify(simd, threads, scratch, op))
    }

    fn sum_of_squares(&mut self, values: &Buffer) -> Result<f64> {
        with_simd!(self.set, |simd| optimizer::sum_of_squares(simd, &mut self.threads, values))
    }

    fn adam_update(&mut self, op: AdamUpdate<'_>) -> Result<()> {
        with_simd!(self.set, |simd| optimizer::adam_update(simd, &mut self.threads, op))
    }

    fn lamb_update(&mut self, op: LambUpdate<'_>) -> Result<()> {
        with_simd!(self.set, |simd| optimizer::lamb_update(simd, &mut self.threads, op))
    }
}
