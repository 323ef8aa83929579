//! The rank's machine, with a stand-in for its trainer and its collective.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coord_coordinator::machine::MemberId;
use coord_job::random::derive;
use coord_job::{
    Activity, Command, Form, PieceSet, RankAssignment, Report, StatePart, StateVersion, StepMetrics,
};
use coord_rank::machine::{Action, Event, Machine, Plan, Requests};

use crate::state::{Memory, State};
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
    Join,
    Step(Requests),
    Evaluate,
    /// The ranks meet before they write, and after.
    BackUp {
        version: StateVersion,
        is_written: bool,
    },
}

pub enum Outcome {
    Started,
    Computed,
    /// With the source's or the step's state, and the ranks' votes.
    Completed {
        state: State,
        agreed: Requests,
    },
    Broken,
}

pub struct Rank {
    pub process: u64,
    pub health: Health,
    pub sick_since: Duration,
    pub memory: Memory,
    pub last_saved: Option<StateVersion>,
    form: Option<Form>,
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
            memory: Memory::default(),
            last_saved: None,
            form: None,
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
            rank.has_drifted = rank.memory.state.is_some();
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
        let (now, shape) = (self.now, self.shape);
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
            Action::Join(assignment, form) => {
                self.load(id, assignment.rank, &form);
                self.rank(id).unwrap().form = Some(form);
                self.compute(id, Purpose::Join, 50);
            }
            Action::BackUp(StatePart { version, .. }) => {
                self.compute(id, Purpose::BackUp { version, is_written: false }, 5)
            }
            Action::FinishStep => {
                let state = rank.memory.prepared.unwrap();
                rank.memory.update(state);
                let metrics = StepMetrics { step: state.step, ..StepMetrics::default() };
                rank.machine.handle(Event::FinishedStep(metrics), now);
                self.seen.steps_finished_alone += 1;
            }
            Action::Step(requests) => self.compute(id, Purpose::Step(requests), 600),
            Action::Evaluate => self.compute(id, Purpose::Evaluate, 600),
            Action::Leave => {
                let Memory { state, pieces, prepared } = &rank.memory;
                let pieces = match shape.copies {
                    0 => PieceSet::whole(),
                    _ => PieceSet::from_fn(shape.pieces, |piece| pieces.contains_key(&piece)),
                };
                let step = state.map(|it| it.step);
                rank.machine
                    .handle(Event::Left { step, pieces, is_prepared: prepared.is_some() }, now)
            }
            Action::ReportStep { generation, metrics } => {
                self.report(id, Report::Stepped { generation, metrics, records: vec![] });
            }
            Action::Checksum(version) => {
                let sum = rank.memory.state.unwrap().bits
                    ^ if rank.has_drifted { rank.process } else { 0 };
                self.report(id, Report::Checksum { version, sum, pieces: BTreeMap::new() });
            }
            Action::Save { part, reason, held } => {
                let process = rank.process;
                let state = self.state_to_save(id, &part, &held);
                self.seen.backups_saved += usize::from(held != part.pieces);
                let error = self.hosts[id.host as usize].is_full.then(String::new);
                let report = Report::Saved { part, reason, error };
                let delay = self.dice.up_to(1500);
                self.after(delay, Happening::Written { id, process, report, state });
            }
            Action::Report(report) => self.report(id, report),
        }
    }

    fn write_backup(&mut self, id: MemberId, version: StateVersion, state: State) {
        let rank = self.rank(id).unwrap();
        let ownership = &rank.form.as_ref().unwrap().resharding.as_ref().unwrap().ownership;
        let part =
            StatePart { version, pieces: ownership.backed_up_by(rank.assignment.rank as usize) };
        let is_same = self.hosts[id.host as usize].backups.add(&part, state);
        self.check(is_same, || format!("{state:?} is backed up as {version:?}"));
        self.report_backups(id.host);
        self.compute(id, Purpose::BackUp { version, is_written: true }, 30);
    }

    fn compute(&mut self, id: MemberId, purpose: Purpose, milliseconds: usize) {
        let rank = self.rank(id).unwrap();
        (rank.doing, rank.purpose, rank.round) = (Doing::Work, purpose, rank.round + 1);
        self.finish_within(id, milliseconds, Outcome::Computed);
    }

    pub fn on_rank_done(&mut self, id: MemberId, turn: u64, outcome: Outcome) {
        let now = self.now;
        let unanswered = self.unanswered_neighbour(id);
        let is_sharded = self.shape.copies > 0;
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
                if is_sharded && matches!(rank.purpose, Purpose::Step(_)) {
                    rank.memory.prepared =
                        rank.memory.state.map(|it| next(it, assignment.generation));
                }
                let collective =
                    self.collectives.entry((assignment.generation, round)).or_default();
                collective.arrived.push(id);
                collective.world_size = assignment.world_size as usize;
                return self.try_to_complete((assignment.generation, round));
            }
            (Outcome::Computed | Outcome::Broken, purpose) => Some(Event::Broken {
                message: String::new(),
                suspect: unanswered.filter(|_| matches!(purpose, Purpose::Join)),
            }),
            (Outcome::Completed { .. }, Purpose::Evaluate) => {
                Some(Event::Evaluated(BTreeMap::new()))
            }
            (Outcome::Completed { state, .. }, Purpose::BackUp { version, is_written: false }) => {
                return self.write_backup(id, version, state);
            }
            (Outcome::Completed { .. }, Purpose::BackUp { version, .. }) => {
                self.hosts[id.host as usize].backups.0.retain(|&kept, _| kept >= version);
                self.report_backups(id.host);
                Some(Event::BackedUp { is_complete: true })
            }
            (Outcome::Completed { state, agreed }, purpose) => {
                rank.has_drifted &= rank.memory.state.is_some();
                rank.memory.update(state);
                let step = state.step;
                Some(match purpose {
                    Purpose::Join => Event::Joined { step, backend: String::new() },
                    _ => Event::Stepped {
                        metrics: StepMetrics { step, ..StepMetrics::default() },
                        agreed,
                    },
                })
            }
        };
        let rank = self.rank(id).unwrap();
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
        let mut ids = self.collectives.remove(&key).unwrap().arrived;
        ids.sort_unstable();
        let newest = self.disk.membership.generation;
        self.check(generation == newest, || {
            format!("generation {generation} is live beside {newest}")
        });
        let outcome = self.combine(&ids, generation);
        for id in ids {
            let completed = outcome.map(|(state, agreed)| Outcome::Completed { state, agreed });
            self.finish_within(id, 30, completed.unwrap_or(Outcome::Broken));
        }
    }

    /// `ids` are in order of rank. `None` if a transfer of pieces breaks off.
    fn combine(&mut self, ids: &[MemberId], generation: u64) -> Option<(State, Requests)> {
        let first = self.rank(ids[0]).unwrap();
        let (purpose, form) = (first.purpose, first.form.clone().unwrap());
        let is_join = matches!(purpose, Purpose::Join);
        let state = self.rank(ids[form.source as usize]).unwrap().memory.state.unwrap();
        let mut agreed = Requests::default();
        for &id in ids {
            let rank = self.rank(id).unwrap();
            let (own, purpose) = (rank.memory.state, rank.purpose);
            let is_sent_state = is_join
                && own.is_none_or(|own| own.step != state.step && form.resharding.is_none());
            self.check(is_sent_state || own == Some(state), || format!("{id:?} has other weights"));
            if is_sent_state {
                self.spared_rank_lost_its_state |= id.host == 0 && own.is_some();
                let rank = self.rank(id).unwrap();
                (rank.memory.state, rank.has_drifted) = (None, false);
            }
            if let Purpose::Step(own) = purpose {
                agreed.checkpoint |= own.checkpoint;
                agreed.pause |= own.pause;
                agreed.backup |= own.backup;
            }
        }
        if is_join && !self.transfer_pieces(ids, &form, state) {
            return None;
        }
        self.check_pieces(ids, &form, state);
        let has_one_copy = form.resharding.is_some_and(|it| it.ownership.copies == 1);
        match purpose {
            Purpose::Step(_) => {
                self.backed_up = has_one_copy.then(|| self.backed_up.unwrap_or(0));
                return Some((next(state, generation), agreed));
            }
            Purpose::BackUp { is_written: true, .. } => {
                self.seen.later_backups += usize::from(self.backed_up > Some(0) && generation == 1);
                self.backed_up = Some(state.step);
            }
            _ => {}
        }
        Some((state, agreed))
    }
}

fn next(State { step, bits }: State, generation: u64) -> State {
    State { step: step + 1, bits: derive(bits, generation) }
}
