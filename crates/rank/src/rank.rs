//! Carries out the state machine's actions with a trainer.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_collective::Abort;
use coord_collective::ring::Unanswered;
use coord_job::{
    DeviceKind, Form, OrRefuse, Origin, RankAssignment, RankSpec, Refusal, Report, Resharding,
    StateVersion, Work, incoming_folder,
};
use coord_model::Registry;
use coord_trainer::order::slots_of;
use coord_trainer::{BadRecord, Requests, Source, Trainer};

use crate::backups::Backups;
use crate::devices::{self, Rendezvous};
use crate::heartbeat::{Grace, Heartbeat};
use crate::job_folder::{JobFolder, Removed};
use crate::link::{Link, Order};
use crate::lookahead::Lookahead;
use crate::machine::{Action, Event, Machine, Plan};
use crate::reporter::Reporter;
use crate::saving;
use crate::watched::{Interrupted, Watched};

/// Of a skipped step's records, no more than this many are named.
const RECORDS_NAMED: usize = 256;

pub struct Rank {
    orders: Receiver<Order>,
    reporter: Reporter,
    heartbeat: Arc<Heartbeat>,
    spec: RankSpec,
    job_folder: JobFolder,
    backups: Backups,
    trainer: Trainer,
    lookahead: Lookahead,
    rendezvous: Option<Rendezvous>,
    /// That of the last generation that the machine was told of.
    abort: Abort,
    /// Records that it computes in a step.
    share: u32,
    has_stepped: bool,
    has_two_copies: bool,
    /// Whether it is rank 0.
    is_first: bool,
    generation: u64,
    /// What the coordinator takes it to be doing.
    work: Work,
}

impl Rank {
    pub fn new(link: Link, spec: RankSpec, cache_bytes: u64, registry: &Registry) -> Result<Self> {
        let Link { orders, reporter, heartbeat, blocks, job_folder, backups } = link;
        let opening = heartbeat.grace_period(Grace::OwnWork);
        let backend = devices::open_backend(&spec).or_refuse()?;
        let lookahead = Lookahead::new(&spec, cache_bytes, blocks.hinter())?;
        let trainer = Trainer::new(&spec.job, registry, backend, Box::new(blocks)).or_refuse()?;
        drop(opening);
        Ok(Self {
            orders,
            reporter,
            heartbeat,
            spec,
            job_folder,
            backups,
            trainer,
            lookahead,
            rendezvous: None,
            abort: Abort::default(),
            share: 1,
            has_stepped: false,
            has_two_copies: false,
            is_first: false,
            generation: 0,
            work: Work::Training,
        })
    }

    pub fn serve(&mut self) -> Result<Infallible> {
        let started = Instant::now();
        let plan = Plan::new(&self.spec.job, self.spec.supervision);
        let mut machine = Machine::new(plan, Duration::ZERO);
        let mut order = None;
        loop {
            for Order { command, abort, arrived } in
                order.take().into_iter().chain(self.orders.try_iter())
            {
                self.abort = abort;
                machine.handle(Event::Command(command), arrived.saturating_duration_since(started));
            }
            let Some(action) = machine.next_action(started.elapsed()) else {
                if machine.awaits_release() {
                    self.turn_to(Work::Saving);
                }
                let _grace = machine
                    .awaits_release()
                    .then(|| self.heartbeat.grace_period(Grace::Coordinator));
                let _waiting = self.heartbeat.waiting();
                order = Some(self.orders.recv()?);
                continue;
            };
            if let Some(event) = self.perform(action).or_else(|error| self.survive(error))? {
                machine.handle(event, started.elapsed());
            }
        }
    }

    /// Lets through the errors after which the process is of no further use.
    fn survive(&self, error: anyhow::Error) -> Result<Option<Event>> {
        let causes =
            || error.chain().skip(1).map(ToString::to_string).collect::<Vec<_>>().join(": ");
        if let Some(&BadRecord(record)) = error.downcast_ref() {
            self.reporter.report(Report::BadRecord { record, reason: causes() });
        } else if !error.is::<Interrupted>() {
            return Err(error);
        }
        let suspect = error.downcast_ref().map(|&Unanswered(rank)| rank as u32);
        Ok(Some(Event::Broken { message: causes(), suspect }))
    }

