//! The memory that operations work in.

use std::sync::Arc;

use anyhow::{Context, Result};
use coord_cuda::{Blas, Device, Memory, Span};

use super::launch::FLAT_BLOCKS;
use super::linear::CLASSIFIED_AT_ONCE;
use super::rows::partial_rows;
use crate::Limits;

pub(super) struct Scratch {
    pub(super) workspace: Memory,
    /// The first stage of a sum.
    pub(super) partial_sums: Memory,
    /// Logits, or attention's mean gradients.
    pub(super) values: Memory,
    /// The loss and hit of each row of logits.
    pub(super) scores: Memory,
}

fn lengths(limits: &Limits) -> [usize; 4] {
    let classified = limits.classified_rows.min(CLASSIFIED_AT_ONCE);
    let layer_sums = partial_rows(limits.rows) * limits.width;
    let classifier_sums = partial_rows(classified) * limits.classes.max(2);
    [
        Blas::WORKSPACE,
        layer_sums.max(classifier_sums).max(2 * FLAT_BLOCKS),
        (classified * limits.classes).max(limits.heads * limits.rows),
        2 * classified,
    ]
}

impl Scratch {
    pub(super) fn bytes(limits: &Limits) -> u64 {
        4 * lengths(limits).iter().sum::<usize>() as u64
    }

    pub(super) fn allocate(device: &Arc<Device>, limits: &Limits) -> Result<Self> {
        let [workspace, partial_sums, values, scores] =
            lengths(limits).map(|len| Memory::allocate(device, len));
        Ok(Self {
            workspace: workspace?,
            partial_sums: partial_sums?,
            values: values?,
            scores: scores?,
        })
    }
}

pub(super) fn take(memory: &Memory, len: usize) -> Result<Span> {
    memory.span().slice(0..len).context("the shapes exceed the limits that were reserved")
}
