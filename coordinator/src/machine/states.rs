//! Which states of training the members have, and which members can go on with one.
//!
//! A member has the pieces in its own memory, and those that its host has backed up. State that is
//! not sharded counts as one piece.

use std::collections::BTreeSet;

use coord_job::{Command, Ownership, PieceSet, StateVersion};

use super::registry::{Life, Member};
use super::{Machine, MemberId};

impl Machine {
    /// False of a state from a stretch that was since trained again.
    pub(super) fn is_valid(&self, version: StateVersion) -> bool {
        version.generation >= self.membership.oldest_valid
            || Some(version) == self.membership.rewound_to
    }

    fn sets_of(&self, id: MemberId, version: StateVersion) -> impl Iterator<Item = &PieceSet> {
        let own =
            self.registry.members.get(&id).and_then(|it| it.holding.as_ref()).map(|it| &it.part);
        let backups = self.registry.backups.get(&id.host).into_iter().flatten();
        own.into_iter().chain(backups).filter(move |it| it.version == version).map(|it| &it.pieces)
    }

    pub(super) fn pieces_at_hand(&self, id: MemberId, version: StateVersion) -> Option<PieceSet> {
        PieceSet::union(self.sets_of(id, version))
    }

    pub(super) fn members_where(
        &self,
        counts: impl Fn(MemberId, &Member) -> bool,
    ) -> impl Iterator<Item = MemberId> {
        self.registry.members.iter().filter(move |(id, it)| counts(**id, it)).map(|(&id, _)| id)
    }

    /// Whether they have every piece of it, but for those that are `elsewhere`.
    pub(super) fn is_whole_among(
        &self,
        version: StateVersion,
        members: impl Iterator<Item = MemberId>,
        elsewhere: Option<&PieceSet>,
    ) -> bool {
        let sets = members.flat_map(|id| self.sets_of(id, version));
        PieceSet::union(sets.chain(elsewhere)).is_some_and(|all| all.is_all())
    }

    /// Those of which anything is in memory, unless the job's folder has a later one. Newest first.
    pub(super) fn states(&self) -> impl Iterator<Item = StateVersion> {
        let held = self.registry.members.values().filter_map(Member::version);
        let backed_up = self.registry.backups.values().flatten().map(|it| it.version);
        let is_of_use = |it: &StateVersion| self.is_valid(*it) && Some(it.step) >= self.saves.saved;
        BTreeSet::from_iter(held.chain(backed_up).filter(is_of_use)).into_iter().rev()
    }

    /// The newest of which these members have every piece.
    pub(super) fn newest_among(
        &self,
        counts: impl Fn(MemberId, &Member) -> bool,
    ) -> Option<StateVersion> {
        self.states()
            .find(|&version| self.is_whole_among(version, self.members_where(&counts), None))
    }

    /// Has the ranks that a failure caught just before an update apply it, if another rank did and
    /// the state is then whole. Returns whether there are any.
    pub(super) fn finish_steps(&mut self) -> bool {
        let prepared_for = |version| {
            let holdings = self
                .registry
                .members
                .iter()
                .filter_map(|(&id, it)| Some((id, it.holding.as_ref()?)));
            holdings.filter(move |(_, holding)| holding.prepared == Some(version))
        };
        let would_be_whole = |&version: &StateVersion| {
            let written = self.saves.written(version);
            let others = prepared_for(version).map(|(_, it)| &it.part.pieces).chain(&written);
            let members = self.members_where(|_, member| member.life == Life::Up);
            self.is_whole_among(version, members, PieceSet::union(others).as_ref())
        };
        let reached = self.states().chain(self.saves.states_in_parts());
        let behind: Vec<_> = reached
            .filter(would_be_whole)
            .max()
            .into_iter()
            .flat_map(prepared_for)
            .map(|it| it.0)
            .collect();
        for &id in &behind {
            self.registry.unsettled.insert(id);
            self.registry.members.entry(id).and_modify(|it| it.overdue_since = Some(self.now));
            self.send(id, Command::FinishStep);
        }
        !behind.is_empty()
    }

    /// Whether a member that is starting will be able to read a backup that is newer.
    pub(super) fn awaits_backup(&self, newest: Option<StateVersion>) -> bool {
        !self.registry.starting.is_empty()
            && self.newest_among(|_, it| matches!(it.life, Life::Up | Life::Starting { .. }))
                > newest
    }

    /// The ranks of the next generation. Those that have the state come first, and then one for
    /// each host with a backup, so that a spare takes a rank only if one is free.
    pub(super) fn next_ranks(&self, newest: Option<StateVersion>) -> Vec<MemberId> {
        let mut last_host = None;
        let mut priority = |id: MemberId, member: &Member| {
            let is_first = last_host.replace(id.host) != Some(id.host);
            match newest {
                Some(version) if member.version() == Some(version) => 0,
                Some(version) if is_first && self.sets_of(id, version).next().is_some() => 1,
                _ => 2,
            }
        };
        let mut candidates: Vec<_> =
            self.registry.usable().map(|(id, it)| (priority(id, it), id)).collect();
        candidates.sort_unstable();
        let mut ranks: Vec<_> =
            candidates.into_iter().take(self.rules.max_ranks).map(|(_, id)| id).collect();
        ranks.sort_unstable();
        ranks
    }

    /// Whether these ranks have the memory for the state. If it is sharded, it notes how.
    pub(super) fn can_hold(&mut self, ranks: &[MemberId]) -> bool {
        let Some(sharding) = &self.rules.sharding else { return true };
        if self.placed.0 != ranks {
            self.placed = (ranks.into(), sharding.ownership(ranks));
        }
        self.placed.1.is_some()
    }

    /// That of the ranks that were last asked about.
    pub(super) fn ownership(&self) -> Option<&Ownership> {
        self.placed.1.as_ref()
    }
}
