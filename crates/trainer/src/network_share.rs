//! The share of a step in which the ranks wait for their gradients to be summed.

use std::fmt;
use std::time::Duration;

use coord_job::Precision;

/// A share that is not worth a larger batch.
pub const SMALL_SHARE: f64 = 0.1;
/// Of a micro-batch's time. Only that part of the last one overlaps the all-reduce.
pub const BACKWARD_SHARE: f64 = 2.0 / 3.0;
/// The step of a generation in which the ranks compare what they have measured.
const COMPARING_STEP: u64 = 5;
/// A counter holds a share in millionths.
const WHOLE: f64 = 1e6;

/// Measures a generation's first steps. A rank also waits for slower ones, so the network's part is
/// the least that any rank has waited.
#[derive(Default)]
pub(crate) struct NetworkWatch {
    steps: u64,
    least: f64,
}

impl NetworkWatch {
    pub fn note(&mut self, waited: Duration, whole: Duration) {
        self.steps += 1;
        let share = waited.div_duration_f64(whole).min(1.0);
        // The first step also opens connections, so it counts only until there is a second.
        self.least = if self.steps <= 2 { share } else { self.least.min(share) };
    }

    /// What this rank adds to the step's counters: in one step a place for each rank, and else none.
    pub fn counters(&self, rank: usize, world_size: usize, is_last: bool) -> Vec<u64> {
        let step = self.steps + 1;
        let is_due = step == COMPARING_STEP || (is_last && (2..COMPARING_STEP).contains(&step));
        let own = |place| if place == rank { (self.least * WHOLE) as u64 } else { 0 };
        (0..world_size).filter(|_| is_due && world_size > 1).map(own).collect()
    }

    /// From the sums of those counters.
    pub fn share(sums: &[u64]) -> Option<f64> {
        sums.iter().min().map(|&least| least as f64 / WHOLE)
    }
}

/// The batch whose arithmetic would make a small share of the same wait.
pub fn batch_for_the_same_wait(share: f64, batch: usize, ranks: usize) -> usize {
    let odds = |share: f64| share / (1.0 - share).max(1.0 / WHOLE);
    ((batch as f64 * odds(share) / odds(SMALL_SHARE)).ceil() as usize).next_multiple_of(ranks)
}

/// What the network takes of a step, and what would hide it.
#[derive(Clone, Copy, Debug)]
pub struct NetworkShare {
    pub share: f64,
    pub batch: usize,
    /// One at which the share would be small, if a job can have so large a batch.
    pub hiding_batch: Option<usize>,
    pub wire: Precision,
}

impl NetworkShare {
    /// Of a step of `micro_batches` on each rank.
    pub(crate) fn measured(
        share: f64,
        batch: usize,
        wire: Precision,
        ranks: usize,
        micro_batches: usize,
    ) -> Self {
        // A larger batch may be cut into micro-batches of as little as half the size. The last
        // backward pass then overlaps half as much.
        let uncovered = (1.0 - share) * BACKWARD_SHARE / 2.0 / micro_batches.max(1) as f64;
        let at_worst = (share + uncovered) / (1.0 + uncovered);
        let hiding_batch = Some(batch_for_the_same_wait(at_worst, batch, ranks));
        Self { share, batch, hiding_batch, wire }
    }
}

impl fmt::Display for NetworkShare {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the network takes {:.0}% of a step", 100.0 * self.share)?;
        if self.share <= SMALL_SHARE {
            return write!(out, ", so this batch of {} hides it", self.batch);
        }
        let small = 100.0 * SMALL_SHARE;
        match self.hiding_batch {
            Some(batch) => write!(
                out,
                ". In a new job, --train_batch_size {batch} would bring that to about {small:.0}%"
            )?,
            None => write!(out, ". No batch would bring that to {small:.0}%")?,
        }
        let halving = ", and --allreduce_precision bf16 would halve the bytes";
        out.write_str(if self.wire == Precision::F32 { halving } else { "" })
    }
}

#[test]
fn the_share_is_the_least_of_any_rank_after_the_first_step() {
    let counters = |rank, waits: &[u64], is_last| {
        let mut watch = NetworkWatch::default();
        waits
            .iter()
            .for_each(|&wait| watch.note(Duration::from_secs(wait), Duration::from_secs(100)));
        watch.counters(rank, 2, is_last)
    };
    assert_eq!(counters(0, &[1, 90, 75, 80], false), [750_000, 0]);
    assert_eq!(counters(1, &[50], true), [0, 500_000]);
    assert!(counters(0, &[1, 2, 3], false).is_empty() && counters(0, &[9; 5], true).is_empty());
    assert_eq!(NetworkWatch::share(&[750_000, 500_000]), Some(0.5));
    // 3 s of waiting are a tenth of a step that computes for 27 s in place of 1.
    assert_eq!(batch_for_the_same_wait(0.75, 100, 8), 2704);
}

#[test]
fn the_batch_that_a_launch_names_hides_the_wait_even_in_micro_batches_of_half_the_size() {
    // A step of 4 s waits for 1. Half of the last of two backward passes of 1 s each is uncovered,
    // and 1.5 s are a tenth of a step that computes for 13.5 s in place of 3.
    let found = NetworkShare::measured(0.25, 101, Precision::F32, 2, 2);
    assert_eq!(found.hiding_batch, Some(456));
}
