//! Folders on this machine that stand for objects. Those that no process uses are bounded.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use coord_os::files;

use crate::folders::{cache_folder, fingerprint};
use crate::{Bucket, Object};

const MAX_BYTES: u64 = 10 << 30;
const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
/// In each whole entry. It is written at every use.
const USED_FILE: &str = ".coord-used";
const LOCKS_FOLDER: &str = "locks";

/// Held until this process ends, since a job may go back to its first weights at any time.
static HELD: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

impl Bucket {
    /// A folder that holds each object under its name, which may have slashes. It serves again for
    /// as long as none of them changes.
    pub fn cached(&self, objects: &[(&str, &Object)]) -> Result<PathBuf> {
        let describe =
            |(name, it): &(&str, &Object)| format!("{name}\n{}\n{}\n", it.url, it.version);
        let entry = fingerprint(&objects.iter().map(describe).collect::<String>())?;
        let cache = cache_folder()?;
        let unwritable = || format!("cannot write in {}. Set XDG_CACHE_HOME", cache.display());
        hold(&cache, &entry).with_context(unwritable)?;
        let folder = cache.join(&entry);
        if !folder.exists() {
            let limit = files::space(&cache).map_or(MAX_BYTES, |(_, all)| MAX_BYTES.min(all / 10));
            evict(&cache, limit.saturating_sub(objects.iter().map(|(_, it)| it.bytes).sum()));
            let draft = tempfile::TempDir::with_prefix_in(format!("{entry}."), &cache);
            let draft = draft.with_context(unwritable)?;
            for (name, object) in objects {
                let path = draft.path().join(name);
                fs::create_dir_all(path.parent().unwrap_or(&path)).with_context(unwritable)?;
                self.download(object, &path)?;
            }
            // Another process may have got there first.
            let renamed = fs::rename(draft.path(), &folder);
            renamed.or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        }
        let _ = fs::write(folder.join(USED_FILE), "\n");
        objects.iter().for_each(|(name, it)| self.note_copy(&it.url, &folder.join(name)));
        Ok(folder)
    }
}

/// Entries and their drafts share a lock by their first two digits, which bounds the open files.
fn lock_of(cache: &Path, entry: &str) -> PathBuf {
    cache.join(LOCKS_FOLDER).join(entry.get(..2).unwrap_or("other"))
}

fn hold(cache: &Path, entry: &str) -> io::Result<()> {
    fs::create_dir_all(cache.join(LOCKS_FOLDER))?;
    if let Entry::Vacant(place) = HELD.lock().unwrap().entry(lock_of(cache, entry)) {
        // NFS gives a shared lock only on a file that is open for reading.
        files::open_lock(place.key())?;
        let lock = File::open(place.key())?;
        // On a file system without locks, nothing is evicted.
        let _ = files::lock_shared(&lock);
        place.insert(lock);
    }
    Ok(())
}

/// Removes abandoned drafts, old entries, and the least recently used until `capacity` holds the rest.
fn evict(cache: &Path, capacity: u64) {
    let names = files::entries(cache).filter_map(|entry| entry.file_name().into_string().ok());
    let describe = |name: String| {
        let folder = cache.join(&name);
        let used = folder.join(USED_FILE).metadata().or_else(|_| folder.metadata());
        let used = used.and_then(|it| it.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
        (used, files::bytes_below(&folder), name)
    };
    let mut entries: Vec<_> = names.filter(|name| name != LOCKS_FOLDER).map(describe).collect();
    entries.sort();
    let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
    for (used, bytes, name) in entries {
        let is_draft = name.contains('.');
        if (is_draft || total > capacity || used.elapsed().is_ok_and(|age| age > MAX_AGE))
            && let Ok(lock) = files::open_lock(&lock_of(cache, &name))
            && files::try_lock(&lock).is_ok()
        {
            // As a draft, so that half an entry is never taken for a whole one.
            let removed = cache.join(format!("{name}.removed"));
            let renamed = fs::rename(cache.join(&name), &removed);
            if renamed.is_ok() && fs::remove_dir_all(removed).is_ok() {
                total -= bytes;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_first_and_none_that_is_in_use() {
        let cache = tempfile::tempdir().unwrap();
        let ages = [("a0", 40), ("b0", 35), ("c0", 3), ("d0", 2), ("e0", 1), ("f0.draft", 0)];
        for (name, days) in ages {
            fs::create_dir(cache.path().join(name)).unwrap();
            let used = File::create(cache.path().join(name).join(USED_FILE)).unwrap();
            used.set_len(100).unwrap();
            used.set_modified(SystemTime::now() - Duration::from_secs(days * 24 * 3600)).unwrap();
        }
        hold(cache.path(), "a0").unwrap();
        let left_in = |capacity| {
            evict(cache.path(), capacity);
            let names = ages.into_iter().map(|(name, _)| name);
            names.filter(|name| cache.path().join(name).exists()).collect::<Vec<_>>()
        };
        assert_eq!(left_in(1000), ["a0", "c0", "d0", "e0"]);
        assert_eq!(left_in(250), ["a0", "e0"]);
        assert_eq!(left_in(0), ["a0"]);
    }
}
