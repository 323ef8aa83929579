//! Keeps room on the disk for the job's checkpoints.

use coord_job::{EventKind, Job, Report};

use super::{Done, Driver};
use crate::machine::Event;
use crate::retention::Room;

impl Driver<'_> {
    /// A worker on the same disk needs room even to receive the checkpoint that the job resumes from.
    pub(super) fn plan_room(&mut self, job: &Job) {
        self.make_room_now();
        if let Some(forecast) = self.pruner.forecast(job, self.saved_step) {
            self.journal.say(&forecast);
        }
    }

    pub(super) fn make_room_now(&mut self) {
        let room = self.pruner.make_room(self.saved_step, false);
        self.tell_of(room);
    }

    /// Holds back the news of a checkpoint, saved or failed, until room has been made. So the machine
    /// never gives one up that there could be room for. Other events are handed back.
    pub(super) fn make_room_before(&mut self, event: Event) -> Option<Event> {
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
        let (pruner, newest) = (self.pruner.clone(), saved.or(self.saved_step));
        self.tasks.spawn_blocking(move || {
            saved.into_iter().for_each(|step| pruner.prune(Some(step)));
            Done::Room(pruner.make_room(newest, is_over_quota), event)
        });
        None
    }

    pub(super) fn on_room(&mut self, room: Room, event: Event) {
        if let Event::Collected { version, result: Ok(()) } = event {
            self.unproven_checkpoint = Some(version.step);
        }
        self.machine.handle(event, self.clock.now());
        if room.thinned.is_some() {
            self.machine.handle(Event::RoomMade, self.clock.now());
        }
        self.tell_of(room);
    }

    /// A lack of room is told once, until it has passed.
    fn tell_of(&mut self, Room { thinned, lack }: Room) {
        let was_short = std::mem::replace(&mut self.is_short_of_room, lack.is_some());
        if let Some(reason) = thinned {
            self.journal.record_now(EventKind::Thinned, reason);
        }
        if let Some(reason) = lack.filter(|_| !was_short) {
            self.journal.record_now(EventKind::LowDisk, reason);
        }
    }
}
