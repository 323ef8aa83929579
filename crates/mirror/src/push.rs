//! From the folder to the bucket. A checkpoint's manifest goes last, after the logs of its steps,
//! and is the first thing to be withdrawn, so whatever counts as whole in the bucket is. Nothing
//! depends on being allowed to delete.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use coord_checkpoint::MANIFEST_FILE;
use coord_folder::checkpoints::{FINAL_FOLDER, remove_unseen, steps_in};
use coord_folder::text_log::LOGS_FOLDER;
use coord_folder::{Retention, STATUS_FILE};
use coord_job::checkpoint_folder;

use crate::contents::{Contents, LOGS, SETTINGS, is_of_job, manifest_of};
use crate::folders::{FolderUpload, files_in};
use crate::{Owner, Place, leftovers};

/// Between uploads of the logs, if no checkpoint takes them along sooner.
const LOGS_INTERVAL: Duration = Duration::from_secs(600);
/// Uploaded checkpoints that stay in the folder: one to go back to, and one in case it is damaged.
const KEPT_IN_FOLDER: usize = 2;

pub struct Pusher {
    pub place: Place,
    owner: Owner,
    retention: Retention,
    has_sent_checkpoint: bool,
    /// What the settings and the checkpoints' manifests held when they were sent.
    sent_contents: HashMap<String, Vec<u8>>,
    /// Of the files that the bucket is known to have as they are.
    sent_versions: HashMap<String, FileVersion>,
    logs_sent_at: Instant,
    /// Checkpoints in the bucket that the launch passed over. They stay, and do not count.
    damaged: BTreeSet<u64>,
}

/// Tells whether a file has been written to or replaced, without reading it.
#[derive(PartialEq)]
struct FileVersion {
    bytes: u64,
    modified: SystemTime,
    identity: Option<(u64, u64)>,
}

impl Pusher {
    /// Takes the bucket over.
    pub fn new(place: Place, owner: Owner, retention: Retention) -> Result<Self> {
        owner.claim(&place)?;
        place.bucket.abort_uploads(&place.url, is_of_job);
        let contents = Contents::list(&place)?;
        let mut whole = contents.whole_steps();
        retention.note_uploaded(whole.clone());
        let own = steps_in(&place.folder)?;
        whole.retain(|step| Some(step) > own.last());
        let mut sent_contents = HashMap::new();
        for name in own.into_iter().map(manifest_of) {
            if let Some(object) = contents.get(&name) {
                sent_contents.extend(place.bucket.get(&object.url)?.map(|stored| (name, stored)));
            }
        }
        let mut pusher = Self {
            place,
            owner,
            retention,
            has_sent_checkpoint: false,
            sent_contents,
            sent_versions: HashMap::new(),
            logs_sent_at: Instant::now(),
            damaged: whole.into_iter().collect(),
        };
        pusher.note_uploaded();
        Ok(pusher)
    }

    /// Sends one checkpoint at most, the newest, so that a backlog never delays the next.
    pub fn push_changes(&mut self) -> Result<()> {
        let settings: Vec<_> =
            SETTINGS.into_iter().filter_map(|it| self.changed(it.into())).collect();
        let checkpoint = self.unsent_checkpoint()?;
        let are_logs_due = checkpoint.is_some() || self.logs_sent_at.elapsed() > LOGS_INTERVAL;
        if settings.is_empty() && !are_logs_due {
            return Ok(());
        }
        self.owner.check(&self.place)?;
        for (name, contents) in settings {
            self.place.bucket.put(&self.place.url.join(&name)?, contents.clone())?;
            self.sent_contents.insert(name, contents);
        }
        if are_logs_due {
            self.push_logs()?;
        }
        checkpoint.map_or(Ok(()), |(step, manifest)| self.push_checkpoint(step, manifest))
    }

    pub fn push_the_rest(&mut self) -> Result<()> {
        self.push_changes()?;
        while self.unsent_checkpoint()?.is_some() {
            self.push_changes()?;
        }
        self.owner.check(&self.place)?;
        self.push_logs()?;
        // The last checkpoint may have been judged sound only after it was sent.
        if self.has_sent_checkpoint {
            self.prune()?;
        }
        if self.place.folder.join(FINAL_FOLDER).exists() {
            FolderUpload::new(&self.place, &self.owner, FINAL_FOLDER)?.send_export()?;
        }
        // Only now, since it takes the folder's lock to tell a running job from a dead one.
        if self.place.folder.join(STATUS_FILE).exists() {
            self.push_file(STATUS_FILE)?;
        }
        // An outage may have kept a failed upload from being aborted.
        self.place.bucket.abort_uploads(&self.place.url, is_of_job);
        self.owner.release(&self.place)
    }

