//! The I/O shell around the state machine: it turns workers' messages, signals and time into
//! events, and carries out the actions.

mod journal;
mod ranks;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use coord_job::{INCOMING_FOLDER, Job, OrRefuse, Origin, Refusal};
use coord_records::Dataset;
use tokio::task::JoinSet;

use crate::Cluster;
use crate::checkpoints::Checkpoints;
use crate::folder::JobFolder;
use crate::interruptions::{Interruption, Interruptions};
use crate::machine::{Action, Event, Machine, Outcome};
use journal::Journal;
use ranks::Ranks;

/// How often deadlines and the status file are seen to.
const TICK: Duration = Duration::from_millis(50);

pub struct Launch {
    pub job: Job,
    pub dataset: Dataset,
    /// The files of a model to start from, unless the folder has a checkpoint.
    pub initial_weights: Vec<PathBuf>,
    /// Names and contents of files to put beside every saved model.
    pub companions: Vec<(String, Vec<u8>)>,
}

/// Trains until the job is finished or stopped. Returns the folder of a model that it finished.
pub async fn run(
    launch: Launch,
    cluster: Cluster,
    folder: &JobFolder,
    interruptions: Interruptions,
) -> Result<Option<PathBuf>> {
    let Launch { job, dataset, initial_weights, companions } = launch;
    folder.check_job(&job).or_refuse()?;
    let checkpoints = Checkpoints::new(folder, companions);
    let Start { origin, step, files: state_files } =
        Start::choose(&job, &checkpoints, initial_weights).or_refuse()?;
    let ranks = Ranks::start(cluster, &job, Arc::new(dataset)).or_refuse()?;
    let journal = Journal::new(folder, &job, step, ranks.statuses());
    let mut driver = Driver {
        ranks,
        journal,
        checkpoints,
        state_files,
        interruptions,
        transfers: JoinSet::new(),
    };

    let (machine, actions) =
        Machine::start(driver.ranks.names(), origin, driver.journal.generation());
    let outcome = driver.drive(machine, actions.into()).await;
    let mut outcome = outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")));
    let Driver { ranks, mut journal, checkpoints, mut transfers, .. } = driver;
    transfers.shutdown().await;
    ranks.release().await;

    let mut model = None;
    if outcome == Outcome::Finished && job.train {
        match checkpoints.export_final(job.steps) {
            Ok(path) => model = Some(path),
            Err(error) => outcome = Outcome::Failed(format!("{error:#}")),
        }
    }
    let noted = journal.end(&outcome);
    match outcome {
        Outcome::Finished | Outcome::Stopped => noted.map(|()| model),
        Outcome::Refused(message) => Err(Refusal(message).into()),
        Outcome::Failed(message) => Err(anyhow!(message)),
    }
}

/// The state that a job starts from.
struct Start {
    origin: Origin,
    step: u64,
    files: Vec<PathBuf>,
}

impl Start {
    fn choose(job: &Job, checkpoints: &Checkpoints, initial_weights: Vec<PathBuf>) -> Result<Self> {
        let has_weights = !initial_weights.is_empty();
        let Some(step) = checkpoints.newest_whole()? else {
            ensure!(
                job.train || has_weights,
                "there is no model to evaluate. Add --do_train, or --init_checkpoint, or name an --output_dir that has a checkpoint"
            );
            let origin = if has_weights { Origin::Weights } else { Origin::Seed };
            return Ok(Self { origin, step: 0, files: initial_weights });
        };
        let path = checkpoints.path(step);
        ensure!(
            !job.train || step <= job.steps,
            "{} is past --num_train_steps {}. Raise that, or choose another --output_dir",
            path.display(),
            job.steps
        );
        tracing::info!("resuming from {}", path.display());
        if has_weights {
            tracing::warn!(
                "--init_checkpoint is not read, since the job has a checkpoint of its own. To start from it, choose another --output_dir"
            );
        }
        let files = coord_checkpoint::FILES.iter().map(|name| path.join(name)).collect();
        Ok(Self { origin: Origin::Checkpoint, step, files })
    }
}

struct Driver<'a> {
    ranks: Ranks,
    journal: Journal<'a>,
    checkpoints: Checkpoints,
    state_files: Vec<PathBuf>,
    interruptions: Interruptions,
    transfers: JoinSet<Event>,
}

impl Driver<'_> {
    async fn drive(
        &mut self,
        mut machine: Machine,
        mut actions: VecDeque<Action>,
    ) -> Result<Outcome> {
        let started = Instant::now();
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            while let Some(action) = actions.pop_front() {
                if let Some(outcome) = self.perform(action)? {
                    return Ok(outcome);
                }
            }
            let events = tokio::select! {
                news = self.ranks.next_news() => self.ranks.interpret(news, &mut self.journal),
                Some(event) = self.transfers.join_next() => vec![event?],
                interruption = self.interruptions.next() => match interruption {
                    Interruption::Save => vec![Event::SaveRequested],
                    Interruption::Stop => {
                        self.journal.say("stopping after this step and a checkpoint; Ctrl-C ends the job at once");
                        vec![Event::StopRequested]
                    }
                    Interruption::Abort => bail!("interrupted while stopping, so ended without waiting for a checkpoint"),
                },
                _ = ticks.tick() => {
                    self.journal.publish_status()?;
                    vec![Event::Tick]
                }
            };
            actions.extend(
                events.into_iter().flat_map(|event| machine.handle(event, started.elapsed())),
            );
        }
    }

    fn perform(&mut self, action: Action) -> Result<Option<Outcome>> {
        match action {
            Action::NoteGeneration(generation) => self.journal.note_generation(generation)?,
            Action::Send { member, command } => self.ranks.command(member, command),
            Action::SendState { member } => {
                let (mut remote, files) = (self.ranks.files(member), self.state_files.clone());
                let name = self.ranks.name(member);
                self.transfers.spawn(async move {
                    for file in files {
                        if let Err(error) = remote.put(&file, INCOMING_FOLDER).await {
                            return Event::Fault(format!(
                                "cannot send {} to {name}: {error:#}",
                                file.display()
                            ));
                        }
                    }
                    Event::StateSent
                });
            }
            Action::Begin { step } => self.journal.begin(step)?,
            Action::RecordStep(metrics) => self.journal.record_step(&metrics)?,
            Action::RecordEvent(event) => self.journal.record_event(&event)?,
            Action::RecordEvaluation(results) => self.journal.record_evaluation(&results)?,
            Action::Collect { member, step, reason, files } => {
                let remote = self.ranks.files(member);
                let collecting = self.checkpoints.clone().collect(
                    remote,
                    step,
                    files,
                    self.journal.metrics_path(),
                );
                self.transfers.spawn(async move {
                    let result = collecting.await.map_err(|error| format!("{error:#}"));
                    Event::Collected { member, step, reason, result }
                });
            }
            Action::End(outcome) => return Ok(Some(outcome)),
        }
        Ok(None)
    }
}
