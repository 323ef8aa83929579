//! Decodes a rank's share of each batch into its network.

use std::iter::repeat_n;
use std::ops::Range;

use anyhow::Result;
use coord_job::Job;
use coord_job::random::derive;
use coord_model::scores::COUNTS;
use coord_model::{FLOPS_OF_A_MULTIPLY_ADD, Network, Stream};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Batches;
use crate::feed::{BlockSource, Feed};

/// How far ahead blocks are requested. It is less where blocks last only a few steps.
const MAX_LOOKAHEAD_STEPS: u64 = 32;

/// What is known of a batch before it is computed: numbers that add up over the ranks.
#[derive(Clone)]
pub(crate) struct BatchStats(pub Vec<u64>);

impl BatchStats {
    /// Where each part starts.
    const DIGEST: usize = 0;
    const MULTIPLY_ADDS: usize = 1;
    const COUNTS: usize = 2;
    const TOKENS: usize = Self::COUNTS + COUNTS;

    pub fn zero(sources: usize) -> Self {
        Self(vec![0; Self::TOKENS + sources])
    }

    /// By source.
    pub fn tokens(&self) -> &[u64] {
        &self.0[Self::TOKENS..]
    }

    /// A sum of hashes, so that it is the same however the slots are dealt.
    pub fn digest(&self) -> u64 {
        self.0[Self::DIGEST]
    }

    pub fn model_flops(&self) -> f64 {
        FLOPS_OF_A_MULTIPLY_ADD * self.0[Self::MULTIPLY_ADDS] as f64
    }

    /// The loss's counts.
    pub fn counts(&self) -> &[u64] {
        &self.0[Self::COUNTS..Self::TOKENS]
    }
}

pub(crate) struct Loader {
    pub batches: Batches,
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
            batches: Batches::new(recipe)?,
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
        let records = self.batches.counts(completed, slots);
        let mut stats = BatchStats::zero(records.len());
        let mut digest = 0_u64;
        let (counts, tokens) = stats.0[BatchStats::COUNTS..].split_at_mut(COUNTS);
        let mut sources = records.into_iter().enumerate().flat_map(|(it, n)| repeat_n(it, n));
        let mut slot = slots.start;
        self.feed.read(|record| {
            tokens[sources.next().unwrap_or(0)] += network.push(slot, record, counts)?;
            digest = digest.wrapping_add(xxh3_64_with_seed(record, slot.into()));
            slot += 1;
            Ok(())
        })?;
        stats.0[BatchStats::DIGEST] = digest;
        stats.0[BatchStats::MULTIPLY_ADDS] = network.multiply_adds();
        Ok(stats)
    }

    /// Queues this step's batch and the next ones, up to the job's last.
    fn prefetch(&mut self, slots: &Range<u32>, completed: u64) -> Result<()> {
        let lookahead = (self.batches.steps_per_block() / 2).clamp(2, MAX_LOOKAHEAD_STEPS);
        let end = self.last_step.clamp(completed + 1, completed + lookahead);
        for step in completed + self.feed.queued() as u64..end {
            self.feed.enqueue(self.batches.records(step, slots))?;
        }
        Ok(())
    }
}
