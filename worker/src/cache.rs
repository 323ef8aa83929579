//! Blocks of shards on disk, kept across jobs. Those least recently asked for go first once the
//! cache is full. It is only ever a short cut: a block that is missing, damaged or not storable is
//! fetched again.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_proto::wire::BlockKey;

const EXTENSION: &str = "block1";

pub struct BlockCache {
    folder: PathBuf,
    capacity: u64,
    used: u64,
    entries: HashMap<BlockKey, Entry>,
    by_turn: BTreeMap<u64, BlockKey>,
    turns: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    size: u64,
    turn: u64,
}

impl BlockCache {
    pub fn open(folder: PathBuf, capacity: u64) -> Result<Self> {
        let unusable = || format!("cannot use {}", folder.display());
        fs::create_dir_all(&folder).with_context(unusable)?;
        let mut found: Vec<_> = fs::read_dir(&folder)
            .with_context(unusable)?
            .filter_map(|entry| {
                let entry = entry.ok()?;
                let metadata = entry.metadata().ok()?;
                Some((
                    metadata.modified().ok()?,
                    parse_name(entry.file_name().to_str()?)?,
                    metadata.len(),
                ))
            })
            .collect();
        found.sort_by_key(|&(modified, ..)| modified);
        let (entries, by_turn) = Default::default();
        let mut cache = Self { folder, capacity, used: 0, entries, by_turn, turns: 0 };
        found.into_iter().for_each(|(_, key, size)| cache.list(key, size));
        cache.make_room(0);
        Ok(cache)
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    /// Keeps a block for longer, and returns whether it is there.
    pub fn refresh(&mut self, key: BlockKey) -> bool {
        self.unlist(key).map(|size| self.list(key, size)).is_some()
    }

    pub fn get(&mut self, key: BlockKey) -> Option<Vec<u8>> {
        self.entries.get(&key)?;
        let mut records = fs::read(self.path(key)).unwrap_or_default();
        if let Some((body, stored)) = records.split_last_chunk()
            && u32::from_le_bytes(*stored) == checksum(key, body)
        {
            records.truncate(body.len());
            self.refresh(key);
            return Some(records);
        }
        self.remove(key);
        None
    }

    pub fn put(&mut self, key: BlockKey, records: &[u8]) {
        let size = records.len() as u64 + 4;
        if size > self.capacity || self.refresh(key) {
            return;
        }
        self.make_room(size);
        self.list(key, size);
        if fs::write(self.path(key), [records, &checksum(key, records).to_le_bytes()].concat())
            .is_err()
        {
            self.remove(key);
        }
    }

    fn make_room(&mut self, size: u64) {
        while self.used + size > self.capacity
            && let Some(&oldest) = self.by_turn.values().next()
        {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, key: BlockKey) {
        self.unlist(key);
        let _ = fs::remove_file(self.path(key));
    }

    fn list(&mut self, key: BlockKey, size: u64) {
        self.unlist(key);
        self.turns += 1;
        self.used += size;
        self.entries.insert(key, Entry { size, turn: self.turns });
        self.by_turn.insert(self.turns, key);
    }

    fn unlist(&mut self, key: BlockKey) -> Option<u64> {
        let Entry { size, turn } = self.entries.remove(&key)?;
        self.by_turn.remove(&turn);
        self.used -= size;
        Some(size)
    }

    fn path(&self, key: BlockKey) -> PathBuf {
        self.folder.join(format!("{:016x}-{}.{EXTENSION}", key.fingerprint, key.block))
    }
}

fn parse_name(name: &str) -> Option<BlockKey> {
    let (fingerprint, block) = name.strip_suffix(EXTENSION)?.strip_suffix('.')?.split_once('-')?;
    Some(BlockKey {
        fingerprint: u64::from_str_radix(fingerprint, 16).ok()?,
        block: block.parse().ok()?,
    })
}

/// Covers the key too, so that a file of zeros or one under the wrong name does not pass.
fn checksum(key: BlockKey, records: &[u8]) -> u32 {
    let seed = crc32c::crc32c(&key.fingerprint.to_le_bytes());
    crc32c::crc32c_append(crc32c::crc32c_append(seed, &key.block.to_le_bytes()), records)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(block: u32) -> BlockKey {
        BlockKey { fingerprint: 0xfeed, block }
    }

    #[test]
    fn keeps_the_newest_blocks_within_its_size_and_across_restarts() {
        let folder = tempfile::tempdir().unwrap();
        let mut cache = BlockCache::open(folder.path().into(), 250).unwrap();
        for block in 0..3 {
            cache.put(key(block), &[block as u8; 100]);
        }
        cache.put(key(3), &[3; 300]);
        let mut cache = BlockCache::open(folder.path().into(), 250).unwrap();
        let held = [0, 1, 2, 3].map(|block| cache.get(key(block)));
        assert_eq!(held, [None, Some(vec![1; 100]), Some(vec![2; 100]), None]);
        BlockCache::open(folder.path().into(), 0).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_damaged_block_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let mut cache = BlockCache::open(folder.path().into(), 1000).unwrap();
        cache.put(key(0), &[1; 100]);
        fs::write(cache.path(key(0)), [0; 4]).unwrap();
        assert_eq!(cache.get(key(0)), None);
        assert_eq!(cache.used, 0);
    }
}
