//! The clock, the queue of what is to happen, and the dice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_coordinator::machine::{Event, MemberId};
use coord_job::random::derive;
use coord_job::{Report, Supervision};

use crate::coordinator::{Coordinator, Disk, ToHost};
use crate::faults::Fault;
use crate::host::Host;
use crate::rank::{Collective, Outcome};
use crate::state::State;

pub const SUPERVISION: Supervision = Supervision {
    heartbeat_timeout: Duration::from_secs(6),
    orphan_timeout: Duration::from_secs(15),
    checksum_interval: 5,
};
pub const CHECKPOINT_INTERVAL: u64 = 7;
pub const EVALUATION_INTERVAL: u64 = 6;
const HOST_TICK: Duration = Duration::from_secs(1);
const COORDINATOR_TICK: Duration = Duration::from_millis(500);
/// Far more than any schedule needs once its faults have stopped.
const TIME_LIMIT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub hosts: usize,
    pub slots: usize,
    pub min_ranks: usize,
    pub max_ranks: usize,
    pub last_step: u64,
    pub evaluates: bool,
    /// Faults strike the hosts from the first of these up to the second.
    pub struck_hosts: [usize; 2],
    /// Of sharded state. Zero is for state that is not sharded.
    pub copies: usize,
    pub pieces: usize,
    /// What a rank can hold, in percent of one whole copy.
    pub capacity: u64,
}

impl Shape {
    pub fn spares_some(self) -> bool {
        self.struck_hosts != [0, self.hosts]
    }

    pub fn piece_bytes(self) -> Vec<u64> {
        (0..self.pieces as u64).map(|piece| 1 + piece % 5).collect()
    }

    pub fn new(hosts: usize, slots: usize) -> Self {
        let max_ranks = hosts * slots;
        Self {
            hosts,
            slots,
            min_ranks: 1,
            max_ranks,
            last_step: 32,
            evaluates: false,
            struck_hosts: [0, hosts],
            copies: 0,
            pieces: 24,
            capacity: 100,
        }
    }
}

pub struct Dice {
    pub seed: u64,
    throws: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, throws: 0 }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.throws += 1;
        (derive(self.seed, self.throws) % bound as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn up_to(&mut self, milliseconds: usize) -> Duration {
        Duration::from_micros(self.below(1000 * milliseconds) as u64)
    }
}

pub enum Happening {
    /// `link` numbers a host's connections, so that nothing sent on an old one arrives.
    ToCoordinator {
        host: usize,
        link: u64,
        events: Vec<Event>,
    },
    ToHost {
        host: usize,
        link: u64,
        message: ToHost,
    },
    /// What a rank was doing ends, unless `turn` has passed.
    RankDone {
        id: MemberId,
        turn: u64,
        outcome: Outcome,
    },
    Written {
        id: MemberId,
        process: u64,
        report: Report,
        state: State,
    },
    /// For the coordinator of this launch.
    Transferred {
        launch: u64,
        hosts: Vec<u32>,
        event: Event,
    },
    HostTick(usize),
    CoordinatorTick,
    Strike(usize, Fault),
    /// A cut from the coordinator that does not heal by itself.
    Outage(usize),
    /// Likewise from the other hosts.
    Isolation(usize),
    Heal(usize, Fault),
}

/// How often the rarer paths were taken.
#[derive(Debug, Default)]
pub struct Seen {
    pub steps_finished_alone: usize,
    pub returns_to_a_backup: usize,
    pub later_backups: usize,
    pub backups_saved: usize,
    pub orphans_parts_collected: usize,
    pub waits_for_memory: usize,
}

pub struct World {
    pub shape: Shape,
    pub dice: Dice,
    pub now: Duration,
    pub hosts: Vec<Host>,
    pub coordinator: Option<Coordinator>,
    pub disk: Disk,
    /// By generation and round.
    pub collectives: BTreeMap<(u64, u64), Collective>,
    /// A rank of the spared host was being sent newer state when the transfer broke.
    pub spared_rank_lost_its_state: bool,
    /// The step of the newest backup that all ranks have written, while a generation has one copy.
    pub backed_up: Option<u64>,
    pub has_lacked_space: bool,
    pub faults_struck: usize,
    pub seen: Seen,
    pub hosts_of_killed_ranks: BTreeSet<u32>,
    pub bytes_sent: usize,
    pub is_finished: bool,
    serial: u64,
    queue: BTreeMap<(Duration, u64), Happening>,
}

impl World {
    pub fn new(shape: Shape, mut dice: Dice) -> Self {
        let hosts = (0..shape.hosts).map(|_| Host::new(shape.slots, dice.one_in(2))).collect();
        let mut world = Self {
            shape,
            dice,
            now: Duration::ZERO,
            hosts,
            coordinator: None,
            disk: Disk::default(),
            collectives: BTreeMap::new(),
            spared_rank_lost_its_state: false,
            backed_up: None,
            has_lacked_space: false,
            faults_struck: 0,
            seen: Seen::default(),
            hosts_of_killed_ranks: BTreeSet::new(),
            bytes_sent: 0,
            is_finished: false,
            serial: 0,
            queue: BTreeMap::new(),
        };
        for host in 0..shape.hosts {
            let phase = world.dice.up_to(1000);
            world.after(phase, Happening::HostTick(host));
        }
        world.after(COORDINATOR_TICK, Happening::CoordinatorTick);
        world.launch();
        world
    }

    /// A number that is never given twice.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn after(&mut self, delay: Duration, happening: Happening) {
        let key = (self.now + delay, self.next_serial());
        self.queue.insert(key, happening);
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if std::env::var_os("SIMULATION_TRACE").is_some() {
            println!("{:?} {}", self.now, line());
        }
    }

    #[track_caller]
    pub fn check(&self, holds: bool, what: impl FnOnce() -> String) {
        assert!(holds, "seed {} at {:?}, {:?}: {}", self.dice.seed, self.now, self.shape, what());
    }

    pub fn run_to_the_end(&mut self) {
        while !self.is_finished {
            let ((time, _), happening) = self.queue.pop_first().unwrap();
            self.now = time;
            self.check(time < TIME_LIMIT, || format!("stuck at step {}", self.disk.recorded));
            match happening {
                Happening::ToCoordinator { host, link, events } => {
                    self.on_events(host, link, events)
                }
                Happening::ToHost { host, link, message } => self.on_request(host, link, message),
                Happening::RankDone { id, turn, outcome } => self.on_rank_done(id, turn, outcome),
                Happening::Written { id, process, report, state } => {
                    self.on_written(id, process, report, state)
                }
                Happening::Transferred { launch, hosts, event } => {
                    self.on_transferred(launch, &hosts, event)
                }
                Happening::HostTick(host) => {
                    self.host_tick(host);
                    self.after(HOST_TICK, Happening::HostTick(host));
                }
                Happening::CoordinatorTick => {
                    self.coordinator_tick();
                    self.after(COORDINATOR_TICK, Happening::CoordinatorTick);
                }
                Happening::Strike(host, fault) => self.strike(host, fault),
                Happening::Outage(host) => self.cut_from_coordinator(host),
                Happening::Isolation(host) => self.hosts[host].cuts_from_peers += 1,
                Happening::Heal(host, fault) => self.heal(host, fault),
            }
        }
    }
}
