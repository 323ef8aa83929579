//! Checkpoints on their way from the ranks to the job's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_job::{Command, EventKind, PieceSet, SaveReason, StatePart, StateVersion, divide_pieces};

use super::parts::Parts;
use super::registry::{Life, Presence};
use super::{Action, Machine, MemberId, Outcome, Phase, Unsaved, timers};

/// At the same checkpoint, each without the hosts that have failed.
const ATTEMPTS: usize = 2;

pub enum Saving {
    Done,
    UnderWay,
    Failed(String),
}

/// A whole checkpoint on the workers' disks.
#[derive(Clone)]
struct Offer {
    hosts: Vec<u32>,
    is_in_parts: bool,
    reason: SaveReason,
    /// The rank that wrote the last of it, and may be waiting to write its next one.
    writer: Option<MemberId>,
}

#[derive(Default)]
pub struct Saves {
    /// The step of the newest checkpoint in the job's folder.
    pub saved: Option<u64>,
    /// A rank that came to rest has a checkpoint that is not yet released.
    pub is_on_its_way: bool,
    is_requested: bool,
    /// By step, generation and first host.
    offers: BTreeMap<(u64, u64, u32), Offer>,
    /// Those that the job's folder had no space for.
    stranded: BTreeMap<(u64, u64, u32), Offer>,
    collecting: Option<(StateVersion, Offer)>,
    parts: Parts,
    /// Resting ranks that were told to save, and their deadlines.
    writers: BTreeMap<MemberId, (StateVersion, Duration)>,
    last_failed: Option<StateVersion>,
    failed_hosts: BTreeSet<u32>,
    /// From several hosts at once, of which any may have been at fault.
    failed_collections: usize,
    last_error: String,
    failures_in_a_row: u32,
    retry_at: Option<Duration>,
}

impl Saves {
    pub fn new(saved: Option<u64>) -> Self {
        Self { saved, ..Self::default() }
    }

    pub fn is_being_written(&self) -> bool {
        !self.writers.is_empty()
    }

    pub fn is_collecting(&self) -> bool {
        self.collecting.is_some() || !self.offers.is_empty()
    }

    pub fn is_collecting_after(&self, step: u64) -> bool {
        let offered = self.offers.keys().map(|&(step, ..)| step);
        offered.chain(self.collecting.iter().map(|(it, _)| it.step)).any(|later| later > step)
    }

    pub fn forget_writer(&mut self, id: MemberId) {
        self.writers.remove(&id);
    }

    pub fn note_progress(&mut self, id: MemberId, now: Duration) {
        self.writers.entry(id).and_modify(|(_, deadline)| *deadline = now + timers::WRITE);
    }

    pub fn states_in_parts(&self) -> impl Iterator<Item = StateVersion> {
        self.parts.states()
    }

    /// The pieces of a state that lie on the workers' disks.
    pub fn written(&self, version: StateVersion) -> Option<PieceSet> {
        self.parts.written(version)
    }

    /// Why a checkpoint later than `step` is still on its host.
    pub fn stranded_after(&self, step: u64) -> Option<String> {
        self.stranded
            .keys()
            .next_back()
            .filter(|(newest, ..)| *newest > step)
            .map(|_| self.last_error.clone())
    }

    pub fn forgive_failures(&mut self) {
        self.failed_hosts.clear();
        self.failed_collections = 0;
    }
}

impl Machine {
    pub(super) fn request_save(&mut self) {
        self.saves.is_requested = true;
        // One vote is enough, and votes that came in different steps would each bring a checkpoint.
        if matches!(self.phase, Phase::Training { .. }) {
            self.send(self.membership.ranks[0], Command::Save);
        }
    }

    /// Whether a change of membership has swallowed a checkpoint.
    pub(super) fn is_save_owed(&mut self, step: u64) -> bool {
        let interval = self.rules.checkpoint_interval;
        let was_due = step / interval > self.saves.saved.unwrap_or(0) / interval;
        // A part is no sign that the other parts will come.
        let is_being_written =
            std::mem::take(&mut self.saves.is_on_its_way) && self.rules.sharding.is_none();
        let is_on_its_way = is_being_written || self.saves.is_collecting();
        self.saves.is_requested || (was_due && !is_on_its_way && self.saves.retry_at.is_none())
    }

    /// Whether a host that is leaving must stay for the sake of a checkpoint.
    pub(super) fn has_checkpoint_on(&self, host: u32) -> bool {
        let Saves { collecting, offers, stranded, parts, writers, .. } = &self.saves;
        let collected = collecting.iter().map(|(_, offer)| offer);
        collected.chain(offers.values()).chain(stranded.values()).any(|it| it.hosts.contains(&host))
            || (parts.are_on(host) && (!self.has_begun || !writers.is_empty()))
    }

