//! The copy of a program's checkpoint folder: the union of what its hosts have written.

mod doubt;
mod listings;
mod restore;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{Prepared, TreeEntry};
use coord_transport::tree;
use tokio::sync::mpsc::UnboundedSender;

use super::changes::{Changes, Files, LongOpen, belongs_with, by_path, is_log, is_same};
use super::console::Remark;
use super::files;
use super::remote::{Remote, Unreachable};
use super::staging::{Found, Staging};
use super::torn::{Ending, Exit};
use crate::folder::{Durability, JobFolder, sync};
use doubt::Doubt;
use listings::{Listings, without_logs};

/// In the job's folder: the newest copy, the one before, files that lost their path to another,
/// and saves that were not completed.
pub const COLLECTION_FOLDERS: [&str; 4] =
    ["checkpoint", "checkpoint.previous", "checkpoint.hosts", "checkpoint.torn"];
/// Says that those folders are ours to replace.
const MARKER_FILE: &str = ".coord-collection";
/// In the marker from a start of the ranks until all their hosts have been collected from.
const UNCOLLECTED: &[u8] = b"uncollected";
/// Longer than the pause between two files of one checkpoint is likely to be.
const CALM: Duration = Duration::from_secs(1);
const PUT_OFF_WARNING: u32 = 12;

enum Round {
    Done,
    /// Says which file is open for writing, or looks torn.
    Busy(String),
    /// The folder changed, or the run's own was moved, while it was copied.
    Overtaken,
}

impl Round {
    fn in_doubt(path: &str) -> Self {
        Self::Busy(format!("{path} looks torn"))
    }
}

pub struct Collection<'a> {
    job: &'a JobFolder,
    remarks: UnboundedSender<Remark>,
    /// What each remote had when it was last collected from, or offered to.
    seen: HashMap<u64, Files>,
    /// For each path, the last start in which it was written, and the remotes that wrote it then.
    writers: HashMap<String, (u32, HashSet<u64>)>,
    /// The full paths that the checkpoint folder has had on each remote in this start.
    roots: HashMap<u64, HashSet<Vec<u8>>>,
    long_open: LongOpen,
    doubt: Doubt,
    /// Names a file that the last round could not take.
    pub left_out: Option<String>,
    /// How the ranks that last wrote in the hosts' folders ended.
    pub ending: Ending,
    /// Since the last collection at rest. If not, no file that a host lacks was removed by them.
    have_ranks_run: bool,
    starts: u32,
    has_met_rivals: bool,
}

impl<'a> Collection<'a> {
    pub fn open(job: &'a JobFolder, remarks: UnboundedSender<Remark>) -> Result<Self> {
        let folders = COLLECTION_FOLDERS.map(|name| job.path().join(name));
        let marker = fs::read(job.path().join(MARKER_FILE)).ok();
        if let Some(found) = folders.iter().find(|it| it.exists())
            && marker.is_none()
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
        let is_uncollected = marker.as_deref() == Some(UNCOLLECTED);
        let exit = if is_uncollected { Exit::Failed } else { Exit::Finished };
        Ok(Self {
            job,
            remarks,
            seen: HashMap::new(),
            writers: HashMap::new(),
            roots: HashMap::new(),
            long_open: LongOpen::default(),
            doubt: Doubt::default(),
            left_out: None,
            ending: Ending { exit, ..Ending::default() },
            have_ranks_run: false,
            starts: 0,
            has_met_rivals: false,
        })
    }

    fn folders(&self) -> [PathBuf; 4] {
        COLLECTION_FOLDERS.map(|name| self.job.path().join(name))
    }

    /// To be called before ranks start on these hosts.
    pub fn expect_from(&mut self, hosts: &[Remote], prepared: &[Prepared]) -> Result<()> {
        let roots = prepared.iter().map(|it| [it.checkpoint_folder.clone()].into());
        self.roots = hosts.iter().map(|host| host.id).zip(roots).collect();
        self.doubt.forget_start();
        self.have_ranks_run = true;
        self.job.replace_file(MARKER_FILE, UNCOLLECTED, Durability::Synced)
    }

    /// Every host of the last start has been collected from since its ranks ended.
    pub fn note_complete(&self) {
        // If this fails, the next run only looks more closely.
        let _ = self.job.replace_file(MARKER_FILE, b"", Durability::Synced);
    }

    /// Whether the host's file at `path` has been collected in this state.
    pub fn has(&self, host: &Remote, path: &str, entry: &TreeEntry) -> bool {
        is_same(entry, self.seen.get(&host.id).and_then(|seen| seen.get(path)))
    }

