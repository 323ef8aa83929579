//! The copy of a program's checkpoint folder: the union of what its hosts have written.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{Listing, TreeEntry};
use coord_transport::tree;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::remote::{Remote, TRANSFERS_AT_ONCE};
use crate::folder::{JobFolder, sync};

/// In the job's folder: the newest copy, and the one before.
pub const COLLECTION_FOLDERS: [&str; 2] = ["checkpoint", "checkpoint.previous"];

type Files = BTreeMap<String, TreeEntry>;

fn by_path(entries: Vec<TreeEntry>) -> Files {
    entries.into_iter().map(|entry| (entry.path.clone(), entry)).collect()
}

/// Permissions are left out, since some file systems keep none.
fn is_same(entry: &TreeEntry, other: Option<&TreeEntry>) -> bool {
    other.is_some_and(|it| (it.size, it.modified_nanos) == (entry.size, entry.modified_nanos))
}

/// Logs grow all the time, so waiting for them to rest would mean never collecting.
fn is_log(path: &str) -> bool {
    let extension = path.rsplit_once('.').unwrap_or_default().1;
    ["log", "jsonl", "csv", "out", "err", "wandb"].contains(&extension) || path.contains("tfevents")
}

#[derive(Clone, Copy)]
pub enum Moment {
    /// No rank is running.
    AtRest,
    /// A copy counts only if the folders stay as they are for this long after it.
    Live { calm: Duration },
}

#[derive(PartialEq)]
pub enum Round {
    Unchanged,
    Collected {
        files: usize,
    },
    /// The program was writing.
    PutOff,
}

pub struct Collection {
    pub folder: PathBuf,
    previous: PathBuf,
    scratch: PathBuf,
    held: Files,
    /// What each remote had when it was last collected from, or offered to.
    seen: HashMap<u64, Files>,
}

impl Collection {
    pub fn open(job: &JobFolder) -> Result<Self> {
        let [folder, previous] = COLLECTION_FOLDERS.map(|name| job.path().join(name));
        // The last coordinator may have died between its two renames.
        if !folder.exists() {
            let _ = fs::rename(&previous, &folder);
        }
        let held = by_path(tree::list(&folder, &|_| false)?);
        Ok(Self { folder, previous, scratch: job.scratch(), held, seen: HashMap::new() })
    }

    /// Brings the copy up to date, wholly or not at all. It may be cancelled at any point.
    pub async fn collect(&mut self, hosts: &[Remote], moment: Moment) -> Result<Round> {
        let is_live = matches!(moment, Moment::Live { .. });
        let (listed, is_busy) = list(hosts).await?;
        let views = hosts.iter().zip(&listed).map(|(host, now)| (self.seen.get(&host.id), now));
        let (fresh, removed) = changes(&self.held, views);
        if fresh.keys().all(|path| is_live && is_log(path)) {
            return Ok(Round::Unchanged);
        } else if is_live && is_busy {
            return Ok(Round::PutOff);
        }
        let unwritable = format!("cannot write {}", self.folder.display());
        let scratch = tempfile::tempdir_in(&self.scratch).context(unwritable.clone())?;
        let draft = scratch.path().join("new");
        let fetches =
            fresh.values().map(|&(host, entry)| hosts[host].get_checkpoint(entry, &draft));
        let fetches = stream::iter(fetches).buffer_unordered(TRANSFERS_AT_ONCE);
        let fetched = fetches.try_collect::<()>().await;
        if let Moment::Live { calm } = moment {
            tokio::time::sleep(calm).await;
            let (again, is_busy) = list(hosts).await?;
            if is_busy || !without_logs(&again).eq(without_logs(&listed)) {
                return Ok(Round::PutOff);
            }
        }
        fetched?;
        let mut held = self.held.clone();
        held.retain(|path, _| !fresh.contains_key(&**path) && !removed.contains(&**path));
        let (kept, from, to) = (held.clone(), self.folder.clone(), draft.clone());
        let linking = tokio::task::spawn_blocking(move || link_all(&kept, &from, &to));
        linking.await?.context(unwritable.clone())?;
        self.swap_in(&draft, &scratch.path().join("old")).context(unwritable)?;
        tokio::task::spawn_blocking(move || drop(scratch));
        held.extend(fresh.values().map(|&(_, entry)| (entry.path.clone(), entry.clone())));
        let round = Round::Collected { files: fresh.len() };
        self.held = held;
        self.seen.extend(hosts.iter().map(|host| host.id).zip(listed));
        Ok(round)
    }

    fn swap_in(&self, draft: &Path, bin: &Path) -> std::io::Result<()> {
        if self.folder.exists() {
            let _ = fs::rename(&self.previous, bin);
            fs::rename(&self.folder, &self.previous)?;
        }
        fs::rename(draft, &self.folder)?;
        self.folder.parent().map_or(Ok(()), sync)
    }

