//! Checkpoints on their way from a rank to the job's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_job::{Command, EventKind, SaveReason, StateVersion};

use super::registry::Presence;
use super::{Action, Machine, MemberId, Outcome, Phase, Unsaved, timers};

/// Hosts that are asked in turn for the same checkpoint.
const HOSTS_TRIED: usize = 2;

pub enum Saving {
    Done,
    UnderWay,
    Failed(String),
}

/// A checkpoint on a worker's disk.
#[derive(Clone, Copy)]
struct Offer {
    host: u32,
    reason: SaveReason,
    /// The rank that may be waiting to write its next one.
    writer: Option<MemberId>,
}

#[derive(Default)]
pub struct Saves {
    /// The step of the newest checkpoint in the job's folder.
    pub saved: Option<u64>,
    /// A rank that came to rest has a checkpoint that is not yet released.
    pub is_on_its_way: bool,
    is_requested: bool,
    /// By step, generation and host.
    offers: BTreeMap<(u64, u64, u32), Offer>,
    /// Those that the job's folder had no space for.
    stranded: BTreeMap<(u64, u64, u32), Offer>,
    collecting: Option<(StateVersion, Offer)>,
    /// A resting rank that was told to save, and its deadline.
    writer: Option<(MemberId, StateVersion, Duration)>,
    failed_hosts: BTreeSet<u32>,
    last_error: String,
    failures_in_a_row: u32,
    retry_at: Option<Duration>,
}

impl Saves {
    pub fn new(saved: Option<u64>) -> Self {
        Self { saved, ..Self::default() }
    }

    pub fn is_being_written(&self) -> bool {
        self.writer.is_some()
    }

    pub fn is_collecting(&self) -> bool {
        self.collecting.is_some() || !self.offers.is_empty()
    }

    pub fn needs_host(&self, host: u32) -> bool {
        let collected = self.collecting.iter().map(|(_, offer)| offer);
        collected
            .chain(self.offers.values())
            .chain(self.stranded.values())
            .any(|offer| offer.host == host)
    }

    pub fn forget_writer(&mut self, id: MemberId) {
        self.writer.take_if(|(writer, ..)| *writer == id);
    }

    pub fn forget_host(&mut self, host: u32) {
        self.writer.take_if(|(writer, ..)| writer.host == host);
        self.offers.retain(|_, offer| offer.host != host);
        self.stranded.retain(|_, offer| offer.host != host);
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
        let is_on_its_way =
            std::mem::take(&mut self.saves.is_on_its_way) || self.saves.is_collecting();
        self.saves.is_requested || (was_due && !is_on_its_way && self.saves.retry_at.is_none())
    }

    /// Brings a resting rank's state to the job's folder.
    pub(super) fn save(&mut self, version: StateVersion, reason: SaveReason) -> Saving {
        let saves = &mut self.saves;
        if saves.is_collecting() {
            return Saving::UnderWay;
        }
        let is_untried = |id: &MemberId| !saves.failed_hosts.contains(&id.host);
        let writer = self.registry.holders(version).map(|(id, _)| id).find(is_untried);
        let Some(writer) = writer.filter(|_| saves.failed_hosts.len() < HOSTS_TRIED) else {
            return Saving::Failed(saves.last_error.clone());
        };
        saves.writer = Some((writer, version, self.now + timers::WRITE));
        self.send(writer, Command::SaveNow(reason));
        Saving::UnderWay
    }

    pub(super) fn on_saved(
        &mut self,
        id: MemberId,
        version: StateVersion,
        reason: SaveReason,
        error: Option<String>,
    ) {
        self.saves.writer.take_if(|&mut (writer, wanted, _)| (writer, wanted) == (id, version));
        let offer = Offer { host: id.host, reason, writer: Some(id) };
        match error {
            Some(error) => {
                self.settle(version, offer, Some(Err(format!("{}: {error}", self.name(id)))))
            }
            None => self.offer(version, offer),
        }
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

    pub(super) fn on_checkpoint_found(&mut self, host: u32, version: StateVersion) {
        self.offer(version, Offer { host, reason: SaveReason::Orphaned, writer: None });
    }

    fn offer(&mut self, version: StateVersion, offer: Offer) {
        if let Some(displaced) =
            self.saves.offers.insert((version.step, version.generation, offer.host), offer)
        {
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
                self.saves.collecting = Some((version, offer));
                self.actions.push(Action::Collect {
                    hosts: vec![offer.host],
                    is_in_parts: false,
                    version,
                    reason: offer.reason,
                });
            } else {
                if Some(step) > self.saves.saved && offer.writer.is_none() {
                    let host = self.registry.host_name(offer.host);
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
        version.generation >= self.membership.oldest_valid && !is_overtaken
    }

    pub(super) fn on_collected(&mut self, version: StateVersion, result: Result<(), Unsaved>) {
        let Some((_, offer)) = self.saves.collecting.take() else { return };
        let is_stranded = result.as_ref().is_err_and(|unsaved| unsaved.is_folders_fault);
        if is_stranded && self.registry.presence(offer.host) != Presence::Down {
            let stranded = &mut self.saves.stranded;
            let key = (version.step, version.generation, offer.host);
            stranded.insert(key, Offer { writer: None, ..offer });
            stranded.retain(|&(step, ..), _| step >= version.step);
            self.saves.retry_at.get_or_insert(self.now + timers::save_again(0));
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
                    saves.failed_hosts.insert(offer.host);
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
        if let (Some((.., deadline)), Some(_)) = (&mut self.saves.writer, self.saves.collecting) {
            *deadline = self.now + timers::WRITE;
        }
        if self.saves.retry_at.take_if(|at| self.now >= *at).is_some() {
            self.saves.forgive_failures();
            self.request_save();
        }
        if self.saves.retry_at.is_none() && self.phase == Phase::Resting {
            self.saves.offers.append(&mut self.saves.stranded);
        }
        if let Some((writer, ..)) = self.saves.writer.filter(|&(.., deadline)| self.now >= deadline)
        {
            self.kill(writer, format!("it did not write a checkpoint within {:?}", timers::WRITE));
        }
    }
}
