//! A LevelDB table, which is what a checkpoint's `.index` file is.

use anyhow::{Context, Result, bail, ensure};

const MAGIC: u64 = 0xdb47_7524_8b80_fb57;
const FOOTER_BYTES: usize = 48;
const MAX_KEY_BYTES: usize = 4096;
/// TensorFlow ends a block at 256 KiB.
const MAX_BLOCK_BYTES: usize = 16 << 20;
const MAX_ENTRIES: usize = 100_000;
const MALFORMED: &str = "a block is malformed";

type Entry = (Vec<u8>, Vec<u8>);

pub fn masked_checksum(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8)
}

/// Every key with its value, in order.
pub fn entries(table: &[u8]) -> Result<Vec<Entry>> {
    let footer = table.last_chunk::<FOOTER_BYTES>();
    let footer = footer.filter(|footer| footer.ends_with(&MAGIC.to_le_bytes()));
    let mut footer = &footer.context("it does not end as a TensorFlow index does")?[..];
    let _meta_index = Handle::take(&mut footer)?;
    let (mut entries, mut free_from) = (Vec::new(), 0);
    for (_, handle) in Handle::take(&mut footer)?.entries(table)? {
        let handle = Handle::take(&mut &handle[..])?;
        ensure!(handle.offset >= free_from, "its blocks overlap at byte {}", handle.offset);
        entries.extend(handle.entries(table)?);
        ensure!(entries.len() <= MAX_ENTRIES, "it has over {MAX_ENTRIES} variables");
        free_from = handle.offset + handle.size;
    }
    Ok(entries)
}

/// Where a block lies, without its trailer of compression type and checksum.
struct Handle {
    offset: usize,
    size: usize,
}

impl Handle {
    fn take(input: &mut &[u8]) -> Result<Self> {
        Ok(Self { offset: take_size(input)?, size: take_size(input)? })
    }

    fn entries(&self, table: &[u8]) -> Result<Vec<Entry>> {
        let entries = self.contents(table).and_then(|block| block_entries(&block));
        entries.with_context(|| format!("at byte {}", self.offset))
    }

    fn contents(&self, table: &[u8]) -> Result<Vec<u8>> {
        let stored = table.get(self.offset..).and_then(|rest| rest.split_at_checked(self.size));
        let Some((block, &[compression, a, b, c, d, ..])) = stored else {
            bail!("a block lies beyond the file's end");
        };
        ensure!(
            masked_checksum(&table[self.offset..][..=self.size])
                == u32::from_le_bytes([a, b, c, d]),
            "a block does not match its checksum"
        );
        match compression {
            0 => Ok(block.to_vec()),
            1 => {
                ensure!(snap::raw::decompress_len(block)? <= MAX_BLOCK_BYTES, MALFORMED);
                Ok(snap::raw::Decoder::new().decompress_vec(block)?)
            }
            other => bail!("a block has the unknown compression {other}"),
        }
    }
}

/// Each key is stored as the length that it shares with the one before, and the rest.
fn block_entries(block: &[u8]) -> Result<Vec<Entry>> {
    let (rest, restarts) = block.split_last_chunk().context(MALFORMED)?;
    let end = rest.len().checked_sub(4 * u32::from_le_bytes(*restarts) as usize);
    let mut input = &rest[..end.context(MALFORMED)?];
    let (mut entries, mut key) = (Vec::new(), Vec::new());
    while !input.is_empty() {
        let (shared, own) = (take_size(&mut input)?, take_size(&mut input)?);
        let value_bytes = take_size(&mut input)?;
        ensure!(shared <= key.len() && own <= MAX_KEY_BYTES - shared, MALFORMED);
        ensure!(entries.len() < MAX_ENTRIES, MALFORMED);
        key.truncate(shared);
        key.extend(input.split_off(..own).context(MALFORMED)?);
        let value = input.split_off(..value_bytes).context(MALFORMED)?;
        entries.push((key.clone(), value.to_vec()));
    }
    Ok(entries)
}

fn take_size(input: &mut &[u8]) -> Result<usize> {
    prost::decode_length_delimiter(input).context(MALFORMED)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A table with one data block, stored as given.
    fn table_of(block: &[u8], compression: u8) -> Vec<u8> {
        let sealed = |block: &[u8], compression: u8| {
            let body = [block, &[compression]].concat();
            [&body[..], &masked_checksum(&body).to_le_bytes()].concat()
        };
        let (data, size) = (sealed(block, compression), block.len() as u8);
        let index = [0, 1, 2, b'z', 0, size, 0, 0, 0, 0];
        let mut footer = vec![0, 0, data.len() as u8, index.len() as u8];
        footer.resize(FOOTER_BYTES - 8, 0);
        [data, sealed(&index, 0), footer, MAGIC.to_le_bytes().to_vec()].concat()
    }

    #[test]
    fn a_block_that_an_early_writer_compressed_is_read() {
        let block = b"\x00\x03\x01abc1\x02\x01\x01d2\x00\x00\x00\x00\x01\x00\x00\x00";
        let packed = snap::raw::Encoder::new().compress_vec(block).unwrap();
        let expected = [(b"abc".to_vec(), b"1".to_vec()), (b"abd".to_vec(), b"2".to_vec())];
        assert_eq!(entries(&table_of(&packed, 1)).unwrap(), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn nonsense_behind_a_good_checksum_yields_no_more_than_it_holds(
            block in prop::collection::vec(prop_oneof![0..4_u8, any::<u8>()], 0..60),
            compression in 0..3_u8,
        ) {
            let table = table_of(&[&block[..], &[0; 4]].concat(), compression);
            prop_assert!(entries(&table).map_or(0, |entries| entries.len()) <= block.len());
        }
    }
}
