//! The state that a checkpoint is written from. That of a card is first copied to the host if there
//! is memory for it, and that of the host is read where it lies.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, bail};
use bytemuck::allocation::try_zeroed_vec;
use coord_checkpoint::{Checkpoint, FilePart, Part, Progress, Tensor, Values, check_finite, parts};
use coord_compute::{Backend, Buffer};
use coord_job::{Algorithms, PieceSet};
use coord_os::files::Durability;

use crate::ORDER_VERSION;
use crate::copy_on_write::CopyOnWrite;
use crate::piece::{Piece, Slice};
use crate::replica::Replica;
use crate::sharded::{Backups, ShardPlan, Shards, Stored};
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

    /// Whether `len` elements of sharded state can be copied. Otherwise they are written straight
    /// from the card. The host must have memory for all the ranks that it may have, and with one
    /// copy that memory is for the backups.
    fn takes(&self, len: usize, shards: &Shards) -> bool {
        let has_memory =
            || coord_os::memory::spare(0).is_none_or(|it| it >= shards.plan.whole().bytes());
        self.lock().len() >= len
            || (shards.ownership().is_ok_and(|it| it.copies > 1) && has_memory())
    }

    fn fill(&self, backend: &mut dyn Backend, buffers: &[&Buffer]) -> Result<HostCopy> {
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        let mut values = std::mem::take(&mut *self.lock());
        if values.len() < len {
            drop(values);
            values = (try_zeroed_vec(len).ok())
                .context("the host has too little memory to copy a checkpoint aside")?;
        }
        let mut rest = &mut values[..];
        for buffer in buffers {
            let part;
            (part, rest) = rest.split_at_mut(buffer.len());
            backend.download(buffer, bytemuck::cast_slice_mut(part))?;
        }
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

/// Where a slice's values are. The numbers say where they start.
enum Location {
    Copied(Arc<HostCopy>, usize),
    InPlace(Arc<CopyOnWrite>),
    BackedUp(Stored, usize),
    OnDevice(Buffer),
}

type Download<'a> = &'a dyn Fn(&Buffer, &mut [f32]) -> Result<()>;

/// A slice on its way to a file.
struct Writing<'a> {
    slice: &'a Slice,
    location: &'a Location,
    bytes_written: &'a AtomicU64,
    download: Download<'a>,
}

impl Values for Writing<'_> {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let Slice { tensor, buffer, .. } = self.slice;
        let mut check_and_take = |run: &[f32]| {
            if *buffer == 0 {
                check_finite(&tensor.name, run)?;
            }
            self.bytes_written.fetch_add(size_of_val(run) as u64, Ordering::Relaxed);
            take(run)
        };
        let mut runs = parts(tensor.range.len());
        match self.location {
            Location::Copied(copy, start) => {
                runs.try_for_each(|run| check_and_take(&copy.values[*start..][run]))
            }
            Location::InPlace(view) => view.each_run(&mut check_and_take),
            Location::BackedUp(stored, start) => runs.try_for_each(|run| {
                let mut values = vec![0.0; run.len()];
                stored.read(start + run.start, &mut values)?;
                check_and_take(&values)
            }),
            Location::OnDevice(buffer) => runs.try_for_each(|run| {
                let mut values = vec![0.0; run.len()];
                (self.download)(&buffer.slice(run), &mut values)?;
                check_and_take(&values)
            }),
        }
    }
}

/// The state after a step, or some pieces of it, for another thread to write while training goes on.
pub struct Snapshot {
    state: TrainerState,
    algorithms: Algorithms,
    config: serde_json::Value,
    slices: Vec<(Slice, Location)>,
    /// If it is sharded: its pieces, and the whole model as one, which shows a checkpoint's layout.
    part: Option<(PieceSet, Piece)>,
    bytes_written: Arc<AtomicU64>,
}

impl Snapshot {
    /// It has what is replicated, and with sharding the `pieces`.
    pub(crate) fn take(
        replica: &mut Replica,
        pieces: &PieceSet,
        config: serde_json::Value,
        spare: &SpareMemory,
    ) -> Result<Self> {
        let state = replica.state()?;
        let replicated = replica.replicated.clone();
        let plan = replica.shards.as_ref().map(|shards| shards.plan.clone());
        let mut all = vec![(&*replicated, replica.buffers())];
        if let Some((shards, plan)) = replica.shards.as_ref().zip(plan.as_ref()) {
            for piece in pieces.iter() {
                let buffers =
                    shards.buffers(piece).context("it lacks a piece that it is to save")?;
                all.push((&plan.pieces[piece].piece, buffers));
            }
        }
        let buffers: Vec<_> = all.iter().flat_map(|(_, buffers)| buffers).collect();
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        let copies =
            !replica.is_on_host() && replica.shards.as_ref().is_none_or(|it| spare.takes(len, it));
        let copy = copies.then(|| spare.fill(&mut *replica.backend, &buffers));
        let copy = copy.transpose()?.map(Arc::new);
        let mut slices = Vec::new();
        let mut start = 0;
        for (piece, buffers) in &all {
            for slice in &piece.slices {
                let values = buffers[slice.buffer].slice(slice.tensor.range.clone());
                let location = match &copy {
                    Some(copy) => Location::Copied(copy.clone(), start + piece.start_of(slice)),
                    None if replica.is_on_host() => Location::InPlace(replica.view(&values)),
                    None => Location::OnDevice(values),
                };
                slices.push((slice.clone(), location));
            }
            start += piece.lens.iter().sum::<usize>();
        }
        let part = plan.as_ref().map(|plan| (pieces.clone(), plan.whole()));
        let algorithms = replica.algorithms.clone();
        Ok(Self { state, algorithms, config, slices, part, bytes_written: Arc::default() })
    }

