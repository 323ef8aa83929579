//! A rank's decisions: events in, actions out, and no I/O.

use std::collections::{BTreeMap, VecDeque};

use coord_job::{Command, Evaluation, Job, Origin, Report, SaveReason, Seat};
use coord_trainer::{Requests, StepOutcome};

/// The part of the job that decides what comes next.
#[derive(Clone)]
pub struct Plan {
    /// Zero for a job that only evaluates.
    last_step: u64,
    checkpoint_interval: u64,
    evaluation: Option<Evaluation>,
}

impl From<&Job> for Plan {
    fn from(job: &Job) -> Self {
        let last_step = if job.train { job.steps } else { 0 };
        Self {
            last_step,
            checkpoint_interval: job.checkpoint_interval,
            evaluation: job.evaluation.clone(),
        }
    }
}

pub enum Event {
    Command(Command),
    Joined { step: u64 },
    Stepped(StepOutcome),
    Evaluated(BTreeMap<String, f64>),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Prepare(Seat),
    /// Answered by [`Event::Joined`].
    Join {
        seat: Seat,
        contacts: Vec<Vec<u8>>,
        source: u32,
        origin: Origin,
    },
    /// Answered by [`Event::Stepped`].
    Step(Requests),
    Save {
        step: u64,
        reason: SaveReason,
    },
    DiscardSaved {
        step: u64,
    },
    /// Answered by [`Event::Evaluated`].
    Evaluate(Evaluation),
    Report(Report),
}

pub struct Machine {
    plan: Plan,
    seat: Option<Seat>,
    /// Whether to step once the agenda is empty.
    training: bool,
    agenda: VecDeque<Action>,
    /// What the coordinator asked for, and the ranks have not yet agreed on.
    requests: Requests,
    /// The step of the checkpoint that the coordinator has yet to release.
    uncollected: Option<u64>,
}

impl Machine {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            seat: None,
            training: false,
            agenda: VecDeque::new(),
            requests: Requests::default(),
            uncollected: None,
        }
    }

    pub fn handle(&mut self, event: Event) {
        match (event, self.seat) {
            (Event::Command(command), _) => self.on_command(command),
            (Event::Joined { step }, Some(seat)) => self.go_on_from(step, seat, false),
            (Event::Stepped(outcome), Some(seat)) => self.on_step(outcome, seat),
            (Event::Evaluated(results), Some(seat)) if speaks_for_all(seat) => {
                self.agenda.push_front(Action::Report(Report::Evaluated(results)));
            }
            _ => {}
        }
    }

    /// `None` means: wait for a command.
    pub fn next_action(&mut self) -> Option<Action> {
        match self.agenda.front() {
            // One checkpoint at a time bounds the worker's memory and disk, and the job has not
            // ended until its last one is safe.
            Some(
                Action::Save { .. } | Action::Report(Report::Evaluating | Report::Ended { .. }),
            ) if self.uncollected.is_some() => None,
            Some(&Action::Save { step, .. }) => {
                self.uncollected = Some(step);
                self.agenda.pop_front()
            }
            Some(_) => self.agenda.pop_front(),
            None => self.training.then_some(Action::Step(self.requests)),
        }
    }

    fn on_command(&mut self, command: Command) {
        match command {
            Command::Prepare(seat)
                if self.seat.is_none_or(|old| old.generation < seat.generation) =>
            {
                (self.seat, self.training) = (Some(seat), false);
                self.agenda = [Action::Prepare(seat)].into();
            }
            Command::Prepare(_) => {}
            Command::Form { generation, contacts, source, origin } => {
                if let Some(seat) = self.seat.filter(|seat| seat.generation == generation) {
                    self.agenda.push_back(Action::Join { seat, contacts, source, origin });
                }
            }
            Command::Save => self.requests.checkpoint = true,
            Command::Stop => self.requests.stop = true,
            Command::Release => {
                if let Some(step) = self.uncollected.take() {
                    self.agenda.push_front(Action::DiscardSaved { step });
                }
            }
        }
    }

    fn on_step(&mut self, StepOutcome { metrics, agreed, .. }: StepOutcome, seat: Seat) {
        let step = metrics.step;
        self.requests.checkpoint &= !agreed.checkpoint;
        if speaks_for_all(seat) {
            self.agenda.push_back(Action::Report(Report::Stepped {
                generation: seat.generation,
                metrics,
            }));
            let reasons = [
                (step == self.plan.last_step, SaveReason::LastStep),
                (agreed.stop, SaveReason::Stop),
                (agreed.checkpoint, SaveReason::Requested),
                (step.is_multiple_of(self.plan.checkpoint_interval), SaveReason::Interval),
            ];
            let reason = reasons.into_iter().find_map(|(holds, reason)| holds.then_some(reason));
            self.agenda.extend(reason.map(|reason| Action::Save { step, reason }));
        }
        self.go_on_from(step, seat, agreed.stop);
    }

    fn go_on_from(&mut self, step: u64, seat: Seat, stop: bool) {
        let finished = step >= self.plan.last_step;
        self.training = !(finished || stop);
        if !self.training {
            if let Some(evaluation) = self.plan.evaluation.clone().filter(|_| finished) {
                self.agenda
                    .extend(speaks_for_all(seat).then_some(Action::Report(Report::Evaluating)));
                self.agenda.push_back(Action::Evaluate(evaluation));
            }
            self.agenda.push_back(Action::Report(Report::Ended {
                generation: seat.generation,
                step,
                finished,
            }));
        }
    }
}

