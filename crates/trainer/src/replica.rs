//! One rank's copy of the state of training, and the ways in which it comes and goes.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::{Checkpoint, OPTIMIZER_FILE, Progress, Tensor, TensorFile, WEIGHTS_FILE};
use coord_collective::Collective;
use coord_compute::{Backend, Buffer};
use coord_job::{Recipe, refuse};
use coord_model::{Adam, Layout, Task, Weights};
use tracing::warn;

use crate::ORDER_VERSION;

/// Tensors named in a warning.
const NAMES_SHOWN: usize = 12;

pub(crate) struct Replica {
    pub weights: Weights,
    pub optimizer: Adam,
    /// `None` while the buffers do not hold the whole state of any step.
    pub completed_steps: Option<u64>,
    /// Last, so that it outlives its buffers.
    pub backend: Box<dyn Backend>,
}

impl Replica {
    pub fn allocate(
        mut backend: Box<dyn Backend>,
        task: &dyn Task,
        recipe: &Recipe,
    ) -> Result<Self> {
        let weights = Weights::allocate(&mut *backend, task)?;
        let optimizer = Adam::allocate(&mut *backend, &recipe.optimizer, task.layout())?;
        Ok(Self { weights, optimizer, completed_steps: None, backend })
    }

    pub fn steps(&self) -> Result<u64> {
        self.completed_steps.context("this rank has no weights yet")
    }

    pub fn initialize(&mut self, task: &dyn Task, seed: u64, folder: Option<&Path>) -> Result<()> {
        self.completed_steps = None;
        let report =
            coord_model::initialize(&mut *self.backend, task, &self.weights, seed, folder)?;
        if folder.is_some() {
            warn_of("lacks these tensors, which start from the seed", &report.missing);
            warn_of("holds these tensors, which the model does not use", &report.unused);
        }
        self.zero_moments()?;
        self.completed_steps = Some(0);
        Ok(())
    }

    pub fn restore(&mut self, dir: &Path) -> Result<()> {
        let Progress { step, order_version } = coord_checkpoint::progress(dir)?;
        if order_version != ORDER_VERSION {
            refuse!(
                "{} follows version {order_version} of the data order, and this coord has version \
                 {ORDER_VERSION}; resume it with the release that wrote it",
                dir.display()
            );
        }
        coord_checkpoint::verify(dir)?;
        self.completed_steps = None;
        let (backend, layout) = (&mut *self.backend, self.weights.layout());
        let mut file = TensorFile::open(&dir.join(WEIGHTS_FILE))?;
        load(backend, layout, &mut file, "", self.weights.values())?;
        let mut file = TensorFile::open(&dir.join(OPTIMIZER_FILE))?;
        for (prefix, moment) in self.optimizer.moments() {
            load(backend, layout, &mut file, prefix, moment)?;
        }
        self.completed_steps = Some(step);
        Ok(())
    }

    /// Gives every rank the state of rank `source`.
    pub fn share(&mut self, collective: &mut dyn Collective, source: usize) -> Result<()> {
        let offered = self.completed_steps.filter(|_| collective.rank() == source);
        let mut counters = [offered.is_some().into(), offered.unwrap_or(0)];
        collective.sum_counters(&mut counters)?;
        let [offers, step] = counters;
        ensure!(offers == 1, "rank {source} is to send its weights to the others, but has none");
        // At the source's step a rank is sent the bits that it has, so a break costs it nothing.
        self.completed_steps.take_if(|own| *own != step);
        collective.broadcast(self.weights.values(), source)?;
        if step > 0 {
            for (_, moment) in self.optimizer.moments() {
                collective.broadcast(moment, source)?;
            }
        } else if self.completed_steps.is_none() {
            self.zero_moments()?;
        }
        self.completed_steps = Some(step);
        Ok(())
    }

    pub fn snapshot(&mut self, task: &dyn Task) -> Result<Snapshot> {
        let step = self.steps()?;
        let mut download = |buffer: &Buffer| {
            let mut values = bytemuck::allocation::try_zeroed_vec::<f32>(buffer.len())
                .ok()
                .context("the host has too little memory to copy a checkpoint aside")?;
            self.backend.download(buffer, bytemuck::cast_slice_mut(&mut values))?;
            anyhow::Ok(values)
        };
        let weights = download(self.weights.values())?;
        let moments = self.optimizer.moments().into_iter();
        let moments = moments.map(|(prefix, moment)| Ok((prefix, download(moment)?)));
        Ok(Snapshot {
            step,
            config: task.exported_config(),
            layout: self.weights.layout().clone(),
            weights,
            moments: moments.collect::<Result<_>>()?,
        })
    }

    fn zero_moments(&mut self) -> Result<()> {
        self.optimizer.moments().into_iter().try_for_each(|(_, moment)| self.backend.zero(moment))
    }
}

fn warn_of(what: &str, names: &[String]) {
    if names.is_empty() {
        return;
    }
    let (shown, rest) = names.split_at(names.len().min(NAMES_SHOWN));
    let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    warn!("--init_checkpoint {what}: {}{more}", shown.join(", "));
}

fn load(
    backend: &mut dyn Backend,
    layout: &Layout,
    file: &mut TensorFile,
    prefix: &str,
    flat: &Buffer,
) -> Result<()> {
    let mut staging = Vec::new();
    for tensor in layout.tensors() {
        staging.resize(tensor.range.len(), 0.0);
        file.read(&format!("{prefix}{}", tensor.name), &tensor.shape, &mut staging)?;
        tensor.arrange(&mut staging);
        backend.upload(bytemuck::cast_slice(&staging), &flat.slice(tensor.range.clone()))?;
    }
    Ok(())
}

/// The state after a step, in host memory, for another thread to write while training goes on.
pub struct Snapshot {
    step: u64,
    config: serde_json::Value,
    layout: Arc<Layout>,
    weights: Vec<f32>,
    moments: Vec<(&'static str, Vec<f32>)>,
}

impl Snapshot {
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Writes a checkpoint into `dir`, which is made if need be.
    pub fn write(&self, dir: &Path) -> Result<()> {
        let moments = self.moments.iter().flat_map(|(prefix, flat)| self.tensors(prefix, flat));
        let checkpoint = Checkpoint {
            progress: Progress { step: self.step, order_version: ORDER_VERSION },
            config: &self.config,
            weights: self.tensors("", &self.weights).collect(),
            optimizer: moments.collect(),
        };
        checkpoint.write(dir)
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
