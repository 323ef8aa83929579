//! Hosts and processes that come, go and fail.

use coord_job::{EventKind, Holding};

use super::registry::{Life, Member, Presence};
use super::{Action, Machine, MemberId, Outcome, Phase, timers};

/// A member that fails this often without proving itself in between is quarantined.
const MAX_FAILURES_IN_A_ROW: u32 = 3;

impl Machine {
    pub(super) fn on_host_up(&mut self, host: u32, name: String, slots: u32, running: &[u32]) {
        let is_back = !self.registry.awaited_hosts.contains(&host);
        self.registry.add_host(host, name);
        self.registry.silent_hosts.remove(&host);
        if is_back && self.registry.has_hosts_down() {
            self.hosts_until = self.now + timers::OTHER_HOSTS;
        } else if is_back {
            self.hosts_until = self.now;
        }
        if self.ranks_on(host).iter().any(|id| !running.contains(&id.slot)) {
            self.live_until = None;
        }
        for id in (0..slots).map(|slot| MemberId { host, slot }) {
            if running.contains(&id.slot) {
                self.registry.set_life(id, Life::Up);
                self.registry.unsettled.insert(id);
                self.halt_member(id);
            } else {
                self.start(id);
            }
        }
    }

    pub(super) fn on_host_down(&mut self, host: u32, reason: &str, ranks_ended: bool) {
        let was_up = self.registry.presence(host) != Presence::Down;
        // After a power cut the hosts come up one by one, and any may hold the newest checkpoint.
        if self.registry.awaited_hosts.contains(&host) && !ranks_ended {
            self.await_silent(host);
        }
        self.registry.set_presence(host, Presence::Down);
        self.forget_checkpoints_on(host);
        let members = self.registry.on_host(host);
        members.iter().for_each(|&id| self.registry.remove(id));
        let had_ranks = !self.ranks_on(host).is_empty();
        if was_up && had_ranks {
            self.halt();
            self.extend_lease();
            self.await_silent(host);
        }
        if ranks_ended && had_ranks {
            self.live_until = None;
            if self.has_begun {
                self.registry.silent_hosts.remove(&host);
            }
        }
        members.into_iter().for_each(|id| self.record_loss(id, reason));
    }

    fn await_silent(&mut self, host: u32) {
        self.registry.silent_hosts.insert(host);
        self.silent_state_until = self.now + self.rules.supervision.heartbeat_timeout;
    }

    fn record_loss(&mut self, id: MemberId, why: &str) {
        if let Some(rank) = self.rank_of(id) {
            self.lost.insert(id, rank);
        }
        self.record(EventKind::Loss, Some(id), format!("{} was lost: {why}", self.name(id)));
    }

    pub(super) fn on_host_leaving(&mut self, host: u32, reason: &str) {
        if self.registry.presence(host) != Presence::Up {
            return;
        }
        self.registry.set_presence(host, Presence::Leaving);
        for id in self.registry.on_host(host) {
            match self.registry.members[&id].life {
                Life::Quarantined { .. } => self.registry.remove(id),
                _ => self.on_leaving(id, reason),
            }
        }
    }

    pub(super) fn on_leaving(&mut self, id: MemberId, reason: &str) {
        let Some(member) = self.registry.members.get_mut(&id) else { return };
        if std::mem::replace(&mut member.leaving, true) {
            return;
        }
        let life = member.life;
        if self.verdict.is_none() {
            self.record(EventKind::Leave, Some(id), format!("{} leaves: {reason}", self.name(id)));
        }
        match life {
            Life::Up if self.phase == Phase::Resting || self.rank_of(id).is_some() => self.pause(),
            Life::Up | Life::Starting { .. } => self.dismiss_member(id),
            Life::Dying { .. } | Life::Quarantined { .. } => {}
        }
    }

    pub(super) fn on_idle(&mut self, id: MemberId, generation: u64, holding: Option<Holding>) {
        // It came to rest in an earlier generation, and has since been given a rank or a halt.
        if self.registry.unsettled.contains(&id)
            && generation < self.membership.generation
            && self.rank_of(id).is_some()
        {
            return;
        }
        // The job's folder is older than its ranks, as after it was restored from a copy.
        if generation > self.membership.generation && self.phase == Phase::Resting {
            self.membership.generation = generation;
        }
        if self.rank_of(id).is_some() {
            self.live_until = None;
        }
        self.registry.set_life(id, Life::Up);
        self.registry.unsettled.remove(&id);
        let member = self.registry.members.get_mut(&id).expect("it was just set");
        member.holding = holding;
        member.overdue_since = None;
    }

    pub(super) fn on_failure(&mut self, id: MemberId, message: String, refused: bool) {
        if refused && !self.has_begun {
            self.conclude(Outcome::Refused(format!("{}: {message}", self.name(id))));
            return self.dismiss_member(id);
        }
        self.kill(id, message);
    }

