//! The parts of sharded checkpoints on the hosts' disks, until they make a whole one.

use std::collections::BTreeMap;

use coord_job::{PieceSet, StatePart, StateVersion};

#[derive(Default)]
pub struct Parts(BTreeMap<StateVersion, OfState>);

#[derive(Default)]
struct OfState {
    by_host: BTreeMap<u32, PieceSet>,
    /// The sets of hosts from which it has been offered, since the last part came.
    offered: Vec<Vec<u32>>,
}

impl Parts {
    pub fn add(&mut self, host: u32, StatePart { version, pieces }: StatePart) {
        let state = self.0.entry(version).or_default();
        state.by_host.entry(host).or_insert_with(|| pieces.clone()).add(&pieces);
        state.offered.clear();
    }

    /// Hosts whose parts make it whole, unless it has been offered from just those.
    pub fn offer(&mut self, version: StateVersion) -> Option<Vec<u32>> {
        let OfState { by_host, offered } = self.0.get_mut(&version)?;
        PieceSet::union(by_host.values()).filter(PieceSet::is_all)?;
        let cover_from = |first: usize| {
            let mut hosts = Vec::new();
            let mut all = PieceSet::none(by_host.values().next()?.count());
            for (&host, pieces) in by_host.iter().cycle().skip(first).take(by_host.len()) {
                if pieces.iter().any(|piece| !all.contains(piece)) {
                    all.add(pieces);
                    hosts.push(host);
                }
            }
            hosts.sort_unstable();
            Some(hosts).filter(|hosts| !offered.contains(hosts))
        };
        let hosts = (0..by_host.len()).find_map(cover_from)?;
        offered.push(hosts.clone());
        Some(hosts)
    }

    /// What need not be written again. That is nothing if collecting it has been tried.
    pub fn written(&self, version: StateVersion) -> Option<PieceSet> {
        let state = self.0.get(&version).filter(|state| state.offered.is_empty())?;
        PieceSet::union(state.by_host.values())
    }

    pub fn states(&self) -> impl Iterator<Item = StateVersion> {
        self.0.keys().copied()
    }

    pub fn are_on(&self, host: u32) -> bool {
        self.0.values().any(|state| state.by_host.contains_key(&host))
    }

    /// Of one state, or of all.
    pub fn forget_host(&mut self, host: u32, of: Option<StateVersion>) {
        let states = self.0.iter_mut().filter(|(version, _)| of.is_none_or(|of| of == **version));
        states.for_each(|(_, state)| _ = state.by_host.remove(&host));
        self.0.retain(|_, state| !state.by_host.is_empty());
    }

    pub fn forget(&mut self, is_unwanted: impl Fn(StateVersion) -> bool) {
        self.0.retain(|&version, _| !is_unwanted(version));
    }
}
