//! The copy of a program's checkpoint folder: the union of what its hosts have written.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{Listing, TreeEntry};
use coord_transport::tree;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc::UnboundedSender;

use super::changes::{Changes, Files, by_path, is_log, is_same};
use super::console::Remark;
use super::remote::{Remote, TRANSFERS_AT_ONCE, Unreachable};
use crate::folder::{JobFolder, sync};

/// In the job's folder: the newest copy, the one before, and files that lost their path to another.
pub const COLLECTION_FOLDERS: [&str; 3] = ["checkpoint", "checkpoint.previous", "checkpoint.hosts"];
/// Says that those folders are ours to replace.
const MARKER_FILE: &str = ".coord-collection";
/// Longer than the pause between two files of one checkpoint is likely to be.
const CALM: Duration = Duration::from_secs(1);
const PUT_OFF_WARNING: u32 = 12;

enum Round {
    Done,
    /// This file is open for writing.
    Busy(String),
    /// The folder changed while it was copied.
    Overtaken,
}

pub struct Collection {
    job_folder: PathBuf,
    scratch: PathBuf,
    remarks: UnboundedSender<Remark>,
    /// What each remote had when it was last collected from, or offered to.
    seen: HashMap<u64, Files>,
    /// For each path, the last start in which it was written, and the remotes that wrote it then.
    writers: HashMap<String, (u32, HashSet<u64>)>,
    starts: u32,
    has_met_rivals: bool,
}

impl Collection {
    pub fn open(job: &JobFolder, remarks: UnboundedSender<Remark>) -> Result<Self> {
        let folders = COLLECTION_FOLDERS.map(|name| job.path().join(name));
        if let Some(found) = folders.iter().find(|it| it.exists())
            && !job.path().join(MARKER_FILE).exists()
        {
            bail!(
                "{} was not made by `coord run`, and collecting would replace it. Choose another --output_dir",
                found.display()
            );
        }
        // The last coordinator may have died between its two renames.
        if !folders[0].exists() {
            let _ = fs::rename(&folders[1], &folders[0]);
        }
        let (job_folder, scratch) = (job.path(), job.scratch());
        let (seen, writers) = Default::default();
        Ok(Self { job_folder, scratch, remarks, seen, writers, starts: 0, has_met_rivals: false })
    }

    fn folders(&self) -> [PathBuf; 3] {
        COLLECTION_FOLDERS.map(|name| self.job_folder.join(name))
    }

    /// Read anew each time, since the user may take files out.
    async fn held(&self) -> Result<Files> {
        let [folder, ..] = self.folders();
        let list = move || tree::list(&folder, tree::Links::Keep, &|_| false);
        Ok(by_path(tokio::task::spawn_blocking(list).await??))
    }

    /// For when no rank is running.
    pub async fn collect(&mut self, hosts: &[Remote]) -> Result<()> {
        self.round(hosts, None).await.map(drop)
    }

    /// For while the ranks run. It may be cancelled at any point.
    pub async fn keep_collecting(&mut self, hosts: &[Remote], interval: Duration) {
        let (mut put_off, mut overtaken, mut has_failed) = (0, 0, false);
        loop {
            tokio::time::sleep(interval).await;
            // A program that saves very often is never calm for long.
            let round = self.round(hosts, Some(CALM / (1 << overtaken.min(4)))).await;
            (put_off, overtaken) = match round {
                Ok(Round::Busy(_)) => (put_off + 1, overtaken),
                Ok(Round::Overtaken) => (put_off + 1, overtaken + 1),
                _ => (0, 0),
            };
            let had_failed = std::mem::replace(&mut has_failed, round.is_err());
            let why = match round {
                Ok(Round::Busy(path)) if put_off == PUT_OFF_WARNING => {
                    format!("{path} is open for writing")
                }
                Ok(Round::Overtaken) if put_off == PUT_OFF_WARNING => "it keeps changing".into(),
                Err(error) if !had_failed && !error.is::<Unreachable>() => format!("{error:#}"),
                _ => continue,
            };
            let warning = format!("the checkpoint folder is not being collected: {why}");
            let _ = self.remarks.send(Remark::Warning(warning));
        }
    }

    /// Brings the copy up to date, wholly or not at all. With `calm`, the ranks are running, and
    /// the copy counts only if their folders stay as they are for that long after it.
    async fn round(&mut self, hosts: &[Remote], calm: Option<Duration>) -> Result<Round> {
        let (held, (listed, busy)) = (self.held().await?, list(hosts).await?);
        let views = hosts.iter().zip(&listed).map(|(host, now)| (self.seen.get(&host.id), now));
        let Changes { fresh, rivals, written, removed } = Changes::find(&held, views);
        let has_checkpoint = !fresh.keys().all(|path| is_log(path));
        let is_unchanged = fresh.is_empty() && rivals.is_empty() && removed.is_empty();
        if is_unchanged || calm.is_some() && !has_checkpoint {
            return Ok(Round::Done);
        } else if let Some(path) = busy.filter(|_| calm.is_some()) {
            return Ok(Round::Busy(path));
        }
        let [folder, _, rivals_folder] = self.folders();
        let unwritable = || format!("cannot write {}", folder.display());
        fs::write(self.job_folder.join(MARKER_FILE), "").with_context(unwritable)?;
        let scratch = tempfile::tempdir_in(&self.scratch).with_context(unwritable)?;
        let draft = scratch.path().join("new");
        let fetched = fetch(hosts, fresh.values(), |_| draft.clone()).await;
        let apart = |host: &Remote| rivals_folder.join(host.name.replace(':', "_"));
        let fetched = fetched.and(fetch(hosts, rivals.iter(), apart).await);
        if let Some(calm) = calm {
            tokio::time::sleep(calm).await;
            let (again, busy) = list(hosts).await?;
            if busy.is_some() || !without_logs(&again).eq(without_logs(&listed)) {
                return Ok(Round::Overtaken);
            }
        }
        fetched?;
        let mut kept = held.clone();
        kept.retain(|path, _| !fresh.contains_key(&**path) && !removed.contains(&**path));
        let (from, to) = (folder.clone(), draft.clone());
        let linking = tokio::task::spawn_blocking(move || link_all(&kept, &from, &to));
        linking.await?.with_context(unwritable)?;
        // A line in a log must not push the last good checkpoint out.
        let keeps_old = has_checkpoint || !removed.iter().all(|path| is_log(path));
        self.swap_in(&draft, &scratch.path().join("old"), keeps_old).with_context(unwritable)?;
        tokio::task::spawn_blocking(move || drop(scratch));

        let written: Vec<_> =
            written.iter().map(|&(host, it)| (hosts[host].id, it.path.clone())).collect();
        let (count, rival) = (fresh.len(), rivals.first().map(|(_, entry)| entry.path.clone()));
        written.into_iter().for_each(|(host, path)| self.note_writer(host, path));
        self.seen.extend(hosts.iter().map(|host| host.id).zip(listed));
        self.announce(count, rival);
        Ok(Round::Done)
    }

