//! Turns what happens on the hosts into the state machine's events.

use anyhow::{Context, Result};
use coord_job::Report;
use coord_proto::wire::from_worker::Message;
use coord_proto::wire::{self, BlockKey, FromWorker, to_worker};

use super::{Done, Driver};
use crate::cluster::keeper::News;
use crate::cluster::wording;
use crate::hosts::Host;
use crate::machine::{Event, MemberId};

const TAKEN_OUT: &str = "its host was taken out of the hosts file";

impl Driver<'_> {
    pub(super) fn on_news(&mut self, index: usize, news: News) -> Option<Event> {
        let (host, station) = (index as u32, &mut self.fleet.stations[index]);
        match news {
            News::Held(_) if !station.is_listed && !station.is_visited => None,
            News::Held(link) => {
                let error = self.fleet.admit(index, *link).err()?;
                self.complain(index, format!("{error:#}"));
                Some(Event::HostDown { host, reason: format!("{error:#}"), ranks_ended: false })
            }
            News::Message(_) if station.link.is_none() => None,
            News::Message(message) => self.on_message(index, message).unwrap_or_else(|error| {
                Some(Event::Fault(format!("{}: {error:#}", self.fleet.stations[index].host)))
            }),
            News::Lost { reason, cleanly } => {
                let ranks_ended = station.link.take().is_some() && cleanly;
                station.may_have_ranks &= !ranks_ended;
                if !station.is_listed {
                    self.fleet.stop_dialling(index);
                }
                Some(Event::HostDown { host, reason, ranks_ended })
            }
            News::Unreached { reason, is_gone, has_answered } => {
                station.may_have_ranks &= !is_gone;
                if station.is_visited {
                    if station.complaint.replace(reason.clone()).is_none() {
                        self.journal.warn(&format!("{} had ranks of this job, and any checkpoint of theirs stays there: {reason}", station.host));
                    }
                    if is_gone || has_answered {
                        self.fleet.stop_dialling(index);
                    }
                // The loss of a host that had ranks has been told already.
                } else if has_answered || station.members.is_empty() {
                    self.complain(index, reason.clone());
                }
                Some(Event::HostDown { host, reason, ranks_ended: is_gone })
            }
        }
    }

    fn complain(&mut self, index: usize, complaint: String) {
        let station = &mut self.fleet.stations[index];
        if station.complaint.as_ref() != Some(&complaint) {
            self.journal.warn(&format!("{} cannot join yet: {complaint}", station.host));
            station.complaint = Some(complaint);
        }
    }

    /// Deals with what the state machine need not know, and returns the rest.
    fn on_message(&mut self, index: usize, message: FromWorker) -> Result<Option<Event>> {
        let (host, slot, station) = (index as u32, message.slot, &mut self.fleet.stations[index]);
        let member = MemberId { host, slot };
        match message.message.context("the worker sent a message of an unknown kind")? {
            Message::Alive(_) | Message::Programs(_) => {}
            Message::Started(pid) => _ = station.pids.insert(slot, pid),
            Message::Output(line) => match self.seats.binary_search(&member) {
                Ok(rank) => self.journal.relay(rank as u32, &line),
                Err(_) => {
                    self.journal.say(&format!("[local rank {slot} on {}] {line}", station.host))
                }
            },
            Message::BlockWanted(key) => self.read_block(host, key, true),
            Message::BlockWantedLater(key) => self.read_block(host, key, false),
            Message::Holdings(holdings) => {
                let is_leaving = !station.is_listed;
                let up = self.on_holdings(index, holdings);
                self.handle(Some(up));
                return Ok(
                    is_leaving.then(|| Event::HostLeaving { host, reason: TAKEN_OUT.into() })
                );
            }
            Message::Leaving(_) => {
                return Ok(Some(Event::HostLeaving {
                    host,
                    reason: "its worker is stopping".into(),
                }));
            }
            Message::Report(report) => {
                let report = match report.try_into()? {
                    Report::BadRecord { record, reason } => {
                        let reason = format!(
                            "{}: {reason}. Make that shard again",
                            self.shards.locate(record)
                        );
                        Report::BadRecord { record, reason }
                    }
                    report => wording::of_report(report),
                };
                return Ok(Some(Event::Report { member, report }));
            }
            Message::NotStarted(message) => {
                let report = Report::Failed { message: message.clone(), refused: true };
                self.machine.handle(Event::Report { member, report }, self.clock.now());
                return Ok(Some(Event::Exited { member, how: message, last_output: vec![] }));
            }
            Message::Exited(wire::Exited { how, last_output }) => {
                return Ok(Some(Event::Exited { member, how, last_output }));
            }
        }
        Ok(None)
    }

    fn on_holdings(&mut self, index: usize, holdings: wire::Holdings) -> Event {
        let station = &mut self.fleet.stations[index];
        station.pids = holdings.processes.into_iter().collect();
        for left in holdings.uncollected {
            self.journal.warn(&format!("{}: {left}", station.host));
        }
        if !station.pids.is_empty() {
            self.journal
                .say(&format!("taking over the ranks that are running on {}", station.host));
        }
        Event::HostUp {
            host: index as u32,
            name: station.host.to_string(),
            slots: station.members.len() as u32,
            running: station.pids.keys().copied().collect(),
            checkpoints: holdings.checkpoints.into_iter().map(Into::into).collect(),
        }
    }

    fn read_block(&mut self, host: u32, key: BlockKey, is_needed: bool) {
        let reading = self.shards.clone().read(key, is_needed);
        self.tasks.spawn(async move {
            match reading.await {
                Err(error) if is_needed => Done::Event(Event::Fault(format!("{error:#}"))),
                records => {
                    let block =
                        wire::Block { key: Some(key), records: records.unwrap_or_default() };
                    Done::Send(Some(host), to_worker::Message::Block(block))
                }
            }
        });
    }

    pub(super) fn on_hosts_file(&mut self, listed: Vec<Host>) -> Result<()> {
        let mut listed: std::collections::BTreeMap<_, _> = listed
            .into_iter()
            .enumerate()
            .map(|(line, host)| (host.address(), (line, host)))
            .collect();
        for index in 0..self.fleet.stations.len() {
            let station = &mut self.fleet.stations[index];
            match listed.remove(&station.host.address()) {
                Some((_, host)) if !station.is_listed || station.link.is_none() => self.fleet.relist(index, host),
                Some((_, host)) if host != station.host => self.journal.warn(&format!(
                    "{host} keeps the devices that it has. To change them, take it out of the hosts file and put it back"
                )),
                None if std::mem::take(&mut station.is_listed) => {
                    if station.link.is_none() {
                        self.fleet.stop_dialling(index);
                    }
                    let reason = TAKEN_OUT.into();
                    self.machine.handle(Event::HostLeaving { host: index as u32, reason }, self.clock.now());
                }
                _ => {}
            }
        }
        let mut added: Vec<_> = listed.into_values().collect();
        added.sort_by_key(|&(line, _)| line);
        for (_, host) in added {
            self.journal.say(&format!("{host} was added to the hosts file"));
            self.fleet.add(host, None)?;
        }
        let written = self.write_record();
        self.journal.note(written);
        Ok(())
    }
}
