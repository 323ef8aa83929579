//! Hears the workers, the user and the clock, tells the group's state machine, and does as it says.

mod events;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_folder::status::Status;
use coord_folder::{
    Console, Interruption, Interruptions, JobFolder, JsonLog, RUN_EVENTS_FILE, Upkeep,
};
use coord_job::{EventKind, JobEvent, StallFreeClock};
use coord_os::files::Durability;
use coord_os::signals::{Signal, SignalKind, signal};
use coord_proto::wire::ProgramSignal;
use coord_proto::wire::to_programs::Message as Request;
use tokio::time::Interval;

use crate::blame::LastLines;
use crate::group::{Action, Event, Group};
use crate::hosts::{self, Pool, request};
use crate::lines::Lines;
use crate::plan::Plan;
use crate::torn::Ending;

const TICK: Duration = Duration::from_millis(50);
const SIGKILL: i32 = 9;

/// What is known of one rank of the latest start.
#[derive(Default)]
pub struct RankState {
    pub host: usize,
    /// What goes before each of its lines. `None` if they are only logged.
    prefix: Option<String>,
    pub last_lines: LastLines,
    /// When it was told to end, it was already winding up after an exception.
    had_raised: bool,
    /// Its standard output and error.
    streams: [Lines; 2],
}

impl RankState {
    pub fn new(host: usize, prefix: Option<String>) -> Self {
        Self { host, prefix, ..Self::default() }
    }
}

