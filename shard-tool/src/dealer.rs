//! Deals records to shards in turn, which keeps their counts within one of each other.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_records::{Batch, Framed, Manifest, ShardIndex, ShardWriter};
use rayon::prelude::*;

use crate::output::Kind;

/// Past this many bytes since the last flush, it is time for another.
const FLUSH_BYTES: u64 = 8 << 20;

pub struct Dealer {
    shards: Vec<ShardWriter>,
    flushed_bytes: u64,
}

/// The files of a folder's shards.
pub fn shard_paths(folder: &Path, shards: usize) -> Vec<PathBuf> {
    (0..shards).map(|index| folder.join(Kind::Records.shard_name(index))).collect()
}

impl Dealer {
    pub fn create(paths: &[PathBuf]) -> Result<Self> {
        let shards = paths.iter().map(|path| ShardWriter::create(path));
        Ok(Self { shards: shards.collect::<Result<_>>()?, flushed_bytes: 0 })
    }

    /// Goes on from a flush that left the shards with these sizes.
    pub fn resume(paths: &[PathBuf], sizes: &[u64]) -> Result<Self> {
        let shards =
            paths.par_iter().zip(sizes).map(|(path, &size)| ShardWriter::resume(path, size));
        Ok(Self { shards: shards.collect::<Result<_>>()?, flushed_bytes: sizes.iter().sum() })
    }

    pub fn dealt(&self) -> usize {
        self.shards.iter().map(|shard| shard.records() as usize).sum()
    }

    /// Returns the shards' sizes if all their records are now in their files.
    pub fn deal(&mut self, records: &[Framed<'_>]) -> Result<Option<Vec<u64>>> {
        let count = self.shards.len();
        let next = self.dealt() % count;
        self.shards.par_iter_mut().enumerate().try_for_each(|(index, shard)| {
            let own = records.iter().skip((index + count - next) % count).step_by(count);
            // The records lie all over the memory.
            let mut ahead = own.clone().skip(3);
            for &record in own {
                ahead.next().into_iter().for_each(|later| later.prefetch());
                shard.write(record)?;
            }
            shard.rest()
        })?;
        let sizes: Vec<u64> = self.shards.iter().map(ShardWriter::bytes).collect();
        let bytes = sizes.iter().sum();
        if bytes < self.flushed_bytes + FLUSH_BYTES {
            return Ok(None);
        }
        self.flushed_bytes = bytes;
        self.shards.par_iter_mut().try_for_each(ShardWriter::flush).map(|()| Some(sizes))
    }

    pub fn deal_batches(&mut self, batches: &[Batch]) -> Result<()> {
        self.deal(&batches.iter().flat_map(Batch::records).collect::<Vec<_>>()).map(drop)
    }

    pub fn finish(self) -> Result<Vec<ShardIndex>> {
        self.shards.into_par_iter().map(ShardWriter::finish).collect()
    }

    /// Lists the shards of `folder` in `manifest` and saves it. Shards without records are removed.
    pub fn finish_folder(self, folder: &Path, manifest: &mut Manifest) -> Result<()> {
        for (number, index) in self.finish()?.into_iter().enumerate() {
            let name = Kind::Records.shard_name(number);
            if index.records() == 0 {
                fs::remove_file(folder.join(name))?;
            } else {
                manifest.shards.insert(name, index);
            }
        }
        manifest.save(folder)
    }
}
