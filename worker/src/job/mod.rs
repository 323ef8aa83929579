//! The one job that holds the worker: its ranks, and the traffic between them and a coordinator
//! that may come and go.

mod backups;
mod blocks;
mod ranks;
mod relay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coord_job::{Command, Report, StateVersion, Supervision};
use coord_proto::wire::from_worker::Message;
use coord_proto::wire::{self, Empty};

use crate::gpu_monitor::GpuMonitor;
use crate::host::Host;
use crate::orphans::WindDown;
use crate::process::Events;
use crate::programs::Programs;
use crate::replies::Replies;
use crate::store::{self, Store};
use crate::uncollected;
use backups::Backups;
use blocks::Fetches;
use ranks::Ranks;

/// How long a worker that is stopping lets the coordinator take its ranks out, which may include
/// a step. It starts again for as long as a checkpoint is being written or collected.
const LEAVE_DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct Job {
    pub id: String,
    pub owner: String,
    /// Why the orphans' last checkpoint failed.
    pub save_error: Option<String>,
    failed_part: Option<StateVersion>,
    host: Arc<Host>,
    store: Store,
    ranks: Ranks,
    /// In place of `ranks`, for `coord run`.
    programs: Programs,
    fetches: Fetches,
    backups: Backups,
    /// The last lines that ranks printed without a coordinator, by slot.
    unsent_output: VecDeque<(u32, String)>,
    /// What the ranks were started with.
    adoption: Option<Adoption>,
    link: Option<Link>,
    orphaned_since: Option<Duration>,
    wind_down: Option<WindDown>,
    /// When the ranks must have left, because the worker is stopping.
    leave_by: Option<Duration>,
    next_beat: Duration,
    gpu_monitor: Option<GpuMonitor>,
}

/// What a coordinator says when it takes command.
#[derive(Clone, Copy)]
struct Adoption {
    /// A hash of all that a process is started with.
    settings: u64,
    supervision: Supervision,
    slots: u32,
}

struct Link {
    attachment: String,
    replies: Replies,
    last_heard: Duration,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// The coordinator holds the worker while it checks its flags and data. Orphans stay orphans.
    Holding,
    /// Orphans that do not suit it are saving and exiting.
    Adopting(Adoption),
    InCommand,
    Ending {
        discard: bool,
    },
}

impl Job {
    pub fn open(open: &wire::Open, host: Arc<Host>, events: Events) -> Result<Self> {
        Ok(Self {
            id: open.job.clone(),
            owner: open.owner.clone(),
            save_error: None,
            failed_part: None,
            store: Store::open(host.state.clone(), &open.job)?,
            host,
            ranks: Ranks::new(events),
            programs: Programs::default(),
            fetches: Fetches::default(),
            backups: Backups::default(),
            unsent_output: VecDeque::new(),
            adoption: None,
            link: None,
            orphaned_since: None,
            wind_down: None,
            leave_by: None,
            gpu_monitor: None,
            next_beat: Duration::ZERO,
        })
    }

    pub fn attachment(&self) -> Option<&str> {
        self.link.as_ref().map(|link| link.attachment.as_str())
    }

    pub fn coordinator_heard_at(&self) -> Option<Duration> {
        self.link.as_ref().map(|link| link.last_heard)
    }

    pub fn attach(&mut self, open: wire::Open, replies: Replies, now: Duration) {
        self.detach("it has connected again", now);
        tracing::info!("attached to {}", open.owner);
        self.host.attach(open.attachment.clone(), self.id.clone());
        let stage = Stage::Holding;
        self.link = Some(Link { attachment: open.attachment, replies, last_heard: now, stage });
        self.owner = open.owner;
        self.restore_files();
    }

    pub fn restore_files(&mut self) {
        self.store.restore(&self.owner);
    }

    pub fn detach(&mut self, why: &str, now: Duration) {
        // The stream of a job that is ending stays, to close once the ranks are gone.
        let Some(link) = self.link.take_if(|link| !matches!(link.stage, Stage::Ending { .. }))
        else {
            return;
        };
        self.host.detach();
        let _ = link.replies.0.send(Err(tonic::Status::aborted(why)));
        if matches!(link.stage, Stage::InCommand) {
            tracing::warn!("lost the coordinator: {why}");
            self.orphaned_since = Some(now);
            for rank in self.ranks.by_slot.values() {
                if let Some(version) = rank.last_saved {
                    rank.process.send(Command::Release(version));
                }
            }
        }
    }

    /// How much longer the orphans wait for their coordinator.
    pub fn lease_left(&self, now: Duration) -> Option<Duration> {
        let end = self.orphaned_since? + self.adoption?.supervision.orphan_timeout;
        Some(end.saturating_sub(now))
    }

    /// Has the ranks save and exit.
    pub fn wind_down(&mut self, now: Duration) {
        if self.wind_down.is_none() {
            // It saves all that a failed part lacked.
            self.failed_part = None;
            self.ranks.send_to_all(&WindDown::HALT);
            self.wind_down = Some(WindDown::begin(self.ranks.by_slot.keys().copied(), now));
        }
    }

    pub fn is_winding_down(&self) -> bool {
        self.wind_down.is_some()
    }

    /// The worker is stopping. With `patience`, the coordinator takes the ranks out between steps.
    pub fn leave(&mut self, patience: bool, now: Duration) {
        self.leave_by = Some(if patience { now + LEAVE_DEADLINE } else { now });
        self.reply(0, Message::Leaving(Empty {}));
    }

    fn postpone_leaving(&mut self, now: Duration) {
        self.leave_by = self.leave_by.map(|it| if now < it { now + LEAVE_DEADLINE } else { it });
    }

