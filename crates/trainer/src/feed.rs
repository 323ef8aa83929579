//! Fetches blocks ahead of need, and keeps each only while a queued batch reads it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use coord_job::{BLOCK_RECORDS, BlockId, RecordId, ShardSummary};
use coord_records::{prefetch, records_in};

/// Where a rank's blocks come from.
pub trait BlockSource: Send {
    /// Starts to fetch `block`, without waiting. A block is not requested again until it has been
    /// received, but thousands of different ones may be outstanding.
    fn request(&mut self, block: BlockId) -> Result<()>;

    /// Waits for a requested block, in any order, and returns its TFRecord frames.
    fn receive(&mut self, block: BlockId) -> Result<Vec<u8>>;
}

/// The context of an error in the data, by which a caller can name the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("record {} of shard {} (both counted from 0) cannot be used", .0.record, .0.shard)]
pub struct BadRecord(pub RecordId);

pub(crate) struct Feed {
    source: Box<dyn BlockSource>,
    shards: Vec<ShardSummary>,
    queue: VecDeque<Vec<RecordId>>,
    blocks: BTreeMap<BlockId, Wanted>,
}

struct Wanted {
    /// Queued records that lie in the block.
    readers: usize,
    /// `None` from the request until the block is received.
    block: Option<Block>,
}

impl Feed {
    pub fn new(source: Box<dyn BlockSource>, shards: &[ShardSummary]) -> Self {
        Self { source, shards: shards.to_vec(), queue: VecDeque::new(), blocks: BTreeMap::new() }
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// How many blocks the queued batches read.
    pub fn queued_blocks(&self) -> usize {
        self.blocks.values().filter(|wanted| wanted.readers > 0).count()
    }

    /// Empties the queue. Blocks stay until the next read, as the next batches may need them too.
    pub fn clear(&mut self) {
        self.queue.clear();
        self.blocks.values_mut().for_each(|wanted| wanted.readers = 0);
    }

    pub fn enqueue(&mut self, batch: Vec<RecordId>) -> Result<()> {
        for record in &batch {
            match self.blocks.entry(record.block()) {
                Entry::Occupied(wanted) => wanted.into_mut().readers += 1,
                Entry::Vacant(absent) => {
                    self.source.request(record.block())?;
                    absent.insert(Wanted { readers: 1, block: None });
                }
            }
        }
        self.queue.push_back(batch);
        Ok(())
    }

    /// Visits the records of the oldest batch. After an error the queue must be cleared.
    pub fn read(&mut self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let batch = self.queue.pop_front().context("no batch is queued")?;
        batch.iter().try_for_each(|record| self.start_reading(record.block()))?;
        let payload =
            |&id: &RecordId| Some(self.blocks.get(&id.block())?.block.as_ref()?.record(id));
        let payloads: Option<Vec<_>> = batch.iter().map(payload).collect();
        let payloads = payloads.context("a queued block was not received")?;
        for (index, (&record, payload)) in batch.iter().zip(&payloads).enumerate() {
            // The records lie scattered over many blocks, and so are seldom in cache.
            payloads.get(index + 1).inspect(|next| prefetch(next));
            visit(payload).context(BadRecord(record))?;
        }
        self.drop_unwanted()
    }

    /// Takes one reader off a block's count, and waits for the block if it has not come.
    fn start_reading(&mut self, id: BlockId) -> Result<()> {
        let wanted = self.blocks.get_mut(&id).context("a queued block was not requested")?;
        wanted.readers -= 1;
        if wanted.block.is_none() {
            let shard = self.shards[id.shard as usize];
            match self.source.receive(id).and_then(|bytes| Block::parse(id, shard, bytes)) {
                Ok(block) => wanted.block = Some(block),
                Err(error) => {
                    // So that it is requested anew.
                    self.blocks.remove(&id);
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    fn drop_unwanted(&mut self) -> Result<()> {
        for (id, unwanted) in self.blocks.extract_if(.., |_, wanted| wanted.readers == 0) {
            if unwanted.block.is_none() {
                self.source.receive(id)?;
            }
        }
        Ok(())
    }
}

struct Block {
    bytes: Vec<u8>,
    payloads: Vec<Range<usize>>,
}

impl Block {
    fn parse(id: BlockId, shard: ShardSummary, bytes: Vec<u8>) -> Result<Self> {
        let first = u64::from(id.block) * BLOCK_RECORDS;
        let expected = BLOCK_RECORDS.min(shard.records - first) as usize;
        let mut payloads = Vec::with_capacity(expected);
        for (payload, record) in records_in(&bytes).zip(first..) {
            let payload = payload.context(BadRecord(RecordId { shard: id.shard, record }))?;
            let start = payload.as_ptr().addr() - bytes.as_ptr().addr();
            payloads.push(start..start + payload.len());
        }
        ensure!(
            payloads.len() == expected,
            "block {} of shard {} holds {} records, and held {expected} when the job began; \
             restore the shard",
            id.block,
            id.shard,
            payloads.len()
        );
        Ok(Self { bytes, payloads })
    }

    fn record(&self, id: RecordId) -> &[u8] {
        &self.bytes[self.payloads[(id.record % BLOCK_RECORDS) as usize].clone()]
    }
}
