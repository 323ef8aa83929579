//! Attention: on tensor cores where the card, the precision and the head size allow, else plain.

use std::ffi::CStr;

use anyhow::Result;
use coord_cuda::{Argument, Matrix, Span};
use coord_job::Precision;

use super::CudaBackend;
use super::launch::{THREADS, in_packs, warp_per_row, word_pair};
use super::scratch::take;
use super::sums::add_partial_sums;
use crate::Limits;
use crate::ops::{Attention, AttentionBackward, PositionBias};

/// As in sequences.cu.
const TILE: usize = 64;
/// As in attention.cu.
const PLAIN_THREADS: usize = 256;
/// The size of `struct Query` in fused_attention.cu.
const QUERY_WORDS: usize = 4;

/// The words that the backward pass keeps for its queries, and those for a bias's gradient.
pub(super) fn room(limits: &Limits) -> [usize; 2] {
    let tiles = limits.sequences * limits.sequence_length.div_ceil(TILE);
    [QUERY_WORDS * limits.rows, tiles * PositionBias::MAX_BUCKETS].map(|each| each * limits.heads)
}

/// The fused kernels for one head size.
struct Fused {
    forward: &'static CStr,
    query_grad: &'static CStr,
    key_value_grad: &'static CStr,
}

fn fused(gpu: &CudaBackend, op: &Attention<'_>, spans: &[Option<Span>]) -> Option<Fused> {
    let has_tensor_cores =
        gpu.precision != Precision::F32 && gpu.stream.device().architecture() >= 75;
    let suits = op.position_bias.is_none() && in_packs(op.head_size, spans);
    let [forward, query_grad, key_value_grad] = match op.head_size {
        _ if !(gpu.paths.fused_attention && has_tensor_cores && suits) => return None,
        32 => [c"fused_attention_32", c"fused_query_grad_32", c"fused_key_value_grad_32"],
        64 => [c"fused_attention_64", c"fused_query_grad_64", c"fused_key_value_grad_64"],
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
    /// `struct PositionBias` of attention.cu.
    bias: Argument,
    log_sum_exp: Span,
    output: Span,
}

impl Plan {
    fn new(gpu: &CudaBackend, op: &Attention<'_>) -> Result<Self> {
        let (rows, starts) = (op.validate()?, op.sequences.starts);
        let longest = starts.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        let tiles = (longest as usize).div_ceil(TILE);
        let device_starts = gpu.words(op.sequences.device_starts)?.address();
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
            qkv: gpu.real(op.qkv)?,
            sequences: Argument([device_starts, word_pair(tiles, rows), op.causal.into()]),
            scale: 1.0 / (op.head_size as f32).sqrt(),
            masks: gpu.masks(op.dropout)?,
            bias,
            log_sum_exp: gpu.words(op.log_sum_exp)?,
            output: gpu.real(op.output)?,
        })
    }
}

/// Launches a kernel whose parameters start as every attention kernel's do.
macro_rules! attend {
    ($gpu:expr, $plan:expr, $kernel:expr, $threads:expr; $($argument:expr),*) => {{
        let Plan { grid, qkv, sequences, scale, masks, .. } = *$plan;
        let arguments = [qkv.into(), sequences, scale.into(), masks, $($argument.into()),*];
        $gpu.launch($kernel, grid, $threads, &arguments)
    }};
}

pub(super) fn forward(gpu: &CudaBackend, op: Attention<'_>) -> Result<()> {
    let plan = &Plan::new(gpu, &op)?;
    match fused(gpu, &op, &[plan.qkv, plan.output].map(Some)) {
        Some(kernels) => {
            attend!(gpu, plan, kernels.forward, THREADS; plan.log_sum_exp, plan.output)
        }
        None => attend!(gpu, plan, c"attention", PLAIN_THREADS;
            plan.log_sum_exp, plan.output, plan.head_size, plan.bias, gpu.fault.span()),
    }
}

pub(super) fn backward(gpu: &CudaBackend, op: AttentionBackward<'_>) -> Result<()> {
    op.validate()?;
    let plan = &Plan::new(gpu, &op.forward)?;
    let (output_grad, qkv_grad) = (gpu.real(op.output_grad)?, gpu.real(op.qkv_grad)?);
    let spans = [plan.qkv, plan.output, output_grad, qkv_grad].map(Some);
    let Some(kernels) = fused(gpu, &op.forward, &spans) else {
        let bias_grad = op.position_bias_grad.map(|grad| gpu.words(grad)).transpose()?;
        return plain_backward(gpu, plan, [output_grad, qkv_grad], bias_grad);
    };
    let notes = take(&gpu.scratch()?.values, QUERY_WORDS * plan.log_sum_exp.len())?;
    attend!(gpu, plan, kernels.query_grad, THREADS;
        plan.log_sum_exp, plan.output, notes, output_grad, qkv_grad)?;
    attend!(gpu, plan, kernels.key_value_grad, THREADS; notes, output_grad, qkv_grad)
}

fn plain_backward(
    gpu: &CudaBackend,
    plan: &Plan,
    [output_grad, qkv_grad]: [Span; 2],
    bias_grad: Option<Span>,
) -> Result<()> {
    let (Plan { rows, head_size, log_sum_exp, .. }, [tiles, heads, _]) = (*plan, plan.grid);
    let (scratch, entries) = (gpu.scratch()?, bias_grad.map_or(0, Span::len));
    let mean_grad = take(&scratch.values, heads * rows)?;
    let partial = take(&scratch.partial_sums, tiles * entries)?;
    launch!(gpu, c"attention_mean_grad", [warp_per_row(rows)[0], heads, 1];
        plan.output, output_grad, rows, head_size, mean_grad)?;
    attend!(gpu, plan, c"attention_query_grad", PLAIN_THREADS;
        log_sum_exp, mean_grad, output_grad, qkv_grad, head_size, plan.bias, partial)?;
    attend!(gpu, plan, c"attention_key_value_grad", PLAIN_THREADS;
        log_sum_exp, mean_grad, output_grad, qkv_grad, head_size, plan.bias)?;
    let Some(bias_grad) = bias_grad else { return Ok(()) };
    add_partial_sums(gpu, Matrix::new(partial, tiles, entries)?, bias_grad)
}