    /// Whether the workers have parts of a checkpoint whose other parts may yet be found.
    pub fn awaits_parts(&self, outcome: &Outcome) -> bool {
        let is_finite = |own| !matches!(*outcome, Outcome::NotFinite { step, .. } if own >= step);
        let is_of_use = |step| Some(step) > self.saves.saved && is_finite(step);
        self.saves.parts.states().any(|it| is_of_use(it.step) && self.is_valid(it))
    }

    pub(super) fn forget_checkpoints_on(&mut self, host: u32) {
        let saves = &mut self.saves;
        saves.writers.retain(|writer, _| writer.host != host);
        saves.parts.forget_host(host, None);
        saves.stranded.retain(|_, offer| !offer.hosts.contains(&host));
        let lost: Vec<_> = saves.offers.extract_if(.., |_, it| it.hosts.contains(&host)).collect();
        for ((step, generation, _), offer) in lost {
            let version = StateVersion { generation, step };
            self.offer_parts(version, offer.reason, None);
            self.settle(version, offer, None);
        }
    }

    /// Brings the resting ranks' state to the job's folder.
    pub(super) fn save(&mut self, version: StateVersion, reason: SaveReason) -> Saving {
        if self.saves.is_collecting() {
            return Saving::UnderWay;
        }
        let Saves { failed_hosts, failed_collections, .. } = &self.saves;
        let written = self.saves.written(version);
        if failed_hosts.len() + failed_collections >= ATTEMPTS
            || !self.is_whole_among(version, self.able_writers(), written.as_ref())
        {
            return Saving::Failed(self.saves.last_error.clone());
        }
        self.write_pieces(version, reason);
        Saving::UnderWay
    }

    fn able_writers(&self) -> impl Iterator<Item = MemberId> {
        self.members_where(|id, it| {
            it.life == Life::Up && !self.saves.failed_hosts.contains(&id.host)
        })
    }

    /// Has the resting ranks write what they have of a state and the disks lack. Returns whether
    /// there is any.
    pub(super) fn write_pieces(&mut self, version: StateVersion, reason: SaveReason) -> bool {
        let written = self.saves.written(version);
        let holders =
            self.able_writers().filter_map(|id| Some((id, self.pieces_at_hand(id, version)?)));
        let shares = divide_pieces(&Vec::from_iter(holders), written.as_ref());
        if written.is_none() {
            self.saves.parts.forget(|it| it == version);
        }
        for (writer, pieces) in shares {
            self.saves.writers.insert(writer, (version, self.now + timers::WRITE));
            self.send(writer, Command::SaveNow(StatePart { version, pieces }, reason));
        }
        self.saves.is_being_written()
    }

    pub(super) fn on_saved(
        &mut self,
        id: MemberId,
        part: StatePart,
        reason: SaveReason,
        error: Option<String>,
    ) {
        let (version, is_in_parts) = (part.version, part.pieces.is_sharded());
        if self.saves.writers.get(&id).is_some_and(|&(wanted, _)| wanted == version) {
            self.saves.writers.remove(&id);
        }
        let offer = Offer { hosts: vec![id.host], is_in_parts, reason, writer: Some(id) };
        match error {
            Some(error) => {
                self.saves.parts.forget_host(id.host, Some(version));
                // The ranks of one checkpoint often fail together.
                let is_known = self.saves.last_failed.replace(version) == Some(version)
                    && is_in_parts
                    && self.saves.retry_at.is_some();
                self.saves.failed_hosts.insert(id.host);
                let result = (!is_known).then(|| Err(format!("{}: {error}", self.name(id))));
                self.settle(version, offer, result);
            }
            None if is_in_parts => {
                self.saves.parts.add(id.host, part);
                // The last writer alone is kept waiting, which holds up all.
                if !self.offer_parts(version, reason, Some(id)) {
                    self.send(id, Command::Release(version));
                }
            }
            None => self.offer(version, offer),
        }
    }

    /// Returns whether they make a whole checkpoint.
    fn offer_parts(
        &mut self,
        version: StateVersion,
        reason: SaveReason,
        writer: Option<MemberId>,
    ) -> bool {
        let hosts = self.saves.parts.offer(version);
        hosts
            .map(|hosts| self.offer(version, Offer { hosts, is_in_parts: true, reason, writer }))
            .is_some()
    }

    pub(super) fn on_not_finite(&mut self, version: StateVersion, tensor: String) {
        if self.is_in_line(version) {
            self.conclude(Outcome::NotFinite { step: version.step, tensor });
        }
    }

    /// The retry comes before the next decision, which might be to give the checkpoint up.
    pub(super) fn on_space_freed(&mut self) {
        if let Some(retry_at) = &mut self.saves.retry_at {
            *retry_at = self.now;
            self.next_check = self.now;
        }
    }

    pub(super) fn on_checkpoint_found(&mut self, host: u32, part: StatePart) {
        let (version, reason) = (part.version, SaveReason::Orphaned);
        if part.pieces.is_sharded() {
            self.saves.parts.add(host, part);
            self.offer_parts(version, reason, None);
        } else {
            self.offer(
                version,
                Offer { hosts: vec![host], is_in_parts: false, reason, writer: None },
            );
        }
    }

