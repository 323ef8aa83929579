//! The I/O shell around the state machine: it turns workers' messages, signals and time into
//! events, and carries out the actions.

mod actions;
mod evaluations;
mod host_events;
mod hosts;
mod journal;
mod rank_settings;
mod soundness;
mod start;
mod transfers;
mod upkeep;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coord_cluster::files::BlockReader;
use coord_cluster::hosts::HostsFile;
use coord_cluster::pool::HostPool;
use coord_folder::checkpoints::Checkpoints;
use coord_folder::export::Export;
use coord_folder::retention::{Cleanup, Pruner, Retention};
use coord_folder::status::Activity;
use coord_folder::{ClusterRecord, Console, Interruption, Interruptions, JobFolder, Upkeep};
use coord_job::{Job, OrRefuse, Refusal, Report, Sharding, StallFreeClock, Supervision};
use coord_os::runtime::every;
use coord_proto::wire::{Empty, to_worker};
use coord_records::Dataset;
use tokio::task::{AbortHandle, JoinSet};

use crate::TensorBoard;
use crate::cluster::{Cluster, HostState};
use crate::machine::{Event, Machine, MemberId, Outcome};
use journal::Journal;
use rank_settings::RankSettings;
use soundness::Soundness;

/// How often deadlines and the status file are seen to.
const TICK: Duration = Duration::from_millis(50);
const ACKNOWLEDGE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Launch {
    pub job: Job,
    pub sharding: Option<Sharding>,
    /// The training shards, then the held-out ones.
    pub dataset: Dataset,
    /// The files of a model to start from. There are none if the folder has a checkpoint.
    pub initial_weights: Vec<PathBuf>,
    /// Names and contents of files to put beside every saved model.
    pub companions: Vec<(String, Vec<u8>)>,
    pub export: Export,
    pub tensorboard: Option<TensorBoard>,
    /// Steps between lines of progress. `None` goes by time.
    pub log_interval: Option<u64>,
    pub tolerance: Tolerance,
    pub retention: Retention,
    /// How many the model has.
    pub parameters: u64,
    /// Of the optimizer's state in a checkpoint.
    pub optimizer_bytes: u64,
}

/// How the job meets failures.
#[derive(Clone, Copy)]
pub struct Tolerance {
    pub min_ranks: u32,
    pub supervision: Supervision,
}

/// Trains until the job is finished or stopped. Returns the folder of a model that it finished.
pub async fn run(
    launch: Launch,
    cluster: Cluster,
    folder: &JobFolder,
    mut interruptions: Interruptions,
) -> Result<Option<PathBuf>> {
    let job = launch.job.clone();
    let mut driver = Driver::start(&job, launch, cluster, folder).await.or_refuse()?;
    let outcome = driver.drive(&mut interruptions).await;
    driver.finish(outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}")))).await
}

/// What a task in the background comes back with.
enum Done {
    Event(Event),
    /// To one host, or to all.
    Send(Option<u32>, to_worker::Message),
    /// With the event that waited for it.
    Cleanup(Cleanup, Event),
    Nothing,
}

struct Driver<'a> {
    machine: Machine,
    clock: StallFreeClock,
    job: &'a Job,
    pool: HostPool<HostState>,
    settings: RankSettings,
    folder: &'a JobFolder,
    upkeep: Upkeep,
    console: Console,
    journal: Journal<'a>,
    record: ClusterRecord,
    checkpoints: Checkpoints,
    export: Export,
    pruner: Pruner,
    is_short_of_space: bool,
    soundness: Soundness,
    /// The newest checkpoint, until a loss has shown it to be sound.
    unproven_checkpoint: Option<u64>,
    blocks: Arc<BlockReader>,
    initial_weights: Vec<PathBuf>,
    hosts_file: Option<HostsFile>,
    is_local: bool,
    /// The members of the present generation, in order of rank.
    ranks: Vec<MemberId>,
    saved_step: Option<u64>,
    /// The checkpoint that the user was last told the job resumes from.
    announced: Option<u64>,
    /// The checkpoint that the launch checked, until it is sent.
    verified: Option<u64>,
    upload: Option<AbortHandle>,
    tasks: JoinSet<Done>,
}

