//! The start and the end of a generation.

use std::time::Duration;

use coord_job::{
    Command, EventKind, Form, Origin, PieceSet, RankAssignment, Resharding, StateVersion,
};

use super::{Action, Machine, MemberId, Membership, timers};

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// No generation is under way, or its ranks have been told to halt.
    Resting,
    /// Waiting for each rank's contact.
    Gathering {
        contacts: Vec<Option<Vec<u8>>>,
        missing: usize,
    },
    SendingState {
        contacts: Vec<Vec<u8>>,
    },
    Training {
        pausing: bool,
    },
    Over,
}

/// How a generation starts.
#[derive(Clone, Copy)]
pub struct Formation {
    pub source: u32,
    pub origin: Origin,
    pub step: u64,
    /// The source's state, if it is in memory.
    pub version: Option<StateVersion>,
    pub evaluate: bool,
}

impl Machine {
    pub(super) fn begin_generation(&mut self, ranks: Vec<MemberId>, formation: Formation) {
        self.membership.generation += 1;
        self.membership.ranks = ranks.clone();
        self.actions.push(Action::Note(self.membership.clone()));
        self.phase = Phase::Gathering { contacts: vec![None; ranks.len()], missing: ranks.len() };
        self.formation = Some(formation);
        self.live_until = Some(Duration::MAX);
        self.waiting_for = None;
        self.starters_until = self.now;
        self.watch.begin_generation(self.now);
        let generation = self.membership.generation;
        let world_size = ranks.len() as u32;
        for (id, rank) in ranks.into_iter().zip(0..) {
            let member = self.registry.members.get_mut(&id).expect("only members are given ranks");
            member.first_assigned.get_or_insert((self.now, self.steps.trained));
            self.registry.unsettled.insert(id);
            self.send(id, Command::Prepare(RankAssignment { generation, rank, world_size }));
        }
    }

    pub(super) fn on_ready(&mut self, id: MemberId, generation: u64, contact: Vec<u8>) {
        let rank = self.rank_of(id).filter(|_| generation == self.membership.generation);
        let (Phase::Gathering { contacts, missing }, Some(rank), Some(formation)) =
            (&mut self.phase, rank, self.formation)
        else {
            return;
        };
        *missing -= usize::from(contacts[rank as usize].replace(contact).is_none());
        if *missing > 0 {
            return;
        }
        let contacts: Vec<_> = contacts.drain(..).flatten().collect();
        match formation.origin {
            Origin::Memory | Origin::Seed => self.form(&contacts, formation, &[]),
            Origin::Weights | Origin::Checkpoint => {
                self.phase = Phase::SendingState { contacts };
                let host = self.membership.ranks[formation.source as usize].host;
                let checkpoint = (formation.origin == Origin::Checkpoint).then_some(formation.step);
                let mut others: Vec<_> = self.membership.ranks.iter().map(|id| id.host).collect();
                others.dedup();
                others.retain(|&other| other != host && self.rules.sharding.is_some());
                self.actions.push(Action::SendState { host, others, generation, checkpoint });
            }
        }
    }

    pub(super) fn on_state_sent(&mut self, generation: u64, result: Result<Vec<u32>, String>) {
        let (Phase::SendingState { contacts }, Some(formation)) = (&mut self.phase, self.formation)
        else {
            return;
        };
        if generation != self.membership.generation {
            return;
        }
        let contacts = std::mem::take(contacts);
        match result {
            Ok(hosts) => self.form(&contacts, formation, &hosts),
            Err(error) => self.kill(self.membership.ranks[formation.source as usize], error),
        }
    }

    /// `None` without sharding, or if a backup has gone since the ranks were chosen. `hosts` have the files that the state is loaded from.
    fn resharding(&self, formation: Formation, hosts: &[u32]) -> Option<Resharding> {
        let ownership = self.ownership()?.clone();
        let Membership { generation, ranks, .. } = &self.membership;
        let loaded = StateVersion { generation: *generation, step: formation.step };
        let at_hand = |&id: &MemberId| {
            let can_load = formation.origin == Origin::Seed || hosts.contains(&id.host);
            let held = formation.version.and_then(|version| self.pieces_at_hand(id, version));
            held.unwrap_or_else(|| PieceSet::from_fn(ownership.ranks.len(), |_| can_load))
        };
        let senders = ownership.senders(&Vec::from_iter(ranks.iter().map(at_hand)))?;
        Some(Resharding { version: formation.version.unwrap_or(loaded), ownership, senders })
    }

