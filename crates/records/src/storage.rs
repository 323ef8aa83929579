//! Where shards lie.

use std::fmt::Debug;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_os::files::cannot_read;

use crate::block_place::ShardPlace;
use crate::reader::{self, Reader, place};

/// A place that holds shards, by names that look like paths.
pub trait Storage: Debug + Send + Sync {
    fn bytes(&self, shard: &Path) -> Result<u64>;

    fn open(&self, shard: &Path) -> Result<Reader>;

    /// Less than `part`, if the shard ends early.
    fn read(&self, shard: &Path, part: Range<u64>) -> Result<Vec<u8>>;

    /// Where another host may read it, with no credentials of its own.
    fn place(&self, shard: &Path) -> Result<ShardPlace>;

    /// A folder on this machine with the manifest and the vocabulary that lie beside the shard.
    fn companions(&self, shard: &Path) -> PathBuf;

    /// Whether a read takes too long to be made merely for a message.
    fn is_distant(&self) -> bool;
}

/// This machine's file system.
#[derive(Debug)]
pub struct Disk;

impl Storage for Disk {
    fn bytes(&self, shard: &Path) -> Result<u64> {
        Ok(shard.metadata().with_context(|| cannot_read(shard))?.len())
    }

    fn open(&self, shard: &Path) -> Result<Reader> {
        Reader::open(shard)
    }

    fn read(&self, shard: &Path, Range { start, end }: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity((end - start) as usize);
        let mut file = reader::open(shard)?;
        (file.seek(SeekFrom::Start(start)))
            .and_then(|_| file.take(end - start).read_to_end(&mut bytes))
            .with_context(|| place(shard, start))?;
        Ok(bytes)
    }

    fn place(&self, shard: &Path) -> Result<ShardPlace> {
        Ok(ShardPlace::File(shard.into()))
    }

    fn companions(&self, shard: &Path) -> PathBuf {
        shard.parent().unwrap_or(shard).into()
    }

    fn is_distant(&self) -> bool {
        false
    }
}
