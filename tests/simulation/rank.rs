//! The rank's machine, with a stand-in for its trainer and its collective.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coord_coordinator::machine::{self as coordinator, MemberId};
use coord_job::random::derive;
use coord_job::{
    Activity, Command, Form, Origin, RankAssignment, Report, StateVersion, StepMetrics,
};
use coord_rank::machine::{Action, Event, Machine, Plan, Requests};

use crate::world::{CHECKPOINT_INTERVAL, EVALUATION_INTERVAL, Happening, SUPERVISION, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Sound,
    /// No heartbeat.
    Frozen,
    /// Its main thread never gets to the next collective.
    Stuck,
    /// It waits for a device that never answers.
    Hung,
}

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    Nothing,
    Work,
    /// It has entered the collective of this round.
    Collective,
}

#[derive(Clone, Copy)]
enum Purpose {
    Join { is_source: bool },
    Step(Requests),
    Evaluate,
}

pub enum Outcome {
    Started,
    Computed,
    /// With the source's or the step's state, and the ranks' votes.
    Completed {
        step: u64,
        bits: u64,
        agreed: Requests,
    },
    Broken,
}

pub struct Rank {
    pub process: u64,
    pub health: Health,
    pub sick_since: Duration,
    /// The bits are a hash of all that went into the weights.
    pub state: Option<(StateVersion, u64)>,
    pub last_saved: Option<StateVersion>,
    pub bits_being_saved: u64,
    machine: Machine,
    inbox: VecDeque<(Command, Duration)>,
    doing: Doing,
    turn: u64,
    purpose: Purpose,
    assignment: RankAssignment,
    round: u64,
    is_aborted: bool,
    has_drifted: bool,
}

#[derive(Default)]
pub struct Collective {
    arrived: Vec<MemberId>,
    world_size: usize,
    is_abandoned: bool,
}

impl Rank {
    pub fn beat(&self) -> Report {
        let activity = match (self.health, self.doing) {
            (Health::Stuck, _) => Activity::Stuck,
            (Health::Sound, Doing::Work) => Activity::Working,
            (Health::Sound, Doing::Nothing) if self.machine.awaits_release() => Activity::Working,
            _ => Activity::Waiting,
        };
        Report::Beat { activity, pace: None }
    }
}

impl World {
    pub fn rank(&mut self, id: MemberId) -> Option<&mut Rank> {
        self.hosts[id.host as usize].ranks[id.slot as usize].as_mut()
    }

    pub fn start_process(&mut self, id: MemberId) {
        let is_free = self.rank(id).is_none();
        self.check(is_free, || format!("{id:?} is started twice"));
        let plan = Plan {
            last_step: self.shape.last_step,
            checkpoint_interval: CHECKPOINT_INTERVAL,
            evaluation_interval: self.shape.evaluates.then_some(EVALUATION_INTERVAL),
            supervision: SUPERVISION,
        };
        self.hosts[id.host as usize].ranks[id.slot as usize] = Some(Rank {
            process: self.next_serial(),
            health: Health::Sound,
            sick_since: self.now,
            state: None,
            last_saved: None,
            bits_being_saved: 0,
            machine: Machine::new(plan, self.now),
            inbox: VecDeque::new(),
            doing: Doing::Work,
            turn: 0,
            purpose: Purpose::Evaluate,
            assignment: RankAssignment { generation: 0, rank: 0, world_size: 0 },
            round: 0,
            is_aborted: false,
            has_drifted: false,
        });
        self.finish_within(id, 1000, Outcome::Started);
    }

    pub fn end_process(&mut self, id: MemberId) {
        if self.rank(id).is_some() {
            self.abandon_collective(id);
            self.hosts[id.host as usize].ranks[id.slot as usize] = None;
            self.report_exit(id);
        }
    }

    /// A rank that has no work in hand cannot get stuck in it.
    pub fn sicken(&mut self, id: MemberId, health: Health) {
        let now = self.now;
        let Some(rank) = self.rank(id).filter(|rank| rank.health == Health::Sound) else { return };
        if health == Health::Frozen || (rank.doing == Doing::Work && rank.round > 0) {
            rank.health = health;
            rank.sick_since = now;
        }
    }

    pub fn flip_a_bit(&mut self, id: MemberId) {
        if let Some(rank) = self.rank(id) {
            rank.has_drifted = rank.state.is_some();
        }
    }

    pub fn command(&mut self, id: MemberId, command: Command) {
        let now = self.now;
        let Some(rank) = self.rank(id) else { return };
        let halts = matches!(command, Command::Halt { .. });
        rank.is_aborted = halts || (rank.is_aborted && !matches!(command, Command::Prepare(_)));
        rank.inbox.push_back((command, now));
        if halts && rank.doing == Doing::Collective && rank.health == Health::Sound {
            self.abandon_collective(id);
            self.finish_within(id, 20, Outcome::Broken);
        }
        self.serve(id);
    }

