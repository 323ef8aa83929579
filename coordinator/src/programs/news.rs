//! Hears the workers, the user and the clock, tells the group's state machine, and does as it says.

use std::time::{Duration, Instant};

use anyhow::Result;
use coord_job::StallFreeClock;
use coord_os::signals::{Signal, SignalKind, signal};
use coord_proto::wire::from_programs::Message;
use coord_proto::wire::to_programs::Message as Request;
use coord_proto::wire::{FromPrograms, ProgramExit, ProgramSignal, from_worker};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Interval, MissedTickBehavior};

use super::Plan;
use super::blame::LastLines;
use super::console::{Console, Remark};
use super::crew::Crew;
use super::group::{Action, Cause, Event, Group};
use super::lines::Lines;
use super::torn::{Ending, Exit};
use crate::Interruptions;
use crate::cluster::keeper::News;
use crate::folder::status::Status;
use crate::folder::{Durability, JobFolder, Upkeep};
use crate::interruptions::Interruption;

const TICK: Duration = Duration::from_millis(50);
const SIGKILL: i32 = 9;

/// What is known of one rank of the latest start.
#[derive(Default)]
pub struct Seat {
    pub station: usize,
    pub last_lines: LastLines,
    /// When it was told to end, it was already winding up after an exception.
    had_raised: bool,
    /// Its standard output and error.
    streams: [Lines; 2],
}

impl Seat {
    pub fn on(station: usize) -> Self {
        Self { station, ..Self::default() }
    }
}

pub struct Desk<'a> {
    pub crew: Crew,
    pub group: Group,
    pub console: Console,
    pub seats: Vec<Seat>,
    pub status: Status,
    /// Once this is set, a worker that hangs up has only done as it was asked.
    pub is_closing: bool,
    /// How often the user has cut a wait short with Ctrl-C.
    pub aborts: u32,
    /// Of the latest start.
    pub ending: Ending,
    plan: &'a Plan,
    /// Until when the ranks may be acting on a signal.
    signalled_until: Duration,
    folder: &'a JobFolder,
    upkeep: Upkeep,
    written: Status,
    remarks: UnboundedReceiver<Remark>,
    interruptions: Interruptions,
    quit: Signal,
    user_signal: Signal,
    ticks: Interval,
    /// Deadlines leave out the time in which we were stopped. The hosts' clocks cannot.
    clock: StallFreeClock,
    began: Instant,
    next_beat: Duration,
}

