//! Brings the status's view of the ranks and hosts up to date.

use std::collections::HashSet;

use super::Driver;
use crate::folder::status::IdleHost;

impl Driver<'_> {
    pub(super) fn survey(&mut self) {
        self.journal.note_paces(self.seats.iter().map(|&id| self.machine.pace(id)));
        let seated: HashSet<_> = self.seats.iter().map(|id| id.host as usize).collect();
        let stations = self.fleet.stations.iter().enumerate();
        let all_are_idle = self.journal.has_no_ranks();
        let idle = stations
            .filter(|(index, it)| it.is_listed && (all_are_idle || !seated.contains(index)));
        let hosts = idle
            .map(|(_, it)| IdleHost { host: it.host.to_string(), is_reachable: it.link.is_some() });
        self.journal.note_idle_hosts(hosts.collect());
    }
}