    fn note_writer(&mut self, host: u64, path: String) {
        let (start, writers) = self.writers.entry(path).or_default();
        if std::mem::replace(start, self.starts) != self.starts {
            writers.clear();
        }
        writers.insert(host);
    }

    fn announce(&mut self, count: usize, rival: Option<String>) {
        let [folder, _, apart] = self.folders().map(|it| it.display().to_string());
        if count > 0 {
            let notice = format!("collected {} in {folder}", files(count));
            let _ = self.remarks.send(Remark::Notice(notice));
        }
        if let Some(path) = rival.filter(|_| !self.has_met_rivals) {
            self.has_met_rivals = true;
            let warning = format!(
                "{path} differs among the hosts. {folder} has one of each such file, and {apart} the others"
            );
            let _ = self.remarks.send(Remark::Warning(warning));
        }
    }

    fn swap_in(&self, draft: &Path, bin: &Path, keeps_old: bool) -> std::io::Result<()> {
        let [folder, previous, _] = self.folders();
        if folder.exists() && keeps_old {
            let _ = fs::rename(&previous, bin);
            fs::rename(&folder, &previous)?;
        } else if folder.exists() {
            fs::rename(&folder, bin)?;
        }
        fs::rename(draft, &folder)?;
        sync(&self.job_folder)
    }

    /// Gives each host the files that it lacks or has in another state, but for those that it
    /// wrote itself. It removes nothing.
    pub async fn offer(&mut self, hosts: &[Remote]) -> Result<()> {
        let ([folder, ..], held, (listed, _)) =
            (self.folders(), self.held().await?, list(hosts).await?);
        let offer = async |(host, has): (&Remote, &Files)| {
            let is_own = |path: &String| {
                has.contains_key(path)
                    && self.writers.get(path).is_some_and(|it| it.1.contains(&host.id))
            };
            let lacking =
                held.values().filter(|it| !is_same(it, has.get(&it.path)) && !is_own(&it.path));
            let lacking: Vec<_> = lacking.map(|entry| (folder.join(&entry.path), entry)).collect();
            if !lacking.is_empty() {
                let notice = format!(
                    "restoring {} to {} from {}",
                    files(lacking.len()),
                    host.name,
                    folder.display()
                );
                let _ = self.remarks.send(Remark::Notice(notice));
            }
            host.put(Kind::Checkpoints, lacking.into_iter()).await
        };
        try_join_all(hosts.iter().zip(&listed).map(offer)).await?;
        self.seen = hosts.iter().map(|host| host.id).zip(list(hosts).await?.0).collect();
        self.starts += 1;
        Ok(())
    }
}

fn files(count: usize) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}

/// Each host's files, and one that is open for writing and no log.
async fn list(hosts: &[Remote]) -> Result<(Vec<Files>, Option<String>)> {
    let listings: Vec<Listing> = try_join_all(hosts.iter().map(Remote::list_checkpoints)).await?;
    let busy = listings.iter().flat_map(|it| &it.being_written).find(|path| !is_log(path)).cloned();
    Ok((listings.into_iter().map(|it| by_path(it.entries)).collect(), busy))
}

async fn fetch<'a>(
    hosts: &[Remote],
    files: impl Iterator<Item = &'a (usize, &'a TreeEntry)>,
    root: impl Fn(&Remote) -> PathBuf,
) -> Result<()> {
    let one = async |&(host, entry): &(usize, &TreeEntry)| {
        hosts[host].get_checkpoint(entry, &root(&hosts[host])).await
    };
    stream::iter(files.map(one)).buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await
}

fn without_logs(listed: &[Files]) -> impl Iterator<Item = &TreeEntry> {
    listed.iter().flat_map(Files::values).filter(|entry| !is_log(&entry.path))
}

/// Files that have not changed take no more room, where the file system has hard links.
fn link_all(files: &Files, from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in files.values() {
        let (old, new) = (tree::locate(from, &entry.path)?, tree::locate(to, &entry.path)?);
        fs::create_dir_all(new.parent().unwrap_or(to))?;
        if let Some(target) = &entry.link {
            tree::store_link(to, &entry.path, target)?;
        } else if fs::hard_link(&old, &new).is_err() && !new.exists() {
            fs::copy(&old, &new)?;
            tree::stamp(&fs::File::open(&new)?, entry)?;
        }
    }
    Ok(())
}
