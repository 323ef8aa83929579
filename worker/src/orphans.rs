//! What a worker decides for ranks that have no coordinator: reports and the time in, commands out,
//! and no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_job::{
    Activity, Command, Holding, PieceSet, Report, SaveReason, StatePart, StateVersion,
    divide_pieces,
};

/// For a step to end, once the ranks at rest have a whole state. The others are then not waited for.
const HALT_PATIENCE: Duration = Duration::from_secs(5);
/// For any rank that is waited for to show progress.
const DEADLINE: Duration = Duration::from_secs(10 * 60);

/// When a rank has saved, a worker removes those of the `stored` checkpoints, oldest first, that
/// come before this one.
pub fn oldest_kept(
    stored: &[StatePart],
    is_orphan: bool,
    is_winding_down: bool,
) -> Option<StateVersion> {
    let newest = &stored.last()?.pieces;
    let count = match (newest.is_sharded(), newest.is_all()) {
        (_, true) if is_orphan => 1,
        // Any of the states that it saves may be the one that the other hosts have too.
        _ if is_winding_down => return None,
        // The one before may be on its way to the coordinator.
        (false, _) => 2,
        // A rank may be one checkpoint ahead of another, which has yet to finish the one before.
        (true, _) => 3,
    };
    Some(stored[stored.len().saturating_sub(count)].version)
}

/// Ends the ranks of one host: they halt, save what may be needed, and exit.
///
/// The host cannot ask the others what they have. So it saves every state of which it has pieces,
/// newest first, until it has saved one whole.
pub struct WindDown {
    began: Duration,
    last_progress: Duration,
    /// Those whose [`Report::Idle`] is awaited.
    halting: BTreeSet<u32>,
    resting: BTreeMap<u32, Option<Holding>>,
    saving: BTreeMap<u32, StateVersion>,
    /// What has been saved, or has failed to be.
    tried: BTreeMap<StateVersion, PieceSet>,
}

impl WindDown {
    /// Every rank is to be sent this.
    pub const HALT: Command = Command::Halt { generation: 0 };

    pub fn begin(slots: impl Iterator<Item = u32>, now: Duration) -> Self {
        Self {
            began: now,
            last_progress: now,
            halting: slots.collect(),
            resting: BTreeMap::new(),
            saving: BTreeMap::new(),
            tried: BTreeMap::new(),
        }
    }

    pub fn on_report(&mut self, slot: u32, report: &Report, now: Duration) {
        match report {
            Report::Idle { holding, .. } => {
                self.halting.remove(&slot);
                self.resting.insert(slot, holding.clone());
            }
            Report::Saved { part: StatePart { version, pieces }, .. }
                if self.saving.get(&slot) == Some(version) =>
            {
                self.saving.remove(&slot);
                self.tried.entry(*version).or_insert_with(|| pieces.clone()).add(pieces);
                self.last_progress = now;
            }
            Report::Beat { activity: Activity::Working, .. } if self.saving.contains_key(&slot) => {
                self.last_progress = now;
            }
            _ => {}
        }
    }

    /// The commands to send, by slot. `None` once the ranks are to be killed.
    pub fn advance(
        &mut self,
        is_alive: impl Fn(u32) -> bool,
        backups: &[StatePart],
        now: Duration,
    ) -> Option<Vec<(u32, Command)>> {
        self.halting.retain(|&slot| is_alive(slot));
        self.resting.retain(|&slot, _| is_alive(slot));
        self.saving.retain(|&slot, _| is_alive(slot));
        if self.tried.values().any(PieceSet::is_all) {
            return None;
        }
        let is_overdue = now >= self.last_progress + DEADLINE;
        if !self.saving.is_empty() {
            return (!is_overdue).then(Vec::new);
        }
        if !self.halting.is_empty() {
            let is_whole = self.held().any(|it| {
                PieceSet::union(self.holders(it.version, &[]).iter().map(|it| &it.1))
                    .is_some_and(|all| all.is_all())
            });
            if !(is_overdue || (is_whole && now >= self.began + HALT_PATIENCE)) {
                return Some(vec![]);
            }
            self.halting.clear();
            self.last_progress = now;
        }
        let held: BTreeSet<_> = self.held().map(|part| part.version).collect();
        let are_all_prepared = self
            .resting
            .values()
            .flatten()
            .all(|it| it.prepared.is_some() || Some(&it.part.version) < held.last());
        // Where one rank has applied an update, the state before it is lost.
        self.finish_steps(|version| held.contains(&version))
            .or_else(|| held.iter().rev().find_map(|&version| self.save(version, backups)))
            // A rank on another host may have applied it.
            .or_else(|| self.finish_steps(|_| are_all_prepared))
            .or_else(|| backups.iter().rev().find_map(|it| self.save(it.version, backups)))
    }

    fn held(&self) -> impl Iterator<Item = &StatePart> {
        self.resting.values().flatten().map(|it| &it.part).filter(|it| it.version.step > 0)
    }

    fn holders(&self, version: StateVersion, backups: &[StatePart]) -> Vec<(u32, PieceSet)> {
        let backup = backups.iter().find(|it| it.version == version);
        let pieces = |holding: &Option<Holding>| {
            let own = holding.as_ref().map(|it| &it.part).filter(|it| it.version == version);
            PieceSet::union(own.into_iter().chain(backup).map(|it| &it.pieces))
        };
        self.resting.iter().filter_map(|(&slot, holding)| Some((slot, pieces(holding)?))).collect()
    }

    fn finish_steps(
        &mut self,
        is_wanted: impl Fn(StateVersion) -> bool,
    ) -> Option<Vec<(u32, Command)>> {
        let can =
            |it: &Option<Holding>| it.as_ref().and_then(|it| it.prepared).is_some_and(&is_wanted);
        self.halting.extend(self.resting.extract_if(.., |_, it| can(it)).map(|(slot, _)| slot));
        let commands = self.halting.iter().map(|&slot| (slot, Command::FinishStep));
        (!self.halting.is_empty()).then(|| commands.collect())
    }

    fn save(
        &mut self,
        version: StateVersion,
        backups: &[StatePart],
    ) -> Option<Vec<(u32, Command)>> {
        let shares = divide_pieces(&self.holders(version, backups), self.tried.get(&version));
        self.saving.extend(shares.iter().map(|(slot, _)| (*slot, version)));
        let command = |(slot, pieces)| {
            (slot, Command::SaveNow(StatePart { version, pieces }, SaveReason::Orphaned))
        };
        (!shares.is_empty()).then(|| shares.into_iter().map(command).collect())
    }
}
