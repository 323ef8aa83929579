//! Ends ranks that have no coordinator: they halt, the one with the newest state saves, all exit.

use std::collections::BTreeSet;
use std::time::Duration;

use coord_job::{Command, Report, SaveReason, StateVersion};

use super::ranks::Ranks;

/// For a step to end, once one rank has state to save. The others are then not waited for.
const HALT_PATIENCE: Duration = Duration::from_secs(5);
const DEADLINE: Duration = Duration::from_secs(10 * 60);

pub struct WindDown {
    began: Duration,
    halting: BTreeSet<u32>,
    /// The ranks that could save, the best last.
    holders: BTreeSet<(StateVersion, u32)>,
    saving: Option<(StateVersion, u32)>,
}

impl WindDown {
    pub fn begin(ranks: &Ranks, now: Duration) -> Self {
        ranks.send_to_all(&Command::Halt { generation: 0 });
        let halting = ranks.by_slot.keys().copied().collect();
        Self { began: now, halting, holders: BTreeSet::new(), saving: None }
    }

    pub fn on_report(&mut self, slot: u32, report: &Report) {
        match *report {
            Report::Idle { holding, .. } if self.halting.remove(&slot) => {
                self.holders.extend(holding.map(|version| (version, slot)));
            }
            Report::Saved { version, .. } if self.saving == Some((version, slot)) => {
                self.saving = None;
                self.holders.clear();
                self.halting.clear();
            }
            _ => {}
        }
    }

    pub fn advance(&mut self, ranks: &mut Ranks, now: Duration) {
        let is_alive = |slot: &u32| ranks.by_slot.contains_key(slot);
        self.halting.retain(is_alive);
        self.holders.retain(|(version, slot)| version.step > 0 && is_alive(slot));
        self.saving = self.saving.filter(|(_, slot)| is_alive(slot));
        let waits_for_halts = !self.halting.is_empty()
            && (self.holders.is_empty() || now < self.began + HALT_PATIENCE);
        if now < self.began + DEADLINE {
            if waits_for_halts || self.saving.is_some() {
                return;
            }
            if let Some((version, slot)) = self.holders.pop_last() {
                self.saving = Some((version, slot));
                return ranks.send(slot, Command::SaveNow(SaveReason::Orphaned));
            }
        }
        ranks.kill_all();
    }
}