    fn turn_to(&mut self, work: Work) {
        if std::mem::replace(&mut self.work, work) != work
            && let Some(step) = self.trainer.completed_steps().filter(|_| self.is_first)
        {
            let version = StateVersion { generation: self.generation, step };
            self.reporter.report(Report::Began { version, work });
        }
    }

    fn perform(&mut self, action: Action) -> Result<Option<Event>> {
        match action {
            Action::Step(_) => self.turn_to(Work::Training),
            Action::Evaluate => self.turn_to(Work::Evaluating),
            Action::BackUp(_) | Action::Save { .. } => self.turn_to(Work::Saving),
            _ => {}
        }
        match action {
            Action::Join(assignment, form) => return self.join(assignment, &form).map(Some),
            Action::Step(requests) => return self.step(requests).map(Some),
            Action::Evaluate => {
                let _grace = self.heartbeat.grace_period(Grace::Together);
                let evaluation = self.spec.job.evaluation.as_ref();
                let results =
                    self.trainer.evaluate(evaluation.context("there is nothing to evaluate")?)?;
                return Ok(Some(Event::Evaluated(results)));
            }
            Action::BackUp(part) => {
                let _grace = self.heartbeat.grace_period(Grace::Together);
                let began = Instant::now();
                let is_complete = self.backups.make(&mut self.trainer, part)?;
                if is_complete && self.is_first {
                    self.backups.note_time(began.elapsed());
                }
                return Ok(Some(Event::BackedUp { is_complete }));
            }
            Action::FinishStep => {
                let _grace = self.heartbeat.grace_period(Grace::OwnWork);
                let metrics = self.trainer.finish_step()?;
                self.trainer.settle()?;
                return Ok(Some(Event::FinishedStep(metrics)));
            }
            Action::Leave => {
                self.rendezvous = None;
                self.trainer.leave();
                self.trainer.settle()?;
                return Ok(Some(Event::Left {
                    step: self.trainer.completed_steps(),
                    pieces: self.trainer.pieces(),
                    is_prepared: self.trainer.is_prepared(),
                }));
            }
            Action::Prepare(assignment) => {
                self.trainer.leave();
                let rendezvous = Rendezvous::open(&self.spec, assignment).or_refuse()?;
                let contact = self.rendezvous.insert(rendezvous).contact()?;
                self.reporter.report(Report::Ready { generation: assignment.generation, contact });
            }
            Action::ReportStep { generation, metrics } => {
                let mut records = vec![];
                if metrics.skipped {
                    records = self.trainer.records_of(metrics.step);
                    records.truncate(RECORDS_NAMED);
                }
                self.reporter.report(Report::Stepped { generation, metrics, records });
            }
            Action::Checksum(version) => {
                let _grace = self.heartbeat.grace_period(Grace::OwnWork);
                let (sum, pieces) = (self.trainer.checksum()?, self.trainer.piece_checksums()?);
                self.reporter.report(Report::Checksum { version, sum, pieces });
            }
            Action::Save { part, reason, held } => {
                let _grace = self.heartbeat.grace_period(Grace::OwnWork);
                let listing = (held != part.pieces).then(|| self.backups.of(part.version));
                let listing = listing.transpose()?;
                let backups = listing.as_ref().map_or(&[][..], |it| &it.backups);
                let snapshot = self.trainer.snapshot_of(&part.pieces, &held, backups);
                let snapshot = snapshot.map(|it| it.counting(self.heartbeat.bytes_moved()));
                let reporter = self.reporter.clone();
                let folder = self.job_folder.clone();
                saving::save(
                    &mut self.trainer,
                    (snapshot, listing),
                    folder,
                    (part, reason),
                    reporter,
                );
            }
            Action::Report(report) => self.reporter.report(report),
        }
        Ok(None)
    }

