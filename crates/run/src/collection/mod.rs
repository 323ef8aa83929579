//! The copy of a program's checkpoint folder: the union of what its hosts have written.

mod listings;
mod restore;
mod round;
mod suspects;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use coord_cluster::files::{RemoteFiles, Unreachable};
use coord_folder::{Console, JobFolder};
use coord_os::files::Durability;
use coord_proto::wire::{Prepared, TreeEntry};
use coord_transport::tree;

use crate::COLLECTION_FOLDERS;
use crate::changes::{Files, LongOpen, by_path, is_same};
use crate::staging::Found;
use crate::torn::{Ending, Exit};
use listings::Listings;
use round::Round;
use suspects::Suspects;

/// Says that the [`COLLECTION_FOLDERS`] are ours to replace.
const MARKER_FILE: &str = ".coord-collection";
/// In the marker from a start of the ranks until all their hosts have been collected from.
const UNCOLLECTED: &[u8] = b"uncollected";
/// Longer than the pause between two files of one checkpoint is likely to be.
const CALM: Duration = Duration::from_secs(1);
const PUT_OFF_WARNING: u32 = 12;

/// What a round works from.
struct View<'a> {
    hosts: &'a [RemoteFiles],
    /// The files of our copy.
    held: Files,
    listings: Listings,
}

pub struct Collection<'a> {
    job: &'a JobFolder,
    console: Console,
    /// What each worker had when it was last collected from, or offered to.
    seen: HashMap<u64, Files>,
    /// For each path, the last start in which it was written, and the workers that wrote it then.
    writers: HashMap<String, (u32, HashSet<u64>)>,
    /// The full paths that the checkpoint folder has had on each worker in this start.
    roots: HashMap<u64, HashSet<Vec<u8>>>,
    long_open: LongOpen,
    suspects: Suspects,
    /// Names a file that the last round could not take.
    pub left_out: Option<String>,
    /// How the ranks that last wrote in the hosts' folders ended.
    pub ending: Ending,
    /// Since the last collection at rest. If not, no file that a host lacks was removed by them.
    have_ranks_run: bool,
    starts: u32,
    has_met_conflicts: bool,
}

impl<'a> Collection<'a> {
    pub fn open(job: &'a JobFolder, console: Console) -> Result<Self> {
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
            console,
            seen: HashMap::new(),
            writers: HashMap::new(),
            roots: HashMap::new(),
            long_open: LongOpen::default(),
            suspects: Suspects::default(),
            left_out: None,
            ending: Ending { exit, ..Ending::default() },
            have_ranks_run: false,
            starts: 0,
            has_met_conflicts: false,
        })
    }

    fn folders(&self) -> [PathBuf; 4] {
        COLLECTION_FOLDERS.map(|name| self.job.path().join(name))
    }

    /// To be called before ranks start on these hosts.
    pub fn expect_from(&mut self, hosts: &[RemoteFiles], prepared: &[Prepared]) -> Result<()> {
        let roots = prepared.iter().map(|it| [it.checkpoint_folder.clone()].into());
        self.roots = hosts.iter().map(|host| host.id).zip(roots).collect();
        self.suspects.forget_start();
        self.have_ranks_run = true;
        self.job.replace_file(MARKER_FILE, UNCOLLECTED, Durability::Synced)
    }

    /// Every host of the last start has been collected from since its ranks ended.
    pub fn note_complete(&self) {
        // If this fails, the next run only looks more closely.
        let _ = self.job.replace_file(MARKER_FILE, b"", Durability::Synced);
    }

    /// Whether the host's file at `path` has been collected in this state.
    pub fn has(&self, host: &RemoteFiles, path: &str, entry: &TreeEntry) -> bool {
        is_same(entry, self.seen.get(&host.id).and_then(|seen| seen.get(path)))
    }

    /// Read anew each time, since the user may take files out.
    async fn held(&self) -> Result<Files> {
        let [folder, ..] = self.folders();
        let list = move || tree::survey(&folder, tree::Links::Keep, usize::MAX, &|_| false);
        Ok(by_path(tokio::task::spawn_blocking(list).await??.entries))
    }

    /// For when no rank is running.
    pub async fn collect(&mut self, hosts: &[RemoteFiles]) -> Result<()> {
        let mut round = Ok(Round::Overtaken);
        while matches!(round, Ok(Round::Overtaken)) {
            round = self.round(hosts, None).await;
        }
        self.have_ranks_run = false;
        round.map(drop)
    }

    /// For while the ranks run. It may be cancelled at any point.
    pub async fn keep_collecting(&mut self, hosts: &[RemoteFiles], interval: Duration) {
        let mut put_off = 0;
        let mut overtaken = 0;
        let mut has_failed = false;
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
            self.console.warn(format!("the checkpoint folder is not being collected: {why}"));
        }
    }

    /// Keeps what the listings say of the folders themselves, and warns of what is new in that.
    fn take_note(&mut self, hosts: &[RemoteFiles], listings: &Listings, is_running: bool) {
        for (index, host) in hosts.iter().enumerate() {
            self.roots.entry(host.id).or_default().insert(listings.roots[index].clone());
            let mut seen = self.seen.get(&host.id).into_iter().flat_map(Files::keys);
            if !is_running
                && listings.was_deleted[index]
                && seen.any(|path| !listings.listed[index].contains_key(path))
            {
                self.console.warn(format!(
                    "the checkpoint folder on {} is gone. What was collected from it stays",
                    host.name
                ));
            }
        }
        let before = std::mem::replace(&mut self.left_out, listings.left_out.clone());
        if let Some(why) = self.left_out.as_ref().filter(|_| is_running && before.is_none()) {
            self.console
                .warn(format!("not all of the checkpoint folder is being collected: {why}"));
        }
    }

    /// The files that other hosts wrote at the winner's path, earlier in this start.
    fn displaced_by<'b>(
        &self,
        (winner, entry): Found<'_>,
        hosts: &[RemoteFiles],
        listed: &'b [Files],
    ) -> Vec<Found<'b>> {
        let writers = self.writers.get(&entry.path).filter(|(start, _)| *start == self.starts);
        let displaced = |(index, host): (usize, &RemoteFiles)| {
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
}
