//! A copy of the state in host memory, from which a checkpoint is written.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use bytemuck::allocation::try_zeroed_vec;
use coord_checkpoint::{Checkpoint, Progress, Tensor};
use coord_model::{Layout, Task};

use crate::ORDER_VERSION;
use crate::replica::Replica;
use crate::standing::Standing;

/// The weights and two moments.
const FLAT_BUFFERS: usize = 3;
/// Elements in the smallest page of memory.
const PAGE: usize = 1024;

/// Memory for the next snapshot. Copying into pages that exist already takes a fifth of the time.
#[derive(Clone, Default)]
pub(crate) struct SpareMemory {
    values: Arc<Mutex<Vec<f32>>>,
    is_prepared: bool,
}

impl SpareMemory {
    /// Has a thread make the pages of the first snapshot. If it cannot, that snapshot tries again.
    pub fn prepare(&mut self, layout: &Layout) {
        if std::mem::replace(&mut self.is_prepared, true) {
            return;
        }
        let (spare, len) = (self.clone(), FLAT_BUFFERS * layout.buffer_len());
        let _ = thread::Builder::new().name("snapshot".into()).spawn(move || {
            let mut values = spare.lock();
            *values = try_zeroed_vec(len).unwrap_or_default();
            values.iter_mut().step_by(PAGE).for_each(|value| *value = 1.0);
        });
    }

    fn lock(&self) -> MutexGuard<'_, Vec<f32>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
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
        let buffers: [_; FLAT_BUFFERS] = [replica.weights.values(), moments[0].1, moments[1].1];
        let mut values = std::mem::take(&mut *spare.lock());
        if values.is_empty() {
            values = try_zeroed_vec(FLAT_BUFFERS * layout.buffer_len())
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
        *self.spare.lock() = std::mem::take(&mut self.values);
    }
}