    /// Kills a member for a fault of its own.
    pub(super) fn kill(&mut self, id: MemberId, complaint: String) {
        // Now, since a process that is stuck in its driver may take long to die.
        self.record_loss(id, &complaint);
        self.registry.members.entry(id).and_modify(|member| member.complaint = Some(complaint));
        self.lose(id, true);
        self.actions.push(Action::Kill(id));
    }

    /// Kills a member that has done nothing wrong.
    pub(super) fn dismiss_member(&mut self, id: MemberId) {
        self.lose(id, false);
        self.actions.push(Action::Kill(id));
    }

    fn lose(&mut self, id: MemberId, is_its_fault: bool) {
        self.registry.set_life(id, Life::Dying { is_its_fault });
        self.saves.forget_writer(id);
        if self.rules.sharding.is_some() {
            self.await_replacement();
        }
        if self.rank_of(id).is_some() {
            self.watch.trouble = None;
            self.halt();
        }
    }

    pub(super) fn on_exit(&mut self, id: MemberId, how: String, last_output: &[String]) {
        let is_its_fault = match self.registry.members.get(&id).map(|member| member.life) {
            None | Some(Life::Quarantined { .. }) => return,
            Some(Life::Dying { is_its_fault }) => is_its_fault,
            Some(Life::Up | Life::Starting { .. }) => {
                self.record_loss(id, &how);
                true
            }
        };
        self.lose(id, is_its_fault);
        if self.rank_of(id).is_some() {
            self.live_until = None;
        }
        let name = self.name(id);
        let now = self.now;
        let step = self.steps.trained;
        let member = self.registry.members.get_mut(&id).expect("it was just set");
        let has_proven_itself = member.first_assigned.take().is_some_and(|(since, from)| {
            step >= from + timers::PROVEN_STEPS || (step > from && now >= since + timers::PROVEN)
        });
        if has_proven_itself {
            member.failures_in_a_row = 0;
            member.quarantines = 0;
        }
        member.failures_in_a_row += u32::from(is_its_fault);
        member.leaving = false;
        let failures = member.failures_in_a_row;
        let why = member.complaint.take().unwrap_or(how);
        if self.registry.presence(id.host) == Presence::Leaving {
            self.registry.remove(id);
        } else if self.watch.unreachable.remove(&id) {
            self.quarantine(
                id,
                format!("{name} is set aside, since the other hosts cannot reach its host"),
            );
        } else if failures >= MAX_FAILURES_IN_A_ROW {
            let output: String = last_output.iter().map(|line| format!("\n  {line}")).collect();
            let output =
                if output.is_empty() { output } else { format!(". Its last output:{output}") };
            self.quarantine(
                id,
                format!("{name} is set aside after {failures} failures in a row: {why}{output}"),
            );
        } else if self.verdict.is_none() {
            self.start(id);
        }
    }

    fn quarantine(&mut self, id: MemberId, reason: String) {
        let member = self.registry.members.get_mut(&id).expect("only a member is quarantined");
        let until = self.now + timers::quarantine(member.quarantines);
        member.quarantines += 1;
        self.registry.set_life(id, Life::Quarantined { until });
        self.watch.last_quarantine.clone_from(&reason);
        self.record(EventKind::Quarantined, Some(id), reason);
    }

    fn start(&mut self, id: MemberId) {
        self.registry.set_life(id, Life::Starting { since: self.now });
        self.actions.push(Action::Start(id));
        self.await_replacement();
    }

    fn await_replacement(&mut self) {
        // Before the first generation, every rank is waited for.
        if self.starters_until != std::time::Duration::MAX {
            self.starters_until = self
                .starters_until
                .max(self.now + timers::replacement(self.rules.sharding.is_some()));
        }
    }

    /// Lets go of the leaving hosts that have neither a process nor a checkpoint to collect.
    pub(super) fn dismiss_hosts(&mut self) {
        for host in self.registry.leaving_hosts.clone() {
            if self.registry.on_host(host).is_empty() && !self.has_checkpoint_on(host) {
                self.registry.set_presence(host, Presence::Down);
                self.actions.push(Action::Dismiss(host));
            }
        }
    }

    pub(super) fn check_members(&mut self) {
        let is_due = |member: &Member| match member.life {
            Life::Starting { since } => self.now >= since + timers::START,
            Life::Quarantined { until } => self.now >= until,
            Life::Up | Life::Dying { .. } => false,
        };
        let due = self.registry.members.iter().filter(|(_, member)| is_due(member));
        for (id, life) in due.map(|(&id, member)| (id, member.life)).collect::<Vec<_>>() {
            match life {
                Life::Quarantined { .. } => self.start(id),
                _ => self.kill(
                    id,
                    format!(
                        "it was not ready within {:?}. Check its device with nvidia-smi",
                        timers::START
                    ),
                ),
            }
        }
    }

    fn ranks_on(&self, host: u32) -> &[MemberId] {
        let ranks = &self.membership.ranks;
        let from = ranks.partition_point(|id| id.host < host);
        &ranks[from..ranks.partition_point(|id| id.host <= host)]
    }
}
