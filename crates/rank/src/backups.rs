//! The rank's side of the backups, which its worker keeps in memory.

use std::fs::File;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Result, bail};
use coord_job::{StatePart, StateVersion};
use coord_proto::wire::backup_request::Request;
use coord_proto::wire::from_rank::Message;
use coord_proto::wire::{BackupFile, BackupFiles, BackupRequest, BackupWanted, Empty};
use coord_trainer::{Backup, Trainer};

use crate::machine::BACKUP_SPACING;
use crate::reporter::Reporter;

const WORTH_TELLING: Duration = Duration::from_secs(10);

pub struct Backups {
    reporter: Reporter,
    answers: Receiver<BackupFiles>,
    has_warned: bool,
    /// By rank 0.
    made: u32,
}

/// The worker leaves these files as they are until it is dropped.
pub struct Listing {
    pub backups: Vec<Backup>,
    version: StateVersion,
    reporter: Reporter,
}

impl Drop for Listing {
    fn drop(&mut self) {
        let request = Some(Request::Closed(self.version.into()));
        self.reporter.send(Message::Backup(BackupRequest { request }));
    }
}

impl Backups {
    pub fn new(reporter: Reporter, answers: Receiver<BackupFiles>) -> Self {
        Self { reporter, answers, has_warned: false, made: 0 }
    }

    /// All that this host has of a state.
    pub fn of(&self, version: StateVersion) -> Result<Listing> {
        let backups = self.ask(Request::Listing(version.into()))?;
        Ok(Listing { backups, version, reporter: self.reporter.clone() })
    }

    /// Returns whether every rank has written its backup.
    pub fn make(&mut self, trainer: &mut Trainer, part: StatePart) -> Result<bool> {
        // A rank that will be outvoted must leave nothing wrong behind, nor displace a sound backup.
        if !trainer.replicas_agree()? {
            return Ok(false);
        }
        let (version, bytes) = (part.version.into(), trainer.backup_bytes(&part.pieces));
        let wanted = Request::Wanted(BackupWanted { part: Some(part.into()), bytes });
        let file = self.ask(wanted).and_then(|files| {
            let open = |it: &Backup| File::options().write(true).open(&it.path);
            Ok(files.first().map(open).transpose()?)
        });
        let file = file.inspect_err(|error| self.warn(&format!("{error:#}"))).ok().flatten();
        let is_complete = trainer.back_up(file, &mut |result| match result {
            Ok(()) => self.tell(Request::Written(version)),
            Err(error) => self.warn(&error.to_string()),
        })?;
        if is_complete {
            self.tell(Request::Complete(version));
        }
        Ok(is_complete)
    }

    /// The first two backups also fill new memory, so the third shows what later ones take.
    pub fn note_time(&mut self, took: Duration) {
        self.made += 1;
        if self.made == 3 && took * BACKUP_SPACING > WORTH_TELLING {
            let [took, pause] = [took, took * BACKUP_SPACING].map(|it| it.as_secs_f64());
            tracing::info!(
                "a backup takes {took:.1} s, so a failure may cost up to {pause:.0} s of training"
            );
        }
    }

    pub fn discard(&self) {
        self.tell(Request::Unneeded(Empty {}));
    }

    fn warn(&mut self, why: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "the state cannot be backed up in this host's memory, so a failure will go back to the last checkpoint: {why}"
            );
        }
    }

    fn tell(&self, request: Request) {
        self.reporter.send(Message::Backup(BackupRequest { request: Some(request) }));
    }

    fn ask(&self, request: Request) -> Result<Vec<Backup>> {
        self.tell(request);
        let BackupFiles { files, error } = self.answers.recv()?;
        if let Some(error) = error {
            bail!(error);
        }
        let backup = |BackupFile { path, pieces }| Backup {
            path: coord_os::files::name_from(&path).into(),
            pieces: pieces.unwrap_or_default().into(),
        };
        Ok(files.into_iter().map(backup).collect())
    }
}
