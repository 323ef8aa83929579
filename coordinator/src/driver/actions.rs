//! Carries out the state machine's actions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_job::{SaveReason, StateVersion, incoming_folder};
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{Acknowledge, End};

use super::{Done, Driver};
use crate::cluster::RemoteFiles;
use crate::folder::{address, sync};
use crate::machine::{Action, Event, Membership, Outcome, Unsaved};

impl Driver<'_> {
    pub(super) fn perform(&mut self, action: Action) -> Result<Option<Outcome>> {
        match action {
            Action::Note(membership) => self.note(membership),
            Action::Start(id) => self.fleet.start(id),
            Action::Kill(id) => self.fleet.send(id.host, Message::Kill(id.slot)),
            Action::Send(id, command) => self.fleet.command(id, command),
            Action::SendState { host, generation, checkpoint } => {
                self.send_state(host, generation, checkpoint)
            }
            Action::Begin { step, rewound } => {
                if rewound {
                    self.forget_losses_after(step)?;
                }
                self.journal.begin(self.checkpoints.identity(), step, rewound)?
            }
            Action::Wait(reason) => self.journal.wait(&reason),
            Action::RecordStep(metrics, records) => {
                if metrics.skipped {
                    let records: Vec<_> =
                        records.into_iter().map(|id| self.shards.locate(id)).collect();
                    self.journal.record_skip(metrics.step, &records);
                }
                self.journal.record_step(&metrics);
                self.follow_loss(&metrics);
            }
            Action::RecordEvent(event) => self.journal.record_event(&event),
            Action::RecordEvaluation { step, results } => {
                self.soundness.note_evaluation(&results);
                self.journal.record_evaluation(step, &results)
            }
            Action::Collect { host, version, reason } => self.collect(host, version, reason),
            Action::AcknowledgeCheckpoint(step) => {
                self.saved_step = Some(step);
                let acknowledge = Acknowledge { metrics_step: None, checkpoint_step: Some(step) };
                self.fleet.send_to_all(&Message::Acknowledge(acknowledge));
            }
            Action::Dismiss(host) => self.fleet.send(host, Message::End(End { discard: false })),
            Action::End(outcome) => return Ok(Some(outcome)),
        }
        Ok(None)
    }

    /// On a full disk the job goes on unnoted: a later launch learns the generation from the ranks.
    fn note(&mut self, Membership { generation, oldest_valid, seats }: Membership) {
        self.upload.take().inspect(|upload| upload.abort());
        self.journal.note_generation(generation, self.fleet.statuses(&seats));
        (self.record.generation, self.record.oldest_valid_generation) = (generation, oldest_valid);
        let host = |index: u32| address(&self.fleet.stations[index as usize].host);
        self.record.seats = seats.iter().map(|seat| (host(seat.host), seat.slot)).collect();
        self.seats = seats;
        self.survey();
        let written = self.write_record();
        self.journal.note(written);
    }

    /// A launch's own worker is not recorded, since its ranks do not outlast the launch.
    pub(super) fn write_record(&mut self) -> Result<()> {
        let stations = self.fleet.stations.iter().filter(|it| it.may_have_ranks && !self.is_local);
        self.record.hosts = stations.map(|station| address(&station.host)).collect();
        self.folder.write_cluster_record(&self.record)
    }

    fn send_state(&mut self, host: u32, generation: u64, checkpoint: Option<u64>) {
        let location = self.folder.location();
        let files = match checkpoint {
            Some(step) => {
                self.announce_resume(step);
                coord_checkpoint::files(&self.checkpoints.path(step))
            }
            None => Ok(self.initial_weights.iter().map(|it| location.follow(it)).collect()),
        };
        let (remote, checkpoints) = (self.fleet.files(host), self.checkpoints.clone());
        let needs_check =
            checkpoint.is_some() && (self.verified.take() != checkpoint || files.is_err());
        self.upload = Some(self.tasks.spawn(async move {
            if needs_check
                && let Ok(Ok(newest_whole)) =
                    tokio::task::spawn_blocking(move || checkpoints.newest_whole()).await
                && newest_whole != checkpoint
            {
                return Done::Event(Event::CheckpointLost { newest_whole });
            }
            let result = async { put_all(remote, files?, generation).await }
                .await
                .map_err(|error| format!("{error:#}"));
            Done::Event(Event::StateSent { generation, result })
        }));
    }

    pub(super) fn announce_resume(&mut self, step: u64) {
        if self.announced.replace(step) != Some(step) {
            self.journal.say(&format!("resuming from {}", self.checkpoints.path(step).display()));
        }
    }

    fn collect(&mut self, host: u32, version: StateVersion, reason: SaveReason) {
        self.journal.flush();
        let (checkpoints, remote) = (self.checkpoints.clone(), self.fleet.files(host));
        let name = self.fleet.stations[host as usize].host.to_string();
        self.tasks.spawn(async move {
            let collecting =
                async { checkpoints.collect(remote.context("its host was lost")?, version).await };
            let result = collecting.await.map_err(|error| {
                // What goes wrong on the worker arrives as text.
                let is_folders_fault = error.chain().any(|cause| cause.is::<std::io::Error>());
                let error = match reason == SaveReason::Orphaned && !is_folders_fault {
                    true => format!("passing over the copy on {name}: {error:#}"),
                    false => format!("{error:#}"),
                };
                Unsaved { error, is_folders_fault }
            });
            Done::Event(Event::Collected { version, result })
        });
    }

    /// Syncs the metrics, and lets the workers forget them.
    pub(super) fn acknowledge_metrics(&mut self) {
        self.folder.touch_cluster_record();
        if !self.journal.flush() {
            return;
        }
        let (path, step) = (self.journal.metrics.path(), self.journal.metrics.last_step());
        self.tasks.spawn_blocking(move || {
            let acknowledge = Acknowledge {
                metrics_step: sync(&path).ok().map(|()| step),
                checkpoint_step: None,
            };
            Done::Send(None, Message::Acknowledge(acknowledge))
        });
    }
}

async fn put_all(remote: Option<RemoteFiles>, files: Vec<PathBuf>, generation: u64) -> Result<()> {
    let mut remote = remote.context("its host was lost")?;
    for file in files {
        let sending = remote.put(&file, &incoming_folder(generation)).await;
        sending.with_context(|| format!("it could not be sent {}", file.display()))?;
    }
    Ok(())
}
