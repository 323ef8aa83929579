//! The job's hosts and members, and the life of each member's process.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_job::{Activity, Holding, StatePart, StateVersion};

use super::MemberId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    /// It is opening its device.
    Starting {
        since: Duration,
    },
    Up,
    /// It has failed or been told to die, and its end is awaited.
    Dying {
        is_its_fault: bool,
    },
    Quarantined {
        until: Duration,
    },
}

pub struct Member {
    pub life: Life,
    /// As of its last [`Report::Idle`](coord_job::Report::Idle).
    pub holding: Option<Holding>,
    /// It wants to go at the next step boundary.
    pub leaving: bool,
    /// Why it was killed.
    pub complaint: Option<String>,
    pub activity: Activity,
    /// Since when it has neither answered a halt nor shown a sign of work.
    pub overdue_since: Option<Duration>,
    pub pace: Option<Duration>,
    pub slow_checks: u32,
    /// The time, and the count of steps trained, at which this process first had a rank.
    pub first_assigned: Option<(Duration, u64)>,
    pub failures_in_a_row: u32,
    pub quarantines: u32,
}

impl Member {
    pub fn new(life: Life) -> Self {
        Self {
            life,
            holding: None,
            leaving: false,
            complaint: None,
            activity: Activity::Waiting,
            overdue_since: None,
            pace: None,
            slow_checks: 0,
            first_assigned: None,
            failures_in_a_row: 0,
            quarantines: 0,
        }
    }

    pub fn version(&self) -> Option<StateVersion> {
        self.holding.as_ref().map(|it| it.part.version)
    }

    pub fn is_usable(&self) -> bool {
        self.life == Life::Up && !self.leaving
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Up,
    Leaving,
    Down,
}

#[derive(Default)]
pub struct Registry {
    /// Those on hosts that can be reached.
    pub members: BTreeMap<MemberId, Member>,
    hosts: BTreeMap<u32, (String, Presence)>,
    hosts_down: usize,
    /// What each host that can be reached keeps in its memory.
    pub backups: BTreeMap<u32, Vec<StatePart>>,
    /// Hosts of the launch that have not yet said what they hold.
    pub awaited_hosts: BTreeSet<u32>,
    /// Those that are down, and may have newer state than the others.
    pub silent_hosts: BTreeSet<u32>,
    pub leaving_hosts: BTreeSet<u32>,
    pub starting: BTreeSet<MemberId>,
    /// Members that may be training, until they say that they are idle.
    pub unsettled: BTreeSet<MemberId>,
}

impl Registry {
    pub fn awaiting(hosts: u32) -> Self {
        Self { awaited_hosts: (0..hosts).collect(), ..Self::default() }
    }

    pub fn presence(&self, host: u32) -> Presence {
        self.hosts.get(&host).map_or(Presence::Down, |&(_, presence)| presence)
    }

    pub fn add_host(&mut self, host: u32, name: String) {
        self.set_presence(host, Presence::Up);
        self.hosts.insert(host, (name, Presence::Up));
    }

    pub fn set_presence(&mut self, host: u32, presence: Presence) {
        self.awaited_hosts.remove(&host);
        if presence == Presence::Down {
            self.backups.remove(&host);
        }
        match presence {
            Presence::Leaving => self.leaving_hosts.insert(host),
            _ => self.leaving_hosts.remove(&host),
        };
        if let Some((_, old)) = self.hosts.get_mut(&host) {
            self.hosts_down += usize::from(presence == Presence::Down);
            self.hosts_down -= usize::from(*old == Presence::Down);
            *old = presence;
        }
    }

    pub fn has_hosts_down(&self) -> bool {
        self.hosts_down > 0
    }

    pub fn host_name(&self, host: u32) -> &str {
        self.hosts.get(&host).map_or("another host", |(name, _)| name)
    }

    pub fn on_host(&self, host: u32) -> Vec<MemberId> {
        let range = MemberId { host, slot: 0 }..=MemberId { host, slot: u32::MAX };
        self.members.range(range).map(|(&id, _)| id).collect()
    }

    pub fn set_life(&mut self, id: MemberId, life: Life) {
        let member = self.members.entry(id).or_insert(Member::new(life));
        member.life = life;
        if life != Life::Up {
            member.holding = None;
            member.overdue_since = None;
            member.pace = None;
            self.unsettled.remove(&id);
        }
        match life {
            Life::Starting { .. } => self.starting.insert(id),
            _ => self.starting.remove(&id),
        };
    }

    pub fn remove(&mut self, id: MemberId) {
        self.members.remove(&id);
        self.starting.remove(&id);
        self.unsettled.remove(&id);
    }

    pub fn usable(&self) -> impl Iterator<Item = (MemberId, &Member)> {
        self.members
            .iter()
            .filter(|(_, member)| member.is_usable())
            .map(|(&id, member)| (id, member))
    }
}
