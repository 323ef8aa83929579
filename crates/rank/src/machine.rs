//! A rank's decisions: events and the time in, actions out, and no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coord_job::{
    Command, Form, Holding, Job, Origin, Ownership, PieceSet, RankAssignment, Report, SaveReason,
    StatePart, StateVersion, StepMetrics, Supervision,
};
pub use coord_trainer::Requests;

/// Ranks train for this many times as long as a backup took before the next, so backups cost 3%.
pub const BACKUP_SPACING: u32 = 32;
/// After a backup for which some host had no memory.
const BACKUP_RETRY: Duration = Duration::from_secs(60);

/// The part of the job that decides what comes next.
#[derive(Clone, Copy)]
pub struct Plan {
    /// Zero for a job that only evaluates.
    pub last_step: u64,
    pub checkpoint_interval: u64,
    pub evaluation_interval: Option<u64>,
    pub supervision: Supervision,
}

impl Plan {
    pub fn new(job: &Job, supervision: Supervision) -> Self {
        Self {
            last_step: if job.train { job.steps } else { 0 },
            checkpoint_interval: job.checkpoint_interval,
            evaluation_interval: job.evaluation.as_ref().and_then(|it| it.interval),
            supervision,
        }
    }
}

#[derive(Debug)]
pub enum Event {
    Command(Command),
    Joined {
        step: u64,
        backend: String,
    },
    Stepped {
        metrics: StepMetrics,
        agreed: Requests,
    },
    Evaluated(BTreeMap<String, f64>),
    BackedUp {
        is_complete: bool,
    },
    FinishedStep(StepMetrics),
    /// The answer to a join, step, backup or evaluation whose collective failed or was aborted.
    Broken {
        message: String,
        suspect: Option<u32>,
    },
    /// `step` is that of the state which the trainer still has.
    Left {
        step: Option<u64>,
        pieces: PieceSet,
        /// Whether it can finish the step that broke off.
        is_prepared: bool,
    },
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Drop any collective, open a new one's contact, and send [`Report::Ready`].
    Prepare(RankAssignment),
    /// Answered by [`Event::Joined`].
    Join(RankAssignment, Form),
    /// Answered by [`Event::Stepped`].
    Step(Requests),
    /// Answered by [`Event::Evaluated`].
    Evaluate,
    /// Copy these pieces to the worker's memory, together with the other ranks. Answered by
    /// [`Event::BackedUp`].
    BackUp(StatePart),
    /// Answered by [`Event::FinishedStep`].
    FinishStep,
    /// Abort the collective and wait for the device. Answered by [`Event::Left`].
    Leave,
    /// Send [`Report::Stepped`], with the records of a skipped step.
    ReportStep {
        generation: u64,
        metrics: StepMetrics,
    },
    /// Send [`Report::Checksum`].
    Checksum(StateVersion),
    /// Copy the state aside, write it in the background, and send [`Report::Saved`].
    Save {
        part: StatePart,
        reason: SaveReason,
        /// Those of the pieces to take from its own memory. The others are in its host's backups.
        held: PieceSet,
    },
    Report(Report),
}

/// What is to be done before the next step. Some entries become actions only when their turn comes.
#[expect(clippy::large_enum_variant, reason = "the agenda holds a few entries, mostly actions")]
enum Entry {
    Do(Action),
    Save(StatePart, SaveReason),
    FinishStep,
    SayIdle,
}

pub struct Machine {
    plan: Plan,
    /// The newest generation heard of. Neither it nor any before it is joined again.
    generation: u64,
    /// Until its generation ends.
    assignment: Option<RankAssignment>,
    /// Whether to step once the agenda is empty.
    training: bool,
    evaluate_on_joining: bool,
    holding: Option<StateVersion>,
    pieces: PieceSet,
    /// The state after the step that it began last, until it is known that it cannot finish that.
    prepared: Option<StateVersion>,
    /// That of its generation, if the state is sharded.
    ownership: Option<Ownership>,
    /// When the next backup is due, or when the present one began.
    backup_time: Duration,
    /// What it has backed up in this generation, last of all.
    backed_up: Option<StatePart>,
    agenda: VecDeque<Entry>,
    /// What the coordinator asked for, and the ranks have not yet agreed on.
    requests: Requests,
    /// One checkpoint at a time bounds the worker's memory and disk.
    unreleased: Option<StateVersion>,
    lease_end: Duration,
}

impl Machine {
    pub fn new(plan: Plan, now: Duration) -> Self {
        Self {
            plan,
            generation: 0,
            assignment: None,
            training: false,
            evaluate_on_joining: false,
            holding: None,
            pieces: PieceSet::whole(),
            prepared: None,
            ownership: None,
            backup_time: now,
            backed_up: None,
            agenda: [Entry::SayIdle].into(),
            requests: Requests::default(),
            unreleased: None,
            lease_end: now + plan.supervision.lease(),
        }
    }

