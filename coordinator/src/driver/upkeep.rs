//! Keeps the job's folder whole, and the state machine's idea of what is saved in it true.

use anyhow::Result;
use coord_folder::Change;
use coord_job::EventKind;

use super::Driver;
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
}
