//! The job's shards, as workers ask for them and as messages name them.

use std::collections::HashMap;

use anyhow::{Context, Result};
use coord_job::{BlockId, Job, RecordId};
use coord_proto::wire::BlockKey;
use coord_records::Dataset;

pub struct Shards {
    dataset: Dataset,
    by_fingerprint: HashMap<u64, u32>,
}

impl Shards {
    pub fn new(job: &Job, dataset: Dataset) -> Self {
        let by_fingerprint = job.shards().iter().map(|shard| shard.fingerprint).zip(0..).collect();
        Self { dataset, by_fingerprint }
    }

    pub fn read(&self, key: BlockKey) -> Result<Vec<u8>> {
        let shard = self.by_fingerprint.get(&key.fingerprint);
        let shard = *shard.context("a worker asked for a shard of another job")?;
        self.dataset.read_block(BlockId { shard, block: key.block })
    }

    /// Its file and byte offset.
    pub fn locate(&self, record: RecordId) -> String {
        self.dataset.locate(record).unwrap_or_else(|error| format!("{error:#}"))
    }
}