    /// Gives each host the files that it lacks, or has in an older state. It removes nothing.
    pub async fn offer(&mut self, hosts: &[Remote]) -> Result<()> {
        let (listed, _) = list(hosts).await?;
        let offers = hosts.iter().zip(&listed).map(|(host, has)| {
            let lacking = self.held.values().filter(|entry| !is_same(entry, has.get(&entry.path)));
            host.put(Kind::Checkpoints, lacking.map(|entry| (self.folder.join(&entry.path), entry)))
        });
        try_join_all(offers).await?;
        self.seen = hosts.iter().map(|host| host.id).zip(list(hosts).await?.0).collect();
        Ok(())
    }
}

/// Each host's files, and whether any but a log is open for writing.
async fn list(hosts: &[Remote]) -> Result<(Vec<Files>, bool)> {
    let listings: Vec<Listing> = try_join_all(hosts.iter().map(Remote::list_checkpoints)).await?;
    let is_busy = listings.iter().flat_map(|it| &it.being_written).any(|path| !is_log(path));
    Ok((listings.into_iter().map(|it| by_path(it.entries)).collect(), is_busy))
}

fn without_logs(listed: &[Files]) -> impl Iterator<Item = &TreeEntry> {
    listed.iter().flat_map(Files::values).filter(|entry| !is_log(&entry.path))
}

/// The files to fetch, each with its host, and those that the program has removed. A view is what
/// a host had before and has now. Times are compared only for a host that is new to us, because
/// clocks differ. Where two hosts have written one path, the first wins.
fn changes<'a>(
    held: &Files,
    views: impl Iterator<Item = (Option<&'a Files>, &'a Files)>,
) -> (BTreeMap<&'a str, (usize, &'a TreeEntry)>, BTreeSet<&'a str>) {
    let (mut fresh, mut removed) = (BTreeMap::new(), BTreeSet::new());
    for (host, (before, now)) in views.enumerate() {
        for (path, entry) in now {
            let (ours, theirs) = (held.get(path), fresh.get(&**path).map(|&(_, it)| it));
            let is_fresh = match before {
                Some(before) => {
                    theirs.is_none() && !is_same(entry, before.get(path)) && !is_same(entry, ours)
                }
                None => theirs.or(ours).is_none_or(|it| entry.modified_nanos > it.modified_nanos),
            };
            if is_fresh {
                fresh.insert(&**path, (host, entry));
            }
        }
        let paths = before.into_iter().flat_map(Files::keys);
        removed.extend(paths.filter(|path| !now.contains_key(*path)).map(String::as_str));
    }
    (fresh, removed)
}

/// Files that have not changed take no more room, where the file system has hard links.
fn link_all(files: &Files, from: &Path, to: &Path) -> Result<()> {
    for entry in files.values() {
        let (old, new) = (tree::locate(from, &entry.path)?, tree::locate(to, &entry.path)?);
        fs::create_dir_all(new.parent().unwrap_or(to))?;
        if fs::hard_link(&old, &new).is_err() {
            fs::copy(&old, &new)?;
            tree::stamp(&fs::File::open(&new)?, entry)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(entries: &[(&str, u64)]) -> Files {
        let entry = |&(path, modified_nanos): &(&str, u64)| TreeEntry {
            path: path.into(),
            modified_nanos,
            ..TreeEntry::default()
        };
        by_path(entries.iter().map(entry).collect())
    }

    fn sources<'a>(fresh: BTreeMap<&'a str, (usize, &TreeEntry)>) -> Vec<(&'a str, usize)> {
        fresh.into_iter().map(|(path, (host, _))| (path, host)).collect()
    }

    #[test]
    fn what_a_host_has_changed_is_taken_even_if_its_clock_is_behind() {
        let held = files(&[("last", 100), ("old", 100)]);
        let first = files(&[("last", 100), ("old", 100), ("both", 1)]);
        let second = files(&[("last", 5), ("both", 2), ("own", 5)]);
        let views = [(Some(&held), &first), (Some(&held), &second)];
        let (fresh, removed) = changes(&held, views.into_iter());
        assert_eq!(sources(fresh), [("both", 0), ("last", 1), ("own", 1)]);
        assert_eq!(removed, ["old"].into());
    }

    #[test]
    fn a_new_host_gives_only_what_is_newer_and_removes_nothing() {
        let held = files(&[("a", 100), ("b", 100), ("c", 100)]);
        let (first, second) = (files(&[("a", 50), ("b", 150)]), files(&[("b", 200), ("d", 1)]));
        let (fresh, removed) = changes(&held, [(None, &first), (None, &second)].into_iter());
        assert_eq!(sources(fresh), [("b", 1), ("d", 1)]);
        assert!(removed.is_empty());
    }
}