    fn offer(&mut self, version: StateVersion, offer: Offer) {
        let key = (version.step, version.generation, offer.hosts[0]);
        if let Some(displaced) = self.saves.offers.insert(key, offer) {
            self.settle(version, displaced, None);
        }
    }

    /// Collects one checkpoint at a time, the newest first.
    pub(super) fn collect_next(&mut self) {
        while self.saves.collecting.is_none()
            && self.registry.awaited_hosts.is_empty()
            && let Some(((step, generation, _), offer)) = self.saves.offers.pop_last()
        {
            let version = StateVersion { generation, step };
            if Some(step) > self.saves.saved && self.is_in_line(version) {
                let Offer { hosts, is_in_parts, reason, .. } = offer.clone();
                self.saves.collecting = Some((version, offer));
                self.actions.push(Action::Collect { hosts, is_in_parts, version, reason });
            } else {
                if Some(step) > self.saves.saved && offer.writer.is_none() {
                    let host = self.registry.host_name(offer.hosts[0]);
                    let reason = format!(
                        "the copy on {host} came after the job had gone back to an earlier step"
                    );
                    self.record_at(step, EventKind::CheckpointFailed, None, reason);
                }
                self.settle(version, offer, None);
            }
        }
    }

    /// False of a checkpoint from a stretch that was trained again, or is about to be.
    fn is_in_line(&self, version: StateVersion) -> bool {
        let is_forming = self.phase != Phase::Resting;
        let is_overtaken =
            self.formation.is_some_and(|it| is_forming && version.step > it.step + 1);
        self.is_valid(version) && !is_overtaken
    }

    pub(super) fn on_collected(&mut self, version: StateVersion, result: Result<(), Unsaved>) {
        let Some((_, offer)) = self.saves.collecting.take() else { return };
        let is_stranded = result.as_ref().is_err_and(|unsaved| unsaved.is_folders_fault);
        if is_stranded && offer.hosts.iter().all(|&it| self.registry.presence(it) != Presence::Down)
        {
            let stranded = &mut self.saves.stranded;
            let key = (version.step, version.generation, offer.hosts[0]);
            stranded.insert(key, Offer { writer: None, ..offer.clone() });
            stranded.retain(|&(step, ..), _| step >= version.step);
            self.saves.retry_at.get_or_insert(self.now + timers::save_again(0));
        } else if result.is_err() {
            self.offer_parts(version, offer.reason, None);
        }
        self.settle(version, offer, Some(result.map_err(|unsaved| unsaved.error)));
    }

    /// `None` is for a checkpoint that is not needed.
    fn settle(&mut self, version: StateVersion, offer: Offer, result: Option<Result<(), String>>) {
        let saves = &mut self.saves;
        match result {
            Some(Ok(())) => {
                saves.saved = Some(version.step);
                saves.retry_at = None;
                saves.failures_in_a_row = 0;
                saves.is_requested &= offer.reason == SaveReason::Orphaned;
                saves.stranded.retain(|&(step, ..), _| step > version.step);
                saves.parts.forget(|it| it.step <= version.step);
                saves.forgive_failures();
                self.actions.push(Action::AcknowledgeCheckpoint(version.step));
                self.record_at(
                    version.step,
                    EventKind::Checkpoint,
                    None,
                    offer.reason.as_str().into(),
                );
            }
            Some(Err(error)) => {
                if offer.writer.is_some() {
                    match offer.hosts[..] {
                        [host] => _ = saves.failed_hosts.insert(host),
                        _ => saves.failed_collections += 1,
                    }
                    saves.retry_at = Some(self.now + timers::save_again(saves.failures_in_a_row));
                    saves.failures_in_a_row += 1;
                    saves.is_requested = false;
                }
                saves.last_error.clone_from(&error);
                self.record_at(version.step, EventKind::CheckpointFailed, None, error);
            }
            None => {}
        }
        if let Some(writer) = offer.writer {
            self.send(writer, Command::Release(version));
        }
    }

    pub(super) fn check_saves(&mut self) {
        // A writer waits for its last checkpoint to be collected.
        if self.saves.collecting.is_some() {
            self.saves
                .writers
                .values_mut()
                .for_each(|(_, deadline)| *deadline = self.now + timers::WRITE);
        }
        if self.saves.retry_at.take_if(|at| self.now >= *at).is_some() {
            self.saves.forgive_failures();
            self.request_save();
        }
        if self.saves.retry_at.is_none() && self.phase == Phase::Resting {
            self.saves.offers.append(&mut self.saves.stranded);
        }
        let late = self.saves.writers.iter().filter(|(_, (_, deadline))| self.now >= *deadline);
        for writer in Vec::from_iter(late.map(|(&writer, _)| writer)) {
            self.kill(writer, format!("it wrote nothing of a checkpoint for {:?}", timers::WRITE));
        }
    }
}
