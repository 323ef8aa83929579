//! Compiled kernels and timed algorithms on disk. An entry is named after all that decides it and
//! ends in a checksum, so one that is stale, damaged or half written by another rank is simply made
//! again. Those that were used longest ago are evicted.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::KERNEL_CACHE_VARIABLE;
use crate::search::matching;

/// Of each kind. Enough for every precision on several kinds of card.
const ENTRIES_KEPT: usize = 32;

/// In the folder of [`KERNEL_CACHE_VARIABLE`], if there is one. `kind` ends the entry's name.
pub(crate) fn get_or_make(
    kind: &str,
    key: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    match std::env::var_os(KERNEL_CACHE_VARIABLE).filter(|folder| !folder.is_empty()) {
        Some(folder) => get_or_make_in(folder.as_ref(), kind, key, make),
        None => make(),
    }
}

fn get_or_make_in(
    folder: &Path,
    kind: &str,
    key: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(format!("{:032x}.v1.{kind}", xxh3_128(key.as_bytes())));
    if let Some(stored) = read(&path) {
        return Ok(stored);
    }
    let made = make()?;
    // The ranks of a host time their algorithms at once, and all take those of the first to finish.
    if let Some(stored) = read(&path) {
        return Ok(stored);
    }
    let entry = [&made[..], &xxh3_64(&made).to_le_bytes()].concat();
    evict_oldest(folder, kind);
    if let Err(error) = fs::create_dir_all(folder).and_then(|()| fs::write(&path, entry)) {
        tracing::warn!("cannot write to the cache of kernels in {}: {error}", folder.display());
    }
    Ok(made)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let stored = fs::read(path).ok()?;
    let (contents, checksum) = stored.split_last_chunk()?;
    let file = File::options().write(true).open(path);
    let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    (xxh3_64(contents) == u64::from_le_bytes(*checksum)).then(|| contents.to_vec())
}

/// The folder may be one of the user's, so only files with our names go.
fn evict_oldest(folder: &Path, kind: &str) {
    let mut entries = matching(folder, &format!("{}.v[0-9].{kind}", "[0-9a-f]".repeat(32)));
    entries.sort_by_cached_key(|entry| Reverse(entry.metadata().and_then(|it| it.modified()).ok()));
    entries.iter().skip(ENTRIES_KEPT - 1).for_each(|entry| _ = fs::remove_file(entry));
}

#[test]
fn the_entries_that_were_used_longest_ago_are_evicted() {
    let folder = tempfile::tempdir().unwrap();
    let get = |key: usize, made| {
        get_or_make_in(folder.path(), "cubin", &key.to_string(), || Ok(vec![made])).unwrap()[0]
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
    let get =
        |key, made| get_or_make_in(folder.path(), "cubin", key, || Ok(vec![made; 20])).unwrap()[0];
    assert_eq!([get("a", 1), get("a", 2)], [1, 1]);
    let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    fs::write(&entry, &fs::read(&entry).unwrap()[..15]).unwrap();
    assert_eq!([get("a", 3), get("b", 4), get("a", 5)], [3, 4, 3]);
}
