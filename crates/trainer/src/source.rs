//! Reads state that no rank has in memory, a piece at a time.

use std::path::Path;

use anyhow::{Context, Result};
use coord_checkpoint::{Progress, TENSOR_FILES, TensorFile};
use coord_compute::{Backend, Buffer};
use coord_job::{Algorithms, Job, refuse};
use coord_model::{Assembly, InitialWeights};

use crate::ORDER_VERSION;
use crate::piece::{Piece, Slice};
use crate::sharded::{Backup, Backups, ShardPlan};
use crate::state::TrainerState;

/// Where state comes from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// The seed, and the matching tensors of a Hugging Face folder.
    Start(Option<&'a Path>),
    /// One that has been verified.
    Checkpoint(&'a Path),
    /// Those that the rank's host has of one state. There may be none.
    Backups(&'a [Backup]),
}

enum Opened<'a> {
    Start(InitialWeights<'a>),
    Checkpoint(Box<[TensorFile; 2]>),
    Backups(Backups),
}

/// It opens its source only when it needs to, since not every rank's host has the files.
pub(crate) struct Reader<'a> {
    source: Source<'a>,
    assembly: &'a Assembly,
    job: &'a Job,
    plan: Option<&'a ShardPlan>,
    opened: Option<Opened<'a>>,
}

impl<'a> Reader<'a> {
    pub fn new(
        source: Source<'a>,
        assembly: &'a Assembly,
        job: &'a Job,
        plan: Option<&'a ShardPlan>,
    ) -> Self {
        Self { source, assembly, job, plan, opened: None }
    }

    fn opened(&mut self) -> Result<&mut Opened<'a>> {
        let opened = match (self.opened.take(), self.source) {
            (Some(opened), _) => opened,
            (None, Source::Start(folder)) => {
                Opened::Start(InitialWeights::open(self.assembly, self.job.recipe.seed, folder)?)
            }
            (None, Source::Checkpoint(dir)) => {
                let [weights, optimizer] =
                    TENSOR_FILES.map(|name| TensorFile::open(&dir.join(name)));
                Opened::Checkpoint(Box::new([weights?, optimizer?]))
            }
            (None, Source::Backups(backups)) => {
                let plan = self.plan.context("only sharded state has backups")?;
                Opened::Backups(Backups::open(backups, plan)?)
            }
        };
        Ok(self.opened.insert(opened))
    }

    /// All but the tensors.
    pub fn state(&mut self) -> Result<(TrainerState, Algorithms)> {
        let job = self.job;
        if let Source::Checkpoint(dir) = self.source {
            let Progress { step, order_version } = coord_checkpoint::progress(dir)?;
            if order_version != ORDER_VERSION {
                refuse!(
                    "{} follows version {order_version} of the data order, and this coord has version \
                     {ORDER_VERSION}; resume it with the release that wrote it",
                    dir.display()
                );
            }
            let state = TrainerState::new(job, step, coord_checkpoint::counters(dir)?);
            return Ok((state, coord_checkpoint::algorithms(dir)?));
        }
        Ok(match self.opened()? {
            Opened::Backups(backups) => (backups.state, backups.algorithms.clone()),
            Opened::Start(weights) => {
                weights.report().inspect(|report| report.warn());
                (TrainerState::new(job, 0, None), Algorithms::default())
            }
            Opened::Checkpoint(_) => unreachable!("its source is a checkpoint"),
        })
    }

    /// Fills the `buffers` of sharded piece `number`, or of what every rank holds.
    pub fn load(
        &mut self,
        backend: &mut dyn Backend,
        (number, piece): (Option<usize>, &Piece),
        buffers: &[Buffer],
    ) -> Result<()> {
        let model = self.assembly.layout.tensors();
        let place = |slice: &Slice| buffers[slice.buffer].slice(slice.tensor.range.clone());
        match self.opened()? {
            Opened::Start(weights) => {
                for slice in piece.slices.iter().filter(|slice| slice.buffer == 0) {
                    weights.load(backend, slice.index, slice.first, &place(slice))?;
                }
                buffers[1..].iter().try_for_each(|state| backend.zero(state))
            }
            Opened::Checkpoint(files) => piece.slices.iter().try_for_each(|slice| {
                let file = &mut files[slice.buffer.min(1)];
                let shape = &model[slice.index].shape;
                slice.tensor.upload(backend, &place(slice), |start, values| {
                    file.read_part(&slice.tensor.name, shape, slice.first + start, values)
                })
            }),
            Opened::Backups(backups) => backups.find(number)?.load(backend, buffers),
        }
    }
}