    /// Start, resume and recovery are this one path: connect, load the state on the source, share it.
    fn join(&mut self, assignment: RankAssignment, form: &Form) -> Result<Event> {
        let _grace = self.heartbeat.grace_period(Grace::Together);
        if form.forget {
            self.trainer.forget();
        }
        let rendezvous = self.rendezvous.take().context("the rank was not prepared")?;
        let backend = self.trainer.backend();
        let moved = self.heartbeat.bytes_moved();
        let collective = {
            let _waiting = self.heartbeat.waiting();
            rendezvous.connect(&self.spec, assignment, form, backend, &self.abort, moved)
        };
        let collective = Watched::new(collective.context(Interrupted)?, self.heartbeat.clone());
        match &form.resharding {
            Some(resharding) => self.join_sharded(collective, form, resharding)?,
            None => {
                if assignment.rank == form.source {
                    match self.load(form) {
                        // That is no mistake in the job, and the next rank is sent it again.
                        Err(error) if error.is::<Removed>() => return Err(error),
                        loaded => loaded.or_refuse()?,
                    }
                }
                self.trainer.join(Box::new(collective), form.source as usize)?;
            }
        }
        let step = self.trainer.completed_steps().context("the source rank had no state")?;
        let rank = assignment.rank as usize;
        let world_size = assignment.world_size as usize;
        let share =
            slots_of(rank, world_size, self.spec.job.recipe.global_batch).len().max(1) as u32;
        self.heartbeat.begin_generation(f64::from(share) / f64::from(self.share));
        self.share = share;
        self.has_stepped = false;
        self.has_two_copies = form.resharding.as_ref().is_some_and(|it| it.ownership.copies == 2);
        self.is_first = rank == 0;
        self.generation = assignment.generation;
        self.work = Work::Training;
        self.lookahead.restart(&self.spec.job, rank, world_size)?;
        Ok(Event::Joined { step, backend: self.trainer.backend().description() })
    }

    /// Any rank may have pieces to load, and does so between its exchanges with the others.
    fn join_sharded(
        &mut self,
        collective: Watched,
        form: &Form,
        resharding: &Resharding,
    ) -> Result<()> {
        let _grace = self.heartbeat.grace_period(Grace::OwnWork);
        let listing = self.backups.of(resharding.version)?;
        let join = |from: Source<'_>| {
            self.trainer.join_sharded(Box::new(collective), form.source as usize, resharding, from)
        };
        match form.origin {
            Origin::Memory => return join(Source::Backups(&listing.backups)),
            Origin::Seed => return join(Source::Start(None)),
            Origin::Weights | Origin::Checkpoint => {}
        }
        let folder = &self.job_folder.path()?.join(incoming_folder(form.generation));
        let is_start = form.origin == Origin::Weights;
        match join(if is_start { Source::Start(Some(folder)) } else { Source::Checkpoint(folder) })
        {
            Err(error) if error.is::<Refusal>() && !folder.exists() => Err(Removed.into()),
            // The join has ended for all ranks by now, so none still reads it.
            joined => joined.map(|()| _ = std::fs::remove_dir_all(folder)),
        }
    }

    fn load(&mut self, form: &Form) -> Result<()> {
        let _grace = self.heartbeat.grace_period(Grace::OwnWork);
        match form.origin {
            Origin::Memory => Ok(()),
            Origin::Seed => self.trainer.initialize(None),
            Origin::Weights => (self.job_folder)
                .consume(&incoming_folder(form.generation), |it| self.trainer.initialize(Some(it)))
                .context("cannot start from --init_checkpoint"),
            Origin::Checkpoint => (self.job_folder)
                .consume(&incoming_folder(form.generation), |it| self.trainer.restore(it)),
        }
    }

    fn step(&mut self, requests: Requests) -> Result<Event> {
        // NCCL connects its transports in the first collectives, which nothing else shows.
        let _grace = (!self.has_stepped).then(|| self.heartbeat.grace_period(Grace::Together));
        let began = Instant::now();
        self.heartbeat.begin_step();
        let mut outcome = self.trainer.step(requests)?;
        let metrics = &mut outcome.metrics;
        let rate = metrics.model_flops.map(|flops| flops / began.elapsed().as_secs_f64());
        metrics.model_flops_per_second = rate;
        metrics.mfu = rate.zip(self.trainer.peak_flops()).map(|(rate, peak)| rate / peak);
        let tells_of_network = self.is_first && self.spec.device != DeviceKind::Cpu;
        if let Some(share) = outcome.network_share.filter(|_| tells_of_network) {
            tracing::info!("{share}");
        }
        self.heartbeat.end_step(began.elapsed());
        if std::mem::replace(&mut self.has_stepped, true) {
            self.heartbeat.note_pace(outcome.computed, self.share);
        } else if self.has_two_copies {
            self.backups.discard();
        }
        self.lookahead.advance(outcome.metrics.step, began.elapsed());
        Ok(Event::Stepped { metrics: outcome.metrics, agreed: outcome.agreed })
    }
}
