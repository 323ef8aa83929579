//! A rank's decisions: events and the time in, actions out, and no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use coord_job::{
    Command, Form, Job, Origin, RankAssignment, Report, SaveReason, StateVersion, StepMetrics,
    Supervision,
};
pub use coord_trainer::Requests;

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
    /// The answer to a join, step or evaluation whose collective failed or was aborted.
    Broken {
        message: String,
        suspect: Option<u32>,
    },
    /// `step` is that of the state which the trainer still has.
    Left {
        step: Option<u64>,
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
    Save(StateVersion, SaveReason),
    Report(Report),
}

/// What is to be done before the next step. Some entries become actions only when their turn comes.
#[expect(clippy::large_enum_variant, reason = "the agenda holds a few entries, mostly actions")]
enum Entry {
    Do(Action),
    Save(SaveReason),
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
                if let Some(version) = self.holding {
                    let report = Report::Evaluated { version, results };
                    self.agenda.push_front(Entry::Do(Action::Report(report)));
                }
            }
            Event::Broken { message, suspect } => self.break_off(message, suspect),
            Event::Left { step } => self.holding = self.holding.filter(|it| Some(it.step) == step),
        }
    }

    /// `None` means: wait for a command.
    pub fn next_action(&mut self, now: Duration) -> Option<Action> {
        loop {
            if self.agenda.is_empty() && self.training && now >= self.lease_end {
                self.break_off("its lease ran out".into(), None);
            }
            let Some(entry) = self.agenda.pop_front() else {
                return self.training.then_some(Action::Step(self.requests));
            };
            match (entry, self.holding) {
                (Entry::Do(Action::Join(assignment, form)), _) => {
                    self.holding = self.holding.filter(|_| !form.forget);
                    return Some(Action::Join(assignment, form));
                }
                (Entry::Do(action), _) => return Some(action),
                (Entry::SayIdle, holding) => {
                    let generation = self.generation;
                    let saving = self.unreleased.is_some();
                    return Some(Action::Report(Report::Idle { generation, holding, saving }));
                }
                (Entry::Save(reason), Some(version)) if self.unreleased.is_none() => {
                    self.unreleased = Some(version);
                    return Some(Action::Save(version, reason));
                }
                (Entry::Save(_), holding) if holding.is_none() || holding == self.unreleased => {}
                (entry @ Entry::Save(_), _) => {
                    self.agenda.push_front(entry);
                    return None;
                }
            }
        }
    }

    /// Whether the others are kept waiting for the coordinator to take a checkpoint.
    pub fn awaits_release(&self) -> bool {
        matches!(self.agenda.front(), Some(Entry::Save(_)))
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
            Command::SaveNow(reason) => self.agenda.push_back(Entry::Save(reason)),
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
        self.holding = Some(version);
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
            let is_due = step.is_multiple_of(self.plan.checkpoint_interval);
            if self.assignment.is_some_and(|it| it.rank == 0) && (is_due || agreed.checkpoint) {
                let reason =
                    if agreed.checkpoint { SaveReason::Requested } else { SaveReason::Interval };
                self.agenda.push_back(Entry::Save(reason));
            }
            if self.plan.evaluation_interval.is_some_and(|interval| step.is_multiple_of(interval)) {
                self.queue(Action::Evaluate);
            }
        }
        self.go_on(step < last_step && !agreed.pause);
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
