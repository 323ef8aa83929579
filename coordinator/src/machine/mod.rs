//! The coordinator's decisions: events and the time in, actions out, and no I/O.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use coord_job::{Command, EventKind, JobEvent, Origin, Report, SaveReason, Seat, StepMetrics};

/// After this many skipped steps in a row, the weights themselves are the likely cause.
const MAX_SKIPS_IN_A_ROW: u64 = 20;

/// Every deadline that the machine keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Timer {
    /// For ranks to open their devices, which may include compiling kernels.
    Ready,
    /// For ranks to connect and share the state.
    Join,
    /// After a rank's complaint, for news of a death that would explain it.
    Cause,
}

impl Timer {
    fn duration(self) -> Duration {
        match self {
            Self::Ready => Duration::from_secs(300),
            Self::Join => Duration::from_secs(900),
            Self::Cause => Duration::from_millis(300),
        }
    }
}

/// Members are numbered from 0, and a member's number is its rank.
#[derive(Debug)]
pub enum Event {
    Report {
        member: usize,
        report: Report,
    },
    /// Its process ended or its host went away.
    Lost {
        member: usize,
        reason: String,
    },
    StateSent,
    Collected {
        member: usize,
        step: u64,
        reason: SaveReason,
        result: Result<(), String>,
    },
    /// The coordinator itself cannot go on, as when a shard is damaged.
    Fault(String),
    SaveRequested,
    StopRequested,
    /// Time has passed.
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Must reach the disk before the actions that follow it are carried out.
    NoteGeneration(u64),
    Send {
        member: usize,
        command: Command,
    },
    /// Copy the state to start from to this member's host. Answered by [`Event::StateSent`].
    SendState {
        member: usize,
    },
    /// Every rank holds the state of this step.
    Begin {
        step: u64,
    },
    RecordStep(StepMetrics),
    RecordEvent(JobEvent),
    RecordEvaluation(BTreeMap<String, f64>),
    /// Answered by [`Event::Collected`].
    Collect {
        member: usize,
        step: u64,
        reason: SaveReason,
        files: Vec<String>,
    },
    /// The last action.
    End(Outcome),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Finished,
    Stopped,
    Refused(String),
    Failed(String),
}

#[derive(Debug, PartialEq)]
enum Phase {
    /// Waiting for each member's [`Report::Ready`].
    Gathering,
    SendingState,
    Joining,
    Training,
    /// The outcome is known. A checkpoint on its way, or [`Timer::Cause`], is still waited for.
    Ending(Outcome),
    Over,
}

pub struct Machine {
    /// How messages name each member.
    names: Vec<String>,
    origin: Origin,
    generation: u64,
    phase: Phase,
    timer: Option<(Timer, Duration)>,
    /// The members that have answered in this phase, and the step that each named.
    answered: BTreeMap<usize, Option<u64>>,
    contacts: Vec<Vec<u8>>,
    step: u64,
    skips_in_a_row: u64,
    evaluating: bool,
    stop_requested: bool,
    collecting: bool,
    /// Why the newest checkpoint is not in the job's folder.
    unsaved: Option<String>,
    actions: Vec<Action>,
}

impl Machine {
    /// `origin` is where the state comes from if no member has any. Times count from now.
    pub fn start(names: Vec<String>, origin: Origin, last_generation: u64) -> (Self, Vec<Action>) {
        let mut machine = Self {
            contacts: vec![vec![]; names.len()],
            names,
            origin,
            generation: last_generation,
            phase: Phase::Gathering,
            timer: None,
            answered: BTreeMap::new(),
            step: 0,
            skips_in_a_row: 0,
            evaluating: false,
            stop_requested: false,
            collecting: false,
            unsaved: None,
            actions: vec![],
        };
        machine.begin_generation(Duration::ZERO);
        let actions = std::mem::take(&mut machine.actions);
        (machine, actions)
    }

