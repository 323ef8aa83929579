//! The state that a checkpoint is written from: a copy of a card's, or a loan of the host's.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use bytemuck::allocation::try_zeroed_vec;
use coord_checkpoint::{Checkpoint, Progress, Tensor, Values, check_finite};
use coord_compute::{Backend, Buffer};
use coord_model::Layout;

use crate::ORDER_VERSION;
use crate::loan::Loan;
use crate::replica::Replica;
use crate::standing::Standing;

/// The weights and two moments.
const FLAT_BUFFERS: usize = 3;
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

    /// Copies `buffers`, which are equally long, end to end.
    fn fill(&self, backend: &mut dyn Backend, buffers: &[Buffer; FLAT_BUFFERS]) -> Result<Held> {
        let mut values = std::mem::take(&mut *self.lock());
        if values.is_empty() {
            values = try_zeroed_vec(FLAT_BUFFERS * buffers[0].len())
                .ok()
                .context("the host has too little memory to copy a checkpoint aside")?;
        }
        for (buffer, copy) in buffers.iter().zip(values.chunks_mut(buffers[0].len())) {
            backend.download(buffer, bytemuck::cast_slice_mut(copy))?;
        }
        Ok(Held::Copied { values, spare: self.clone() })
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
    held: Held,
}

/// The weights, then each moment.
enum Held {
    /// As flat buffers, whose memory goes back to `spare`.
    Copied { values: Vec<f32>, spare: SpareMemory },
    /// Tensor by tensor.
    Lent(Arc<Vec<Loan>>),
}

/// One tensor of a [`Held`].
enum Source<'a> {
    Copied(&'a [f32]),
    Lent(&'a Loan),
}

impl Values for Source<'_> {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        match self {
            Self::Copied(values) => take(values),
            Self::Lent(loan) => loan.each_run(take),
        }
    }
}

/// A tensor whose values are checked on their way to the disk, if they are weights.
struct Checked<'a> {
    source: Source<'a>,
    weights_name: Option<&'a str>,
}

impl Values for Checked<'_> {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        self.source.each_run(&mut |run| {
            self.weights_name.map_or(Ok(()), |name| check_finite(name, run))?;
            take(run)
        })
    }
}

impl Snapshot {
    pub(crate) fn take(
        replica: &mut Replica,
        config: serde_json::Value,
        spare: &SpareMemory,
    ) -> Result<Self> {
        let (standing, layout) = (replica.standing()?, replica.weights.layout().clone());
        let moments = replica.optimizer.moments();
        let moment_prefixes = moments.map(|(prefix, _)| prefix);
        let buffers = [replica.weights.values(), moments[0].1, moments[1].1].map(Buffer::clone);
        let held = if replica.is_on_host() {
            Held::Lent(replica.lend(&buffers))
        } else {
            spare.fill(&mut *replica.backend, &buffers)?
        };
        Ok(Self { standing, config, layout, moment_prefixes, held })
    }

    pub fn step(&self) -> u64 {
        self.standing.steps
    }

    /// Of the tensors, which are nearly all of a checkpoint.
    pub fn bytes(&self) -> u64 {
        (FLAT_BUFFERS * self.layout.buffer_len() * size_of::<f32>()) as u64
    }

    /// Writes a checkpoint into `dir`, which is made if need be. Once training has gone on, a
    /// snapshot that has been written may fail to be written again. Weights that are not finite give
    /// a [`NotFinite`](coord_checkpoint::NotFinite).
    pub fn write(&self, dir: &Path) -> Result<()> {
        let moments = self.moment_prefixes.into_iter().zip(1..);
        let checkpoint = Checkpoint {
            progress: Progress { step: self.step(), order_version: ORDER_VERSION },
            config: &self.config,
            weights: self.tensors("", 0).collect(),
            optimizer: moments.flat_map(|(prefix, flat)| self.tensors(prefix, flat)).collect(),
        };
        checkpoint.write_with(dir, Some(self.standing.counters()))
    }

    fn tensors(&self, prefix: &str, flat: usize) -> impl Iterator<Item = Tensor<'_, Checked<'_>>> {
        let tensors = self.layout.tensors();
        tensors.iter().enumerate().map(move |(index, tensor)| Tensor {
            name: format!("{prefix}{}", tensor.name),
            shape: &tensor.shape,
            values: Checked {
                weights_name: (flat == 0).then_some(&tensor.name),
                source: match &self.held {
                    Held::Copied { values, .. } => Source::Copied(
                        &values[flat * self.layout.buffer_len()..][tensor.range.clone()],
                    ),
                    Held::Lent(loans) => Source::Lent(&loans[flat * tensors.len() + index]),
                },
            },
            transposed: tensor.transposed,
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Self::Copied { values, spare } = self {
            *spare.lock() = std::mem::take(values);
        }
    }
}
