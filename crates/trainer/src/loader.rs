//! Decodes a rank's share of each batch into its network.

use std::ops::Range;

use anyhow::Result;
use coord_job::Job;
use coord_job::random::derive;
use coord_model::scores::COUNTS;
use coord_model::{Network, Stream};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::feed::{BlockSource, Feed};
use crate::order::DataOrder;

/// How far ahead blocks are requested. It is less where blocks last only a few steps.
const MAX_LOOKAHEAD_STEPS: u64 = 32;

/// What is known of a batch before it is computed: numbers that add up over the ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchStats(pub [u64; 2 + COUNTS]);

impl BatchStats {
    pub fn tokens(&self) -> u64 {
        self.0[0]
    }

    /// A sum of hashes, so that it is the same however the slots are dealt.
    pub fn digest(&self) -> u64 {
        self.0[1]
    }

    /// The loss's counts.
    pub fn counts(&self) -> &[u64] {
        &self.0[2..]
    }
}

pub(crate) struct Loader {
    pub order: DataOrder,
    pub feed: Feed,
    /// The next step's batch, if every rank's network holds its share already. An error waits here
    /// for the step that needs the batch.
    pub read_ahead: Option<Result<BatchStats>>,
    mask_key: u64,
    last_step: u64,
}

impl Loader {
    pub fn new(job: &Job, blocks: Box<dyn BlockSource>) -> Result<Self> {
        let recipe = &job.recipe;
        Ok(Self {
            order: DataOrder::new(recipe.seed, &recipe.data.shards, recipe.global_batch)?,
            feed: Feed::new(blocks, &job.shards()),
            read_ahead: None,
            mask_key: Stream::Masks.key(recipe.seed),
            last_step: job.steps,
        })
    }

    /// Drops what was queued or decoded for the next step.
    pub fn clear(&mut self) {
        self.read_ahead = None;
        self.feed.clear();
    }

    /// Reads the batch that follows `completed` steps, which is the oldest in the feed if it has any.
    pub fn read(
        &mut self,
        network: &mut Network,
        slots: &Range<u32>,
        completed: u64,
    ) -> Result<BatchStats> {
        self.prefetch(slots, completed)?;
        network.begin_batch(Some(derive(self.mask_key, completed)));
        let mut stats = BatchStats::default();
        let BatchStats([tokens, digest, counts @ ..]) = &mut stats;
        let mut slot = slots.start;
        self.feed.read(|record| {
            *tokens += network.push(slot, record, counts)?;
            *digest = digest.wrapping_add(xxh3_64_with_seed(record, slot.into()));
            slot += 1;
            Ok(())
        })?;
        Ok(stats)
    }

    /// Queues this step's batch and the next ones, up to the job's last.
    fn prefetch(&mut self, slots: &Range<u32>, completed: u64) -> Result<()> {
        let lookahead = (self.order.steps_per_block() / 2).clamp(2, MAX_LOOKAHEAD_STEPS);
        let end = self.last_step.clamp(completed + 1, completed + lookahead);
        for step in completed + self.feed.queued() as u64..end {
            self.feed.enqueue(slots.clone().map(|slot| self.order.record(step, slot)).collect())?;
        }
        Ok(())
    }
}
