//! Applies the rules to the job's folder.

use std::sync::{Arc, Mutex};

use coord_job::{Job, checkpoint_folder};
use indicatif::DecimalBytes;

use super::Retention;
use super::rules::{self, Disk, Sizes};
use crate::checkpoints::{Checkpoints, remove_named, remove_unseen};
use crate::status::Best;

#[derive(Clone)]
pub struct Pruner {
    pub retention: Retention,
    checkpoints: Checkpoints,
    sizes: Sizes,
    last_step: u64,
    /// Two that made space at once would remove twice as much.
    turn: Arc<Mutex<()>>,
}

/// What came of freeing disk space.
#[derive(Default)]
pub struct Cleanup {
    /// Says what was removed, if anything was.
    pub thinned: Option<String>,
    /// Says what is lacking still.
    pub lack: Option<String>,
}

impl Pruner {
    pub fn new(retention: Retention, checkpoints: Checkpoints, sizes: Sizes, job: &Job) -> Self {
        Self { retention, checkpoints, sizes, last_step: job.steps, turn: Arc::default() }
    }

    /// Applies `--keep_checkpoint_max`. `newest` is the step of the newest whole checkpoint.
    pub fn prune(&self, newest: Option<u64>) {
        let _turn = self.turn.lock().unwrap();
        for step in self.retention.beyond_max(&self.checkpoints.whole_steps(newest)) {
            remove_unseen(&self.checkpoints.folder(), step);
        }
    }

    /// Thins out the checkpoints until the rest of the job has space. A quota does not show in the
    /// disk's free space, so only a write that failed tells of one.
    pub fn free_space(&self, newest: Option<u64>, is_over_quota: bool) -> Cleanup {
        let _turn = self.turn.lock().unwrap();
        let disk = if is_over_quota { Some(Disk { free: 0, total: 0 }) } else { self.disk() };
        let mut steps = self.checkpoints.whole_steps(newest);
        let Some((disk, spared)) = disk.zip(self.retention.spared(&steps)) else {
            return Cleanup::default();
        };
        let is_trained = newest == Some(self.last_step);
        let needed = if is_trained { self.sizes.model } else { self.space_to_go_on() };
        let folder = self.checkpoints.folder();
        // A link to a checkpoint on another disk takes no space on this one.
        let takes_space = |name: &String| !folder.join(name).is_symlink();
        let mut damaged = self.checkpoints.own_passed_over();
        steps.retain(|&step| takes_space(&checkpoint_folder(step)));
        damaged.retain(takes_space);
        let excess =
            rules::excess(disk, needed, self.sizes.checkpoint, steps.len() + damaged.len());

        let mut removed: Vec<_> = damaged.into_iter().take(excess).collect();
        let thinned = rules::thin(&steps, excess - removed.len(), &spared);
        removed.extend(thinned.into_iter().map(checkpoint_folder));
        removed.retain(|name| remove_named(&folder, name));

        let folder = folder.display();
        let free = DecimalBytes(disk.free);
        let unsent = self.retention.url.as_ref().map_or(String::new(), |url| {
            format!(". Any that were not yet uploaded will be missing from {url}")
        });
        let left = disk.free + removed.len() as u64 * self.sizes.checkpoint;
        Cleanup {
            thinned: (!removed.is_empty()).then(|| {
                format!("{folder} had {free} free, so these were removed: {}{unsent}", removed.join(", "))
            }),
            lack: (left < needed).then(|| {
                format!(
                    "{folder} has {} free, and the job may need {} to save its work. It has no checkpoint to spare, so make room on that disk",
                    DecimalBytes(left),
                    DecimalBytes(needed)
                )
            }),
        }
    }

    /// What the job's checkpoints will take, and what the disk has. `None` if it will write none.
    pub fn forecast(&self, job: &Job, newest: Option<u64>) -> Option<String> {
        let ahead = rules::count_ahead(newest.unwrap_or(0), job.steps, job.checkpoint_interval);
        let keep_max = self.retention.keep_max.map_or(u64::MAX, |count| count as u64);
        let count = Some(ahead.min(keep_max)).filter(|&it| it > 0)?;
        let each = self.sizes.checkpoint;
        let which = if count < ahead { "that are kept" } else { "to come" };
        let place = self.retention.url.as_ref().map_or(String::new(), |url| format!(" in {url}"));
        let mut line = format!(
            "a checkpoint takes {}, so the {count} {which} will take {}{place}",
            DecimalBytes(each),
            DecimalBytes(each.saturating_mul(count))
        );
        if let Some(disk) = self.disk() {
            let folder = self.checkpoints.folder();
            line += &format!("; {} has {} free", folder.display(), DecimalBytes(disk.free));
            let stored = self.checkpoints.whole_steps(newest).len() as u64;
            let at_the_end = (stored + ahead).min(keep_max);
            let growth = each.saturating_mul(at_the_end.saturating_sub(stored));
            let disk = Disk { free: disk.free.saturating_sub(growth), ..disk };
            let is_short =
                !rules::has_space(disk, self.space_to_go_on(), each.saturating_mul(at_the_end));
            if is_short && self.retention.url.is_none() {
                line += ", so old ones will be thinned out";
            }
        }
        Some(line)
    }

    /// The user's name for the newest checkpoint that is known to be sound.
    pub fn last_sound(&self, newest: Option<u64>) -> Option<String> {
        let last = self.retention.sound()?.last;
        let local = self.checkpoints.whole_steps(newest);
        let uploaded = rules::newest_up_to(&self.retention.known.lock().unwrap().uploaded, last);
        Some(self.name_of(rules::newest_up_to(&local, last).max(uploaded)?))
    }

    /// Of the checkpoints in the folder or in its bucket.
    pub fn best(&self, newest: Option<u64>) -> Option<Best> {
        let uploaded = self.retention.known.lock().unwrap().uploaded.clone();
        self.retention.best_of(&[uploaded, self.checkpoints.whole_steps(newest)].concat())
    }

    /// The user's name for a checkpoint.
    pub fn name_of(&self, step: u64) -> String {
        match &self.retention.url {
            Some(url) => format!("{url}/{}", checkpoint_folder(step)),
            None => self.checkpoints.path(step).display().to_string(),
        }
    }

    fn space_to_go_on(&self) -> u64 {
        self.sizes.space_to_go_on(self.retention.known.lock().unwrap().is_linked)
    }

    /// `None` for a file system that does not tell.
    fn disk(&self) -> Option<Disk> {
        let (free, total) = coord_os::files::space(&self.checkpoints.folder()).ok()?;
        (total > 0).then_some(Disk { free, total })
    }
}
