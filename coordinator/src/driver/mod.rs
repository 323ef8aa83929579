//! The I/O shell around the state machine: it turns workers' messages, signals and time into
//! events, and carries out the actions.

mod actions;
mod blocks;
mod fleet;
mod hosts_file;
mod journal;
mod news;
mod overview;
mod past;
mod room;
mod soundness;
mod start;
mod upkeep;
mod voice;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use coord_job::{Job, OrRefuse, Refusal, Report, StallFreeClock, Supervision};
use coord_proto::wire::{Empty, to_worker};
use coord_records::Dataset;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Interval, MissedTickBehavior};

use crate::checkpoints::Checkpoints;
use crate::folder::{ClusterRecord, JobFolder, Upkeep};
use crate::interruptions::{Interruption, Interruptions};
use crate::machine::{Event, Machine, MemberId, Outcome};
use crate::retention::{Pruner, Room};
use crate::{Cluster, Retention, TensorBoard};
use blocks::Shards;
use fleet::Fleet;
use hosts_file::HostsFile;
use journal::Journal;
use soundness::Soundness;

/// How often deadlines and the status file are seen to.
const TICK: Duration = Duration::from_millis(50);
/// How often the hosts file and the job's folder are looked at.
const READING_INTERVAL: Duration = Duration::from_millis(500);
const ACKNOWLEDGE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Launch {
    pub job: Job,
    /// The training shards, then the held-out ones.
    pub dataset: Dataset,
    /// The files of a model to start from, unless the folder has a checkpoint.
    pub initial_weights: Vec<PathBuf>,
    /// Names and contents of files to put beside every saved model.
    pub companions: Vec<(String, Vec<u8>)>,
    pub tensorboard: Option<TensorBoard>,
    /// Steps between lines of progress. `None` goes by time.
    pub log_interval: Option<u64>,
    pub tolerance: Tolerance,
    pub retention: Retention,
    /// How many the model has.
    pub parameters: u64,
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
    let mut driver = Driver::start(&job, launch, cluster, folder).or_refuse()?;
    let outcome = driver.drive(&mut interruptions).await;
    driver.finish(outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))), &job).await
}

/// What a task in the background comes back with.
enum Done {
    Event(Event),
    /// To one host, or to all.
    Send(Option<u32>, to_worker::Message),
    /// With the event that waited for it.
    Room(Room, Event),
    Nothing,
}

struct Driver<'a> {
    machine: Machine,
    clock: StallFreeClock,
    fleet: Fleet<'a>,
    folder: &'a JobFolder,
    upkeep: Upkeep,
    journal: Journal<'a>,
    record: ClusterRecord,
    checkpoints: Checkpoints,
    pruner: Pruner,
    is_short_of_room: bool,
    soundness: Soundness,
    /// The newest checkpoint, until a loss has shown it to be sound.
    unproven_checkpoint: Option<u64>,
    shards: Arc<Shards>,
    initial_weights: Vec<PathBuf>,
    hosts_file: Option<HostsFile>,
    is_local: bool,
    beat_interval: Duration,
    seats: Vec<MemberId>,
    saved_step: Option<u64>,
    /// The checkpoint that the user was last told the job resumes from.
    announced: Option<u64>,
    /// The checkpoint that the launch checked, until it is sent.
    verified: Option<u64>,
    upload: Option<AbortHandle>,
    tasks: JoinSet<Done>,
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

impl Driver<'_> {
    async fn drive(&mut self, interruptions: &mut Interruptions) -> Result<Outcome> {
        let [mut ticks, mut beats, mut readings, mut acknowledgements] =
            [TICK, self.beat_interval, READING_INTERVAL, ACKNOWLEDGE_INTERVAL].map(every);
        let mut news = Vec::new();
        loop {
            tokio::select! {
                _ = self.fleet.news.recv_many(&mut news, 1024) => for (index, news) in news.drain(..) {
                    let event = self.on_news(index, news);
                    self.handle(event);
                },
                Some(done) = self.tasks.join_next() => match done {
                    Ok(Done::Event(event)) => self.handle(Some(event)),
                    Ok(Done::Send(Some(host), message)) => self.fleet.send(host, message),
                    Ok(Done::Send(None, message)) => self.fleet.send_to_all(&message),
                    Ok(Done::Room(room, event)) => self.on_room(room, event),
                    Ok(Done::Nothing) => {}
                    Err(error) if error.is_cancelled() => {}
                    Err(error) => return Err(error.into()),
                },
                interruption = interruptions.next() => self.on_interruption(interruption)?,
                _ = ticks.tick() => self.journal.publish(),
                _ = beats.tick() => {
                    self.fleet.send_to_all(&to_worker::Message::Ping(Empty {}));
                    self.survey();
                }
                _ = acknowledgements.tick() => self.acknowledge_metrics(),
                _ = readings.tick() => {
                    self.tend_folder(false);
                    match self.hosts_file.as_mut().and_then(HostsFile::change) {
                        Some(Ok(hosts)) => self.on_hosts_file(hosts)?,
                        Some(Err(error)) => self.journal.warn(&format!("the job keeps its hosts: {error}")),
                        None => {}
                    }
                }
            }
            for action in self.machine.poll(self.clock.now()) {
                if let Some(outcome) = self.perform(action)? {
                    return Ok(outcome);
                }
            }
        }
    }

    fn handle(&mut self, event: Option<Event>) {
        if let Some(Event::CheckpointLost { newest_whole }) = event {
            (self.saved_step, self.verified) = (newest_whole, newest_whole);
        }
        // Either may end the job on a checkpoint that was saved long ago.
        let may_end = match &event {
            Some(Event::Report { report: Report::Evaluated { version, .. }, .. }) => {
                self.saved_step == Some(version.step)
            }
            other => matches!(other, Some(Event::StopRequested)),
        };
        if may_end {
            self.has_lost_checkpoint();
        }
        let event = event.and_then(|event| self.make_room_before(event));
        event.into_iter().for_each(|event| self.machine.handle(event, self.clock.now()));
    }

    fn on_interruption(&mut self, interruption: Interruption) -> Result<()> {
        let event = match interruption {
            Interruption::Save => Event::SaveRequested,
            Interruption::Stop => {
                self.journal
                    .say("stopping after this step and a checkpoint; Ctrl-C ends the job at once");
                Event::StopRequested
            }
            Interruption::Abort => {
                bail!("interrupted while stopping, so ended without waiting for a checkpoint")
            }
        };
        self.handle(Some(event));
        Ok(())
    }

    async fn finish(mut self, mut outcome: Outcome, job: &Job) -> Result<Option<PathBuf>> {
        self.tasks.shutdown().await;
        self.tend_folder(true);
        // After a failure, a checkpoint that is still on a worker may be the newest.
        self.fleet.release(!matches!(outcome, Outcome::Failed(_) | Outcome::Refused(_))).await;
        outcome = self.judge(outcome, job);
        let mut model = None;
        if outcome == Outcome::Finished && job.train {
            self.make_room_now();
            match self.checkpoints.export_final(job.steps) {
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
