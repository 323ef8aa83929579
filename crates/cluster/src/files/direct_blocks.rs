//! Has a worker read a block from its shard itself, and remembers where that has failed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_job::BlockId;
use coord_proto::wire::read_block::Shard;
use coord_proto::wire::{BlockKey, Extent, ReadBlock};
use coord_records::{BlockPlace, Dataset, ShardPlace};
use coord_transport::grant;

use super::RemoteFiles;

/// A rank may be waiting, and the coordinator may well be quicker by now.
const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(4 * 3600);

/// The folders and buckets that one worker has failed to read, each with the time and the length
/// of its last pause.
#[derive(Default)]
pub(crate) struct Pauses(Mutex<HashMap<String, (Instant, Duration)>>);

impl Pauses {
    fn holds(&self, source: &str, now: Instant) -> bool {
        self.0.lock().unwrap().get(source).is_some_and(|&(since, pause)| now < since + pause)
    }

    /// The reads that were under way together count as one failure.
    fn note_failure(&self, source: String, now: Instant) {
        let mut pauses = self.0.lock().unwrap();
        let (since, pause) = pauses.entry(source).or_insert((now, FIRST_PAUSE));
        if now >= *since + *pause {
            (*since, *pause) = (now, LONGEST_PAUSE.min(4 * *pause));
        }
    }
}

impl RemoteFiles {
    /// Returns whether the worker now has the block.
    pub(super) async fn read_block(
        &self,
        dataset: Arc<Dataset>,
        id: BlockId,
        key: BlockKey,
    ) -> bool {
        let source = dataset.folder_of(id.shard).display().to_string();
        if self.unreadable.holds(&source, Instant::now()) {
            return false;
        }
        let asking = tokio::time::timeout(PATIENCE, self.ask_to_read(dataset, id, key));
        let is_read = matches!(self.unless_lost(asking).await, Some(Ok(Ok(()))));
        if !is_read {
            self.unreadable.note_failure(source, Instant::now());
        }
        is_read
    }

    async fn ask_to_read(&self, dataset: Arc<Dataset>, id: BlockId, key: BlockKey) -> Result<()> {
        let place = tokio::task::spawn_blocking(move || dataset.place_of(id)).await??;
        let (shard, BlockPlace { offset, bytes, records, checksum }) = place;
        let shard = match shard {
            ShardPlace::File(path) => Shard::Path(grant::to_wire(&path)?),
            ShardPlace::Url(url) => Shard::Url(self.fit_to_send(url)?),
        };
        let request = ReadBlock {
            attachment: self.attachment.clone(),
            key: Some(key),
            shard: Some(shard),
            extent: Some(Extent { offset, bytes }),
            records,
            checksum,
        };
        self.transfers.clone().read_block(request).await.map(drop).context("it was not read")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_that_keeps_failing_is_tried_ever_more_rarely() {
        let (pauses, start) = (Pauses::default(), Instant::now());
        let mut tries = vec![];
        for minute in 0..600 {
            let now = start + minute * Duration::from_secs(60);
            assert!(!pauses.holds("other", now));
            if !pauses.holds("shards", now) {
                tries.push(minute);
                (0..16).for_each(|_| pauses.note_failure("shards".into(), now));
            }
        }
        assert_eq!(tries, [0, 1, 5, 21, 85, 325, 565]);
    }
}
