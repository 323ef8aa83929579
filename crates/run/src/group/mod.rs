//! The decisions about a group of ranks: when it starts, who failed first, when the others are
//! ended, and whether it starts again. Events and time go in, actions come out; there is no I/O.

#[cfg(test)]
mod tests;

use std::time::Duration;

/// How long a rank that only complains of a lost peer waits for that peer's own exit.
const DOUBT: Duration = Duration::from_secs(3);
/// A process that is stuck in a driver survives SIGKILL, and its host is then given up.
const KILL_PATIENCE: Duration = Duration::from_secs(30);
/// A scheduler signals every process at once, and a rank may die of it before we hear of it.
const SAME_SIGNAL: Duration = Duration::from_secs(1);
/// For ranks that have lost us while their successors may start elsewhere, and save in the same place.
const SHORT_GRACE: Duration = Duration::from_secs(3);
const SIGTERM: i32 = 15;

#[derive(Clone, Copy)]
pub struct Rules {
    pub min_hosts: usize,
    pub max_restarts: u32,
    /// From the signal that ends a rank to SIGKILL.
    pub grace: Duration,
    /// How long all ranks may print nothing.
    pub silence_timeout: Option<Duration>,
    /// How long a restart waits for `min_hosts`.
    pub join_timeout: Duration,
}

pub enum Event {
    Printed {
        rank: usize,
    },
    /// `failure` is its cause and its time by our clock, unless the rank succeeded or was told to end.
    Exited {
        rank: usize,
        failure: Option<(Cause, Duration)>,
    },
    /// Its last descendant has ended.
    Gone {
        rank: usize,
    },
    /// Its ranks end without us.
    HostLost {
        host: usize,
        reason: String,
    },
    /// Its worker waits for its ranks to be ended.
    HostLeaving {
        host: usize,
    },
    Stop {
        signal: i32,
    },
    /// Stop with no grace.
    Abort,
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// End every rank with this signal.
    End(i32),
    Kill,
    GiveUp {
        host: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// `is_echo` if its last lines complain of a peer.
    Exit {
        how: String,
        is_echo: bool,
    },
    HostLost(String),
    /// The copy of the code in which it worked was deleted.
    CopyLost,
    Silence(Duration),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub rank: usize,
    pub cause: Cause,
    at: Duration,
}

impl Failure {
    fn is_echo(&self) -> bool {
        matches!(self.cause, Cause::Exit { is_echo: true, .. })
    }
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Finished,
    Stopped,
    Restart(Failure),
    Failed(Failure),
}

#[derive(Debug, PartialEq)]
pub enum Rendezvous {
    Start,
    Wait,
    TooFew,
}

/// Each phase but the first two ends at its time.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Running,
    Doubting(Duration),
    Ending(Duration),
    Killing(Duration),
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    Exited,
    Gone,
}

struct Rank {
    host: usize,
    life: Life,
    printed_at: Duration,
}

pub struct Group {
    rules: Rules,
    phase: Phase,
    ranks: Vec<Rank>,
    /// The failure that explains the others best, so far.
    first: Option<Failure>,
    starts: u32,
    stopped_at: Option<Duration>,
}

impl Group {
    pub fn new(rules: Rules) -> Self {
        Self { rules, phase: Phase::Idle, ranks: vec![], first: None, starts: 0, stopped_at: None }
    }

    /// The restarts before the start that comes next.
    pub fn starts(&self) -> u32 {
        self.starts
    }

    pub fn is_stopping(&self) -> bool {
        self.stopped_at.is_some()
    }

    /// The rank that would be blamed now.
    pub fn suspect(&self) -> Option<usize> {
        self.first.as_ref().map(|first| first.rank)
    }

    pub fn is_undisturbed(&self) -> bool {
        self.phase == Phase::Running && self.ranks.iter().any(|rank| rank.life != Life::Gone)
    }

    pub fn rendezvous(&self, hosts: usize, waited: Duration) -> Rendezvous {
        match hosts >= self.rules.min_hosts {
            true => Rendezvous::Start,
            false if waited < self.rules.join_timeout => Rendezvous::Wait,
            false => Rendezvous::TooFew,
        }
    }

    /// The grace that the next start's ranks get from a worker that has lost us. `hosts` counts
    /// those that do not answer too.
    pub fn orphan_grace(&self, hosts: usize) -> Duration {
        let Rules { min_hosts, max_restarts, grace, join_timeout, .. } = self.rules;
        if self.starts >= max_restarts {
            grace
        } else if hosts <= min_hosts {
            // A restart waits for their worker, which lets nobody in until they have ended.
            grace.min(join_timeout / 2)
        } else {
            grace.min(SHORT_GRACE)
        }
    }

    /// Takes the host of each rank.
    pub fn start(&mut self, hosts: impl IntoIterator<Item = usize>, now: Duration) {
        let rank = |host| Rank { host, life: Life::Running, printed_at: now };
        self.ranks = hosts.into_iter().map(rank).collect();
        self.phase = Phase::Running;
        self.first = None;
        self.starts += 1;
    }