    /// It has what is replicated alone.
    pub(crate) fn of_backups(
        backups: &Backups,
        plan: &ShardPlan,
        config: serde_json::Value,
    ) -> Result<Self> {
        Ok(Self {
            state: backups.state,
            algorithms: backups.algorithms.clone(),
            config,
            slices: backed_up(&plan.replicated, backups.find(None)?).collect(),
            part: Some((PieceSet::none(plan.pieces.len()), plan.whole())),
            bytes_written: Arc::default(),
        })
    }

    /// With those of the `pieces` that it lacks, from `backups` of its state.
    pub(crate) fn completed(
        mut self,
        pieces: &PieceSet,
        backups: &Backups,
        plan: &ShardPlan,
    ) -> Result<Self> {
        let (own, _) = self.part.as_mut().context("only sharded state has backups")?;
        for piece in pieces.iter().filter(|&piece| !own.contains(piece)) {
            self.slices.extend(backed_up(&plan.pieces[piece].piece, backups.find(Some(piece))?));
        }
        own.add(pieces);
        Ok(self)
    }

    /// Has its writes add to `counter`, by which others can see that they get on.
    pub fn counting(self, counter: Arc<AtomicU64>) -> Self {
        Self { bytes_written: counter, ..self }
    }

    /// Of the tensors, which are nearly all of a checkpoint.
    pub fn bytes(&self) -> u64 {
        self.slices.iter().map(|(it, _)| (it.tensor.range.len() * size_of::<f32>()) as u64).sum()
    }

    /// Whether it can be written only by [`Trainer::write`](crate::Trainer::write), before the next
    /// step.
    pub fn is_on_device(&self) -> bool {
        self.slices.iter().any(|(_, location)| matches!(location, Location::OnDevice(_)))
    }

    /// Writes a checkpoint, or its part of one, into `dir`, which is made if need be. Once training
    /// has gone on, a snapshot that has been written may fail to be written again. Weights that are
    /// not finite give a [`NotFinite`](coord_checkpoint::NotFinite).
    pub fn write(&self, dir: &Path) -> Result<()> {
        self.write_with(dir, &|_, _| bail!("the state is still on its device"))
    }

    pub(crate) fn write_with(&self, dir: &Path, download: Download<'_>) -> Result<()> {
        let tensors = |is_weight: bool| {
            let of_file = self.slices.iter().filter(move |(it, _)| (it.buffer == 0) == is_weight);
            of_file.map(|(slice, location)| Tensor {
                name: slice.tensor.name.clone(),
                shape: &slice.tensor.shape,
                values: Writing { slice, location, bytes_written: &self.bytes_written, download },
                transposed: slice.tensor.transposed,
            })
        };
        let progress = Progress { step: self.state.steps, order_version: ORDER_VERSION };
        let counters = Some(self.state.counters());
        let (algorithms, config) = (self.algorithms.clone(), &self.config);
        let Some((pieces, whole)) = &self.part else {
            let [weights, optimizer] = [true, false].map(|it| tensors(it).collect());
            return Checkpoint { progress, counters, algorithms, config, weights, optimizer }
                .write(dir);
        };
        let files = [true, false].map(|is_weight| {
            let of_file = whole.slices.iter().filter(|it| (it.buffer == 0) == is_weight);
            FilePart {
                tensors: of_file.map(|it| (&it.tensor.name[..], &it.tensor.shape[..])).collect(),
                slices: tensors(is_weight).map(|it| (it.values.slice.first, it)).collect(),
            }
        });
        Part { progress, counters, algorithms, config, pieces: pieces.clone(), files }
            .write(dir, Durability::Cached)
    }
}

fn backed_up(piece: &Piece, stored: &Stored) -> impl Iterator<Item = (Slice, Location)> {
    piece
        .slices
        .iter()
        .map(|it| (it.clone(), Location::BackedUp(stored.clone(), piece.start_of(it))))
}