    /// No command may come between an action and its answer.
    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Command(command) => self.on_command(command, now),
            Event::Joined { step, backend } => self.on_joined(step, backend),
            Event::Stepped { metrics, agreed } => self.on_step(metrics, agreed),
            Event::Evaluated(results) => {
                if let Some(StateVersion { step, .. }) = self.holding {
                    let version = StateVersion { generation: self.generation, step };
                    let report = Report::Evaluated { version, results };
                    self.agenda.push_front(Entry::Do(Action::Report(report)));
                }
            }
            Event::BackedUp { is_complete } => {
                let pieces = self
                    .ownership
                    .as_ref()
                    .zip(self.assignment)
                    .map(|(all, it)| all.backed_up_by(it.rank as usize));
                let part =
                    self.holding.zip(pieces).map(|(version, pieces)| StatePart { version, pieces });
                self.backed_up = part.filter(|_| is_complete);
                let pause = now.saturating_sub(self.backup_time) * BACKUP_SPACING;
                self.backup_time = now + if is_complete { pause } else { pause.max(BACKUP_RETRY) };
            }
            Event::FinishedStep(metrics) => {
                self.holding = self.prepared.take();
                if let Some(StateVersion { generation, .. }) = self.holding {
                    self.agenda.push_front(Entry::Do(Action::ReportStep { generation, metrics }));
                }
            }
            Event::Broken { message, suspect } => self.break_off(message, suspect),
            Event::Left { step, pieces, is_prepared } => {
                self.holding = self.holding.filter(|it| Some(it.step) == step);
                self.pieces = pieces;
                self.prepared = self.prepared.filter(|_| is_prepared);
            }
        }
    }

    /// `None` means: wait for a command.
    pub fn next_action(&mut self, now: Duration) -> Option<Action> {
        loop {
            if self.agenda.is_empty() && self.training && now >= self.lease_end {
                self.break_off("its lease ran out".into(), None);
            }
            let Some(entry) = self.agenda.pop_front() else {
                return self.training.then(|| self.begin_step(now));
            };
            match entry {
                Entry::Do(Action::Join(assignment, form)) => {
                    return Some(self.begin_join(assignment, form, now));
                }
                Entry::Do(action) => {
                    if matches!(action, Action::BackUp(_)) {
                        self.backup_time = now;
                    }
                    return Some(action);
                }
                Entry::SayIdle => {
                    let Self { generation, prepared, .. } = *self;
                    let part = |version| StatePart { version, pieces: self.pieces.clone() };
                    let holding = self.holding.map(|it| Holding { part: part(it), prepared });
                    let saving = self.unreleased.is_some();
                    return Some(Action::Report(Report::Idle { generation, holding, saving }));
                }
                Entry::FinishStep if self.prepared.is_some() => return Some(Action::FinishStep),
                Entry::FinishStep => {}
                Entry::Save(part, reason) if self.unreleased.is_none() => {
                    self.unreleased = Some(part.version);
                    // Writing from a backup takes no further memory, and holds up no update.
                    let backup = self.backed_up.as_ref().filter(|it| it.version == part.version);
                    let is_held = |piece| {
                        self.holding == Some(part.version)
                            && self.pieces.contains(piece)
                            && part.pieces.contains(piece)
                            && backup.is_none_or(|it| !it.pieces.contains(piece))
                    };
                    let held = PieceSet::from_fn(part.pieces.count(), is_held);
                    return Some(Action::Save { part, reason, held });
                }
                Entry::Save(part, _) if self.unreleased == Some(part.version) => {}
                entry @ Entry::Save(..) => {
                    self.agenda.push_front(entry);
                    return None;
                }
            }
        }
    }

    fn begin_join(&mut self, assignment: RankAssignment, mut form: Form, now: Duration) -> Action {
        self.prepared = None;
        self.ownership = form.resharding.as_ref().map(|it| it.ownership.clone());
        self.holding = match &form.resharding {
            Some(resharding) => {
                form.forget = self.holding != Some(resharding.version);
                Some(resharding.version)
            }
            None => self.holding.filter(|_| !form.forget),
        };
        // The pieces have other keepers now.
        self.backup_time = now;
        self.backed_up = None;
        Action::Join(assignment, form)
    }

    fn begin_step(&mut self, now: Duration) -> Action {
        let generation = self.generation;
        self.prepared = self.holding.map(|it| StateVersion { generation, step: it.step + 1 });
        Action::Step(Requests { backup: now >= self.backup_time, ..self.requests })
    }

    /// Whether the others are kept waiting for the coordinator to take a checkpoint.
    pub fn awaits_release(&self) -> bool {
        matches!(self.agenda.front(), Some(Entry::Save(..)))
    }

    fn on_command(&mut self, command: Command, now: Duration) {
        match command {
            Command::Prepare(assignment) if assignment.generation > self.generation => {
                self.end_generation();
                self.generation = assignment.generation;
                self.assignment = Some(assignment);
                self.queue(Action::Prepare(assignment));
            }
            Command::Prepare(_) => {}
            Command::Form(form) => self.on_form(form),
            Command::Save => self.requests.checkpoint = true,
            Command::Pause => self.requests.pause = true,
            Command::Halt { generation } => {
                self.generation = self.generation.max(generation);
                self.end_generation();
                self.agenda.extend([Entry::Do(Action::Leave), Entry::SayIdle]);
            }
            Command::SaveNow(part, reason) => self.agenda.push_back(Entry::Save(part, reason)),
            Command::FinishStep => self.agenda.extend([Entry::FinishStep, Entry::SayIdle]),
            Command::Release(version) => {
                self.unreleased = self.unreleased.filter(|&it| it != version)
            }
            Command::Renew => self.lease_end = now + self.plan.supervision.lease(),
        }
    }

    fn on_form(&mut self, mut form: Form) {
        let assignment = self.assignment.filter(|it| it.generation == form.generation);
        let Some(assignment) = assignment else { return };
        form.forget |= self.holding.is_none() || form.origin != Origin::Memory;
        self.evaluate_on_joining = form.evaluate;
        self.queue(Action::Join(assignment, form));
    }

    fn on_joined(&mut self, step: u64, backend: String) {
        let version = StateVersion { generation: self.generation, step };
        match self.ownership.as_ref().zip(self.assignment) {
            Some((ownership, it)) => self.pieces = ownership.held_by(it.rank as usize),
            None => self.holding = Some(version),
        }
        self.queue(Action::Report(Report::Joined { version, backend }));
        if self.evaluate_on_joining {
            self.queue(Action::Evaluate);
        }
        self.go_on(step < self.plan.last_step);
    }

    fn on_step(&mut self, metrics: StepMetrics, agreed: Requests) {
        let Plan { last_step, .. } = self.plan;
        let step = metrics.step;
        let version = StateVersion { generation: self.generation, step };
        self.holding = Some(version);
        self.prepared = None;
        self.requests.checkpoint &= !agreed.checkpoint;
        self.queue(Action::ReportStep { generation: self.generation, metrics });
        let has_peers = self.assignment.is_some_and(|assignment| assignment.world_size > 1);
        if has_peers
            && (step == last_step || step.is_multiple_of(self.plan.supervision.checksum_interval))
        {
            self.queue(Action::Checksum(version));
        }
        // The coordinator asks for the last checkpoint and evaluation, once the ranks are idle.
        if step < last_step {
            let rank = self.assignment.map_or(0, |it| it.rank as usize);
            let is_due = step.is_multiple_of(self.plan.checkpoint_interval) || agreed.checkpoint;
            // After a pause a rank may leave, and with one copy its pieces must stay.
            if let Some(ownership) = self.ownership.as_ref().filter(|it| it.copies == 1)
                && (agreed.backup || agreed.pause || is_due)
            {
                self.queue(Action::BackUp(StatePart {
                    version,
                    pieces: ownership.backed_up_by(rank),
                }));
            }

            if let Some(pieces) = is_due.then(|| self.share_of_checkpoint(rank)).flatten() {
                let reason =
                    if agreed.checkpoint { SaveReason::Requested } else { SaveReason::Interval };
                self.agenda.push_back(Entry::Save(StatePart { version, pieces }, reason));
            }
            if self.plan.evaluation_interval.is_some_and(|interval| step.is_multiple_of(interval)) {
                self.queue(Action::Evaluate);
            }
        }
        self.go_on(step < last_step && !agreed.pause);
    }

    fn share_of_checkpoint(&self, rank: usize) -> Option<PieceSet> {
        match &self.ownership {
            Some(ownership) => Some(ownership.owned_by(rank)).filter(|it| !it.is_empty()),
            None => (rank == 0).then(PieceSet::whole),
        }
    }

    /// A rank that comes to rest keeps its collective, which a peer may still be finishing.
    fn go_on(&mut self, training: bool) {
        self.training = training;
        if !training {
            self.agenda.push_back(Entry::SayIdle);
        }
    }

    fn break_off(&mut self, message: String, suspect: Option<u32>) {
        self.end_generation();
        let report = Report::Broken { generation: self.generation, message, suspect };
        self.queue(Action::Report(report));
        self.agenda.extend([Entry::Do(Action::Leave), Entry::SayIdle]);
    }

    /// What the rank has done is still told; what it had yet to do is dropped.
    fn end_generation(&mut self) {
        self.assignment = None;
        self.training = false;
        self.requests = Requests::default();
        self.agenda.retain(|entry| {
            matches!(
                entry,
                Entry::Do(Action::Report(_) | Action::ReportStep { .. } | Action::Leave)
            )
        });
    }

    fn queue(&mut self, action: Action) {
        self.agenda.push_back(Entry::Do(action));
    }
}
