//! Attention.

use std::ffi::CStr;

use anyhow::{Result, ensure};
use coord_cuda::{Argument, Span};

use super::CudaBackend;
use super::launch::warp_per_row;
use super::scratch::take;
use crate::ops::{Attention, AttentionBackward};

/// As in attention.cu.
const TILE: usize = 64;
const TILE_THREADS: u32 = 256;

/// What the tiled kernels have in common.
struct Plan {
    rows: usize,
    grid: [usize; 3],
    /// Their parameters, up to `log_sum_exp`.
    shared: [Argument; 8],
    output: Span,
}

impl Plan {
    fn new(gpu: &CudaBackend, op: &Attention<'_>) -> Result<Self> {
        let (rows, starts) = (op.validate()?, op.sequences.starts);
        ensure!(
            !op.causal && op.position_bias.is_none(),
            "the GPU has no causal attention or position bias; use --device cpu"
        );
        let longest = starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        let tiles = (longest as usize).div_ceil(TILE);
        Ok(Self {
            rows,
            grid: [(starts.len() - 1) * tiles, op.heads, op.head_size.div_ceil(TILE)],
            shared: [
                gpu.span(op.qkv)?.into(),
                gpu.span(op.sequences.device_starts)?.into(),
                tiles.into(),
                rows.into(),
                op.head_size.into(),
                (1.0 / (op.head_size as f32).sqrt()).into(),
                gpu.masks(op.dropout)?,
                gpu.span(op.log_sum_exp)?.into(),
            ],
            output: gpu.span(op.output)?,
        })
    }

    fn launch(&self, gpu: &CudaBackend, kernel: &CStr, rest: &[Span]) -> Result<()> {
        let mut arguments = [Argument::default(); 11];
        let given = self.shared.into_iter().chain(rest.iter().map(|&span| span.into()));
        arguments.iter_mut().zip(given).for_each(|(argument, value)| *argument = value);
        gpu.kernels.launch(&gpu.stream, kernel, self.grid, TILE_THREADS, &arguments)
    }
}

pub(super) fn forward(gpu: &CudaBackend, op: Attention<'_>) -> Result<()> {
    let plan = Plan::new(gpu, &op)?;
    plan.launch(gpu, c"attention", &[plan.output])
}

pub(super) fn backward(gpu: &CudaBackend, op: AttentionBackward<'_>) -> Result<()> {
    op.validate()?;
    let Attention { heads, head_size, .. } = op.forward;
    let plan = Plan::new(gpu, &op.forward)?;
    let output_grad = gpu.span(op.output_grad)?;
    let qkv_grad = gpu.span(op.qkv_grad)?;
    let mean_grad = take(&gpu.scratch()?.values, heads * plan.rows)?;
    launch!(gpu, c"attention_mean_grad", [warp_per_row(plan.rows)[0], heads, 1];
        plan.output, output_grad, plan.rows, head_size, mean_grad)?;
    plan.launch(gpu, c"attention_query_grad", &[mean_grad, output_grad, qkv_grad])?;
    plan.launch(gpu, c"attention_key_value_grad", &[mean_grad, output_grad, qkv_grad])
}
