//! One round of collection, which brings the copy up to date wholly or not at all.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_cluster::files::RemoteFiles;
use coord_job::counted;
use coord_os::files::sync;
use coord_proto::wire::TreeEntry;
use coord_proto::wire::tree::Kind;
use coord_transport::tree;

use super::listings::{Listings, without_logs};
use super::{Collection, MARKER_FILE, View};
use crate::changes::{Changes, Files, belongs_with, is_log};
use crate::staging::{Found, Staging};

pub enum Round {
    Done,
    /// Says which file is open for writing, or looks torn.
    Busy(String),
    /// The folder changed, or the run's own was moved, while it was copied.
    Overtaken,
}

impl Round {
    fn torn(path: &str) -> Self {
        Self::Busy(format!("{path} looks torn"))
    }
}

impl Collection<'_> {
    /// With `calm`, the ranks are running, and the copy counts only if their folders stay as they
    /// are for that long after it.
    pub(super) async fn round(
        &mut self,
        hosts: &[RemoteFiles],
        calm: Option<Duration>,
    ) -> Result<Round> {
        let home = self.job.path();
        let is_running = calm.is_some();
        let view = View { hosts, held: self.held().await?, listings: Listings::of(hosts).await? };
        let mut changes = self.find_changes(&view, is_running);
        if is_running && let Some(round) = self.put_off(&changes, &view.listings) {
            return Ok(round);
        } else if changes.is_empty() {
            self.note_seen(hosts, view.listings.listed, false);
            return Ok(Round::Done);
        }
        let displaced = |&winner| self.displaced_by(winner, hosts, &view.listings.listed);
        changes.conflicts.extend(changes.fresh.values().flat_map(displaced));
        let changed: Vec<_> = changes.fresh.values().chain(&changes.conflicts).copied().collect();
        let Some(mut staging) = self.fetch(&view, &changed, calm, &home).await? else {
            return Ok(Round::Overtaken);
        };

        let mut torn = vec![];
        if !is_running {
            let found = self.find_torn(self.ending.clone(), &view, &changed, &staging)?;
            torn.extend(found.iter().map(|entry| entry.path.clone()));
        } else if let Some(path) = self.judge_running(&mut changes, &changed, &view, &staging)? {
            return Ok(Round::torn(&path));
        }
        let quarantined = self.quarantine(&torn, &mut changes, changed, &view, &mut staging)?;
        self.commit(changes, &view, staging).await?;
        let listed = match torn.first() {
            None => view.listings.listed,
            Some(path) => {
                let [.., torn_folder] = self.folders();
                self.console.warn(format!(
                    "a rank may have ended while it wrote {path}. That save is set aside in {}, and the last whole one stays",
                    torn_folder.display()
                ));
                self.take_back(hosts, &view.held, &quarantined).await?;
                Listings::of(hosts).await?.listed
            }
        };
        self.note_seen(hosts, listed, is_running);
        Ok(Round::Done)
    }

    fn find_changes<'v>(&mut self, view: &'v View<'_>, is_running: bool) -> Changes<'v> {
        let View { hosts, held, listings } = view;
        if held.is_empty() {
            // Whatever we had collected has been deleted.
            self.seen.values_mut().for_each(Files::clear);
        }
        self.take_note(hosts, listings, is_running);
        self.long_open.note(&listings.listed, &listings.open);
        let before = hosts.iter().map(|host| self.seen.get(&host.id));
        let mut changes = Changes::find(held, before.zip(&listings.listed));
        // Only a whole listing shows what the program has removed.
        if !self.have_ranks_run || listings.is_partial || listings.was_deleted.contains(&true) {
            changes.removed.clear();
        }
        if is_running {
            changes.leave_out(|it| self.suspects.has_passed_over(it));
        }
        changes
    }

    /// While the ranks run: how the round ends, if there is nothing to fetch yet.
    fn put_off(&self, changes: &Changes<'_>, listings: &Listings) -> Option<Round> {
        if changes.fresh.keys().all(|path| is_log(path)) {
            Some(Round::Done)
        } else if let Some(path) = listings.open.first() {
            Some(Round::Busy(format!("{path} is open for writing")))
        } else {
            self.suspects.still_suspect(&listings.listed).map(|path| Round::torn(&path))
        }
    }

    /// `None` if the round was overtaken. `home` is where the run's folder was when it began.
    async fn fetch(
        &self,
        view: &View<'_>,
        changed: &[Found<'_>],
        calm: Option<Duration>,
        home: &Path,
    ) -> Result<Option<Staging>> {
        let staging = Staging::new(&self.job.scratch()).with_context(|| self.unwritable())?;
        let marker = fs::File::options().append(true).create(true).open(home.join(MARKER_FILE));
        drop(marker.with_context(|| self.unwritable())?);
        let fetched = staging.fetch(view.hosts, Kind::Checkpoints, changed).await;
        if let Some(calm) = calm {
            tokio::time::sleep(calm).await;
            let again = Listings::of(view.hosts).await?;
            let is_as_before = without_logs(&again.listed).eq(without_logs(&view.listings.listed));
            if !again.open.is_empty() || !is_as_before {
                return Ok(None);
            }
        }
        if self.job.path() != home {
            return Ok(None);
        }
        fetched.map(|()| Some(staging))
    }

    /// Takes the saves that have `torn` files out of `changes`, and returns their files.
    fn quarantine<'v>(
        &self,
        torn: &[String],
        changes: &mut Changes<'_>,
        mut changed: Vec<Found<'v>>,
        view: &View<'_>,
        staging: &mut Staging,
    ) -> Result<Vec<Found<'v>>> {
        if torn.is_empty() {
            return Ok(vec![]);
        }
        let [.., torn_folder] = self.folders();
        let is_quarantined = |entry: &TreeEntry| belongs_with(&entry.path, torn, &view.held);
        changed.retain(|(_, entry)| is_quarantined(entry));
        changes.leave_out(is_quarantined);
        changes.removed.clear();
        self.place_by_host(&changed, &torn_folder, view, staging).map(|()| changed)
    }

    fn place_by_host(
        &self,
        files: &[Found<'_>],
        root: &Path,
        view: &View<'_>,
        staging: &mut Staging,
    ) -> Result<()> {
        let place = |&file: &Found<'_>| staging.place(file, &view.hosts[file.0].folder_in(root));
        files.iter().try_for_each(place).with_context(|| self.unwritable())
    }

    /// Builds the new copy beside the old one, and swaps it in.
    async fn commit(
        &mut self,
        changes: Changes<'_>,
        view: &View<'_>,
        mut staging: Staging,
    ) -> Result<()> {
        let Changes { fresh, conflicts, written, removed } = changes;
        let [folder, _, conflicts_folder, _] = self.folders();
        let unwritable = || self.unwritable();
        self.place_by_host(&conflicts, &conflicts_folder, view, &mut staging)?;
        let draft = staging.spare("new");
        fresh.values().try_for_each(|&it| staging.place(it, &draft)).with_context(unwritable)?;
        let mut kept = view.held.clone();
        kept.retain(|path, _| !fresh.contains_key(&**path) && !removed.contains(&**path));
        let linking = move || {
            link_all(&kept, &folder, &staging.spare("new"))?;
            staging.sync()?;
            anyhow::Ok(staging)
        };
        let staging = tokio::task::spawn_blocking(linking).await?.with_context(unwritable)?;
        // A line in a log must not push the last good checkpoint out.
        let keeps_old = !fresh.keys().chain(&removed).all(|path| is_log(path));
        self.swap_in(&draft, &staging.spare("old"), keeps_old).with_context(unwritable)?;
        tokio::task::spawn_blocking(move || drop(staging));
        for (host, entry) in written {
            self.note_writer(view.hosts[host].id, entry.path.clone());
        }
        self.announce(fresh.len(), conflicts.first().map(|(_, entry)| entry.path.clone()));
        Ok(())
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.folders()[0].display())
    }

    fn note_seen(&mut self, hosts: &[RemoteFiles], listed: Vec<Files>, is_running: bool) {
        for (host, mut files) in hosts.iter().zip(listed) {
            // What was passed over is judged again once the ranks have ended.
            files.retain(|_, it| !is_running || !self.suspects.has_passed_over(it));
            self.seen.insert(host.id, files);
        }
    }

    fn announce(&mut self, count: usize, conflict: Option<String>) {
        let [folder, _, apart, _] = self.folders().map(|it| it.display().to_string());
        if count > 0 {
            self.console.say(format!("collected {} in {folder}", counted(count, "file")));
        }
        if let Some(path) = conflict.filter(|_| !self.has_met_conflicts) {
            self.has_met_conflicts = true;
            self.console.warn(format!(
                "{path} differs among the hosts in its size or its time. {folder} has one of each such file, and {apart} the others"
            ));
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

/// Files that have not changed take no more space, where the file system has hard links.
fn link_all(files: &Files, from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in files.values() {
        let old = tree::locate(from, &entry.path)?;
        let new = tree::locate(to, &entry.path)?;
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
