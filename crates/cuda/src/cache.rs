//! Compiled kernels on disk. An entry is named after all that decides it and ends in a checksum,
//! so one that is stale, damaged or half written by another rank is simply made again.

use std::fs;
use std::path::Path;

use anyhow::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

pub(crate) fn get_or_make(
    folder: &Path,
    key: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(format!("{:032x}.v1.cubin", xxh3_128(key.as_bytes())));
    let stored = fs::read(&path).unwrap_or_default();
    if let Some((cubin, checksum)) = stored.split_last_chunk()
        && xxh3_64(cubin) == u64::from_le_bytes(*checksum)
    {
        return Ok(cubin.to_vec());
    }
    let cubin = make()?;
    let entry = [&cubin[..], &xxh3_64(&cubin).to_le_bytes()].concat();
    if let Err(error) = fs::create_dir_all(folder).and_then(|()| fs::write(&path, entry)) {
        tracing::warn!("cannot keep compiled kernels in {}: {error}", folder.display());
    }
    Ok(cubin)
}

#[test]
fn only_a_whole_entry_with_the_same_key_is_used_again() {
    let folder = tempfile::tempdir().unwrap();
    let get = |key, made| get_or_make(folder.path(), key, || Ok(vec![made; 20])).unwrap()[0];
    assert_eq!([get("a", 1), get("a", 2)], [1, 1]);
    let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    fs::write(&entry, &fs::read(&entry).unwrap()[..15]).unwrap();
    assert_eq!([get("a", 3), get("b", 4), get("a", 5)], [3, 4, 3]);
}