    fn finish_within(&mut self, id: MemberId, milliseconds: usize, outcome: Outcome) {
        let turn = self.next_serial();
        let delay = self.dice.up_to(milliseconds);
        self.rank(id).unwrap().turn = turn;
        self.after(delay, Happening::RankDone { id, turn, outcome });
    }

    /// Runs the machine until the rank has something to wait for.
    fn serve(&mut self, id: MemberId) {
        let now = self.now;
        while let Some(rank) =
            self.rank(id).filter(|it| it.doing == Doing::Nothing && it.health == Health::Sound)
        {
            for (command, arrived) in rank.inbox.drain(..) {
                rank.machine.handle(Event::Command(command), arrived);
            }
            let Some(action) = rank.machine.next_action(now) else { return };
            self.perform_for(id, action);
        }
    }

    fn perform_for(&mut self, id: MemberId, action: Action) {
        let now = self.now;
        let rank = self.rank(id).unwrap();
        match action {
            Action::Prepare(assignment) => {
                rank.assignment = assignment;
                rank.round = 0;
                self.report(
                    id,
                    Report::Ready { generation: assignment.generation, contact: vec![0; 20] },
                );
            }
            Action::Join(assignment, form) => self.begin_join(id, assignment, &form),
            Action::Step(requests) => self.compute(id, Purpose::Step(requests), 600),
            Action::Evaluate => self.compute(id, Purpose::Evaluate, 600),
            Action::Leave => {
                rank.machine.handle(Event::Left { step: rank.state.map(|it| it.0.step) }, now)
            }
            Action::ReportStep { generation, metrics } => {
                self.report(id, Report::Stepped { generation, metrics, records: vec![] });
            }
            Action::Checksum(version) => {
                let sum = rank.state.unwrap().1 ^ if rank.has_drifted { rank.process } else { 0 };
                self.report(id, Report::Checksum { version, sum });
            }
            Action::Save(version, reason) => {
                let process = rank.process;
                let (own, bits) = rank.state.unwrap();
                rank.bits_being_saved = bits;
                self.check(own == version, || format!("{own:?} is saved as {version:?}"));
                let report = Report::Saved { version, reason, error: None };
                let event = coordinator::Event::Report { member: id, report };
                let delay = self.dice.up_to(1500);
                self.after(delay, Happening::Written { id, process, event });
            }
            Action::Report(report) => self.report(id, report),
        }
    }

    fn begin_join(&mut self, id: MemberId, assignment: RankAssignment, form: &Form) {
        let is_source = assignment.rank == form.source;
        let incoming = self.hosts[id.host as usize].incoming;
        let rank = self.rank(id).unwrap();
        let had_state = rank.state.is_some();
        rank.state = rank.state.filter(|_| !form.forget);
        if is_source && form.origin != Origin::Memory {
            let (step, bits) =
                incoming.filter(|_| form.origin == Origin::Checkpoint).unwrap_or((0, 0));
            rank.state = Some((StateVersion { generation: 0, step }, bits));
        }
        let has_state = rank.state.is_some();
        self.check(has_state || !is_source, || "the source has no state".into());
        self.spared_rank_lost_its_state |= id.host == 0 && had_state && !has_state;
        self.compute(id, Purpose::Join { is_source }, 50);
    }

    fn compute(&mut self, id: MemberId, purpose: Purpose, milliseconds: usize) {
        let rank = self.rank(id).unwrap();
        (rank.doing, rank.purpose, rank.round) = (Doing::Work, purpose, rank.round + 1);
        self.finish_within(id, milliseconds, Outcome::Computed);
    }

    pub fn on_rank_done(&mut self, id: MemberId, turn: u64, outcome: Outcome) {
        let now = self.now;
        let unanswered = self.unanswered_neighbour(id);
        let Some(rank) = self.rank(id).filter(|it| it.turn == turn && it.health == Health::Sound)
        else {
            return;
        };
        let assignment = rank.assignment;
        let round = rank.round;
        let event = match (outcome, rank.purpose) {
            (Outcome::Started, _) => None,
            (Outcome::Computed, _) if !rank.is_aborted || assignment.world_size == 1 => {
                rank.doing = Doing::Collective;
                let collective =
                    self.collectives.entry((assignment.generation, round)).or_default();
                collective.arrived.push(id);
                collective.world_size = assignment.world_size as usize;
                return self.try_to_complete((assignment.generation, round));
            }
            (Outcome::Computed | Outcome::Broken, purpose) => Some(Event::Broken {
                message: String::new(),
                suspect: unanswered.filter(|_| matches!(purpose, Purpose::Join { .. })),
            }),
            (Outcome::Completed { .. }, Purpose::Evaluate) => {
                Some(Event::Evaluated(BTreeMap::new()))
            }
            (Outcome::Completed { step, bits, agreed }, purpose) => {
                rank.has_drifted &= rank.state.is_some();
                rank.state = Some((StateVersion { generation: assignment.generation, step }, bits));
                Some(match purpose {
                    Purpose::Join { .. } => Event::Joined { step, backend: String::new() },
                    _ => Event::Stepped {
                        metrics: StepMetrics { step, ..StepMetrics::default() },
                        agreed,
                    },
                })
            }
        };
        rank.doing = Doing::Nothing;
        event.into_iter().for_each(|event| rank.machine.handle(event, now));
        self.serve(id);
    }

