//! Looks after the job's folder: that it is whole, that its disk has space for the checkpoints, and
//! that the state machine's idea of what is saved in it is true.

use anyhow::Result;
use coord_folder::Change;
use coord_folder::retention::Cleanup;
use coord_job::{EventKind, Report};

use super::{Done, Driver};
use crate::machine::Event;

impl Driver<'_> {
    pub(super) fn tend_folder(&mut self, is_ending: bool) {
        let tended = self.follow_or_restore(is_ending);
        self.journal.note(tended);
    }

    fn follow_or_restore(&mut self, is_ending: bool) -> Result<()> {
        match self.upkeep.look(self.folder, self.journal.lacks_logs(), is_ending)? {
            None => return Ok(()),
            Some(moved @ Change::Moved(_)) => {
                self.journal.record_now(EventKind::FolderMoved, moved.to_string());
            }
            Some(restored @ Change::Restored(_)) => {
                if self.saved_step.is_none() || self.has_lost_checkpoint() {
                    self.handle(Event::SaveRequested);
                }
                self.journal.record_now(EventKind::FolderRestored, restored.to_string());
                self.journal.restore()?;
            }
        }
        self.write_record()
    }

    /// Tells the state machine if the newest checkpoint is gone, while ranks can still replace it.
    pub(super) fn has_lost_checkpoint(&mut self) -> bool {
        let is_lost = self.saved_step.is_some_and(|step| !self.checkpoints.is_present(step));
        if is_lost {
            let newest_whole = self.checkpoints.newest_present();
            self.handle(Event::CheckpointLost { newest_whole });
            self.verified = None;
        }
        is_lost
    }

    /// Until a checkpoint has shown otherwise, a lone worker in the job's folder is taken to link its files.
    pub(super) fn plan_space(&mut self) {
        self.pruner.retention.note_linked(self.is_local && self.pool.hosts.len() == 1);
        self.free_space_now();
        if let Some(forecast) = self.pruner.forecast(self.job, self.saved_step) {
            self.console.say(forecast);
        }
    }

    pub(super) fn free_space_now(&mut self) {
        let cleanup = self.pruner.free_space(self.saved_step, false);
        self.tell_of(cleanup);
    }

    /// Holds back the event of a checkpoint, saved or failed, until space has been freed. So the machine
    /// never gives one up that there could be space for. Other events are handed back.
    pub(super) fn free_space_before(&mut self, event: Event) -> Option<Event> {
        let (saved, own_error) = match &event {
            Event::Collected { version, result: Ok(()) } => (Some(version.step), None),
            Event::Collected { result: Err(unsaved), .. } if unsaved.is_folders_fault => {
                (None, Some(&unsaved.error))
            }
            Event::Report { report: Report::Saved { error: Some(error), .. }, .. } => {
                (None, Some(error).filter(|_| self.is_local))
            }
            _ => return Some(event),
        };
        let is_over_quota =
            own_error.is_some_and(|it| it.to_lowercase().contains("quota exceeded"));
        let pruner = self.pruner.clone();
        let newest = saved.or(self.saved_step);
        self.tasks.spawn_blocking(move || {
            saved.into_iter().for_each(|step| pruner.prune(Some(step)));
            Done::Cleanup(pruner.free_space(newest, is_over_quota), event)
        });
        None
    }

    pub(super) fn on_cleanup(&mut self, cleanup: Cleanup, event: Event) {
        if let Event::Collected { version, result: Ok(()) } = event {
            self.unproven_checkpoint = Some(version.step);
        }
        self.machine.handle(event, self.clock.now());
        if cleanup.thinned.is_some() {
            self.machine.handle(Event::SpaceFreed, self.clock.now());
        }
        self.tell_of(cleanup);
    }

    /// A lack of space is told once, until it has passed.
    fn tell_of(&mut self, Cleanup { thinned, lack }: Cleanup) {
        let was_short = std::mem::replace(&mut self.is_short_of_space, lack.is_some());
        if let Some(reason) = thinned {
            self.journal.record_now(EventKind::Thinned, reason);
        }
        if let Some(reason) = lack.filter(|_| !was_short) {
            self.journal.record_now(EventKind::LowDisk, reason);
        }
    }
}
