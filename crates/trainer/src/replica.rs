//! One rank's copy of the state of training, and the ways in which it comes and goes.

use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use coord_checkpoint::{OPTIMIZER_FILE, Progress, TensorFile, WEIGHTS_FILE};
use coord_collective::Collective;
use coord_compute::{Backend, Buffer, HostStorage};
use coord_job::{Job, refuse};
use coord_model::{Layout, Optimizer, Task, Weights};
use tracing::warn;
use xxhash_rust::xxh3::Xxh3Default;

use crate::ORDER_VERSION;
use crate::loan::Loan;
use crate::standing::Standing;

/// Tensors named in a warning.
const NAMES_SHOWN: usize = 12;
/// Weights in one download of a checksum.
const HASHED_AT_ONCE: usize = 1 << 20;

pub(crate) struct Replica {
    pub weights: Weights,
    pub optimizer: Optimizer,
    /// `None` while the buffers do not hold the whole state of any step.
    pub standing: Option<Standing>,
    /// To the snapshots of this step.
    loans: Vec<Weak<Vec<Loan>>>,
    /// Last, so that it outlives its buffers.
    pub backend: Box<dyn Backend>,
}

impl Replica {
    pub fn allocate(mut backend: Box<dyn Backend>, task: &dyn Task, job: &Job) -> Result<Self> {
        let weights = Weights::allocate(&mut *backend, task)?;
        let optimizer = Optimizer::allocate(&mut *backend, &job.recipe.optimizer, task.layout())?;
        Ok(Self { weights, optimizer, standing: None, loans: Vec::new(), backend })
    }

    pub fn is_on_host(&self) -> bool {
        self.weights.values().storage::<HostStorage>().is_some()
    }

    /// Lends each tensor of each of these flat buffers, until [`Replica::recall_loans`].
    pub fn lend(&mut self, flat: &[Buffer]) -> Arc<Vec<Loan>> {
        let tensors = self.weights.layout().tensors();
        let parts =
            flat.iter().flat_map(|flat| tensors.iter().map(|it| flat.slice(it.range.clone())));
        let loans = Arc::new(parts.map(|part| Loan::new(&part)).collect());
        self.loans.push(Arc::downgrade(&loans));
        loans
    }

    /// Comes before anything that writes the weights or the moments.
    pub fn recall_loans(&mut self) {
        for loans in self.loans.drain(..).filter_map(|loans| loans.upgrade()) {
            loans.iter().for_each(Loan::recall);
        }
    }

    pub fn standing(&self) -> Result<Standing> {
        self.standing.context("this rank has no weights yet")
    }

    pub fn steps(&self) -> Result<u64> {
        Ok(self.standing()?.steps)
    }

    pub fn initialize(&mut self, task: &dyn Task, job: &Job, folder: Option<&Path>) -> Result<()> {
        self.recall_loans();
        self.standing = None;
        let report = coord_model::initialize(
            &mut *self.backend,
            task,
            &self.weights,
            job.recipe.seed,
            folder,
        )?;
        if folder.is_some() {
            warn_of("lacks these tensors, which start from the seed", &report.missing);
            warn_of("holds these tensors, which the model does not use", &report.unused);
        }
        self.zero_moments()?;
        self.standing = Some(Standing::new(job, 0, None));
        Ok(())
    }

    pub fn restore(&mut self, job: &Job, dir: &Path) -> Result<()> {
        let Progress { step, order_version } = coord_checkpoint::progress(dir)?;
        if order_version != ORDER_VERSION {
            refuse!(
                "{} follows version {order_version} of the data order, and this coord has version \
                 {ORDER_VERSION}; resume it with the release that wrote it",
                dir.display()
            );
        }
        coord_checkpoint::verify(dir)?;
        let counters = coord_checkpoint::counters(dir)?;
        self.recall_loans();
        self.standing = None;
        let (backend, layout) = (&mut *self.backend, self.weights.layout());
        let mut file = TensorFile::open(&dir.join(WEIGHTS_FILE))?;
        load(backend, layout, &mut file, "", self.weights.values())?;
        let mut file = TensorFile::open(&dir.join(OPTIMIZER_FILE))?;
        for (prefix, moment) in self.optimizer.moments() {
            load(backend, layout, &mut file, prefix, moment)?;
        }
        self.weights.refresh_working(backend)?;
        self.standing = Some(Standing::new(job, step, counters));
        Ok(())
    }

    /// Gives every rank the state of rank `source`. Nothing is sent if all have it already.
    pub fn share(&mut self, collective: &mut dyn Collective, source: usize) -> Result<()> {
        let mut offered = Standing::encode(self.standing.filter(|_| collective.rank() == source));
        collective.sum_counters(&mut offered)?;
        let standing = Standing::decode(offered).with_context(|| {
            format!("rank {source} is to send its weights to the others, but has none")
        })?;
        let mut lacking = [u64::from(self.standing != Some(standing))];
        collective.sum_counters(&mut lacking)?;
        if lacking == [0] {
            return Ok(());
        }
        self.recall_loans();
        self.standing.take_if(|own| *own != standing);
        // A broadcast that breaks off spoils its target, so a rank that has this state already
        // takes it into the gradients, and throws it away.
        let has_it = self.standing.is_some() && collective.rank() != source;
        let bin = has_it.then(|| self.weights.grads());
        collective.broadcast(bin.as_ref().unwrap_or(self.weights.values()), source)?;
        if standing.steps > 0 {
            for (_, moment) in self.optimizer.moments() {
                collective.broadcast(bin.as_ref().unwrap_or(moment), source)?;
            }
        } else if self.standing.is_none() {
            self.zero_moments()?;
        }
        bin.iter().try_for_each(|bin| self.backend.zero(bin))?;
        self.weights.refresh_working(&mut *self.backend)?;
        self.standing = Some(standing);
        Ok(())
    }

    pub fn checksum(&mut self) -> Result<u64> {
        self.standing()?;
        let values = self.weights.values();
        let (mut hash, mut bytes) = (Xxh3Default::new(), Vec::new());
        for start in (0..values.len()).step_by(HASHED_AT_ONCE) {
            let part = values.slice(start..values.len().min(start + HASHED_AT_ONCE));
            bytes.resize(part.bytes(), 0);
            self.backend.download(&part, &mut bytes)?;
            hash.update(&bytes);
        }
        Ok(hash.digest())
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
