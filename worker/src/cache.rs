//! Blocks of shards on disk, kept across jobs. The oldest go first once the cache is full. It is
//! only ever a short cut: a block that is missing, damaged or not storable is fetched again.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_proto::wire::BlockKey;

const EXTENSION: &str = "block1";

pub struct BlockCache {
    folder: PathBuf,
    capacity: u64,
    used: u64,
    oldest_first: VecDeque<(BlockKey, u64)>,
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
        let oldest_first: VecDeque<_> =
            found.into_iter().map(|(_, key, size)| (key, size)).collect();
        let used = oldest_first.iter().map(|(_, size)| size).sum();
        let mut cache = Self { folder, capacity, used, oldest_first };
        cache.make_room(0);
        Ok(cache)
    }

    pub fn get(&mut self, key: BlockKey) -> Option<Vec<u8>> {
        let mut records = fs::read(self.path(key)).ok()?;
        if let Some((body, stored)) = records.split_last_chunk()
            && u32::from_le_bytes(*stored) == checksum(key, body)
        {
            records.truncate(body.len());
            return Some(records);
        }
        if let Some(index) = self.oldest_first.iter().position(|(other, _)| *other == key) {
            self.remove(index);
        }
        None
    }

    pub fn put(&mut self, key: BlockKey, records: &[u8]) {
        let size = records.len() as u64 + 4;
        if size > self.capacity {
            return;
        }
        self.make_room(size);
        self.used += size;
        self.oldest_first.push_back((key, size));
        if fs::write(self.path(key), [records, &checksum(key, records).to_le_bytes()].concat())
            .is_err()
        {
            self.remove(self.oldest_first.len() - 1);
        }
    }

    fn make_room(&mut self, size: u64) {
        while self.used + size > self.capacity {
            self.remove(0);
        }
    }

    fn remove(&mut self, index: usize) {
        if let Some((key, size)) = self.oldest_first.remove(index) {
            let _ = fs::remove_file(self.path(key));
            self.used -= size;
        }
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
