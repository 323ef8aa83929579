//! The gradient's norm and the update.

use anyhow::{Context, Result};
use coord_compute::Buffer;
use coord_compute::ops::{AdamUpdate, LambUpdate, Summary};
use coord_nvidia::Span;

use super::CudaBackend;
use super::launch::{FLAT_BLOCKS, THREADS, WIDE};
use super::scratch::take;

/// Every block of LAMB's second pass reads the sums of all blocks of the first.
const LAMB_BLOCKS: usize = FLAT_BLOCKS / 2;
/// Room for the fault word, each block's sum, and thousands of totals.
pub(super) const SUMMARY_BYTES: usize = 64 << 10;

fn grid(len: usize, most_blocks: usize) -> [usize; 3] {
    [len.div_ceil(WIDE * THREADS).min(most_blocks), 1, 1]
}

/// Queues the sum, and returns where an `f64` for each block will lie.
fn start_squares(gpu: &CudaBackend, values: &Buffer) -> Result<Span> {
    let (values, grid) = (gpu.words(values)?, grid(values.len(), FLAT_BLOCKS));
    let partial = take(&gpu.scratch()?.partial_sums, 2 * grid[0])?;
    let wide = gpu.wide(WIDE, &[Some(values)]);
    launch!(gpu, c"sum_of_squares", grid; values, values.len(), wide, partial)?;
    Ok(partial)
}

fn add_up(partial_sums: &[u8]) -> f64 {
    partial_sums.as_chunks().0.iter().fold(0.0, |total, &sum| total + f64::from_ne_bytes(sum))
}

pub(super) fn sum_of_squares(gpu: &CudaBackend, values: &Buffer) -> Result<f64> {
    let partial = start_squares(gpu, values)?;
    let mut sums = vec![0; partial.bytes()];
    gpu.read(partial, &mut sums)?;
    Ok(add_up(&sums))
}

pub(super) fn start_summary(gpu: &mut CudaBackend, grads: &Buffer, totals: &Buffer) -> Result<()> {
    let spans = [gpu.fault.span(), gpu.words(totals)?, start_squares(gpu, grads)?];
    gpu.summary.fetch(&spans)
}

pub(super) fn summary(gpu: &mut CudaBackend, totals: &Buffer) -> Result<Summary> {
    let received = gpu.summary.receive()?.split_first_chunk();
    let (&fault, rest) = received.context("no summary was started")?;
    let (totals, sums) = rest.split_at_checked(totals.bytes()).context("the totals differ")?;
    let totals = totals.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect();
    let summary = Summary { sum_of_squares: add_up(sums), totals };
    gpu.after_wait(fault).map(|()| summary)
}

/// The buffers of an update, on the device.
struct Spans {
    parameters: Span,
    grads: Span,
    m: Span,
    v: Span,
    working: Option<Span>,
    wide: bool,
}

impl Spans {
    fn of(gpu: &CudaBackend, op: AdamUpdate<'_>) -> Result<Self> {
        op.validate(gpu.precision.into())?;
        let (parameters, grads) = (gpu.span(op.parameters)?, gpu.span(op.grads)?);
        let (m, v) = (gpu.span(op.first_moment)?, gpu.span(op.second_moment)?);
        let working = gpu.optional_real(op.working)?;
        let wide = gpu.wide(WIDE, &[Some(parameters), Some(grads), Some(m), Some(v), working]);
        Ok(Self { parameters, grads, m, v, working, wide })
    }
}

pub(super) fn adam_update(gpu: &CudaBackend, op: AdamUpdate<'_>) -> Result<()> {
    let Spans { parameters, grads, m, v, working, wide } = Spans::of(gpu, op)?;
    launch!(gpu, c"adam_update", grid(parameters.len(), FLAT_BLOCKS);
        parameters, grads, m, v, working, parameters.len(), wide,
        op.grad_scale, op.beta1, op.beta2, op.epsilon, op.weight_decay, op.learning_rate)
}

pub(super) fn lamb_update(gpu: &CudaBackend, op: LambUpdate<'_>) -> Result<()> {
    let LambUpdate { adam: op, corrections: [first, second] } = op;
    let Spans { parameters, grads, m, v, working, wide } = Spans::of(gpu, op)?;
    let (len, grid) = (parameters.len(), grid(parameters.len(), LAMB_BLOCKS));
    let partial = take(&gpu.scratch()?.partial_sums, 4 * grid[0])?;
    launch!(gpu, c"lamb_direct", grid; parameters, grads, m, v, len, wide,
        op.grad_scale, op.beta1, op.beta2, op.epsilon, op.weight_decay, first, second, partial)?;
    launch!(gpu, c"lamb_descend", grid;
        parameters, grads, working, len, wide, op.learning_rate, partial)
}