    /// Read anew each time, since the user may take files out.
    async fn held(&self) -> Result<Files> {
        let [folder, ..] = self.folders();
        let list = move || tree::survey(&folder, tree::Links::Keep, usize::MAX, &|_| false);
        Ok(by_path(tokio::task::spawn_blocking(list).await??.entries))
    }

    /// For when no rank is running.
    pub async fn collect(&mut self, hosts: &[Remote]) -> Result<()> {
        let mut round = Ok(Round::Overtaken);
        while matches!(round, Ok(Round::Overtaken)) {
            round = self.round(hosts, None).await;
        }
        self.have_ranks_run = false;
        round.map(drop)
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
                Ok(Round::Busy(why)) if put_off == PUT_OFF_WARNING => why,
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
        let (home, marker) = (self.job.path(), self.job.path().join(MARKER_FILE));
        let (held, listings) = (self.held().await?, Listings::of(hosts).await?);
        if held.is_empty() {
            // Whatever we had collected has been deleted.
            self.seen.values_mut().for_each(Files::clear);
        }
        self.take_note(hosts, &listings, calm.is_some());
        let Listings { listed, open, is_partial, was_deleted, .. } = listings;
        self.long_open.note(&listed, &open);
        let views = hosts.iter().zip(&listed).map(|(host, now)| (self.seen.get(&host.id), now));
        let mut changes = Changes::find(&held, views);
        // Only a whole listing shows what the program has removed.
        if !self.have_ranks_run || is_partial || was_deleted.contains(&true) {
            changes.removed.clear();
        }
        if calm.is_some() {
            changes.leave_out(|it| self.doubt.has_passed_over(it));
        }
        let Changes { fresh, rivals, removed, .. } = &mut changes;
        let is_unchanged = fresh.is_empty() && rivals.is_empty() && removed.is_empty();
        if calm.is_none() && is_unchanged {
            self.seen.extend(hosts.iter().map(|host| host.id).zip(listed));
            return Ok(Round::Done);
        } else if calm.is_some() && fresh.keys().all(|path| is_log(path)) {
            return Ok(Round::Done);
        } else if let Some(path) = open.into_iter().next().filter(|_| calm.is_some()) {
            return Ok(Round::Busy(format!("{path} is open for writing")));
        } else if let Some(path) = calm.and_then(|_| self.doubt.standing(&listed)) {
            return Ok(Round::in_doubt(&path));
        }
        rivals.extend(fresh.values().flat_map(|&winner| self.displaced_by(winner, hosts, &listed)));
        let [folder, _, rivals_folder, torn_folder] = self.folders();
        let unwritable = || format!("cannot write {}", folder.display());
        let mut staging = Staging::new(&self.job.scratch()).with_context(unwritable)?;
        fs::File::options().append(true).create(true).open(marker).with_context(unwritable)?;
        let changed: Vec<_> = fresh.values().chain(&*rivals).copied().collect();
        let fetched = staging.fetch(hosts, Kind::Checkpoints, &changed).await;
        if let Some(calm) = calm {
            tokio::time::sleep(calm).await;
            let again = Listings::of(hosts).await?;
            if !again.open.is_empty() || !without_logs(&again.listed).eq(without_logs(&listed)) {
                return Ok(Round::Overtaken);
            }
        }
        if self.job.path() != home {
            return Ok(Round::Overtaken);
        }
        fetched?;

        let (mut torn, mut withheld) = (vec![], vec![]);
        if calm.is_some() {
            let doubted =
                self.judge_running(&mut changes, &changed, hosts, &listed, &held, &staging)?;
            if let Some(path) = doubted {
                return Ok(Round::in_doubt(&path));
            }
        } else {
            let found = self.find_torn(self.ending.clone(), hosts, &held, &changed, &staging)?;
            torn.extend(found.iter().map(|entry| entry.path.clone()));
        }
        if !torn.is_empty() {
            let is_withheld = |entry: &TreeEntry| belongs_with(&entry.path, &torn, &held);
            withheld = changed.into_iter().filter(|(_, entry)| is_withheld(entry)).collect();
            for &file in &withheld {
                staging
                    .place(file, &hosts[file.0].folder_in(&torn_folder))
                    .with_context(unwritable)?;
            }
            changes.leave_out(is_withheld);
            changes.removed.clear();
        }
        let Changes { fresh, rivals, written, removed } = changes;
        for &file in &rivals {
            staging
                .place(file, &hosts[file.0].folder_in(&rivals_folder))
                .with_context(unwritable)?;
        }
        let draft = staging.spare("new");
        fresh.values().try_for_each(|&it| staging.place(it, &draft)).with_context(unwritable)?;
        let mut kept = held.clone();
        kept.retain(|path, _| !fresh.contains_key(&**path) && !removed.contains(&**path));
        let (from, to, bin) = (folder.clone(), draft.clone(), staging.spare("old"));
        let linking = move || {
            link_all(&kept, &from, &to)?;
            staging.sync()?;
            anyhow::Ok(staging)
        };
        let staging = tokio::task::spawn_blocking(linking).await?.with_context(unwritable)?;
        // A line in a log must not push the last good checkpoint out.
        let keeps_old = !fresh.keys().chain(&removed).all(|path| is_log(path));
        self.swap_in(&draft, &bin, keeps_old).with_context(unwritable)?;
        tokio::task::spawn_blocking(move || drop(staging));

        for (host, entry) in written {
            self.note_writer(hosts[host].id, entry.path.clone());
        }
        self.announce(fresh.len(), rivals.first().map(|(_, entry)| entry.path.clone()));
        let mut listed = match torn.first() {
            None => listed,
            Some(path) => {
                let warning = format!(
                    "a rank may have ended while it wrote {path}. That save is set aside in {}, and the last whole one stays",
                    torn_folder.display()
                );
                let _ = self.remarks.send(Remark::Warning(warning));
                self.take_back(hosts, &held, &withheld).await?;
                Listings::of(hosts).await?.listed
            }
        };
        if calm.is_some() {
            // They are judged again once the ranks have ended.
            listed
                .iter_mut()
                .for_each(|files| files.retain(|_, it| !self.doubt.has_passed_over(it)));
        }
        self.seen.extend(hosts.iter().map(|host| host.id).zip(listed));
        Ok(Round::Done)
    }

