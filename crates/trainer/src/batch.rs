//! Decodes a rank's share of a batch into its model.

use anyhow::Result;
use coord_job::random::derive;
use coord_model::Stream;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::trainer::Joined;

/// How far ahead blocks are requested. It is less where blocks last only a few steps.
const MAX_LOOKAHEAD_STEPS: u64 = 32;

/// What is known of a batch before it is computed: numbers that add up over the ranks.
pub(crate) struct Tally(pub Vec<u64>);

impl Tally {
    const TOKENS: usize = 0;
    /// A sum, so that it is the same however the slots are dealt.
    const DIGEST: usize = 1;
    const COUNTS: usize = 2;

    pub fn zero(count_len: usize) -> Self {
        Self(vec![0; Self::COUNTS + count_len])
    }

    pub fn tokens(&self) -> u64 {
        self.0[Self::TOKENS]
    }

    pub fn digest(&self) -> u64 {
        self.0[Self::DIGEST]
    }

    /// The loss's counts.
    pub fn counts(&self) -> &[u64] {
        &self.0[Self::COUNTS..]
    }
}

impl Joined<'_> {
    /// Reads the batch that follows `completed` steps, which is the oldest in the feed if it has any.
    pub fn read_batch(&mut self, completed: u64) -> Result<Tally> {
        self.prefetch(completed)?;
        let Tally(mut sums) = Tally::zero(self.task.loss().count_len());
        let (model, mut slot) = (&mut self.workspace.model, self.slots.start);
        model.clear();
        model.key_masks(derive(Stream::Masks.key(self.job.recipe.seed), completed));
        self.feed.read(|record| {
            sums[Tally::TOKENS] += model.push(slot, record, &mut sums[Tally::COUNTS..])?;
            let hash = xxh3_64_with_seed(record, slot.into());
            sums[Tally::DIGEST] = sums[Tally::DIGEST].wrapping_add(hash);
            slot += 1;
            Ok(())
        })?;
        Ok(Tally(sums))
    }

    /// Queues this step's batch and the next ones, up to the job's last.
    fn prefetch(&mut self, completed: u64) -> Result<()> {
        let lookahead = (self.order.steps_per_block() / 2).clamp(2, MAX_LOOKAHEAD_STEPS);
        let end = self.job.steps.clamp(completed + 1, completed + lookahead);
        for step in completed + self.feed.queued() as u64..end {
            let batch = self.slots.clone().map(|slot| self.order.record(step, slot));
            self.feed.enqueue(batch.collect())?;
        }
        Ok(())
    }
}