impl<'a> Desk<'a> {
    pub fn new(
        crew: Crew,
        plan: &'a Plan,
        folder: &'a JobFolder,
        interruptions: Interruptions,
        remarks: UnboundedReceiver<Remark>,
    ) -> Result<Self> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let status = Status { restarts: Some(0), ..Status::default() };
        Ok(Self {
            crew,
            group: Group::new(plan.rules),
            console: Console::open(folder.location()),
            seats: vec![],
            upkeep: Upkeep::new(folder),
            written: status.clone(),
            status,
            remarks,
            is_closing: false,
            aborts: 0,
            ending: Ending::default(),
            plan,
            signalled_until: Duration::ZERO,
            folder,
            interruptions,
            quit: signal(SignalKind::quit())?,
            user_signal: signal(SignalKind::user_defined2())?,
            ticks,
            clock: StallFreeClock::start(),
            began: Instant::now(),
            next_beat: Duration::ZERO,
        })
    }

    pub fn now(&mut self) -> Duration {
        self.clock.now()
    }

    /// Deals with the next thing that happens, which is never long in coming. It may be cancelled.
    pub async fn attend(&mut self) {
        tokio::select! {
            Some((station, news)) = self.crew.news.recv() => self.on_news(station, news),
            Some(receipt) = self.console.next_receipt() => if let Some((station, rank)) = receipt {
                self.crew.send(station, Request::Shown(rank));
            },
            interruption = self.interruptions.next() => match interruption {
                Interruption::Save => self.on_user_signal("SIGUSR1", SignalKind::user_defined1()),
                Interruption::Stop => self.stop(self.interruptions.stop_signal()),
                Interruption::Abort => {
                    self.aborts += 1;
                    self.handle(Event::Abort);
                }
            },
            Some(remark) = self.remarks.recv() => self.pass_on(remark),
            _ = self.quit.recv() => self.stop(SignalKind::quit()),
            _ = self.user_signal.recv() => self.on_user_signal("SIGUSR2", SignalKind::user_defined2()),
            _ = self.ticks.tick() => self.on_tick(),
        }
    }

    fn pass_on(&mut self, remark: Remark) {
        match remark {
            Remark::Notice(text) => self.console.say(text),
            Remark::Warning(text) => self.console.warn(text),
        }
    }

    pub fn pass_on_remarks(&mut self) {
        while let Ok(remark) = self.remarks.try_recv() {
            self.pass_on(remark);
        }
    }

    fn end_ranks(&mut self, signal: i32) {
        for seat in &mut self.seats {
            seat.had_raised = seat.last_lines.show_an_exception_of_its_own();
        }
        if let Some(rank) = self.group.suspect().filter(|_| self.seats.len() > 1) {
            self.console.say(format!("rank {rank} has failed; ending the others"));
        }
        self.signal(signal, true);
    }

    fn stop(&mut self, signal: SignalKind) {
        self.console.say("stopping the ranks; Ctrl-C kills them at once".into());
        self.handle(Event::Stop { signal: signal.as_raw_value() });
    }

    fn on_user_signal(&mut self, name: &str, signal: SignalKind) {
        match self.plan.signals_to_handle.iter().any(|it| it == name) {
            true => self.stop(signal),
            false => self.signal(signal.as_raw_value(), false),
        }
    }

    fn signal(&mut self, number: i32, ends: bool) {
        self.signalled_until = self.now() + self.plan.rules.grace;
        self.crew.send_to_all(&Request::Signal(ProgramSignal { number, ends }));
    }

    fn handle(&mut self, event: Event) {
        for action in self.group.handle(event, self.clock.now()) {
            match action {
                Action::End(number) => self.end_ranks(number),
                Action::Kill => {
                    self.console.warn("killing the ranks that have not ended".into());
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
            self.next_beat = now + self.crew.supervision.beat_interval();
            // This is also the heartbeat by which the workers know that we live.
            self.crew.send_to_all(&self.clock_request());
        }
        self.console.set_urgent(now < self.signalled_until);
        // Ranks that wait for our own output to be read are not silent.
        if self.console.is_behind() && !self.seats.is_empty() {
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
            self.written = Status::default();
        }
    }

    /// Brings the logs and `status.json` up to date. What a full disk refuses is tried again.
    pub fn publish(&mut self, durability: Durability) {
        self.console.flush_logs();
        if self.status != self.written && self.folder.write_status(&self.status, durability).is_ok()
        {
            self.written = self.status.clone();
        }
    }

    fn clock_request(&self) -> Request {
        Request::ReadClock(self.began.elapsed().as_nanos() as u64)
    }

    fn on_news(&mut self, index: usize, news: News) {
        let station = &mut self.crew.stations[index];
        let host = station.host.to_string();
        match news {
            News::Held(_) | News::Lost { .. } if self.is_closing => {
                station.held = None;
                self.crew.stop_dialling(index);
            }
            News::Held(link) => match self.crew.admit(index, *link) {
                Ok(()) => self.console.say(format!("{host} answers, and joins at the next start")),
                Err(error) => self.crew.stations[index].absence = format!("{error:#}"),
            },
            News::Unreached { reason, .. } => station.absence = reason,
            News::Lost { reason, .. } => self.lose(index, reason),
            News::Message(message) => match (message.message, &mut station.held) {
                (Some(from_worker::Message::Programs(news)), Some(_)) => self.on_rank(index, news),
                (Some(from_worker::Message::Holdings(_)), Some(_)) => {
                    self.crew.send(index, self.clock_request());
                }
                (Some(from_worker::Message::Leaving(_)), Some(held)) => {
                    (held.is_leaving, station.absence) = (true, "its worker is stopping".into());
                    self.handle(Event::HostLeaving { host: index });
                }
                _ => {}
            },
        }
    }

    fn lose(&mut self, index: usize, reason: String) {
        let station = &mut self.crew.stations[index];
        if station.held.take().is_none() {
            return;
        }
        self.console.warn(format!("lost {}: {reason}", station.host));
        station.absence.clone_from(&reason);
        for rank in 0..self.seats.len() {
            if self.seats[rank].station == index {
                self.finish_lines(rank);
                self.ending.note(Exit::Failed);
                self.ending.killed_on.insert(self.status.ranks[rank].host.clone());
            }
        }
        self.handle(Event::HostLost { host: index, reason });
    }

    fn on_rank(&mut self, station: usize, FromPrograms { rank: number, message }: FromPrograms) {
        let (rank, now) = (number as usize, self.now());
        match (message, self.seats.get_mut(rank).filter(|seat| seat.station == station)) {
            (Some(Message::Clock(reading)), _) => {
                let Some(held) = &mut self.crew.stations[station].held else { return };
                let asked = Duration::from_nanos(reading.asked_at);
                held.clock.note(asked, reading.read, self.began.elapsed());
                if held.clock.wants_readings() {
                    self.crew.send(station, self.clock_request());
                }
            }
            (Some(Message::Started(pid)), Some(_)) => self.status.ranks[rank].pid = Some(pid),
            (Some(Message::Output(output)), Some(seat)) => {
                let text = seat.streams[usize::from(output.is_stderr)].push(&output.data, now);
                seat.last_lines.note(&text);
                self.console.print(number, output.is_stderr, text, Some((station, number)));
                self.handle(Event::Printed { rank });
            }
            (Some(Message::Exited(exit)), Some(_)) => self.on_exit(rank, exit),
            (Some(Message::LeftOpen(path)), Some(_)) => _ = self.ending.left_open.insert(path),
            (Some(Message::Gone(_)), Some(_)) => {
                self.finish_lines(rank);
                self.handle(Event::Gone { rank });
            }
            _ => {}
        }
    }

    fn on_exit(&mut self, rank: usize, exit: ProgramExit) {
        let ProgramExit { failure, at, was_told, was_killed } = exit;
        self.ending.killed_on.extend(was_killed.then(|| self.status.ranks[rank].host.clone()));
        self.ending.note(match (&failure, was_told) {
            (Some(_), _) => Exit::Failed,
            (None, true) => Exit::Stopped,
            (None, false) => Exit::Finished,
        });
        self.finish_lines(rank);
        let (seat, arrived) = (&self.seats[rank], self.began.elapsed());
        let how = failure.as_deref().unwrap_or("exit status: 0");
        self.console.record(&format!("rank {rank} has ended ({how})"));
        let held = self.crew.stations[seat.station].held.as_ref();
        let at = held.map_or(arrived, |held| held.clock.ours(at, arrived));
        let was_killed = ["SIGKILL", "SIGSEGV"].iter().any(|signal| how.contains(signal));
        let is_echo = !was_killed && seat.last_lines.complain_of_a_peer();
        let how = match was_told {
            false => failure,
            true => failure.filter(|_| seat.had_raised).map(|_| "an exception".into()),
        };
        let at = self.now().saturating_sub(arrived - at);
        let failure = how.map(|how| (Cause::Exit { how, is_echo }, at));
        self.handle(Event::Exited { rank, failure });
    }

    fn finish_lines(&mut self, rank: usize) {
        let Seat { streams, last_lines, .. } = &mut self.seats[rank];
        for (stream, is_stderr) in streams.iter_mut().zip([false, true]) {
            let text = stream.finish();
            last_lines.note(&text);
            self.console.print(rank as u32, is_stderr, text, None);
        }
    }
}