    fn form(&mut self, contacts: &[Vec<u8>], formation: Formation, hosts: &[u32]) {
        let resharding = self.resharding(formation, hosts);
        if resharding.is_none() && self.rules.sharding.is_some() {
            return self.halt();
        }
        self.phase = Phase::Training { pausing: false };
        self.watch.last_progress = self.now;
        let Formation { source, origin, version, evaluate, .. } = formation;
        let generation = self.membership.generation;
        for (rank, id) in self.membership.ranks.clone().into_iter().enumerate() {
            let holding = self.registry.members.get(&id).and_then(|member| member.version());
            let form = Form {
                generation,
                first_contact: contacts[0].clone(),
                next_contact: contacts[(rank + 1) % contacts.len()].clone(),
                secret: [&self.rules.secret[..], &generation.to_le_bytes()].concat(),
                source,
                origin,
                forget: holding != version && holding.is_some_and(|own| own.step == formation.step),
                evaluate,
                resharding: resharding.clone(),
            };
            self.send(id, Command::Form(form));
        }
        if self.is_save_owed(formation.step) {
            self.request_save();
        }
    }

    /// A rank that has joined starts to step, so the first one begins the generation.
    pub(super) fn on_joined(&mut self, id: MemberId, version: StateVersion, backend: &str) {
        if version.generation != self.membership.generation {
            return;
        }
        self.watch.last_progress = self.now;
        if let Some(Formation { origin, version: from, .. }) = self.formation.take() {
            // The one step that may be repeated has the same batch and weights, so its line stands.
            let rewound = origin != Origin::Memory || self.steps.recorded > version.step + 1;
            if rewound {
                self.membership.oldest_valid = version.generation;
                self.membership.rewound_to = from.filter(|_| self.rules.sharding.is_some());
                self.actions.push(Action::Note(self.membership.clone()));
            }
            self.begin_steps(version.step, rewound);
            self.has_begun = true;
        }
        if self.steps.is_evaluating_last && self.membership.oldest_valid < version.generation {
            return;
        }
        let verb = if self.steps.is_evaluating_last { "evaluates" } else { "trains" };
        let mut reason =
            format!("generation {}: {} {verb} on {backend}", version.generation, self.name(id));
        let copies = self.ownership().map(|it| it.copies);
        if std::mem::replace(&mut self.copies, copies).is_some_and(|it| Some(it) != copies) {
            reason += match copies {
                Some(1) => {
                    ". These ranks hold one copy of the state, so a failure goes back to its last backup"
                }
                _ => ". These ranks hold two copies of the state",
            };
        }
        self.record_at(version.step, EventKind::Join, Some(id), reason);
        if let Some(former) = self.lost.remove(&id) {
            let reason = match self.rank_of(id) == Some(former) {
                true => format!("rank {former} is back, on {}", self.registry.host_name(id.host)),
                false => format!("rank {former} is back, now as {}", self.name(id)),
            };
            self.record_at(version.step, EventKind::Rejoined, Some(id), reason);
        }
    }

    /// Ends the generation at a step boundary, or now if it is not stepping.
    pub(super) fn pause(&mut self) {
        let is_stepping = self.formation.is_none() && !self.steps.is_evaluating_last;
        match &mut self.phase {
            Phase::Training { pausing: true } => {}
            Phase::Training { pausing } if is_stepping => {
                *pausing = true;
                self.send_to_ranks(&Command::Pause);
            }
            _ => self.halt(),
        }
    }

    /// Ends the generation now.
    pub(super) fn halt(&mut self) {
        if matches!(self.phase, Phase::Resting | Phase::Over) {
            return;
        }
        self.phase = Phase::Resting;
        self.extend_lease();
        for id in self.registry.unsettled.clone() {
            self.halt_member(id);
        }
    }

    pub(super) fn halt_member(&mut self, id: MemberId) {
        self.registry.members.entry(id).and_modify(|member| member.overdue_since = Some(self.now));
        self.send(id, Command::Halt { generation: self.membership.generation });
    }

    /// Ranks that were heard from until now may go on for a whole lease.
    pub(super) fn extend_lease(&mut self) {
        if let Some(deadline) = &mut self.live_until {
            *deadline = self.now + self.rules.supervision.lease_with_margin();
        }
    }

    fn send_to_ranks(&mut self, command: &Command) {
        let ranks = self.membership.ranks.iter();
        self.actions.extend(ranks.map(|&id| Action::Send(id, command.clone())));
    }

    /// Pauses a generation that has a rank to spare for a member without one.
    pub(super) fn admit_joiners(&mut self) {
        let has_free_rank = self.membership.ranks.len() < self.rules.max_ranks;
        let is_stepping =
            self.phase == Phase::Training { pausing: false } && self.formation.is_none();
        if !has_free_rank || !is_stepping || self.steps.is_evaluating_last {
            return;
        }
        let unassigned = self.registry.members.len().saturating_sub(self.membership.ranks.len());
        let is_ready = |id| self.rank_of(id).is_none() && !self.registry.unsettled.contains(&id);
        let since = match self.watch.joiner_since {
            Some(since) => since,
            None if unassigned > self.registry.starting.len()
                && self.registry.usable().any(|(id, _)| is_ready(id)) =>
            {
                self.now
            }
            None => return,
        };
        self.watch.joiner_since = Some(since);
        if self.registry.starting.is_empty() || self.now >= since + timers::FELLOW_JOINERS {
            self.pause();
        }
    }
}
