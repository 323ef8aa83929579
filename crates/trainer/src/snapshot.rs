//! A copy of the state in host memory, from which a checkpoint is written.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use coord_checkpoint::{Checkpoint, Progress, Tensor};
use coord_model::{Layout, Task};

use crate::ORDER_VERSION;
use crate::replica::Replica;
use crate::standing::Standing;

/// The memory of the last snapshot that was dropped. Copying into pages that exist already takes a
/// fraction of the time.
#[derive(Clone, Default)]
pub(crate) struct SpareMemory(Arc<Mutex<Vec<f32>>>);

impl SpareMemory {
    fn exchange(&self, memory: Vec<f32>) -> Vec<f32> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), memory)
    }
}

/// The state after a step, for another thread to write while training goes on.
pub struct Snapshot {
    standing: Standing,
    config: serde_json::Value,
    layout: Arc<Layout>,
    moment_prefixes: [&'static str; 2],
    /// The flat buffers of the weights and of each moment, end to end.
    values: Vec<f32>,
    spare: SpareMemory,
}

impl Snapshot {
    pub(crate) fn take(
        replica: &mut Replica,
        task: &dyn Task,
        spare: &SpareMemory,
    ) -> Result<Self> {
        let (standing, layout) = (replica.standing()?, replica.weights.layout().clone());
        let moments = replica.optimizer.moments();
        let buffers = [replica.weights.values(), moments[0].1, moments[1].1];
        let mut values = spare.exchange(Vec::new());
        if values.is_empty() {
            values = bytemuck::allocation::try_zeroed_vec(buffers.len() * layout.buffer_len())
                .ok()
                .context("the host has too little memory to copy a checkpoint aside")?;
        }
        for (buffer, copy) in buffers.into_iter().zip(values.chunks_mut(layout.buffer_len())) {
            replica.backend.download(buffer, bytemuck::cast_slice_mut(copy))?;
        }
        Ok(Self {
            standing,
            config: task.exported_config(),
            layout,
            moment_prefixes: moments.map(|(prefix, _)| prefix),
            values,
            spare: spare.clone(),
        })
    }

    pub fn step(&self) -> u64 {
        self.standing.steps
    }

    /// Writes a checkpoint into `dir`, which is made if need be.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let (weights, moments) = self.values.split_at(self.layout.buffer_len());
        let moments = self.moment_prefixes.into_iter().zip(moments.chunks(weights.len()));
        let checkpoint = Checkpoint {
            progress: Progress { step: self.step(), order_version: ORDER_VERSION },
            config: &self.config,
            weights: self.tensors("", weights).collect(),
            optimizer: moments.flat_map(|(prefix, flat)| self.tensors(prefix, flat)).collect(),
        };
        checkpoint.write_with(dir, Some(self.standing.counters()))
    }

    fn tensors<'a>(&'a self, prefix: &'a str, flat: &'a [f32]) -> impl Iterator<Item = Tensor<'a>> {
        self.layout.tensors().iter().map(move |tensor| Tensor {
            name: format!("{prefix}{}", tensor.name),
            shape: &tensor.shape,
            values: &flat[tensor.range.clone()],
            transposed: tensor.transposed,
        })
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.spare.exchange(std::mem::take(&mut self.values));
    }
}