impl Driver<'_> {
    async fn drive(&mut self, interruptions: &mut Interruptions) -> Result<Outcome> {
        let beat_interval = self.settings.supervision.beat_interval();
        let [mut ticks, mut beats, mut readings, mut acknowledgements] =
            [TICK, beat_interval, HostsFile::READING_INTERVAL, ACKNOWLEDGE_INTERVAL].map(every);
        let mut events = Vec::new();
        loop {
            tokio::select! {
                _ = self.pool.events.recv_many(&mut events, 1024) => for (index, event) in events.drain(..) {
                    if let Some(event) = self.on_host_event(index, event) {
                        self.handle(event);
                    }
                },
                Some(done) = self.tasks.join_next() => match done {
                    Ok(Done::Event(event)) => self.handle(event),
                    Ok(Done::Send(Some(host), message)) => self.send(host, message),
                    Ok(Done::Send(None, message)) => self.pool.send_to_all(&message),
                    Ok(Done::Cleanup(cleanup, event)) => self.on_cleanup(cleanup, event),
                    Ok(Done::Nothing) => {}
                    Err(error) if error.is_cancelled() => {}
                    Err(error) => return Err(error.into()),
                },
                interruption = interruptions.next() => self.on_interruption(interruption)?,
                _ = ticks.tick() => self.journal.publish(),
                _ = beats.tick() => {
                    self.pool.send_to_all(&to_worker::Message::Ping(Empty {}));
                    self.refresh_status();
                }
                _ = acknowledgements.tick() => self.acknowledge_metrics(),
                _ = readings.tick() => {
                    self.tend_folder(false);
                    match self.hosts_file.as_mut().and_then(HostsFile::change) {
                        Some(Ok(hosts)) => self.on_hosts_file(hosts),
                        Some(Err(error)) => self.console.warn(format!("the job keeps its hosts: {error}")),
                        None => {}
                    }
                }
            }
            for action in self.machine.poll(self.clock.now()) {
                if let Some(outcome) = self.perform(action)? {
                    return Ok(outcome);
                }
            }
            if let Some(activity) = self.machine.activity() {
                self.journal.rest(activity);
            }
        }
    }

    fn handle(&mut self, event: Event) {
        if let Event::CheckpointLost { newest_whole } = event {
            self.saved_step = newest_whole;
            self.verified = newest_whole;
        }
        // Either may end the job on a checkpoint that was saved long ago.
        let may_end = match &event {
            Event::Report { report: Report::Evaluated { version, .. }, .. } => {
                self.saved_step == Some(version.step)
            }
            other => matches!(other, Event::StopRequested),
        };
        if may_end {
            self.has_lost_checkpoint();
        }
        if let Some(event) = self.free_space_before(event) {
            self.machine.handle(event, self.clock.now());
        }
    }

    fn on_interruption(&mut self, interruption: Interruption) -> Result<()> {
        let event = match interruption {
            Interruption::Save => Event::SaveRequested,
            Interruption::Stop => {
                self.console
                    .say("stopping after this step and a checkpoint; Ctrl-C ends the job at once");
                Event::StopRequested
            }
            Interruption::Abort => {
                bail!("interrupted while stopping, so ended without waiting for a checkpoint")
            }
        };
        self.handle(event);
        Ok(())
    }

    async fn finish(mut self, mut outcome: Outcome) -> Result<Option<PathBuf>> {
        self.tasks.shutdown().await;
        self.tend_folder(true);
        // After a failure, a checkpoint that is still on a worker may be the newest.
        let has_failed = matches!(outcome, Outcome::Failed(_) | Outcome::Refused(_));
        self.release(!has_failed && !self.machine.awaits_parts(&outcome)).await;
        outcome = self.judge(outcome);
        let mut model = None;
        if outcome == Outcome::Finished && self.job.train {
            self.free_space_now();
            self.tell_of_best();
            // The card is made from the logs.
            self.journal.rest(Activity::Saving);
            self.journal.publish();
            match self.export.write(&self.checkpoints, self.job) {
                Ok(path) => model = Some(path),
                Err(error) => outcome = Outcome::Failed(format!("{error:#}")),
            }
        }
        let noted = self.journal.end(&outcome, self.saved_step).and_then(|()| self.write_record());
        match outcome {
            Outcome::Refused(message) => Err(Refusal(message).into()),
            Outcome::Failed(message) => Err(anyhow!(message)),
            _ => noted.map(|()| model),
        }
    }
}
