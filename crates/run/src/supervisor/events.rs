//! What the workers say of their hosts and ranks.

use std::time::Duration;

use coord_cluster::pool::HostEvent;
use coord_folder::text_log::Source;
use coord_proto::wire::from_programs::Message;
use coord_proto::wire::{FromPrograms, ProgramExit, from_worker};

use super::{RankState, Supervisor};
use crate::group::{Cause, Event};
use crate::hosts::{self, request};
use crate::torn::Exit;

impl Supervisor<'_> {
    pub(super) fn on_host_event(&mut self, index: usize, event: HostEvent) {
        let entry = &mut self.pool.hosts[index];
        match event {
            HostEvent::Attached(_) | HostEvent::Lost { .. } if self.is_closing => {
                entry.link = None;
                entry.stop_watching();
            }
            HostEvent::Attached(link) => match self.pool.admit(index, *link, hosts::is_ready) {
                Ok(()) => {
                    let entry = &mut self.pool.hosts[index];
                    hosts::adopt(entry, self.plan);
                    self.console
                        .say(format!("{} answers, and joins at the next start", entry.host));
                }
                Err(error) => self.pool.hosts[index].absence = format!("{error:#}"),
            },
            HostEvent::Unavailable { reason, .. } => entry.absence = reason,
            HostEvent::Lost { reason, .. } => self.lose(index, reason),
            HostEvent::Message(_) if entry.link.is_none() => {}
            HostEvent::Message(message) => match message.message {
                Some(from_worker::Message::Programs(message)) => self.on_rank(index, message),
                Some(from_worker::Message::Holdings(_)) => self.read_clock(index),
                Some(from_worker::Message::GpuReadings(readings)) => entry.note_gpus(readings),
                Some(from_worker::Message::Leaving(_)) => {
                    entry.state.is_leaving = true;
                    entry.absence = "its worker is stopping".into();
                    self.handle(Event::HostLeaving { host: index });
                }
                _ => {}
            },
        }
    }

    fn read_clock(&self, host: usize) {
        self.pool.hosts[host].send(request(self.clock_request()));
    }

    pub(super) fn lose(&mut self, index: usize, reason: String) {
        let entry = &mut self.pool.hosts[index];
        if entry.link.take().is_none() {
            return;
        }
        self.console.warn(format!("lost {}: {reason}", entry.host));
        entry.absence.clone_from(&reason);
        for rank in 0..self.ranks.len() {
            if self.ranks[rank].host == index {
                self.finish_lines(rank);
                self.ending.note(Exit::Failed);
                self.ending.killed_on.insert(self.status.ranks[rank].host.clone());
            }
        }
        self.handle(Event::HostLost { host: index, reason });
    }

    fn on_rank(&mut self, host: usize, FromPrograms { rank: number, message }: FromPrograms) {
        let rank = number as usize;
        let now = self.now();
        match (message, self.ranks.get_mut(rank).filter(|state| state.host == host)) {
            (Some(Message::Clock(reading)), _) => {
                let clock = &mut self.pool.hosts[host].state.clock;
                let asked = Duration::from_nanos(reading.asked_at);
                clock.note(asked, reading.read, self.began.elapsed());
                if clock.wants_readings() {
                    self.read_clock(host);
                }
            }
            (Some(Message::Started(pid)), Some(_)) => self.status.ranks[rank].pid = Some(pid),
            (Some(Message::Output(output)), Some(state)) => {
                let text = state.streams[usize::from(output.is_stderr)].push(&output.data, now);
                state.last_lines.note(&text);
                let prefix = state.prefix.as_deref();
                self.console.print(number, output.is_stderr, prefix, &text, Some((host, number)));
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
        let state = &self.ranks[rank];
        let arrived = self.began.elapsed();
        let how = failure.as_deref().unwrap_or("exit status: 0");
        self.console.record(Source::Coordinator, &format!("rank {rank} has ended ({how})"));
        let at = self.pool.hosts[state.host].state.clock.ours(at, arrived);
        let was_killed = ["SIGKILL", "SIGSEGV"].iter().any(|signal| how.contains(signal));
        let is_echo = !was_killed && state.last_lines.complain_of_a_peer();
        let how = match was_told {
            false => failure,
            true => failure.filter(|_| state.had_raised).map(|_| "an exception".into()),
        };
        let at = self.now().saturating_sub(arrived - at);
        let failure = how.map(|how| (Cause::Exit { how, is_echo }, at));
        self.handle(Event::Exited { rank, failure });
    }

    fn finish_lines(&mut self, rank: usize) {
        let RankState { streams, last_lines, prefix, .. } = &mut self.ranks[rank];
        for (stream, is_stderr) in streams.iter_mut().zip([false, true]) {
            let text = stream.finish();
            last_lines.note(&text);
            self.console.print(rank as u32, is_stderr, prefix.as_deref(), &text, None);
        }
    }
}
