//! Where a block lies and what it holds, for a host that reads it without the shard's index.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use crate::frame::records_in;
use crate::reader::MAX_BLOCK_BYTES;

/// Where another host may find a shard.
pub enum ShardPlace {
    File(PathBuf),
    /// A secret, which expires.
    Url(String),
}

#[derive(Clone, Copy)]
pub struct BlockPlace {
    pub offset: u64,
    pub bytes: u64,
    pub records: u64,
    /// XXH3 of its framed bytes.
    pub checksum: u64,
}

impl BlockPlace {
    /// The block, if that is what `read` finds. Each record's own checksums are checked too, so
    /// whoever names the place can learn nothing of a file that is no shard.
    pub fn read(
        self,
        read: impl FnOnce(std::ops::Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        ensure!((1..=MAX_BLOCK_BYTES).contains(&self.bytes), "no block has that size");
        let bytes = read(self.offset..self.offset.saturating_add(self.bytes))?;
        let records = records_in(&bytes).try_fold(0, |count, it| it.ok().map(|_| count + 1));
        ensure!(
            !bytes.is_empty() && records == Some(self.records) && xxh3_64(&bytes) == self.checksum,
            "the block is not there"
        );
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_records_pass() {
        let read = |found: &[u8], records, checksum| {
            let place = BlockPlace { offset: 0, bytes: found.len() as u64, records, checksum };
            place.read(|_| Ok(found.into())).is_ok()
        };
        let mut block = vec![];
        crate::Writer::new(&mut block).write(b"record").unwrap();
        let checksum = xxh3_64(&block);
        assert!(read(&block, 1, checksum));
        assert!(!read(&block, 2, checksum) && !read(&block, 1, checksum + 1));
        assert!((0..2).all(|records| !read(b"no shard", records, xxh3_64(b"no shard"))));
    }
}