    pub fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        match (event, &self.phase) {
            (_, Phase::Over) => {}
            (Event::Report { member, report }, _) => self.on_report(member, report, now),
            (Event::Lost { member, reason }, _) => self.on_loss(member, reason),
            (Event::Collected { member, step, reason, result }, _) => {
                self.on_collected(member, step, reason, result)
            }
            (Event::Tick, _) => self.on_tick(now),
            (_, Phase::Ending(_)) => {}
            (Event::Fault(message), _) => self.end(Outcome::Failed(message)),
            (Event::StateSent, Phase::SendingState) => self.form(0, self.origin, now),
            (Event::SaveRequested, Phase::Training) => self.send_to_all(&Command::Save),
            (Event::StopRequested, Phase::Training) if !self.evaluating => {
                self.stop_requested = true;
                self.send_to_all(&Command::Stop);
            }
            (Event::StopRequested, _) => self.end_if_saved(Outcome::Stopped),
            (Event::StateSent | Event::SaveRequested, _) => {}
        }
        if let Phase::Ending(outcome) = &self.phase
            && !self.collecting
            && self.timer.is_none()
        {
            self.actions.push(Action::End(outcome.clone()));
            self.phase = Phase::Over;
        }
        std::mem::take(&mut self.actions)
    }

    fn begin_generation(&mut self, now: Duration) {
        self.generation += 1;
        self.enter(Phase::Gathering, Some(Timer::Ready), now);
        self.actions.push(Action::NoteGeneration(self.generation));
        let world_size = self.names.len() as u32;
        for rank in 0..world_size {
            let command = Command::Prepare(Seat { generation: self.generation, rank, world_size });
            self.actions.push(Action::Send { member: rank as usize, command });
        }
    }

    fn on_report(&mut self, member: usize, report: Report, now: Duration) {
        let current = self.generation;
        match (report, &self.phase) {
            (Report::Ready { generation, step, contact }, Phase::Gathering)
                if generation == current =>
            {
                self.contacts[member] = contact;
                self.answered.insert(member, step);
                if self.all_answered() {
                    self.choose_source(now);
                }
            }
            (Report::Joined { generation, step, backend }, Phase::Joining | Phase::Training)
                if generation == current =>
            {
                // A rank that has joined starts to step, so its news may overtake another's.
                if self.phase == Phase::Joining {
                    self.step = step;
                    self.enter(Phase::Training, None, now);
                    self.actions.push(Action::Begin { step });
                }
                let reason =
                    format!("generation {generation}: {} trains on {backend}", self.names[member]);
                self.record(EventKind::Join, step, Some(member), reason);
            }
            (Report::Stepped { generation, metrics }, _) if generation == current => {
                self.on_step(metrics);
            }
            (Report::Saved { step, reason, files: Ok(files) }, _) => {
                self.collecting = true;
                self.actions.push(Action::Collect { member, step, reason, files });
            }
            (Report::Saved { step, reason, files: Err(error) }, _) => {
                self.on_collected(
                    member,
                    step,
                    reason,
                    Err(format!("{}: {error}", self.names[member])),
                );
            }
            (Report::Evaluating, Phase::Training) if self.stop_requested => {
                self.end_if_saved(Outcome::Stopped)
            }
            (Report::Evaluating, _) => self.evaluating = true,
            (Report::Evaluated(results), _) => self.actions.push(Action::RecordEvaluation(results)),
            (Report::Ended { generation, step, finished }, Phase::Training)
                if generation == current =>
            {
                self.answered.insert(member, Some(step));
                if self.all_answered() {
                    self.end_if_saved(if finished { Outcome::Finished } else { Outcome::Stopped });
                }
            }
            (Report::Failed { .. }, Phase::Ending(_)) => {}
            (Report::Failed { message, refused }, _) => {
                let message = format!("{}: {message}", self.names[member]);
                match refused {
                    true => self.end(Outcome::Refused(message)),
                    false => {
                        self.enter(Phase::Ending(Outcome::Failed(message)), Some(Timer::Cause), now)
                    }
                }
            }
            _ => {}
        }
    }

    /// The lowest rank among those with the newest state, or rank 0 with the job's origin.
    fn choose_source(&mut self, now: Duration) {
        let newest = self.answered.iter().rev().max_by_key(|(_, step)| **step);
        match (newest, self.origin) {
            (Some((&member, Some(_))), _) => self.form(member as u32, Origin::Memory, now),
            (_, Origin::Weights | Origin::Checkpoint) => {
                self.enter(Phase::SendingState, None, now);
                self.actions.push(Action::SendState { member: 0 });
            }
            (_, origin) => self.form(0, origin, now),
        }
    }

    fn form(&mut self, source: u32, origin: Origin, now: Duration) {
        self.enter(Phase::Joining, Some(Timer::Join), now);
        self.send_to_all(&Command::Form {
            generation: self.generation,
            contacts: self.contacts.clone(),
            source,
            origin,
        });
    }

    fn on_step(&mut self, metrics: StepMetrics) {
        self.step = metrics.step;
        self.skips_in_a_row = if metrics.skipped { self.skips_in_a_row + 1 } else { 0 };
        self.actions.push(Action::RecordStep(metrics));
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW && self.phase == Phase::Training {
            self.end(Outcome::Failed(format!(
                "the gradient has not been finite since step {}. Start again in another --output_dir, with a lower --learning_rate or a longer warm-up",
                self.step + 1 - MAX_SKIPS_IN_A_ROW
            )));
        }
    }

    fn on_loss(&mut self, member: usize, reason: String) {
        let awaiting_cause = matches!(self.timer, Some((Timer::Cause, _)));
        let has_ended = self.phase == Phase::Training && self.answered.contains_key(&member);
        if has_ended || (matches!(self.phase, Phase::Ending(_)) && !awaiting_cause) {
            return;
        }
        let message = format!("{} was lost: {reason}", self.names[member]);
        self.record(EventKind::Loss, self.step, Some(member), reason);
        self.end(Outcome::Failed(message));
    }

    fn on_collected(
        &mut self,
        member: usize,
        step: u64,
        reason: SaveReason,
        result: Result<(), String>,
    ) {
        self.collecting = false;
        match &result {
            Ok(()) => self.record(EventKind::Checkpoint, step, None, reason.as_str().into()),
            Err(error) => self.record(EventKind::CheckpointFailed, step, None, error.clone()),
        }
        self.unsaved = result.err().map(|error| format!("step {step} could not be saved: {error}"));
        self.actions.push(Action::Send { member, command: Command::Release });
    }

    fn on_tick(&mut self, now: Duration) {
        let Some((timer, _)) = self.timer.take_if(|(_, deadline)| *deadline <= now) else { return };
        let limit = timer.duration();
        match timer {
            Timer::Cause => {}
            Timer::Ready => {
                let late = (0..self.names.len()).find(|member| !self.answered.contains_key(member));
                let name = &self.names[late.unwrap_or_default()];
                self.end(Outcome::Failed(format!("{name} was not ready within {limit:?}. Check its device with nvidia-smi")));
            }
            Timer::Join => self.end(Outcome::Failed(format!(
                "the ranks did not connect within {limit:?}. Check that the hosts reach each other on any TCP port, and for GPUs that NCCL_SOCKET_IFNAME names the right interface"
            ))),
        }
    }

    fn all_answered(&self) -> bool {
        self.answered.len() == self.names.len()
    }

    fn enter(&mut self, phase: Phase, timer: Option<Timer>, now: Duration) {
        self.phase = phase;
        self.timer = timer.map(|timer| (timer, now + timer.duration()));
        self.answered.clear();
    }

    fn end(&mut self, outcome: Outcome) {
        (self.phase, self.timer) = (Phase::Ending(outcome), None);
    }

    fn end_if_saved(&mut self, outcome: Outcome) {
        self.end(self.unsaved.clone().map_or(outcome, Outcome::Failed));
    }

    fn send_to_all(&mut self, command: &Command) {
        self.actions.extend(
            (0..self.names.len()).map(|member| Action::Send { member, command: command.clone() }),
        );
    }

    fn record(&mut self, event: EventKind, step: u64, member: Option<usize>, reason: String) {
        let rank = member.map(|member| member as u32);
        self.actions.push(Action::RecordEvent(JobEvent { event, step, rank, reason }));
    }
}
