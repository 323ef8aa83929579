//! The state that a checkpoint is written from. That of a card is first copied to the host, and
//! that of the host is read where it lies.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use bytemuck::allocation::try_zeroed_vec;
use coord_checkpoint::{Checkpoint, Progress, Tensor, Values, check_finite};
use coord_job::Algorithms;
use coord_model::StoredTensor;

use crate::ORDER_VERSION;
use crate::copy_on_write::CopyOnWrite;
use crate::replica::Replica;
use crate::state::TrainerState;

/// Elements in the smallest page of memory.
const PAGE: usize = 1024;

/// Memory for the next copy of a card's state. Pages that exist already fill five times as fast.
#[derive(Clone, Default)]
pub(crate) struct SpareMemory {
    values: Arc<Mutex<Vec<f32>>>,
    is_prepared: bool,
}

impl SpareMemory {
    /// Has a thread make the pages of the first snapshot. If it cannot, that snapshot tries again.
    pub fn prepare(&mut self, len: usize) {
        if std::mem::replace(&mut self.is_prepared, true) {
            return;
        }
        let spare = self.clone();
        let _ = thread::Builder::new().name("snapshot".into()).spawn(move || {
            let mut values = spare.lock();
            *values = try_zeroed_vec(len).unwrap_or_default();
            values.iter_mut().step_by(PAGE).for_each(|value| *value = 1.0);
        });
    }

    fn fill(&self, replica: &mut Replica) -> Result<HostCopy> {
        let mut values = std::mem::take(&mut *self.lock());
        if values.is_empty() {
            values = try_zeroed_vec(replica.saved_len())
                .ok()
                .context("the host has too little memory to copy a checkpoint aside")?;
        }
        replica.download(&mut values)?;
        Ok(HostCopy { values, spare: self.clone() })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<f32>> {
        self.values.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A card's buffers, end to end.
struct HostCopy {
    values: Vec<f32>,
    spare: SpareMemory,
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        *self.spare.lock() = std::mem::take(&mut self.values);
    }
}

enum Source {
    /// With the start of the tensor's buffer in the copy.
    Copied(Arc<HostCopy>, usize),
    InPlace(Arc<CopyOnWrite>),
}

struct Saved {
    tensor: StoredTensor,
    is_weight: bool,
    source: Source,
}

impl Values for &Saved {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut check_and_take = |run: &[f32]| {
            if self.is_weight {
                check_finite(&self.tensor.name, run)?;
            }
            take(run)
        };
        match &self.source {
            Source::Copied(copy, start) => {
                check_and_take(&copy.values[*start..][self.tensor.range.clone()])
            }
            Source::InPlace(view) => view.each_run(&mut check_and_take),
        }
    }
}

/// The state after a step, for another thread to write while training goes on.
pub struct Snapshot {
    state: TrainerState,
    algorithms: Algorithms,
    config: serde_json::Value,
    tensors: Vec<Saved>,
    len: usize,
}

impl Snapshot {
    pub(crate) fn take(
        replica: &mut Replica,
        config: serde_json::Value,
        spare: &SpareMemory,
    ) -> Result<Self> {
        let state = replica.state()?;
        let copy = if replica.is_on_host() { None } else { Some(Arc::new(spare.fill(replica)?)) };
        let mut tensors = Vec::new();
        let mut len = 0;
        for (index, (buffer, stored)) in replica.saved_buffers().into_iter().enumerate() {
            for tensor in stored {
                let source = match &copy {
                    Some(copy) => Source::Copied(copy.clone(), len),
                    None => Source::InPlace(replica.view(&buffer.slice(tensor.range.clone()))),
                };
                tensors.push(Saved { tensor, is_weight: index == 0, source });
            }
            len += buffer.len();
        }
        Ok(Self { state, algorithms: replica.algorithms.clone(), config, tensors, len })
    }

    /// Of the tensors, which are nearly all of a checkpoint.
    pub fn bytes(&self) -> u64 {
        (self.len * size_of::<f32>()) as u64
    }

    /// Writes a checkpoint into `dir`, which is made if need be. Once training has gone on, a
    /// snapshot that has been written may fail to be written again. Weights that are not finite give
    /// a [`NotFinite`](coord_checkpoint::NotFinite).
    pub fn write(&self, dir: &Path) -> Result<()> {
        let tensors = self.tensors.iter().map(|saved| Tensor {
            name: saved.tensor.name.clone(),
            shape: &saved.tensor.shape,
            values: saved,
            transposed: saved.tensor.transposed,
        });
        let (weights, optimizer) = tensors.partition(|tensor| tensor.values.is_weight);
        let progress = Progress { step: self.state.steps, order_version: ORDER_VERSION };
        let counters = Some(self.state.counters());
        let algorithms = self.algorithms.clone();
        Checkpoint { progress, counters, algorithms, config: &self.config, weights, optimizer }
            .write(dir)
    }
}