    /// Sees to all that depends on time, or on the ranks being gone.
    pub fn advance(&mut self, now: Duration) {
        self.watch_coordinator(now);
        if !matches!(self.stage(), Some(Stage::InCommand)) {
            self.programs.abandon(now);
        }
        self.programs.advance(now);
        if let Some(adoption) = self.adoption
            && self.ranks.kill_frozen(adoption.supervision.heartbeat_timeout, now)
        {
            self.report_dying();
        }
        if self.host.has_sent_more.swap(false, std::sync::atomic::Ordering::Relaxed) {
            self.postpone_leaving(now);
        }
        if self.leave_by.is_some_and(|deadline| now >= deadline || !self.is_commanded()) {
            self.detach("coord-worker was told to stop", now);
            self.wind_down(now);
        }
        if self.lease_left(now).is_some_and(|left| left.is_zero()) {
            self.wind_down(now);
        }
        if let Some(wind_down) = &mut self.wind_down {
            let is_alive = |slot| self.ranks.by_slot.contains_key(&slot);
            match wind_down.advance(is_alive, &self.backups.parts(), now) {
                Some(commands) => {
                    commands.into_iter().for_each(|(slot, it)| self.ranks.send(slot, it))
                }
                None => self.ranks.kill_all(),
            }
        }
        if self.wind_down.take_if(|_| self.ranks.by_slot.is_empty()).is_some() {
            self.backups = Backups::default();
        }
        if let Some(Stage::Adopting(adoption)) = self.stage()
            && self.wind_down.is_none()
        {
            self.hand_over(adoption);
        }
    }

    fn watch_coordinator(&mut self, now: Duration) {
        let Some(link) = &self.link else { return };
        let adoption = match link.stage {
            Stage::Holding => None,
            Stage::Adopting(adoption) => Some(adoption),
            Stage::InCommand | Stage::Ending { .. } => self.adoption,
        };
        let Some(Adoption { supervision, .. }) = adoption else { return };
        if now > link.last_heard + supervision.heartbeat_timeout {
            let why = format!("the coordinator was silent for {:?}", supervision.heartbeat_timeout);
            self.detach(&why, now);
        } else if now >= self.next_beat {
            self.next_beat = now + supervision.beat_interval();
            link.replies.send(0, Message::Alive(Empty {}));
            if let Some(readings) = self.gpu_monitor.as_mut().and_then(GpuMonitor::new_readings) {
                link.replies.send(0, Message::GpuReadings(readings));
            }
        }
    }

    /// Tells the coordinator all that the worker has of the job.
    fn hand_over(&mut self, adoption: Adoption) {
        let Some(link) = &mut self.link else { return };
        link.stage = Stage::InCommand;
        self.adoption = Some(adoption);
        self.orphaned_since = None;
        let gpus = self.host.nvidia_uuids();
        self.gpu_monitor = (!gpus.is_empty()).then(|| GpuMonitor::start(gpus));
        for report in self.store.reports() {
            link.replies.send(0, Message::Report(report.clone()));
        }
        if let Some(error) = self.save_error.take() {
            link.replies.send(0, Message::Output(error));
        }
        let (parts, whole): (Vec<_>, _) =
            self.store.checkpoints().into_iter().partition(|it| it.pieces.is_sharded());
        let holdings = wire::Holdings {
            processes: self.ranks.pids().collect(),
            checkpoints: whole.into_iter().map(|it| it.version.into()).collect(),
            uncollected: uncollected::describe(&self.host.state, Some(&self.id)),
            parts: parts.into_iter().map(Into::into).collect(),
        };
        link.replies.send(0, backups_message(&self.backups));
        link.replies.send(0, Message::Holdings(holdings));
        for (slot, line) in self.unsent_output.drain(..) {
            link.replies.send(slot, Message::Output(line));
        }
        self.report_dying();
        self.ranks.send_to_all(&Command::Renew);
        self.fetches.ask_again();
        self.fetch();
    }

    /// A process that is stuck in its driver may take long to die, and nobody should wait for it.
    fn report_dying(&self) {
        for (slot, why) in self.ranks.dying() {
            let failed = Report::Failed { message: why.clone(), refused: false };
            self.reply(slot, Message::Report(failed.into()));
        }
    }

    pub fn has_programs(&self) -> bool {
        !self.programs.is_empty()
    }

    pub fn is_over(&self) -> bool {
        self.ranks.by_slot.is_empty()
            && !self.has_programs()
            && matches!(self.stage(), None | Some(Stage::Ending { .. }))
    }

    /// The coordinator's stream ends only now, when the worker is free.
    pub fn close(mut self) {
        self.host.detach();
        if matches!(self.stage(), Some(Stage::Ending { discard: true })) {
            self.store.remove_checkpoints(|_| true);
        }
        self.restore_files();
        let _ = self.store.folder().map(|folder| store::tidy(&folder));
        tracing::info!("{} has ended", self.owner);
        uncollected::warn(&self.host.state);
    }

    fn stage(&self) -> Option<Stage> {
        self.link.as_ref().map(|link| link.stage)
    }

    fn is_commanded(&self) -> bool {
        matches!(self.stage(), Some(Stage::InCommand | Stage::Ending { .. }))
    }

    fn reply(&self, slot: u32, message: Message) {
        if let Some(link) = self.link.as_ref().filter(|_| self.is_commanded()) {
            link.replies.send(slot, message);
        }
    }
}

fn backups_message(backups: &Backups) -> Message {
    Message::Backups(wire::Backups { parts: backups.parts().into_iter().map(Into::into).collect() })
}
