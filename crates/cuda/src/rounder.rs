//! Rounds gradients to `bf16` for an all-reduce, and widens their sums again.

use std::ffi::CStr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coord_job::Precision;
use coord_nvidia::{Block, Memory, Module, Span, Stream};

use crate::launch::{FLAT_BLOCKS, THREADS, WIDE, in_packs, in_runs};

/// As many as the largest bucket has.
const VALUES_AT_ONCE: usize = 8 << 20;

pub struct Rounder {
    kernels: Arc<Module>,
    stream: Arc<Stream>,
    /// The stream does one thing after another, so every part can pass through the same memory.
    rounded: Memory,
}

impl Rounder {
    pub(crate) fn new(kernels: Arc<Module>, stream: Arc<Stream>) -> Result<Self> {
        Ok(Self {
            kernels,
            rounded: Memory::allocate(stream.device(), VALUES_AT_ONCE / 2)?,
            stream,
        })
    }

    /// Rounds each part of `values`, has `sum` queue its work on that, and widens it in their place.
    pub fn around(&self, values: Span, mut sum: impl FnMut(Span) -> Result<()>) -> Result<()> {
        (0..values.len()).step_by(VALUES_AT_ONCE).try_for_each(|start| {
            let part = values.slice(start..values.len().min(start + VALUES_AT_ONCE))?;
            let rounded = self.rounded.span().cast(Precision::Bf16).slice(0..part.len())?;
            self.convert(c"round_for_wire", part, rounded)?;
            sum(rounded)?;
            self.convert(c"widen_from_wire", rounded, part)
        })
    }

    fn convert(&self, kernel: &'static CStr, from: Span, to: Span) -> Result<()> {
        let wide = in_packs(WIDE, &[Some(from), Some(to)]);
        let arguments = [from.into(), to.into(), from.len().into(), wide.into()];
        let block = Block { threads: THREADS, shared_bytes: 0 };
        self.kernels.launch(
            &self.stream,
            kernel,
            in_runs(from.len(), FLAT_BLOCKS),
            block,
            &arguments,
        )
    }

    /// Holds the kernels to the host's rounding, in packs and one by one.
    pub fn check(&self) -> Result<()> {
        // Two ties, a number that rounds to infinity, and a NaN that a carry would spoil.
        let hard = [0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff, 0x7fff_ffff].map(f32::from_bits);
        let ordinary = (1..1100).map(|index| (index as f32).sin() / index as f32);
        let given: Vec<f32> = hard.into_iter().chain(ordinary).collect();
        let memory = Memory::allocate(self.stream.device(), given.len() + 1)?;
        for start in [0, 1] {
            let values = memory.span().slice(start..start + given.len())?;
            let mut found = vec![0_f32; given.len()];
            self.stream.upload(bytemuck::cast_slice(&given), values)?;
            self.around(values, |_| Ok(()))?;
            self.stream.download(values, bytemuck::cast_slice_mut(&mut found))?;
            for (&given, found) in given.iter().zip(found) {
                let expected = half::bf16::from_f32(given).to_f32();
                let is_right = found == expected || (found.is_nan() && expected.is_nan());
                ensure!(is_right, "{given} is rounded to {found}, not {expected}");
            }
        }
        Ok(())
    }
}
