//! The coordinator's decisions: events and the time in, actions out, and no I/O.
//!
//! Every change of membership takes one path. The ranks come to rest, at a step boundary or at
//! once, and say what state they hold. Then [`decide`] looks at what there is and saves, ends, waits
//! or forms the next generation. An event costs a logarithm of the rank count, and a decision is
//! linear in it.

mod decide;
mod generation;
mod members;
mod messages;
mod parts;
mod registry;
mod saving;
mod states;
mod steps;
mod timers;
mod watch;

use std::collections::BTreeMap;
use std::time::Duration;

use coord_folder::status::Activity;
use coord_job::{Command, EventKind, JobEvent, Origin, Ownership, Report};

use generation::{Formation, Phase};
pub use messages::{
    Action, Event, MemberId, Membership, Outcome, Past, Rules, Unsaved, WaitReason,
};
use registry::{Life, Registry};
use saving::Saves;
use steps::Steps;
use watch::Watch;

pub struct Machine {
    rules: Rules,
    first_origin: Result<Origin, String>,
    membership: Membership,
    phase: Phase,
    /// How the present generation starts, until its first rank has joined.
    formation: Option<Formation>,
    /// The ranks that were last considered, and which pieces each would hold.
    placed: (Vec<MemberId>, Option<Ownership>),
    /// Of sharded state, in the last generation that began.
    copies: Option<usize>,
    /// While the last generation may be live: when its lease is sure to have run out.
    live_until: Option<Duration>,
    registry: Registry,
    steps: Steps,
    saves: Saves,
    watch: Watch,
    /// The ranks that members had when they were lost, until they train again.
    lost: BTreeMap<MemberId, u32>,
    /// Whether any generation of this launch has started.
    has_begun: bool,
    /// What the job ends with, once its ranks are at rest and their state is saved.
    verdict: Option<Outcome>,
    /// Until then a decision waits for ranks that are starting, for hosts that may come back, and
    /// for a silent host with the newest state.
    starters_until: Duration,
    hosts_until: Duration,
    silent_state_until: Duration,
    waiting_for: Option<WaitReason>,
    now: Duration,
    next_check: Duration,
    /// Whether anything has happened that could change a decision.
    has_changed: bool,
    actions: Vec<Action>,
}

impl Machine {
    /// Times count from now. Each of the first `hosts` is waited for, until it is up or down.
    pub fn new(rules: Rules, past: Past, hosts: u32) -> Self {
        Self {
            phase: Phase::Resting,
            formation: None,
            placed: (vec![], None),
            copies: None,
            live_until: past.may_be_live.then(|| rules.supervision.lease_with_margin()),
            registry: Registry::awaiting(hosts),
            steps: Steps::new(past.recorded_step, past.evaluated_step, past.unevaluated_start),
            saves: Saves::new(past.saved_step),
            watch: Watch::default(),
            first_origin: past.first_origin,
            membership: past.membership,
            lost: BTreeMap::new(),
            has_begun: false,
            verdict: None,
            starters_until: Duration::MAX,
            hosts_until: Duration::ZERO,
            silent_state_until: Duration::ZERO,
            waiting_for: None,
            now: Duration::ZERO,
            next_check: Duration::ZERO,
            has_changed: true,
            actions: vec![],
            rules,
        }
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        self.now = now;
        if self.phase == Phase::Over {
            return;
        }
        self.has_changed |= !matches!(
            event,
            Event::Report {
                report: Report::Beat { .. } | Report::Stepped { .. } | Report::Began { .. },
                ..
            } | Event::Backups { .. }
        );
        match event {
            Event::HostUp { host, name, slots, running, checkpoints } => {
                self.on_host_up(host, name, slots, &running);
                checkpoints.into_iter().for_each(|part| self.on_checkpoint_found(host, part));
            }
            Event::Backups { host, parts } => _ = self.registry.backups.insert(host, parts),
            Event::HostDown { host, reason, ranks_ended } => {
                self.on_host_down(host, &reason, ranks_ended);
            }
            Event::HostLeaving { host, reason } => self.on_host_leaving(host, &reason),
            Event::Report { member, report } => self.on_report(member, report),
            Event::Exited { member, how, last_output } => self.on_exit(member, how, &last_output),
            Event::StateSent { generation, result } => self.on_state_sent(generation, result),
            Event::CheckpointLost { newest_whole } => {
                self.saves.saved = newest_whole;
                self.halt();
            }
            Event::Collected { version, result } => self.on_collected(version, result),
            Event::Fault(message) => self.conclude(Outcome::Failed(message)),
            Event::SpaceFreed => self.on_space_freed(),
            Event::SaveRequested => self.request_save(),
            // The state is saved by then, and an evaluation may not look up for a long time.
            Event::StopRequested
                if self.steps.is_evaluating_last
                    && self.verdict.is_none()
                    && self.saves.saved >= self.rules.last_step =>
            {
                self.end(Outcome::Stopped);
            }
            Event::StopRequested => {
                self.verdict.get_or_insert(Outcome::Stopped);
                self.saves.forgive_failures();
                self.pause();
            }
        }
    }

