//! Compiled kernels on disk. An entry is named after all that decides it and ends in a checksum,
//! so one that is stale, damaged or half written by another rank is simply made again.
//! Those that were used longest ago are evicted.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::search::matching;

/// Enough for every precision on several kinds of card.
const ENTRIES_KEPT: usize = 32;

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
        let file = File::options().write(true).open(&path);
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        return Ok(cubin.to_vec());
    }
    let cubin = make()?;
    let entry = [&cubin[..], &xxh3_64(&cubin).to_le_bytes()].concat();
    evict_oldest(folder);
    if let Err(error) = fs::create_dir_all(folder).and_then(|()| fs::write(&path, entry)) {
        tracing::warn!("cannot keep compiled kernels in {}: {error}", folder.display());
    }
    Ok(cubin)
}

/// The folder may be one of the user's, so only files with our names go.
fn evict_oldest(folder: &Path) {
    let mut entries = matching(folder, &format!("{}.v[0-9].cubin", "[0-9a-f]".repeat(32)));
    entries.sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|it| it.modified()).ok()));
    entries.iter().skip(ENTRIES_KEPT - 1).for_each(|entry| _ = fs::remove_file(entry));
}

#[test]
fn the_entries_that_were_used_longest_ago_are_evicted() {
    let folder = tempfile::tempdir().unwrap();
    let get = |key: usize, made| {
        get_or_make(folder.path(), &key.to_string(), || Ok(vec![made])).unwrap()[0]
    };
    fs::write(folder.path().join("own.cubin"), "").unwrap();
    (0..ENTRIES_KEPT).for_each(|key| _ = get(key, 1));
    for file in matching(folder.path(), "*") {
        let file = File::options().write(true).open(file).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    assert_eq!(get(0, 2), 1);
    (1..ENTRIES_KEPT).for_each(|key| _ = get(100 + key, 3));
    assert_eq!(matching(folder.path(), "*").len(), ENTRIES_KEPT + 1);
    assert!(folder.path().join("own.cubin").exists());
    assert_eq!([get(0, 4), get(1, 4)], [1, 4]);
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