/// All ranks hold the same metrics and state, so one of them reports and saves.
fn speaks_for_all(seat: Seat) -> bool {
    seat.rank == 0
}

#[cfg(test)]
mod tests {
    use coord_job::StepMetrics;

    use super::*;

    fn seat(generation: u64, rank: u32) -> Seat {
        Seat { generation, rank, world_size: 2 }
    }

    fn form(generation: u64) -> Event {
        Event::Command(Command::Form {
            generation,
            contacts: vec![],
            source: 0,
            origin: Origin::Seed,
        })
    }

    fn joined(rank: u32, step: u64) -> Machine {
        let mut machine =
            Machine::new(Plan { last_step: 5, checkpoint_interval: 2, evaluation: None });
        machine.handle(Event::Command(Command::Prepare(seat(1, rank))));
        assert_eq!(machine.next_action(), Some(Action::Prepare(seat(1, rank))));
        machine.handle(form(1));
        assert!(matches!(machine.next_action(), Some(Action::Join { .. })));
        machine.handle(Event::Joined { step });
        machine
    }

    /// Steps on from `step` until the machine waits, and names what else it did.
    fn run(machine: &mut Machine, mut step: u64) -> Vec<String> {
        let mut done = vec![];
        while let Some(action) = machine.next_action() {
            match action {
                Action::Step(agreed) => {
                    step += 1;
                    let metrics = StepMetrics { step, ..StepMetrics::default() };
                    machine.handle(Event::Stepped(StepOutcome {
                        metrics,
                        agreed,
                        ..StepOutcome::default()
                    }));
                }
                Action::Report(Report::Stepped { metrics, .. }) => {
                    done.push(format!("step {}", metrics.step))
                }
                Action::Report(Report::Ended { finished, .. }) => {
                    done.push(format!("ended {finished}"))
                }
                Action::Save { step, reason } => done.push(format!("save {step} {reason:?}")),
                Action::DiscardSaved { step } => done.push(format!("discard {step}")),
                other => panic!("unexpected {other:?}"),
            }
        }
        done
    }

    #[test]
    fn trains_on_during_a_checkpoint_but_holds_one_at_a_time() {
        let mut machine = joined(0, 0);
        assert_eq!(
            run(&mut machine, 0),
            ["step 1", "step 2", "save 2 Interval", "step 3", "step 4"]
        );
        machine.handle(Event::Command(Command::Release));
        assert_eq!(run(&mut machine, 4), ["discard 2", "save 4 Interval", "step 5"]);
        machine.handle(Event::Command(Command::Release));
        assert_eq!(run(&mut machine, 5), ["discard 4", "save 5 LastStep"]);
        machine.handle(Event::Command(Command::Release));
        assert_eq!(run(&mut machine, 5), ["discard 5", "ended true"]);
    }

    #[test]
    fn a_stop_ends_only_after_its_checkpoint_is_safe() {
        let mut machine = joined(0, 2);
        machine.handle(Event::Command(Command::Stop));
        assert_eq!(run(&mut machine, 2), ["step 3", "save 3 Stop"]);
        machine.handle(Event::Command(Command::Release));
        assert_eq!(run(&mut machine, 3), ["discard 3", "ended false"]);
    }

    #[test]
    fn other_ranks_only_say_that_they_ended() {
        assert_eq!(run(&mut joined(1, 0), 0), ["ended true"]);
    }

    #[test]
    fn a_new_generation_ends_the_old_one_whose_messages_are_then_ignored() {
        let mut machine = joined(1, 0);
        machine.handle(Event::Command(Command::Prepare(seat(2, 0))));
        assert_eq!(machine.next_action(), Some(Action::Prepare(seat(2, 0))));
        machine.handle(form(1));
        machine.handle(Event::Command(Command::Prepare(seat(1, 1))));
        assert_eq!(machine.next_action(), None);
    }
}
