//! What can go wrong, and for how long.

use std::ops::Range;
use std::time::Duration;

use coord_coordinator::machine::{Event, MemberId};
use coord_job::Report;

use crate::rank::Health;
use crate::world::{Happening, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillRank,
    Sicken(Health),
    TerminateRank,
    /// A bit of a rank's weights flips.
    Drift,
    /// The worker dies, and its port refuses connections.
    KillWorker,
    /// The host dies in silence.
    PowerCut,
    StopWorker,
    Partition,
    CutFromCoordinator,
    CutFromPeers,
    /// Messages take seconds.
    Congestion,
    KillCoordinator,
    /// Of the job's folder.
    FullDisk,
    FullWorkerDisk,
    /// `coord stop`, and the same command again.
    StopJob,
    Save,
}

use Fault::*;

const FAULTS: [Fault; 21] = [
    KillRank,
    KillRank,
    KillRank,
    Sicken(Health::Frozen),
    Sicken(Health::Stuck),
    Sicken(Health::Hung),
    TerminateRank,
    Drift,
    KillWorker,
    PowerCut,
    StopWorker,
    Partition,
    CutFromCoordinator,
    CutFromPeers,
    Congestion,
    KillCoordinator,
    KillCoordinator,
    FullDisk,
    FullWorkerDisk,
    StopJob,
    Save,
];

impl World {
    pub fn schedule_fault(&mut self, at: Duration, host: usize, fault: Fault) {
        self.after(at, Happening::Strike(host, fault));
    }

    pub fn schedule_outage(&mut self, span: Range<Duration>, host: usize) {
        self.after(span.start, Happening::Outage(host));
        self.after(span.end, Happening::Heal(host, CutFromCoordinator));
    }

    /// Faults often come in bursts, so that they fall into each other's recoveries.
    pub fn schedule_faults(&mut self) {
        let mut at = Duration::ZERO;
        let [first, end] = self.shape.struck_hosts;
        let spares_some = self.shape.spares_some();
        at += Duration::from_secs(2 * u64::from(spares_some));
        for _ in 0..2 + self.dice.below(10) {
            let gap = [20, 1500, 6000, 12_000][self.dice.below(4)];
            at += self.dice.up_to(gap);
            let host = first + self.dice.below(end - first);
            let fault = FAULTS[self.dice.below(FAULTS.len())];
            // Either end of a broken link may be quarantined, and drift may cost a checkpoint.
            if !(spares_some && matches!(fault, CutFromPeers | Partition | Drift)) {
                self.schedule_fault(at, host, fault);
            }
        }
    }

    pub fn strike(&mut self, host: usize, fault: Fault) {
        self.faults_struck += 1;
        let id = MemberId { host: host as u32, slot: self.dice.below(self.shape.slots) as u32 };
        self.trace(|| format!("{fault:?} strikes {id:?}"));
        match fault {
            KillRank => self.end_process(id),
            Sicken(health) => self.sicken(id, health),
            TerminateRank if self.rank(id).is_some() => self.report(id, Report::Leaving),
            TerminateRank => {}
            Drift => self.flip_a_bit(id),
            KillWorker | PowerCut => self.kill_worker(host, fault == KillWorker),
            StopWorker => self.stop_worker(host),
            Partition | CutFromCoordinator | CutFromPeers => {
                self.hosts[host].cuts_from_peers += u32::from(fault != CutFromCoordinator);
                if fault != CutFromPeers {
                    self.cut_from_coordinator(host);
                }
            }
            Congestion => self.hosts[host].is_congested = true,
            KillCoordinator => self.kill_coordinator(),
            FullDisk => (self.disk.is_full, self.has_lacked_space) = (true, true),
            FullWorkerDisk => (self.hosts[host].is_full, self.has_lacked_space) = (true, true),
            StopJob => self.tell_coordinator(Event::StopRequested),
            Save => self.tell_coordinator(Event::SaveRequested),
        }
        let longest = [500, 8000, 60_000][self.dice.below(3)];
        let duration = self.dice.up_to(longest);
        self.after(duration, Happening::Heal(host, fault));
    }

    pub fn heal(&mut self, host: usize, fault: Fault) {
        match fault {
            KillWorker | PowerCut => self.hosts[host].restart(),
            Partition | CutFromCoordinator | CutFromPeers => {
                self.hosts[host].cuts_from_peers -= u32::from(fault != CutFromCoordinator);
                self.hosts[host].cuts_from_coordinator -= u32::from(fault != CutFromPeers);
                self.complete_collectives();
            }
            Congestion => self.hosts[host].is_congested = false,
            KillCoordinator => self.launch(),
            FullDisk => self.disk.is_full = false,
            FullWorkerDisk => self.hosts[host].is_full = false,
            _ => {}
        }
    }
}