    /// To be called after a batch of events, and several times a second.
    pub fn poll(&mut self, now: Duration) -> Vec<Action> {
        self.now = now;
        if now >= self.next_check && self.phase != Phase::Over {
            self.next_check = now + timers::CHECK;
            self.check_members();
            self.check_saves();
            self.check_paces();
            self.has_changed = true;
        }
        if std::mem::take(&mut self.has_changed) && self.phase != Phase::Over {
            self.collect_next();
            self.dismiss_hosts();
            if matches!(self.phase, Phase::Training { .. }) && self.registry.unsettled.is_empty() {
                self.phase = Phase::Resting;
            }
            match self.phase {
                Phase::Resting => self.decide(),
                _ => self.admit_joiners(),
            }
        }
        std::mem::take(&mut self.actions)
    }

    /// `None` while the ranks step, and say themselves what they do.
    pub fn activity(&self) -> Option<Activity> {
        let has_generation =
            matches!(self.phase, Phase::Training { .. }) && self.formation.is_none();
        let is_ending = self.verdict.is_some() || Some(self.steps.recorded) >= self.rules.last_step;
        Some(match has_generation {
            true if self.steps.is_evaluating_last => Activity::Evaluating,
            true => return None,
            false if !self.has_begun => Activity::Starting,
            false if is_ending && self.waiting_for.is_none() => Activity::Saving,
            false => Activity::Recovering,
        })
    }

    fn on_report(&mut self, id: MemberId, report: Report) {
        let is_heard = self
            .registry
            .members
            .get(&id)
            .is_some_and(|member| matches!(member.life, Life::Up | Life::Starting { .. }));
        match report {
            // These are facts, whatever has become of the rank since.
            Report::Stepped { generation, metrics, records } => {
                self.on_step(generation, metrics, records);
            }
            Report::Evaluated { version, results } => self.on_evaluation(version, results),
            Report::Saved { part, reason, error } => self.on_saved(id, part, reason, error),
            Report::NotFinite { version, tensor } => self.on_not_finite(version, tensor),
            Report::Joined { version, backend } => self.on_joined(id, version, &backend),
            _ if !is_heard => {}
            Report::Idle { generation, holding, saving } => {
                self.saves.is_on_its_way |= saving;
                self.on_idle(id, generation, holding);
            }
            Report::Ready { generation, contact } => self.on_ready(id, generation, contact),
            Report::Began { version, work } => {
                if version.generation == self.membership.generation
                    && version.step >= self.steps.recorded
                {
                    self.actions.push(Action::RecordWork(work));
                }
            }
            Report::Checksum { version, sum, pieces } => self.on_checksum(id, version, sum, pieces),
            Report::Beat { activity, pace } => self.on_beat(id, activity, pace),
            Report::Broken { generation, message, suspect } => {
                self.on_broken(id, generation, &message, suspect);
            }
            Report::Leaving => self.on_leaving(id, "it was sent SIGTERM"),
            Report::BadRecord { reason, .. } => self.conclude(Outcome::Failed(reason)),
            Report::Failed { message, refused } => self.on_failure(id, message, refused),
        }
    }

    /// Ends the job with `outcome`, unless a fault has already decided it.
    fn conclude(&mut self, outcome: Outcome) {
        if self.verdict.as_ref().is_none_or(|verdict| *verdict == Outcome::Stopped) {
            self.verdict = Some(outcome);
        }
        self.halt();
    }

    /// Ends the job at once, saving nothing more.
    fn end(&mut self, outcome: Outcome) {
        self.phase = Phase::Over;
        self.actions.push(Action::End(outcome));
    }

    fn rank_of(&self, id: MemberId) -> Option<u32> {
        self.membership.ranks.binary_search(&id).ok().map(|rank| rank as u32)
    }

    fn name(&self, id: MemberId) -> String {
        let host = self.registry.host_name(id.host);
        match self.rank_of(id) {
            Some(rank) => format!("rank {rank} on {host}"),
            None => format!("local rank {} on {host}", id.slot),
        }
    }

    fn send(&mut self, id: MemberId, command: Command) {
        self.actions.push(Action::Send(id, command));
    }

    fn record(&mut self, event: EventKind, member: Option<MemberId>, reason: String) {
        self.record_at(self.steps.recorded, event, member, reason);
    }

    fn record_at(&mut self, step: u64, event: EventKind, member: Option<MemberId>, reason: String) {
        let rank = member.and_then(|id| self.rank_of(id));
        self.actions.push(Action::RecordEvent(JobEvent { event, step, rank, reason }));
    }
}
