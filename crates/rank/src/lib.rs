//! The rank process, which joins the trainer to its worker.

mod devices;
mod link;
mod machine;
mod saving;

use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{Assignment, INCOMING_FOLDER, OrRefuse, Origin, Refusal, Report, Seat};
use coord_model::Registry;
use coord_trainer::{BadRecord, Trainer};

use devices::Rendezvous;
use link::{Link, Reporter};
use machine::{Action, Event, Machine};

/// Trains as the worker on standard input directs, until that worker ends the process.
/// `job_folder` is where state arrives and checkpoints wait to be collected.
pub fn run(job_folder: &Path, registry: &Registry) -> Result<()> {
    let (link, assignment) = Link::open()?;
    let reporter = link.reporter.clone();
    // The rank outlives its failure with its connections open, so that its peers do not fail in
    // turn and drown the cause. The coordinator decides what becomes of this process.
    let mut rank = Rank::new(link, assignment, job_folder, registry);
    reporter.report(match &mut rank {
        Ok(rank) => failure(&rank.serve().unwrap_err()),
        Err(error) => failure(error),
    });
    loop {
        std::thread::park();
    }
}

fn failure(error: &anyhow::Error) -> Report {
    match error.downcast_ref() {
        Some(&BadRecord(record)) => {
            let causes: Vec<_> = error.chain().skip(1).map(ToString::to_string).collect();
            Report::BadRecord { record, reason: causes.join(": ") }
        }
        None => Report::Failed { message: format!("{error:#}"), refused: error.is::<Refusal>() },
    }
}

/// Carries out the machine's actions.
struct Rank<'a> {
    commands: std::sync::mpsc::Receiver<coord_job::Command>,
    reporter: Reporter,
    assignment: Assignment,
    job_folder: &'a Path,
    trainer: Trainer,
    rendezvous: Option<Rendezvous>,
}

impl<'a> Rank<'a> {
    fn new(
        link: Link,
        assignment: Assignment,
        job_folder: &'a Path,
        registry: &Registry,
    ) -> Result<Self> {
        let backend = devices::open_backend(&assignment).or_refuse()?;
        let blocks = Box::new(link.blocks);
        let trainer = Trainer::new(&assignment.job, registry, backend, blocks).or_refuse()?;
        Ok(Self {
            commands: link.commands,
            reporter: link.reporter,
            assignment,
            job_folder,
            trainer,
            rendezvous: None,
        })
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        let mut machine = Machine::new((&self.assignment.job).into());
        loop {
            self.commands.try_iter().for_each(|command| machine.handle(Event::Command(command)));
            let event = match machine.next_action() {
                Some(action) => self.perform(action)?,
                None => Some(Event::Command(self.commands.recv()?)),
            };
            event.into_iter().for_each(|event| machine.handle(event));
        }
    }

    fn perform(&mut self, action: Action) -> Result<Option<Event>> {
        match action {
            Action::Prepare(seat) => {
                self.trainer.leave();
                let rendezvous = Rendezvous::open(&self.assignment, seat).or_refuse()?;
                let (step, contact) = (self.trainer.completed_steps(), rendezvous.contact()?);
                self.rendezvous = Some(rendezvous);
                self.reporter.report(Report::Ready { generation: seat.generation, step, contact });
            }
            Action::Join { seat, contacts, source, origin } => {
                return Ok(Some(Event::Joined {
                    step: self.join(seat, &contacts, source, origin)?,
                }));
            }
            Action::Step(requests) => {
                return Ok(Some(Event::Stepped(self.trainer.step(requests)?)));
            }
            Action::Save { step, reason } => {
                let snapshot = self.trainer.snapshot();
                saving::write_in_background(
                    snapshot,
                    self.job_folder,
                    step,
                    reason,
                    self.reporter.clone(),
                );
            }
            Action::DiscardSaved { step } => saving::discard(self.job_folder, step),
            Action::Evaluate(evaluation) => {
                return Ok(Some(Event::Evaluated(self.trainer.evaluate(&evaluation)?)));
            }
            Action::Report(report) => self.reporter.report(report),
        }
        Ok(None)
    }

    /// Start, resume and join are this one path: load the state on the source, connect, share it.
    fn join(
        &mut self,
        seat: Seat,
        contacts: &[Vec<u8>],
        source: u32,
        origin: Origin,
    ) -> Result<u64> {
        let rendezvous = self.rendezvous.take().context("the rank was not prepared")?;
        if seat.rank == source {
            let incoming = self.job_folder.join(INCOMING_FOLDER);
            match origin {
                Origin::Memory => Ok(()),
                Origin::Seed => self.trainer.initialize(None),
                Origin::Weights => self
                    .trainer
                    .initialize(Some(&incoming))
                    .context("cannot start from --init_checkpoint"),
                Origin::Checkpoint => self.trainer.restore(&incoming),
            }
            .or_refuse()?;
            let _ = std::fs::remove_dir_all(incoming);
        }
        let collective =
            rendezvous.connect(&self.assignment, seat, contacts, self.trainer.backend())?;
        self.trainer.join(collective, source as usize)?;
        let step = self.trainer.completed_steps().context("the source rank had no state")?;
        let backend = self.trainer.backend().description();
        self.reporter.report(Report::Joined { generation: seat.generation, step, backend });
        Ok(step)
    }
}