    pub fn handle(&mut self, event: Event, now: Duration) -> Vec<Action> {
        match event {
            Event::Printed { rank } => self.ranks[rank].printed_at = now,
            Event::Exited { rank, failure } => {
                self.ranks[rank].life = Life::Exited;
                failure.into_iter().for_each(|(cause, at)| self.note(rank, cause, at));
            }
            Event::Gone { rank } => self.ranks[rank].life = Life::Gone,
            Event::HostLost { host, reason } => {
                self.note_host(host, reason, now);
                let its_ranks = self.ranks.iter_mut().filter(|rank| rank.host == host);
                its_ranks.for_each(|rank| rank.life = Life::Gone);
            }
            Event::HostLeaving { host } => {
                self.note_host(host, "its worker was told to stop".into(), now);
            }
            Event::Stop { signal } => {
                self.stopped_at.get_or_insert(now);
                return self.end(signal, now);
            }
            Event::Abort => {
                self.stopped_at.get_or_insert(now);
                return self.kill(now);
            }
            Event::Tick => self.check_silence(now),
        }
        self.advance(now)
    }

    /// Comes once for each start, when no process is left.
    pub fn take_verdict(&mut self) -> Option<Verdict> {
        if self.phase == Phase::Idle || self.ranks.iter().any(|rank| rank.life != Life::Gone) {
            return None;
        }
        self.phase = Phase::Idle;
        Some(self.verdict())
    }

    /// Replaces the verdict on a start that has finished, but whose results were lost with this rank's.
    pub fn note_lost_copy(&mut self, rank: usize, now: Duration) -> Verdict {
        self.note(rank, Cause::CopyLost, now);
        self.verdict()
    }

    fn verdict(&mut self) -> Verdict {
        let may_restart = self.starts <= self.rules.max_restarts;
        match (self.first.take(), self.stopped_at) {
            (None, None) => Verdict::Finished,
            (Some(first), None) if may_restart => Verdict::Restart(first),
            (Some(first), None) => Verdict::Failed(first),
            (Some(first), Some(at)) if !may_restart && first.at + SAME_SIGNAL < at => {
                Verdict::Failed(first)
            }
            (_, Some(_)) => Verdict::Stopped,
        }
    }

    fn note(&mut self, rank: usize, cause: Cause, at: Duration) {
        let candidates = self.first.take().into_iter().chain([Failure { rank, cause, at }]);
        self.first = candidates.min_by_key(|failure| (failure.is_echo(), failure.at));
    }

    /// A host whose ranks have all done their work is no loss.
    fn note_host(&mut self, host: usize, reason: String, now: Duration) {
        let is_lost = |rank: &Rank| rank.host == host && rank.life == Life::Running;
        if let Some(rank) = self.ranks.iter().position(is_lost) {
            self.note(rank, Cause::HostLost(reason), now);
        }
    }

    /// Most programs print on one rank only, so it is the whole group's silence that counts.
    fn check_silence(&mut self, now: Duration) {
        let Some(timeout) = self.rules.silence_timeout else { return };
        let is_silent = self.ranks.iter().all(|rank| now >= rank.printed_at + timeout);
        let running = self.ranks.iter().enumerate().filter(|(_, it)| it.life == Life::Running);
        if let Some((rank, _)) = running.min_by_key(|(_, rank)| rank.printed_at)
            && is_silent
            && self.phase == Phase::Running
        {
            self.note(rank, Cause::Silence(timeout), now);
        }
    }

    fn advance(&mut self, now: Duration) -> Vec<Action> {
        match (self.phase, self.first.as_ref().map(Failure::is_echo)) {
            (Phase::Running, Some(true)) => self.phase = Phase::Doubting(now + DOUBT),
            (Phase::Running | Phase::Doubting(_), Some(false)) => return self.end(SIGTERM, now),
            (Phase::Doubting(until), _) if now >= until => return self.end(SIGTERM, now),
            (Phase::Ending(until), _) if now >= until => return self.kill(now),
            (Phase::Killing(until), _) if now >= until => return self.give_up(),
            _ => {}
        }
        vec![]
    }

    fn end(&mut self, signal: i32, now: Duration) -> Vec<Action> {
        if !matches!(self.phase, Phase::Running | Phase::Doubting(_)) {
            return vec![];
        }
        self.phase = Phase::Ending(now + self.rules.grace);
        vec![Action::End(signal)]
    }

    fn kill(&mut self, now: Duration) -> Vec<Action> {
        if matches!(self.phase, Phase::Idle | Phase::Killing(_)) {
            return vec![];
        }
        self.phase = Phase::Killing(now + KILL_PATIENCE);
        vec![Action::Kill]
    }

    fn give_up(&mut self) -> Vec<Action> {
        let left = self.ranks.iter().filter(|rank| rank.life != Life::Gone);
        let mut actions: Vec<_> = left.map(|rank| Action::GiveUp { host: rank.host }).collect();
        actions.dedup();
        self.ranks.iter_mut().for_each(|rank| rank.life = Life::Gone);
        actions
    }
}
