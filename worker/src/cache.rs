//! Blocks of shards on disk, kept across jobs. Those least recently asked for go first once the
//! cache is full. It is only ever a short cut: a block that is missing, damaged or not storable is
//! fetched again. So it leaves at least as much of its disk free as it takes, and gives way to
//! whatever else needs the space.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_os::files;
use coord_proto::wire::BlockKey;
use hashlink::LinkedHashMap;

use crate::state::StateFolder;

const EXTENSION: &str = "block1";
/// One is the worker's. The job's folder may be on the same disk, and needs another.
const CHECKPOINT_COPIES: u64 = 2;

pub struct BlockCache {
    state: Arc<StateFolder>,
    capacity: u64,
    /// Space that is kept free for the job's checkpoints.
    reserved: u64,
    /// A limit that the job has run into, such as a quota, which the free space does not show.
    ceiling: u64,
    used: u64,
    /// The size of each block, the least recently used first.
    sizes: LinkedHashMap<BlockKey, u64>,
}

impl BlockCache {
    pub fn open(state: Arc<StateFolder>, capacity: u64) -> Result<Self> {
        let (folder, _) = state.cache()?;
        let unusable = || format!("cannot use {}", folder.display());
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
        let sizes: LinkedHashMap<_, _> =
            found.into_iter().map(|(_, key, size)| (key, size)).collect();
        let used = sizes.values().sum();
        let mut cache = Self { state, capacity, reserved: 0, ceiling: u64::MAX, used, sizes };
        cache.make_space(0);
        Ok(cache)
    }

    /// The most that it may hold as things stand.
    pub fn capacity(&mut self) -> u64 {
        self.folder().map_or(0, |folder| self.limit(&folder, 0))
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    /// Keeps a block for longer, and returns whether it is there.
    pub fn refresh(&mut self, key: BlockKey) -> bool {
        self.sizes.to_back(&key).is_some()
    }

    pub fn get(&mut self, key: BlockKey) -> Option<Vec<u8>> {
        self.sizes.get(&key)?;
        let folder = self.folder()?;
        let mut records = fs::read(folder.join(name_of(key))).unwrap_or_default();
        if let Some((body, stored)) = records.split_last_chunk()
            && u32::from_le_bytes(*stored) == checksum(key, body)
        {
            records.truncate(body.len());
            self.refresh(key);
            return Some(records);
        }
        self.remove(&folder, key);
        None
    }

    pub fn put(&mut self, key: BlockKey, records: &[u8]) {
        let size = records.len() as u64 + 4;
        if size > self.capacity || self.refresh(key) {
            return;
        }
        let Some(folder) = self.folder() else { return };
        let Some(allowed) = self.limit(&folder, 0).checked_sub(size) else { return };
        self.shrink_to(&folder, allowed);
        self.sizes.insert(key, size);
        self.used += size;
        let contents = [records, &checksum(key, records).to_le_bytes()].concat();
        let file = files::create_private(&folder.join(name_of(key)));
        if let Err(error) = file.and_then(|mut file| file.write_all(&contents)) {
            self.remove(&folder, key);
            if is_disk_full(&error) {
                self.give_up();
            }
        }
    }

    /// Shrinks as the disk requires, once `bytes` more have been written to it.
    pub fn make_space(&mut self, bytes: u64) {
        if let Some(folder) = self.folder() {
            self.shrink_to(&folder, self.limit(&folder, bytes));
        }
    }

    /// Keeps space for checkpoints of this size until the job ends.
    pub fn reserve(&mut self, checkpoint_bytes: u64) {
        self.reserved = self.reserved.max(checkpoint_bytes.saturating_mul(CHECKPOINT_COPIES));
        self.make_space(0);
    }

    /// For a write that found no space after all. Everything goes, and only half comes back.
    pub fn give_up(&mut self) {
        if self.used > 0 {
            self.ceiling = self.used / 2;
        }
        self.clear();
    }

    pub fn clear(&mut self) {
        if let Some(folder) = self.folder() {
            self.shrink_to(&folder, 0);
        }
    }

    pub fn note_job_ended(&mut self) {
        self.reserved = 0;
        self.ceiling = u64::MAX;
    }

    fn limit(&self, folder: &Path, coming: u64) -> u64 {
        // Some file systems give no size.
        let space = files::space(folder).ok().filter(|&(_, total)| total > 0);
        let available = space.map_or(u64::MAX, |(free, _)| free.saturating_add(self.used));
        let share = available.saturating_sub(self.reserved).saturating_sub(coming) / 2;
        share.min(self.capacity).min(self.ceiling)
    }

    /// Forgets its blocks if they have gone with their folder.
    fn folder(&mut self) -> Option<PathBuf> {
        let (folder, is_new) = self.state.cache().ok()?;
        if is_new {
            self.sizes.clear();
            self.used = 0;
        }
        Some(folder)
    }

    fn shrink_to(&mut self, folder: &Path, bytes: u64) {
        while self.used > bytes
            && let Some((&oldest, _)) = self.sizes.front()
        {
            self.remove(folder, oldest);
        }
    }

    fn remove(&mut self, folder: &Path, key: BlockKey) {
        self.used -= self.sizes.remove(&key).unwrap_or(0);
        let _ = fs::remove_file(folder.join(name_of(key)));
    }
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn name_of(key: BlockKey) -> String {
    format!("{:016x}-{}.{EXTENSION}", key.fingerprint, key.block)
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

    fn state() -> (tempfile::TempDir, Arc<StateFolder>, PathBuf) {
        let root = tempfile::tempdir().unwrap();
        let state = StateFolder::claim(root.path(), None).unwrap();
        let (folder, _) = state.cache().unwrap();
        (root, Arc::new(state), folder)
    }

    #[test]
    fn it_gives_way_to_a_checkpoint_for_the_length_of_a_job() {
        let (_root, state, folder) = state();
        let mut cache = BlockCache::open(state, 1000).unwrap();
        let fill = |cache: &mut BlockCache| {
            (0..8).for_each(|block| cache.put(key(block), &[0; 96]));
            fs::read_dir(&folder).unwrap().count()
        };
        assert_eq!(fill(&mut cache), 8);
        cache.reserve(files::space(&folder).unwrap().1);
        assert_eq!(fill(&mut cache), 0);
        cache.note_job_ended();
        assert_eq!(fill(&mut cache), 8);
        cache.give_up();
        assert_eq!((cache.used(), fill(&mut cache)), (0, 4));
    }

    #[test]
    fn keeps_the_newest_blocks_within_its_size_and_across_restarts() {
        let (_root, state, folder) = state();
        let mut cache = BlockCache::open(state.clone(), 250).unwrap();
        for block in 0..3 {
            cache.put(key(block), &[block as u8; 100]);
        }
        cache.put(key(3), &[3; 300]);
        let mut cache = BlockCache::open(state.clone(), 250).unwrap();
        let held = [0, 1, 2, 3].map(|block| cache.get(key(block)));
        assert_eq!(held, [None, Some(vec![1; 100]), Some(vec![2; 100]), None]);
        BlockCache::open(state.clone(), 0).unwrap();
        assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    }

    #[test]
    fn a_damaged_block_is_a_miss() {
        let (_root, state, folder) = state();
        let mut cache = BlockCache::open(state.clone(), 1000).unwrap();
        cache.put(key(0), &[1; 100]);
        fs::write(folder.join(name_of(key(0))), [0; 4]).unwrap();
        assert_eq!(cache.get(key(0)), None);
        assert_eq!(cache.used, 0);
    }
}
