//! The memory that operations work in. They run one after another, so they share it.

use anyhow::{Context, Result};
use coord_compute::Limits;
use coord_job::Precision;
use coord_nvidia::{Blas, Memory, Span};

use super::launch::FLAT_BLOCKS;
use super::sums::FirstStage;
use super::{CudaBackend, attention, classify, norm, scatter};

pub(super) struct Scratch {
    /// Those that it was sized for.
    pub(super) limits: Limits,
    /// The first stage of a sum.
    pub(super) partial_sums: Memory,
    /// Logits, sorted indices, or what attention notes of each query.
    pub(super) values: Memory,
}

/// Cards with fewer get as much room, so that a plan made without the card is exact.
const PLANNED_MULTIPROCESSORS: usize = 256;

/// What [`Backend::scratch_bytes`](coord_compute::Backend::scratch_bytes) would say on a card.
pub fn planned_scratch_bytes(precision: Precision, limits: &Limits) -> u64 {
    bytes(lengths(precision, PLANNED_MULTIPROCESSORS, limits))
}

/// With cuBLASLt's own.
fn bytes(lengths: [usize; 2]) -> u64 {
    (4 * lengths.iter().sum::<usize>() + Blas::WORKSPACE_BYTES) as u64
}

fn lengths_on(gpu: &CudaBackend, limits: &Limits) -> [usize; 2] {
    let multiprocessors = gpu.stream.device().multiprocessors().max(PLANNED_MULTIPROCESSORS);
    lengths(gpu.precision, multiprocessors, limits)
}

fn lengths(precision: Precision, multiprocessors: usize, limits: &Limits) -> [usize; 2] {
    let classified = limits.classified_rows.min(classify::rows_at_once(precision));
    let [keys, carried] = scatter::room(limits.rows, limits.width);
    let [queries, bias_grads] = attention::room(limits);
    let partial_sums = [
        FirstStage::room(multiprocessors, limits.width.max(limits.classes)),
        norm::room(multiprocessors, limits.width),
        carried,
        bias_grads,
        2 * classified,
        2 * FLAT_BLOCKS,
    ];
    let logits = classify::room(precision, classified, limits.classes);
    [partial_sums.into_iter().fold(0, usize::max), logits.max(keys).max(queries)]
}

impl Scratch {
    pub(super) fn bytes(gpu: &CudaBackend, limits: &Limits) -> u64 {
        bytes(lengths_on(gpu, limits))
    }

    pub(super) fn allocate(gpu: &CudaBackend, limits: &Limits) -> Result<Self> {
        let [partial_sums, values] =
            lengths_on(gpu, limits).map(|len| Memory::allocate(gpu.stream.device(), len));
        Ok(Self { limits: *limits, partial_sums: partial_sums?, values: values? })
    }
}

pub(super) fn take(memory: &Memory, len: usize) -> Result<Span> {
    memory.span().slice(0..len).context("the shapes exceed the limits that were reserved")
}