pub struct Supervisor<'a> {
    pub pool: Pool,
    pub group: Group,
    pub console: Console,
    pub ranks: Vec<RankState>,
    pub status: Status,
    /// Once this is set, a worker that hangs up has only done as it was asked.
    pub is_closing: bool,
    /// How often the user has cut a wait short with Ctrl-C.
    pub aborts: u32,
    /// Of the latest start.
    pub ending: Ending,
    events: JsonLog,
    plan: &'a Plan,
    /// Until when the ranks may be acting on a signal.
    signalled_until: Duration,
    folder: &'a JobFolder,
    upkeep: Upkeep,
    interruptions: Interruptions,
    quit: Signal,
    user_signal: Signal,
    ticks: Interval,
    /// Deadlines leave out the time in which we were stopped. The hosts' clocks cannot.
    clock: StallFreeClock,
    began: Instant,
    next_beat: Duration,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        pool: Pool,
        plan: &'a Plan,
        folder: &'a JobFolder,
        interruptions: Interruptions,
        console: Console,
    ) -> Result<Self> {
        Ok(Self {
            pool,
            group: Group::new(plan.options.rules),
            console,
            ranks: vec![],
            upkeep: Upkeep::new(folder),
            status: Status { restarts: Some(0), ..Status::default() },
            is_closing: false,
            aborts: 0,
            ending: Ending::default(),
            events: JsonLog::open(folder.location(), RUN_EVENTS_FILE)?,
            plan,
            signalled_until: Duration::ZERO,
            folder,
            interruptions,
            quit: signal(SignalKind::quit())?,
            user_signal: signal(SignalKind::user_defined2())?,
            ticks: coord_os::runtime::every(TICK),
            clock: StallFreeClock::start(),
            began: Instant::now(),
            next_beat: Duration::ZERO,
        })
    }

    pub fn now(&mut self) -> Duration {
        self.clock.now()
    }

    /// Deals with the next thing that happens, which is never long in coming. It may be cancelled.
    pub async fn next_event(&mut self) {
        tokio::select! {
            Some((host, event)) = self.pool.events.recv() => self.on_host_event(host, event),
            receipt = self.console.next_receipt() => if let Some((host, rank)) = receipt {
                self.pool.hosts[host].send(request(Request::Shown(rank)));
            },
            interruption = self.interruptions.next() => match interruption {
                Interruption::Save => self.on_user_signal("SIGUSR1", SignalKind::user_defined1()),
                Interruption::Stop => self.stop(self.interruptions.stop_signal()),
                Interruption::Abort => {
                    self.aborts += 1;
                    self.handle(Event::Abort);
                }
            },
            _ = self.quit.recv() => self.stop(SignalKind::quit()),
            _ = self.user_signal.recv() => self.on_user_signal("SIGUSR2", SignalKind::user_defined2()),
            _ = self.ticks.tick() => self.on_tick(),
        }
    }

    /// Deals with everything else while `work` goes on. `None` if `gives_up` came true first.
    pub async fn during<T>(
        &mut self,
        work: impl Future<Output = T>,
        gives_up: impl Fn(&Self) -> bool,
    ) -> Option<T> {
        let mut work = std::pin::pin!(work);
        while !gives_up(self) {
            tokio::select! {
                result = &mut work => return Some(result),
                () = self.next_event() => {}
            }
        }
        None
    }

    /// Only a further Ctrl-C cuts this short.
    pub async fn while_collecting<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.look_after_folder(true);
        let aborts = self.aborts;
        let result = self.during(work, |supervisor| supervisor.aborts > aborts).await;
        result.context("it was interrupted").flatten()
    }

    fn end_ranks(&mut self, signal: i32) {
        for state in &mut self.ranks {
            state.had_raised = state.last_lines.show_an_exception_of_its_own();
        }
        if let Some(rank) = self.group.suspect().filter(|_| self.ranks.len() > 1) {
            self.console.say(format!("rank {rank} has failed; ending the others"));
        }
        self.signal(signal, true);
    }

    fn stop(&mut self, signal: SignalKind) {
        self.console.say("stopping the ranks; Ctrl-C kills them at once");
        self.handle(Event::Stop { signal: signal.as_raw_value() });
    }

    fn on_user_signal(&mut self, name: &str, signal: SignalKind) {
        match self.plan.options.signals_to_handle.iter().any(|it| it == name) {
            true => self.stop(signal),
            false => self.signal(signal.as_raw_value(), false),
        }
    }

    fn signal(&mut self, number: i32, ends: bool) {
        self.signalled_until = self.now() + self.plan.options.rules.grace;
        self.pool.send_to_all(&request(Request::Signal(ProgramSignal { number, ends })));
    }

    fn handle(&mut self, event: Event) {
        for action in self.group.handle(event, self.clock.now()) {
            match action {
                Action::End(number) => self.end_ranks(number),
                Action::Kill => {
                    self.console.warn("killing the ranks that have not ended");
                    self.signal(SIGKILL, true);
                }
                Action::GiveUp { host } => {
                    self.lose(host, "a process there does not end, even when killed".into());
                }
            }
        }
    }

    fn on_tick(&mut self) {
        let now = self.now();
        if now >= self.next_beat {
            self.next_beat = now + hosts::supervision(self.plan).beat_interval();
            // This is also the heartbeat by which the workers know that we live.
            self.pool.send_to_all(&request(self.clock_request()));
            for (status, rank) in self.status.ranks.iter_mut().zip(&self.ranks) {
                status.gpu = self.pool.hosts[rank.host].gpu_stats(&status.device);
            }
        }
        self.console.backlog().set_urgent(now < self.signalled_until);
        // Ranks that wait for our own output to be read are not silent.
        if self.console.backlog().is_behind() && !self.ranks.is_empty() {
            self.handle(Event::Printed { rank: 0 });
        }
        self.handle(Event::Tick);
        if self.group.starts() > 0 {
            self.look_after_folder(false);
            self.publish(Durability::Cached);
        }
    }

    /// Makes the run's folder again if it was deleted: at once if it `is_needed`, and otherwise soon.
    /// If that fails, whoever next writes in it says why.
    pub fn look_after_folder(&mut self, is_needed: bool) {
        if let Ok(Some(change)) = self.upkeep.look(self.folder, false, is_needed) {
            self.console.say(change.to_string());
        }
    }

    /// A run has no steps, so all its events are at step 0.
    pub fn record(&mut self, event: EventKind, rank: Option<u32>, reason: String) {
        self.events.append_timed(0, &JobEvent { event, step: 0, rank, reason });
    }

    /// Brings the logs and `status.json` up to date. What a full disk refuses is tried again.
    pub fn publish(&mut self, durability: Durability) {
        self.console.flush();
        let _ = self.events.restore().and_then(|()| self.events.flush());
        let _ = self.folder.write_status(&self.status, durability);
    }

    fn clock_request(&self) -> Request {
        Request::ReadClock(self.began.elapsed().as_nanos() as u64)
    }
}