    fn version(&self, name: &str) -> Option<FileVersion> {
        let path = self.place.folder.join(name);
        let file = path.metadata().ok()?;
        let identity = coord_os::files::identity(&path, &file).ok();
        Some(FileVersion { bytes: file.len(), modified: file.modified().ok()?, identity })
    }

    /// The name and contents of a small file, if the bucket lacks them.
    fn changed(&mut self, name: String) -> Option<(String, Vec<u8>)> {
        let version = self.version(&name)?;
        if self.sent_versions.get(&name) != Some(&version) {
            self.sent_versions.remove(&name);
            let contents = fs::read(self.place.folder.join(&name)).ok()?;
            if self.sent_contents.get(&name) != Some(&contents) {
                return Some((name, contents));
            }
            self.sent_versions.insert(name, version);
        }
        None
    }

    /// With its manifest.
    fn unsent_checkpoint(&mut self) -> Result<Option<(u64, Vec<u8>)>> {
        let mut steps = steps_in(&self.place.folder)?.into_iter().rev();
        Ok(steps.find_map(|step| Some((step, self.changed(manifest_of(step))?.1))))
    }

    fn push_logs(&mut self) -> Result<()> {
        let outputs = files_in(&self.place.folder.join(LOGS_FOLDER)).unwrap_or_default();
        let outputs = outputs.into_iter().map(|name| format!("{LOGS_FOLDER}/{name}"));
        for name in LOGS.into_iter().map(String::from).chain(outputs) {
            let Some(version) = self.version(&name) else { continue };
            if self.sent_versions.get(&name) != Some(&version) {
                self.push_file(&name)?;
                self.sent_versions.insert(name, version);
            }
        }
        self.logs_sent_at = Instant::now();
        Ok(())
    }

    fn push_checkpoint(&mut self, step: u64, manifest: Vec<u8>) -> Result<()> {
        let name = checkpoint_folder(step);
        match FolderUpload::new(&self.place, &self.owner, &name)?.send_checkpoint() {
            // Newer ones have pushed it out of the folder meanwhile.
            Err(_) if !self.place.folder.join(&name).exists() => return Ok(()),
            other => other?,
        }
        self.sent_contents.insert(manifest_of(step), manifest);
        tracing::info!("uploaded {}/{name}", self.place.url);
        self.damaged.remove(&step);
        self.note_uploaded();
        self.has_sent_checkpoint = true;
        self.prune()
    }

    fn note_uploaded(&mut self) {
        let mut steps = steps_in(&self.place.folder).unwrap_or_default();
        steps.retain(|&step| {
            let manifest = manifest_of(step);
            self.sent_contents.contains_key(&manifest) && self.changed(manifest).is_none()
        });
        leftovers::note_uploaded(&self.place.folder, &steps);
    }

    fn push_file(&self, name: &str) -> Result<()> {
        self.place.bucket.upload(&self.place.folder.join(name), &self.place.url.join(name)?)
    }

    /// Removes what the newest checkpoint that was sent makes spare, in the bucket and the folder.
    fn prune(&mut self) -> Result<()> {
        let own = steps_in(&self.place.folder)?;
        let is_sent = |step: &&u64| self.sent_contents.contains_key(&manifest_of(**step));
        let Some(&newest) = own.iter().rfind(is_sent) else { return Ok(()) };
        for &step in own.iter().rev().skip(KEPT_IN_FOLDER) {
            if self.changed(manifest_of(step)).is_none() {
                remove_unseen(&self.place.folder, step);
                self.sent_contents.remove(&manifest_of(step));
                self.sent_versions.remove(&manifest_of(step));
            }
        }
        let contents = Contents::list(&self.place)?;
        for step in self.spare_in_bucket(&contents, newest) {
            let mut files: Vec<_> = contents.in_folder(&checkpoint_folder(step)).collect();
            files.sort_by_key(|(name, _)| *name != MANIFEST_FILE);
            for (_, object) in files {
                if !self.place.bucket.try_delete(&object.url)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The checkpoints, whole or not, that the bucket can do without now that it has `newest`.
    fn spare_in_bucket(&self, contents: &Contents, newest: u64) -> Vec<u64> {
        let mut kept = contents.whole_steps();
        kept.retain(|step| *step <= newest && !self.damaged.contains(step));
        let beyond_max = self.retention.beyond_max(&kept);
        kept.retain(|step| !beyond_max.contains(step));
        self.retention.note_uploaded(kept.clone());
        kept.extend(&self.damaged);
        contents.steps().range(..newest).filter(|step| !kept.contains(step)).copied().collect()
    }
}