    /// Keeps what the listings say of the folders themselves, and warns of what is new in that.
    fn take_note(&mut self, hosts: &[Remote], listings: &Listings, is_running: bool) {
        let warn = |warning| _ = self.remarks.send(Remark::Warning(warning));
        for (index, host) in hosts.iter().enumerate() {
            self.roots.entry(host.id).or_default().insert(listings.roots[index].clone());
            let mut seen = self.seen.get(&host.id).into_iter().flat_map(Files::keys);
            if !is_running
                && listings.was_deleted[index]
                && seen.any(|path| !listings.listed[index].contains_key(path))
            {
                warn(format!(
                    "the checkpoint folder on {} is gone. What was collected from it stays",
                    host.name
                ));
            }
        }
        let before = std::mem::replace(&mut self.left_out, listings.left_out.clone());
        if let Some(why) = self.left_out.as_ref().filter(|_| is_running && before.is_none()) {
            warn(format!("not all of the checkpoint folder is being collected: {why}"));
        }
    }

    /// The files that other hosts wrote at the winner's path, earlier in this start.
    fn displaced_by<'b>(
        &self,
        (winner, entry): Found<'_>,
        hosts: &[Remote],
        listed: &'b [Files],
    ) -> Vec<Found<'b>> {
        let writers = self.writers.get(&entry.path).filter(|(start, _)| *start == self.starts);
        let displaced = |(index, host): (usize, &Remote)| {
            let own = listed[index].get(&entry.path)?;
            let has_written = index != winner && writers?.1.contains(&host.id);
            (has_written && self.has(host, &own.path, own) && !is_same(own, Some(entry)))
                .then_some((index, own))
        };
        hosts.iter().enumerate().filter_map(displaced).collect()
    }

    fn note_writer(&mut self, host: u64, path: String) {
        let (start, writers) = self.writers.entry(path).or_default();
        if std::mem::replace(start, self.starts) != self.starts {
            writers.clear();
        }
        writers.insert(host);
    }

    fn announce(&mut self, count: usize, rival: Option<String>) {
        let [folder, _, apart, _] = self.folders().map(|it| it.display().to_string());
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
        let [folder, previous, ..] = self.folders();
        if folder.exists() && keeps_old {
            let _ = fs::rename(&previous, bin);
            fs::rename(&folder, &previous)?;
        } else if folder.exists() {
            fs::rename(&folder, bin)?;
        }
        fs::rename(draft, &folder)?;
        sync(&self.job.path())
    }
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
            tree::copy_time(&fs::File::open(&new)?, entry)?;
        }
    }
    Ok(())
}
