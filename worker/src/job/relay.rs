//! What the worker does with each message from the coordinator or from a rank.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_job::{Activity, Command, Report, StatePart};
use coord_proto::RankInput;
use coord_proto::wire::from_worker::Message;
use coord_proto::wire::{self, FromRank, ToWorker, from_rank, to_worker};

use super::{Adoption, Job, Stage, backups_message};
use crate::metrics;
use crate::orphans;
use crate::process::Event;

const UNSENT_LINES_KEPT: usize = 10_000;

impl Job {
    pub fn on_request(&mut self, request: ToWorker, now: Duration) -> Result<()> {
        use to_worker::Message as Request;
        let Some(link) = &mut self.link else { return Ok(()) };
        link.last_heard = now;
        let request = request.message.context("the coordinator's message is of an unknown kind")?;
        match (request, link.stage) {
            (Request::Adopt(adopt), Stage::Holding) => {
                let supervision = adopt.supervision.context("no supervision is given")?.into();
                let adoption =
                    Adoption { settings: adopt.settings, supervision, slots: adopt.slots };
                link.stage = Stage::Adopting(adoption);
                if self.adoption.is_some_and(|old| old.settings != adoption.settings) {
                    self.wind_down(now);
                }
            }
            (Request::End(wire::End { discard }), Stage::InCommand) => {
                link.stage = Stage::Ending { discard };
                self.ranks.kill_all();
            }
            (Request::Ping(_), Stage::InCommand) => self.ranks.send_to_all(&Command::Renew),
            (Request::Ping(_) | Request::End(_), _) | (_, Stage::Ending { .. }) => {}
            (Request::Programs(request), Stage::InCommand) => {
                self.programs.on_request(request, &self.host, &self.store, &link.replies)?;
            }
            (Request::Start(start), Stage::InCommand) => self.start(start, now),
            (Request::Deliver(wire::Deliver { slot, message: Some(it) }), Stage::InCommand) => {
                self.ranks.send(slot, it);
            }
            (Request::Kill(slot), Stage::InCommand) => {
                if let Some(rank) = self.ranks.by_slot.get_mut(&slot) {
                    rank.kill("the coordinator ended it".into());
                }
            }
            (Request::Block(wire::Block { key: Some(key), records }), Stage::InCommand) => {
                self.on_block(key, records);
            }
            (Request::Acknowledge(acknowledged), Stage::InCommand) => {
                if let Some(step) = acknowledged.metrics_step {
                    self.store.forget_reports_to(step);
                }
                if let Some(step) = acknowledged.checkpoint_step {
                    self.store.remove_checkpoints(|version| version.step <= step);
                }
            }
            _ => bail!("the coordinator sent a message out of turn"),
        }
        Ok(())
    }

    fn start(&mut self, start: wire::Start, now: Duration) {
        let slots = self.adoption.map_or(1, |adoption| adoption.slots.max(1));
        // Half is left for the blocks in use, and for those read before.
        let cache_share = self.host.cache().capacity() / 2 / u64::from(slots);
        let slot = start.slot;
        let answer = match self.ranks.start(start, &self.host, cache_share, now) {
            Ok(pid) => Message::Started(pid),
            Err(error) => Message::NotStarted(format!("{error:#}")),
        };
        self.reply(slot, answer);
    }

    pub fn on_block(&mut self, key: wire::BlockKey, records: Vec<u8>) {
        if records.is_empty() {
            self.fetches.declined(key);
        } else {
            self.host.cache().put(key, &records);
            for slot in self.fetches.arrived(key) {
                self.ranks.send(slot, RankInput::Block { key, records: records.clone() });
            }
        }
        self.fetch();
    }

    pub(super) fn fetch(&mut self) {
        while self.is_commanded()
            && let Some(request) = self.fetches.next_request()
        {
            self.reply(0, request);
        }
    }

    pub fn on_process_event(&mut self, slot: u32, event: Event, now: Duration) {
        let Some(rank) = self.ranks.by_slot.get_mut(&slot) else { return };
        match event {
            Event::Report(report) => {
                rank.last_heard = now;
                self.on_rank_message(slot, report, now);
            }
            Event::Output(line) => {
                rank.note_output(&line);
                if self.is_commanded() {
                    return self.reply(slot, Message::Output(line));
                }
                if self.unsent_output.len() == UNSENT_LINES_KEPT {
                    self.unsent_output.pop_front();
                }
                self.unsent_output.push_back((slot, line));
            }
            Event::Exited(how) => {
                self.backups.on_exit(slot);
                if let Some(exited) = self.ranks.remove_exited(slot, how, &self.store) {
                    self.reply(slot, Message::Exited(exited));
                }
            }
        }
    }

