//! Attention: on tensor cores where the card, the precision and the head size allow, else plain.

use std::ffi::CStr;

use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, PositionBias};
use coord_job::Precision;
use coord_nvidia::{Argument, Matrix, Span};

use super::*;
use crate::launch::{THREADS, WARPS, in_packs, warp_per_row, word_pair};
use crate::sums::add_partial_sums;

/// As in sequences.cu.
const TILE: usize = 64;
/// As in attention.cu.
const PLAIN_THREADS: usize = 256;
/// The size of `struct Query` in fused_attention.cu.
const QUERY_WORDS: usize = 4;

/// The fused kernels for one head size.
struct Fused {
    forward: &'static CStr,
    query_grad: &'static CStr,
    key_value_grad: &'static CStr,
}

fn fused(gpu: &CudaBackend, op: &Attention<'_>, spans: &[Option<Span>]) -> Option<Fused> {
    let has_tensor_cores =
        gpu.precision != Precision::F32 && gpu.stream.device().architecture() >= 75;
    if !(gpu.paths.fused_attention && has_tensor_cores && in_packs(op.head_size, spans)) {
        return None;
    }
    let [forward, query_grad, key_value_grad] = match (op.head_size, op.position_bias) {
        (32, None) => [c"fused_attention_32", c"fused_query_grad_32", c"fused_key_value_grad_32"],
        (64, None) => [c"fused_attention_64", c"fused_query_grad_64", c"fused_key_value_grad_64"],
        (64, Some(_)) => [
            c"fused_attention_biased_64",
            c"fused_query_grad_biased_64",
            c"fused_key_value_grad_biased_64",
        ],
        _ => return None,
    };
    Some(Fused { forward, query_grad, key_value_grad })
}

/// What all the kernels have in common.
#[derive(Clone, Copy)]
struct Plan {
    rows: usize,
    head_size: usize,
    grid: [usize; 3],
    qkv: Span,
    /// `struct Sequences` of sequences.cu.
    sequences: Argument,
    scale: f32,
    masks: Argument,
    /// `struct PositionBias` of sequences.cu.
    bias: Argument,
    log_sum_exp: Span,
    output: Span,
}

impl Plan {
    fn new(gpu: &CudaBackend, op: &Attention<'_>) -> Result<Self> {
        let rows = op.sequences.rows();
        let starts = op.sequences.starts;
        let tiles = op.sequences.lengths().max().unwrap_or(0).div_ceil(TILE);
        let device_starts = gpu.words(op.sequences.device_tiles)?.address();
        let bias = match op.position_bias {
            Some(PositionBias { table, buckets }) => {
                let sizes = word_pair(buckets.len() / 2, table.len() / op.heads);
                Argument([gpu.words(table)?.address(), gpu.words(buckets)?.address(), sizes])
            }
            None => Argument::default(),
        };
        Ok(Self {
            rows,
            head_size: op.head_size,
            grid: [(starts.len() - 1) * tiles, op.heads, op.head_size.div_ceil(TILE)],
            qkv: gpu.tensor(op.qkv)?,
            sequences: Argument([device_starts, word_pair(tiles, rows), op.causal.into()]),
            scale: 1.0 / (op.head_size as f32).sqrt(),
            masks: gpu.masks(op.dropout)?,
            bias,
            log_sum_exp: gpu.words(op.log_sum_exp)?,
            output: gpu.tensor(op.output)?,
        })
    }
}

/// Launches a kernel whose parameters start as every attention kernel's do.
macro_rules! attend {
    ($gpu:expr, $plan:expr, $kernel:expr, $threads:expr; $($argument:expr),*) => {{
        let Plan { grid, qkv, sequences, scale, masks, bias, .. } = *$plan;
        let arguments = [qkv.into(), sequences, scale.into(), masks, bias, $($argument.into()),*];
        $gpu.launch($kernel, grid, $threads, &arguments)
    }};
}

impl Kernel for Attention<'_> {
    const SOURCE: &'static str = source!(
        "sequences.cu",
        "attention.cu",
        "tensor_cores.cu",
        "fused_bias.cu",
        "fused_attention.cu"
    );

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let plan = &Plan::new(gpu, &self)?;
        let Plan { log_sum_exp, output, .. } = *plan;
        let fault = gpu.fault.span();
        match fused(gpu, &self, &[plan.qkv, output].map(Some)) {
            Some(kernels) => {
                attend!(gpu, plan, kernels.forward, THREADS; log_sum_exp, output, fault)
            }
            None => attend!(gpu, plan, c"attention", PLAIN_THREADS;
                log_sum_exp, output, fault, plan.head_size),
        }
    }
}

impl Kernel for AttentionBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        let limits = sizing.limits;
        let tiles = limits.sequences * limits.sequence_length.div_ceil(TILE);
        Words {
            partial_sums: limits.heads * tiles * WARPS * PositionBias::MAX_BUCKETS,
            values: limits.heads * limits.rows * QUERY_WORDS,
        }
    }

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let plan = &Plan::new(gpu, &self.forward)?;
        let output_grad = gpu.tensor(self.output_grad)?;
        let qkv_grad = gpu.tensor(self.qkv_grad)?;
        let kernels =
            fused(gpu, &self.forward, &[plan.qkv, plan.output, output_grad, qkv_grad].map(Some));
        // Each tile, or each of its warps, leaves a part of a bias's gradient.
        let parts = plan.grid[0] * if kernels.is_some() { WARPS } else { 1 };
        let entries = self.position_bias_grad.map_or(0, Buffer::len);
        let partial = take(&gpu.scratch()?.partial_sums, parts * entries)?;
        match kernels {
            Some(kernels) => fused_backward(gpu, plan, &kernels, [output_grad, qkv_grad, partial])?,
            None => plain_backward(gpu, plan, [output_grad, qkv_grad, partial])?,
        }
        let Some(bias_grad) = self.position_bias_grad else { return Ok(()) };
        add_partial_sums(gpu, Matrix::new(partial, parts, entries)?, gpu.words(bias_grad)?)
    }
}

fn fused_backward(
    gpu: &CudaBackend,
    plan: &Plan,
    kernels: &Fused,
    [output_grad, qkv_grad, partial]: [Span; 3],
) -> Result<()> {
    let notes = take(&gpu.scratch()?.values, QUERY_WORDS * plan.log_sum_exp.len())?;
    attend!(gpu, plan, kernels.query_grad, THREADS;
        plan.log_sum_exp, plan.output, notes, output_grad, qkv_grad, partial)?;
    attend!(gpu, plan, kernels.key_value_grad, THREADS; notes, output_grad, qkv_grad)
}

fn plain_backward(
    gpu: &CudaBackend,
    plan: &Plan,
    [output_grad, qkv_grad, partial]: [Span; 3],
) -> Result<()> {
    let Plan { rows, head_size, log_sum_exp, grid: [_, heads, _], .. } = *plan;
    let mean_grad = take(&gpu.scratch()?.values, heads * rows)?;
    launch!(gpu, c"attention_mean_grad", [warp_per_row(rows)[0], heads, 1];
        plan.output, output_grad, rows, head_size, mean_grad)?;
    attend!(gpu, plan, c"attention_query_grad", PLAIN_THREADS;
        log_sum_exp, mean_grad, output_grad, qkv_grad, head_size, partial)?;
    attend!(gpu, plan, c"attention_key_value_grad", PLAIN_THREADS;
        log_sum_exp, mean_grad, output_grad, qkv_grad, head_size)
}
