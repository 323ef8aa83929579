//! Blocks of shards, from the worker's cache.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_job::{BlockId, Job};
use coord_proto::wire::BlockKey;
use coord_proto::wire::from_rank::Message;
use coord_trainer::BlockSource;

use crate::heartbeat::{Grace, Heartbeat};
use crate::reporter::Reporter;
use crate::watched::Interrupted;

/// How soon a wait for a block notices an abort.
const ABORT_POLL: Duration = Duration::from_millis(10);

/// Tells the worker of blocks that will be needed later.
#[derive(Clone)]
pub struct Hinter {
    fingerprints: Arc<[u64]>,
    reporter: Reporter,
    largest_block: Arc<AtomicU64>,
}

impl Hinter {
    fn key(&self, id: BlockId) -> BlockKey {
        BlockKey { fingerprint: self.fingerprints[id.shard as usize], block: id.block }
    }

    pub fn hint(&self, block: BlockId) {
        self.reporter.send(Message::BlockWantedLater(self.key(block)));
    }

    /// The bytes of the largest block so far.
    pub fn largest_block(&self) -> u64 {
        self.largest_block.load(Ordering::Relaxed)
    }
}

pub struct WorkerBlocks {
    hinter: Hinter,
    heartbeat: Arc<Heartbeat>,
    arriving: Receiver<(BlockKey, Vec<u8>)>,
    /// Two shards may have the same contents, so a key may be wanted more than once.
    wanted: HashMap<BlockKey, Wanted>,
}

#[derive(Default)]
struct Wanted {
    times: usize,
    records: Option<Vec<u8>>,
}

impl WorkerBlocks {
    pub fn new(
        job: &Job,
        reporter: Reporter,
        heartbeat: Arc<Heartbeat>,
        arriving: Receiver<(BlockKey, Vec<u8>)>,
    ) -> Self {
        let fingerprints = job.shards().iter().map(|shard| shard.fingerprint).collect();
        let hinter = Hinter { fingerprints, reporter, largest_block: Arc::default() };
        Self { hinter, heartbeat, arriving, wanted: HashMap::new() }
    }

    pub fn hinter(&self) -> Hinter {
        self.hinter.clone()
    }

    fn await_arrival(&mut self, key: BlockKey) -> Result<()> {
        let _spans = (self.heartbeat.waiting(), self.heartbeat.grace_period(Grace::Coordinator));
        while self.wanted.get(&key).is_some_and(|wanted| wanted.records.is_none()) {
            match self.arriving.recv_timeout(ABORT_POLL) {
                Ok((key, records)) => {
                    self.hinter.largest_block.fetch_max(records.len() as u64, Ordering::Relaxed);
                    self.wanted.entry(key).and_modify(|wanted| wanted.records = Some(records));
                }
                Err(_) => self.heartbeat.abort().check().context(Interrupted)?,
            }
        }
        Ok(())
    }
}

impl BlockSource for WorkerBlocks {
    fn request(&mut self, block: BlockId) -> Result<()> {
        let key = self.hinter.key(block);
        let wanted = self.wanted.entry(key).or_default();
        wanted.times += 1;
        if wanted.times == 1 {
            self.hinter.reporter.send(Message::BlockWanted(key));
        }
        Ok(())
    }

    fn receive(&mut self, block: BlockId) -> Result<Vec<u8>> {
        let key = self.hinter.key(block);
        let arrival = self.await_arrival(key);
        let Wanted { times, records } =
            self.wanted.remove(&key).context("the block was not requested")?;
        if times > 1 {
            self.wanted.insert(key, Wanted { times: times - 1, records: records.clone() });
        }
        arrival?;
        self.heartbeat.note_progress();
        records.context("the block did not come")
    }
}
