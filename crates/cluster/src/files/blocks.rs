//! The job's shards, as workers ask for them and as messages name them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_job::{BlockId, Job, RecordId};
use coord_proto::wire::BlockKey;
use coord_records::Dataset;
use coord_store::Unavailable;

use super::RemoteFiles;

/// How long a bucket may be away. It is less than the time for which a waiting rank is excused.
const OUTAGE: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A server that is starting may deny that it has an object.
const DOUBT_AFTER_OUTAGE: Duration = Duration::from_secs(30);

pub struct BlockReader {
    dataset: Arc<Dataset>,
    by_fingerprint: HashMap<u64, u32>,
    /// When a read last found the bucket unavailable.
    last_outage: Mutex<Option<Instant>>,
}

impl BlockReader {
    pub fn new(job: &Job, mut dataset: Dataset) -> Self {
        dataset.hold_open();
        let by_fingerprint = job.shards().iter().map(|shard| shard.fingerprint).zip(0..).collect();
        Self { dataset: dataset.into(), by_fingerprint, last_outage: Mutex::default() }
    }

    /// `None` if the `worker` has read it itself. A block that `is_needed` is waited for through an
    /// outage.
    pub async fn read(
        self: Arc<Self>,
        key: BlockKey,
        is_needed: bool,
        worker: Option<RemoteFiles>,
    ) -> Result<Option<Vec<u8>>> {
        let shard = self.by_fingerprint.get(&key.fingerprint);
        let shard = *shard.context("a worker asked for a shard of another job")?;
        let id = BlockId { shard, block: key.block };
        if let Some(worker) = worker
            && worker.read_block(self.dataset.clone(), id, key).await
        {
            return Ok(None);
        }
        let started = Instant::now();
        loop {
            let reader = self.clone();
            let read = move || reader.dataset.read_block(id);
            match tokio::task::spawn_blocking(read).await? {
                Err(error) if self.may_pass(&error) && is_needed && started.elapsed() < OUTAGE => {}
                read => return read.map(Some),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    fn may_pass(&self, error: &anyhow::Error) -> bool {
        let mut last_outage = self.last_outage.lock().unwrap();
        let is_recent = last_outage.is_some_and(|time| time.elapsed() < DOUBT_AFTER_OUTAGE);
        if !error.is::<Unavailable>() {
            return is_recent;
        }
        if !is_recent {
            tracing::warn!("{error}. The job waits for it, for up to {OUTAGE:?}");
        }
        *last_outage = Some(Instant::now());
        true
    }

    /// Its file and byte offset.
    pub fn locate(&self, record: RecordId) -> String {
        self.dataset.locate(record).unwrap_or_else(|error| format!("{error:#}"))
    }
}
