//! Faults that end no process: a rank that is stuck, slow or wrong, and hosts that cannot reach
//! each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use coord_job::{Activity, EventKind, StateVersion};

use super::registry::Life;
use super::{Machine, MemberId, Outcome, Phase, timers};

/// A rank is reported once it has been this many times slower than the median at so many checks.
const SLOW_FACTOR: u32 = 2;
const SLOW_CHECKS: u32 = 5;
/// Generations in a row that broke without a step or a culprit, before a host is quarantined, and
/// before the job fails for want of one to quarantine.
const TROUBLES_TO_QUARANTINE: u32 = 2;
const TROUBLES_TO_FAIL: u32 = 6;
/// For the two ends of a failed call. A host that is cut off is at an end of two calls, and one
/// behind a firewall at the receiving end of one.
const BLAME: [u32; 2] = [2, 3];

/// Why a generation ended, as long as no death explains it.
pub struct Trouble {
    message: String,
    /// From which host to which a rank called in vain.
    failed_calls: Vec<[u32; 2]>,
}

#[derive(Default)]
struct Checksums {
    replicated: Vec<(MemberId, u64)>,
    /// Each piece's first holder to report it.
    pieces: BTreeMap<u32, (MemberId, u64)>,
    /// The holders of pieces whose copies differ.
    disputes: Vec<[MemberId; 2]>,
}

#[derive(Default)]
pub struct Watch {
    pub last_progress: Duration,
    /// Since when a member has been ready to join.
    pub joiner_since: Option<Duration>,
    pub trouble: Option<Trouble>,
    /// Members that are being killed in order to be quarantined.
    pub unreachable: BTreeSet<MemberId>,
    pub last_quarantine: String,
    troubles_in_a_row: u32,
    suspicions: BTreeMap<u32, u32>,
    /// By step.
    checksums: BTreeMap<u64, Checksums>,
    next_pace_check: Duration,
}

impl Watch {
    pub fn begin_generation(&mut self, now: Duration) {
        self.last_progress = now;
        self.joiner_since = None;
        self.checksums.clear();
    }

    pub fn note_step(&mut self, now: Duration) {
        self.last_progress = now;
        self.troubles_in_a_row = 0;
        self.suspicions.clear();
    }
}

impl Machine {
    /// Ranks are judged as their heartbeats come, so never for the silence of a network.
    pub(super) fn on_beat(&mut self, id: MemberId, activity: Activity, pace: Option<Duration>) {
        let patience = self.rules.supervision.heartbeat_timeout;
        let has_rank = self.rank_of(id).is_some();
        let Some(member) = self.registry.members.get_mut(&id) else { return };
        member.activity = activity;
        member.pace = pace;
        if activity == Activity::Working {
            member.overdue_since = member.overdue_since.map(|_| self.now);
            if has_rank {
                self.watch.last_progress = self.now;
            }
            self.saves.note_progress(id, self.now);
        } else if member.overdue_since.is_some_and(|since| self.now > since + patience) {
            self.kill(id, format!("it hung, and did not halt within {patience:.0?}"));
        } else if has_rank
            && matches!(self.phase, Phase::Gathering { .. } | Phase::Training { .. })
            && self.now > self.watch.last_progress + patience
        {
            self.on_stall(patience);
        }
    }

    /// A rank that keeps the others waiting is killed. If all wait, the halt shows who cannot answer.
    fn on_stall(&mut self, patience: Duration) {
        let doing = |activity| {
            let ranks = self.membership.ranks.iter().copied();
            ranks
                .filter(|id| {
                    self.registry.members.get(id).is_some_and(|it| it.activity == activity)
                })
                .collect::<Vec<_>>()
        };
        let stuck =
            if doing(Activity::Waiting).is_empty() { vec![] } else { doing(Activity::Stuck) };
        let message = format!("no step has ended for {patience:.0?}");
        self.watch.trouble = stuck.is_empty().then_some(Trouble { message, failed_calls: vec![] });
        self.has_changed = true;
        self.halt();
        for id in stuck {
            self.kill(
                id,
                format!(
                    "it did not enter the collective in which the others waited for {patience:.0?}"
                ),
            );
        }
    }

    /// The first report ends the generation. Those that follow are evidence as good as it.
    pub(super) fn on_broken(
        &mut self,
        id: MemberId,
        generation: u64,
        message: &str,
        suspect: Option<u32>,
    ) {
        if generation != self.membership.generation {
            return;
        }
        let message = format!("{}: {message}", self.name(id));
        if self.phase != Phase::Resting {
            self.watch.trouble = Some(Trouble { message: message.clone(), failed_calls: vec![] });
            self.halt();
        }
        let called = suspect.and_then(|rank| self.membership.ranks.get(rank as usize));
        if let Some((trouble, called)) = self.watch.trouble.as_mut().zip(called) {
            if trouble.failed_calls.is_empty() {
                trouble.message = message;
            }
            trouble.failed_calls.push([id.host, called.host]);
        }
    }