    fn unanswered_neighbour(&self, id: MemberId) -> Option<u32> {
        let ranks = &self.disk.membership.ranks;
        let next = (ranks.binary_search(&id).ok()? + 1) % ranks.len();
        let hosts = [id.host, ranks[next].host];
        let is_cut = hosts.iter().any(|&host| self.hosts[host as usize].cuts_from_peers > 0);
        (is_cut && hosts[0] != hosts[1]).then_some(next as u32)
    }

    /// A ring's neighbour often notices, where NCCL's would hang.
    fn abandon_collective(&mut self, id: MemberId) {
        let rank = self.rank(id).unwrap();
        let key = (rank.assignment.generation, rank.round);
        let has_arrived = rank.doing == Doing::Collective;
        let Some(collective) = self.collectives.get_mut(&key).filter(|it| !it.is_abandoned) else {
            return;
        };
        collective.is_abandoned = has_arrived;
        let witness = collective.arrived[self.dice.below(collective.arrived.len())];
        let waits = |it: &&mut Rank| {
            (it.assignment.generation, it.round) == key && it.doing == Doing::Collective
        };
        if witness != id && self.dice.one_in(2) && self.rank(witness).filter(waits).is_some() {
            self.collectives.entry(key).and_modify(|collective| collective.is_abandoned = true);
            self.finish_within(witness, 5, Outcome::Broken);
        }
    }

    pub fn complete_collectives(&mut self) {
        for key in self.collectives.keys().copied().collect::<Vec<_>>() {
            self.try_to_complete(key);
        }
    }

    /// Each rank sees the end in its own time, so an abort may still come between them.
    fn try_to_complete(&mut self, key @ (generation, _): (u64, u64)) {
        let Collective { arrived, world_size, is_abandoned } = &self.collectives[&key];
        let is_cut = |id: &MemberId| self.hosts[id.host as usize].cuts_from_peers > 0;
        let spans_hosts = || arrived.iter().any(|id| id.host != arrived[0].host);
        if *is_abandoned
            || arrived.len() < *world_size
            || (spans_hosts() && arrived.iter().any(is_cut))
        {
            return;
        }
        let ids = self.collectives.remove(&key).unwrap().arrived;
        let newest = self.disk.membership.generation;
        self.check(generation == newest, || {
            format!("generation {generation} is live beside {newest}")
        });
        let (step, bits, agreed) = self.combine(&ids, generation);
        ids.into_iter()
            .for_each(|id| self.finish_within(id, 30, Outcome::Completed { step, bits, agreed }));
    }

    fn combine(&mut self, ids: &[MemberId], generation: u64) -> (u64, u64, Requests) {
        let part = |id: &MemberId| {
            self.rank(*id).map(|it| (it.purpose, it.state.map(|(at, bits)| (at.step, bits))))
        };
        let parts: Vec<_> = ids.iter().map(part).map(Option::unwrap).collect();
        let source =
            parts.iter().find(|(purpose, _)| matches!(purpose, Purpose::Join { is_source: true }));
        let (step, bits) = source.unwrap_or(&parts[0]).1.unwrap();
        let mut agreed = Requests::default();
        for (&id, &(purpose, state)) in ids.iter().zip(&parts) {
            let is_sent_state = source.is_some() && state.is_none_or(|(own, _)| own != step);
            self.check(is_sent_state || state == Some((step, bits)), || {
                format!("{id:?} has other weights")
            });
            if is_sent_state {
                self.spared_rank_lost_its_state |= id.host == 0 && state.is_some();
                self.rank(id).unwrap().state = None;
            }
            if let Purpose::Step(own) = purpose {
                (agreed.checkpoint, agreed.pause) =
                    (agreed.checkpoint | own.checkpoint, agreed.pause | own.pause);
            }
        }
        match parts[0].0 {
            Purpose::Step(_) => (step + 1, derive(bits, generation), agreed),
            _ => (step, bits, agreed),
        }
    }
}
