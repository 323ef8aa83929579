//! Deals records to shards in turn, which keeps their counts within one of each other.

use std::path::Path;

use anyhow::Result;
use coord_records::{ShardIndex, ShardWriter};
use rayon::prelude::*;

pub struct Dealer {
    shards: Vec<ShardWriter>,
    dealt: usize,
}

impl Dealer {
    pub fn create(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let shards = paths.into_iter().map(|path| ShardWriter::create(path.as_ref()));
        Ok(Self { shards: shards.collect::<Result<_>>()?, dealt: 0 })
    }

    pub fn dealt(&self) -> usize {
        self.dealt
    }

    pub fn deal(&mut self, payloads: &[Vec<u8>]) -> Result<()> {
        let count = self.shards.len();
        let next = self.dealt % count;
        self.dealt += payloads.len();
        self.shards.par_iter_mut().enumerate().try_for_each(|(index, shard)| {
            let mut hand = payloads.iter().skip((index + count - next) % count).step_by(count);
            hand.try_for_each(|payload| shard.write(payload))
        })
    }

    pub fn finish(self) -> Result<Vec<ShardIndex>> {
        self.shards.into_par_iter().map(ShardWriter::finish).collect()
    }
}