    /// Deals with a generation that broke although all its ranks are sound. Returns whether the
    /// next one must wait.
    pub(super) fn find_fault(&mut self, newest: Option<StateVersion>) -> bool {
        let is_sound =
            |id| self.registry.members.get(id).is_some_and(|member| member.life == Life::Up);
        let trouble =
            self.watch.trouble.take().filter(|_| self.membership.ranks.iter().all(is_sound));
        let Some(Trouble { message, failed_calls }) = trouble else { return false };
        self.watch.troubles_in_a_row += 1;
        for (host, weight) in failed_calls.into_iter().flat_map(|ends| ends.into_iter().zip(BLAME))
        {
            *self.watch.suspicions.entry(host).or_default() += weight;
        }
        self.record(EventKind::Disconnected, None, format!("the ranks lost touch: {message}"));
        if self.watch.troubles_in_a_row < TROUBLES_TO_QUARANTINE {
            return false;
        }
        let was_training = self.has_begun || newest.is_some();
        if let Some(host) = self.most_suspect_host(newest).filter(|_| was_training) {
            self.watch.suspicions.remove(&host);
            for id in self.registry.on_host(host) {
                if !matches!(self.registry.members[&id].life, Life::Quarantined { .. }) {
                    self.watch.unreachable.insert(id);
                    self.dismiss_member(id);
                }
            }
            // The newest state may have gone with it.
            return true;
        } else if !was_training || self.watch.troubles_in_a_row >= TROUBLES_TO_FAIL {
            self.conclude(Outcome::Failed(format!(
                "the ranks cannot work together: {message}. Check that the hosts reach each other on any TCP port, and for GPUs that NCCL_SOCKET_IFNAME names the right interface"
            )));
            return true;
        }
        false
    }

    /// Never the only host, nor one without which more would be lost than its death may cost.
    fn most_suspect_host(&self, newest: Option<StateVersion>) -> Option<u32> {
        let training: BTreeSet<u32> = self.membership.ranks.iter().map(|id| id.host).collect();
        let can_spare = |host: u32| {
            let Some(newest) = newest else { return training.len() > 1 };
            let left = self.newest_among(|id, it| id.host != host && it.life == Life::Up);
            let before = StateVersion { step: newest.step.saturating_sub(1), ..newest };
            let has_backups = self.registry.backups.values().any(|parts| !parts.is_empty());
            left == Some(newest)
                || (left == Some(before) && self.steps.recorded <= newest.step)
                || (left.is_some() && has_backups)
        };
        let mut candidates = Vec::from_iter(training.iter().copied());
        candidates.sort_by_key(|host| self.watch.suspicions.get(host));
        candidates.into_iter().rfind(|&host| can_spare(host))
    }

    pub(super) fn on_checksum(
        &mut self,
        id: MemberId,
        version: StateVersion,
        sum: u64,
        pieces: BTreeMap<u32, u64>,
    ) {
        if version.generation != self.membership.generation {
            return;
        }
        let all = self.watch.checksums.entry(version.step).or_default();
        all.replicated.push((id, sum));
        for (piece, sum) in pieces {
            let (first, theirs) = *all.pieces.entry(piece).or_insert((id, sum));
            all.disputes.extend((theirs != sum).then_some([first, id]));
        }
        if all.replicated.len() < self.membership.ranks.len() {
            return;
        }
        let Checksums { replicated: mut sums, disputes, .. } =
            self.watch.checksums.remove(&version.step).unwrap_or_default();
        sums.sort_unstable_by_key(|&(id, sum)| (sum, id));
        // A majority, if there is one, holds the middle.
        let (usual_rank, usual) = sums[sums.len() / 2];
        let odd: Vec<_> = sums.iter().filter(|(_, sum)| *sum != usual).map(|&(id, _)| id).collect();
        // Two holders cannot outvote each other, unless one is wrong about what all ranks hold too.
        let unsettled = disputes.into_iter().find(|pair| !pair.iter().any(|id| odd.contains(id)));
        if let Some(pair) =
            (2 * odd.len() >= sums.len()).then(|| [odd[0], usual_rank]).or(unsettled)
        {
            let [one, other] = pair.map(|id| self.name(id));
            return self.end(Outcome::Failed(format!(
                "the weights of {one} and {other} differ at step {}, and no majority tells which are right. Test their devices; the same command resumes from the last checkpoint",
                version.step
            )));
        }
        for id in odd {
            if self.registry.members.get(&id).is_some_and(|member| member.life == Life::Up) {
                self.kill(
                    id,
                    format!("its weights differ from the others' at step {}", version.step),
                );
            }
            // It writes checkpoints, so the newest may have the wrong weights.
            if self.rank_of(id) == Some(0) || self.rules.sharding.is_some() {
                self.request_save();
            }
        }
    }

    /// A member's time for each record, and whether it is so slow that it has been reported.
    pub fn pace(&self, id: MemberId) -> Option<(Duration, bool)> {
        let member = self.registry.members.get(&id)?;
        Some((member.pace?, member.slow_checks >= SLOW_CHECKS))
    }

    pub(super) fn check_paces(&mut self) {
        if self.now < self.watch.next_pace_check || !matches!(self.phase, Phase::Training { .. }) {
            return;
        }
        self.watch.next_pace_check = self.now + timers::PACE_CHECK;
        let pace_of = |id: &MemberId| Some((*id, self.registry.members.get(id)?.pace?));
        let mut paces: Vec<_> = self.membership.ranks.iter().filter_map(pace_of).collect();
        paces.sort_unstable_by_key(|&(_, pace)| pace);
        let Some(&(_, median)) = paces.get(paces.len().saturating_sub(1) / 2) else { return };
        for (id, pace) in paces {
            let member = self.registry.members.get_mut(&id).expect("it has a pace");
            member.slow_checks =
                if pace > median * SLOW_FACTOR { member.slow_checks + 1 } else { 0 };
            if member.slow_checks == SLOW_CHECKS {
                let factor = pace.div_duration_f64(median);
                let reason = format!(
                    "{} computes {factor:.1} times slower than the others, who wait for it",
                    self.name(id)
                );
                self.record(EventKind::Slow, Some(id), reason);
            }
        }
    }
}
