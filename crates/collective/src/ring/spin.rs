//! Decides whether a wait spins or sleeps. Waking a sleeper takes longer than most waits last, but
//! on a crowded machine a spinner holds the very core that its neighbour needs.

use std::time::{Duration, Instant};

const LONGEST_SPIN: Duration = Duration::from_micros(200);
/// Where spinning never helps, it costs [`LONGEST_SPIN`] once in this many waits.
const MOST_SKIPPED: u32 = 128;

#[derive(Default)]
pub struct Spin {
    since: Option<Instant>,
    /// Waits that are still to sleep at once.
    to_skip: u32,
    /// What `to_skip` becomes after the next spin in vain. It doubles with each in a row.
    penalty: u32,
}

impl Spin {
    pub fn note_progress(&mut self) {
        if self.since.take().is_some() {
            self.penalty = 0;
        }
    }

    /// Whether to try the links again without sleeping.
    pub fn goes_on(&mut self) -> bool {
        self.goes_on_at(Instant::now())
    }

    fn goes_on_at(&mut self, now: Instant) -> bool {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return false;
        }
        if now - *self.since.get_or_insert(now) < LONGEST_SPIN {
            std::hint::spin_loop();
            return true;
        }
        self.since = None;
        self.to_skip = self.penalty;
        self.penalty = (2 * self.penalty).clamp(1, MOST_SKIPPED);
        false
    }
}

#[test]
fn spinning_in_vain_grows_rare_and_returns_once_it_helps() {
    let mut spin = Spin::default();
    let mut now = Instant::now();
    let tick = Duration::from_micros(1);
    let mut wait = |spin: &mut Spin, needed: Duration| {
        let started = now;
        while now - started < needed && spin.goes_on_at(now) {
            now += tick;
        }
        spin.note_progress();
        now - started
    };
    let wasted: Duration = (0..10_000).map(|_| wait(&mut spin, Duration::MAX)).sum();
    assert!(wasted < 10_000 * 2 * tick, "{wasted:?}");
    let spun = (0..1000).filter(|_| wait(&mut spin, 5 * tick) == 5 * tick).count();
    assert!(spun >= 1000 - MOST_SKIPPED as usize, "{spun}");
}
