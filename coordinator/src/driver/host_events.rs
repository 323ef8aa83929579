//! Turns what happens on the hosts into the state machine's events.

use anyhow::{Context, Result};
use coord_cluster::pool::HostEvent;
use coord_cluster::wording;
use coord_job::{Report, StatePart};
use coord_proto::wire::from_worker::Message;
use coord_proto::wire::{self, BlockKey, FromWorker, to_worker};

use super::hosts::TAKEN_OUT;
use super::{Done, Driver};
use crate::cluster::Listing;
use crate::machine::{Event, MemberId};

impl Driver<'_> {
    pub(super) fn on_host_event(&mut self, index: usize, event: HostEvent) -> Option<Event> {
        let entry = &mut self.pool.hosts[index];
        let listing = entry.state.listing;
        let (reason, ranks_ended) = match event {
            HostEvent::Attached(_) if listing == Listing::Removed => return None,
            HostEvent::Attached(link) => {
                let reason = format!("{:#}", self.admit(index, *link).err()?);
                self.warn_cannot_join(index, &reason);
                (reason, false)
            }
            HostEvent::Message(_) if entry.link.is_none() => return None,
            HostEvent::Message(message) => {
                return self.on_message(index, message).unwrap_or_else(|error| {
                    Some(Event::Fault(format!("{}: {error:#}", self.pool.hosts[index].host)))
                });
            }
            HostEvent::Lost { reason, cleanly } => {
                if listing != Listing::Listed {
                    entry.stop_watching();
                }
                (reason, entry.link.take().is_some() && cleanly)
            }
            HostEvent::Unavailable { reason, is_gone, has_answered }
                if listing == Listing::Former =>
            {
                if entry.state.warning.replace(reason.clone()).is_none() {
                    self.console.warn(format!(
                        "{} had ranks of this job, and any checkpoint of theirs stays there: {reason}",
                        entry.host
                    ));
                }
                if is_gone || has_answered {
                    entry.stop_watching();
                }
                (reason, is_gone)
            }
            HostEvent::Unavailable { reason, is_gone, has_answered } => {
                // The loss of a host that had ranks has been told already.
                if has_answered || entry.members.is_empty() {
                    self.warn_cannot_join(index, &reason);
                }
                (reason, is_gone)
            }
        };
        self.pool.hosts[index].state.is_vacant |= ranks_ended;
        Some(Event::HostDown { host: index as u32, reason, ranks_ended })
    }

    fn warn_cannot_join(&mut self, index: usize, reason: &str) {
        let entry = &mut self.pool.hosts[index];
        if entry.state.warning.replace(reason.into()).as_deref() != Some(reason) {
            self.console.warn(format!("{} cannot join yet: {reason}", entry.host));
        }
    }

    /// Deals with what the state machine need not know, and returns the rest.
    fn on_message(&mut self, index: usize, message: FromWorker) -> Result<Option<Event>> {
        let host = index as u32;
        let slot = message.slot;
        let entry = &mut self.pool.hosts[index];
        let member = MemberId { host, slot };
        match message.message.context("the worker sent a message of an unknown kind")? {
            Message::Alive(_) | Message::Programs(_) => {}
            Message::GpuReadings(readings) => entry.note_gpus(readings),
            Message::Backups(wire::Backups { parts }) => {
                let parts = parts.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
                return Ok(Some(Event::Backups { host, parts }));
            }
            Message::Started(pid) => _ = entry.state.pids.insert(slot, pid),
            Message::Output(line) => match self.ranks.binary_search(&member) {
                Ok(rank) => self.console.relay(rank as u32, &line),
                Err(_) => self.console.say(format!("[local rank {slot} on {}] {line}", entry.host)),
            },
            Message::BlockWanted(key) => self.read_block(host, key, true),
            Message::BlockWantedLater(key) => self.read_block(host, key, false),
            Message::Holdings(holdings) => {
                let is_leaving = entry.state.listing != Listing::Listed;
                let up = self.on_holdings(index, holdings)?;
                self.handle(up);
                return Ok(
                    is_leaving.then(|| Event::HostLeaving { host, reason: TAKEN_OUT.into() })
                );
            }
            Message::Leaving(_) => {
                let reason = "its worker is stopping".into();
                return Ok(Some(Event::HostLeaving { host, reason }));
            }
            Message::Report(report) => {
                let report = match report.try_into()? {
                    Report::BadRecord { record, reason } => {
                        let place = self.blocks.locate(record);
                        let reason = format!("{place}: {reason}. Make that shard again");
                        Report::BadRecord { record, reason }
                    }
                    report => wording::of_report(report),
                };
                return Ok(Some(Event::Report { member, report }));
            }
            Message::NotStarted(message) => {
                let report = Report::Failed { message: message.clone(), refused: true };
                self.handle(Event::Report { member, report });
                return Ok(Some(Event::Exited { member, how: message, last_output: vec![] }));
            }
            Message::Exited(wire::Exited { how, last_output }) => {
                return Ok(Some(Event::Exited { member, how, last_output }));
            }
        }
        Ok(None)
    }

    fn on_holdings(&mut self, index: usize, holdings: wire::Holdings) -> Result<Event> {
        let entry = &mut self.pool.hosts[index];
        entry.state.pids = holdings.processes.into_iter().collect();
        for left in holdings.uncollected {
            self.console.warn(format!("{}: {left}", entry.host));
        }
        if !entry.state.pids.is_empty() {
            self.console.say(format!("taking over the ranks that are running on {}", entry.host));
        }
        let whole = holdings.checkpoints.into_iter().map(|it| Ok(StatePart::whole(it.into())));
        let parts = holdings.parts.into_iter().map(TryInto::try_into);
        Ok(Event::HostUp {
            host: index as u32,
            name: entry.host.to_string(),
            slots: entry.members.len() as u32,
            running: entry.state.pids.keys().copied().collect(),
            checkpoints: whole.chain(parts).collect::<Result<_>>()?,
        })
    }

    fn read_block(&mut self, host: u32, key: BlockKey, is_needed: bool) {
        let reading =
            self.blocks.clone().read(key, is_needed, self.pool.hosts[host as usize].files());
        self.tasks.spawn(async move {
            match reading.await {
                Err(error) if is_needed => Done::Event(Event::Fault(format!("{error:#}"))),
                Ok(None) => Done::Nothing,
                records => {
                    let records = records.ok().flatten();
                    let block =
                        wire::Block { key: Some(key), records: records.unwrap_or_default() };
                    Done::Send(Some(host), to_worker::Message::Block(block))
                }
            }
        });
    }
}