    fn on_rank_message(&mut self, slot: u32, message: FromRank, now: Duration) {
        match message.message {
            Some(from_rank::Message::BlockWanted(key)) => match self.host.cache().get(key) {
                Some(records) => {
                    metrics::note(|it| it.cache_hits += 1);
                    self.ranks.send(slot, RankInput::Block { key, records });
                }
                None => {
                    metrics::note(|it| it.cache_misses += 1);
                    self.fetches.want(key, slot);
                }
            },
            Some(from_rank::Message::BlockWantedLater(key)) => {
                if !self.host.cache().refresh(key) {
                    self.fetches.want_later(key);
                }
            }
            Some(from_rank::Message::FolderWanted(wanted)) => {
                self.ranks.send(slot, RankInput::Folder(self.folder_with_space(wanted)));
            }
            Some(from_rank::Message::Backup(wire::BackupRequest { request: Some(request) })) => {
                let before = self.backups.parts();
                if let Some(answer) = self.backups.on_request(slot, request) {
                    self.ranks.send(slot, RankInput::BackupFiles(answer));
                }
                if self.backups.parts() != before {
                    self.reply(0, backups_message(&self.backups));
                }
            }
            Some(from_rank::Message::Stepped(_) | from_rank::Message::Evaluated(_)) => {
                if self.store.keep(&message) {
                    let is_step = matches!(message.message, Some(from_rank::Message::Stepped(_)));
                    metrics::note(|it| it.steps += u64::from(is_step));
                    self.reply(slot, Message::Report(message));
                }
            }
            _ => {
                if let Ok(report) = Report::try_from(message.clone()) {
                    self.on_report(slot, &report, now);
                }
                self.reply(slot, Message::Report(message));
            }
        }
        self.fetch();
    }

    fn folder_with_space(&self, wanted: wire::FolderWanted) -> wire::Folder {
        if wanted.was_full {
            self.host.cache().give_up();
        }
        self.host.cache().reserve(wanted.checkpoint_bytes);
        match self.store.folder() {
            Ok(path) => {
                wire::Folder { path: path.into_os_string().into_encoded_bytes(), error: None }
            }
            Err(error) => wire::Folder { path: vec![], error: Some(format!("{error:#}")) },
        }
    }

    /// Without a coordinator, the worker stands in for it.
    fn on_report(&mut self, slot: u32, report: &Report, now: Duration) {
        let is_orphan = !self.is_commanded();
        if let Some(wind_down) = &mut self.wind_down {
            wind_down.on_report(slot, report, now);
        }
        let Some(rank) = self.ranks.by_slot.get_mut(&slot) else { return };
        match report {
            &Report::Saved { part: StatePart { version, ref pieces }, ref error, .. } => {
                // A part that is saved does not make up for one that was not.
                if error.is_some() || Some(version) > self.failed_part {
                    let failure =
                        |error| format!("step {} could not be saved: {error}", version.step);
                    self.save_error = error.as_ref().filter(|_| is_orphan).map(failure);
                    self.save_error.iter().for_each(|error| tracing::warn!("{error}"));
                    self.failed_part = (error.is_some() && pieces.is_sharded()).then_some(version);
                }
                rank.last_saved = Some(version);
                let is_winding_down = self.wind_down.is_some();
                // It would take the space that the next attempt needs.
                if error.is_some() && !is_winding_down {
                    self.store.remove(&version.part_folder());
                }
                let oldest =
                    orphans::oldest_kept(&self.store.checkpoints(), is_orphan, is_winding_down);
                self.store.remove_checkpoints(|version| Some(version) < oldest);
                if is_orphan {
                    rank.process.send(Command::Release(version));
                }
            }
            Report::Idle { .. } => rank.is_idle = true,
            Report::Ready { .. } => rank.is_idle = false,
            // A rank at rest has no other work than a checkpoint.
            Report::Beat { activity: Activity::Working, .. } if rank.is_idle && !is_orphan => {
                self.postpone_leaving(now);
            }
            Report::Failed { message, .. } => rank.kill(message.clone()),
            _ => {}
        }
    }
}
