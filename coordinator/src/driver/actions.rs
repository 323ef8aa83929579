//! Carries out the state machine's actions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_checkpoint::FILES;
use coord_cluster::files::RemoteFiles;
use coord_folder::Location;
use coord_folder::checkpoints::Checkpoints;
use coord_job::{SaveReason, StateVersion, checkpoint_folder, incoming_folder};
use coord_os::files::sync;
use coord_proto::RankInput;
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{Acknowledge, End};

use super::{Done, Driver};
use crate::machine::{Action, Event, Membership, Outcome, Unsaved};

/// Attempts to collect a checkpoint into a folder that keeps moving.
const MAX_ATTEMPTS: u32 = 5;

impl Driver<'_> {
    pub(super) fn perform(&mut self, action: Action) -> Result<Option<Outcome>> {
        match action {
            Action::Note(membership) => self.note(membership),
            Action::Start(id) => self.start_rank(id),
            Action::Kill(id) => self.send(id.host, Message::Kill(id.slot)),
            Action::Send(id, command) => self.deliver(id, RankInput::Command(command)),
            Action::SendState { host, generation, checkpoint, .. } => {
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
                        records.into_iter().map(|id| self.blocks.locate(id)).collect();
                    self.journal.record_skip(metrics.step, &records);
                }
                self.journal.record_step(&metrics);
                self.follow_loss(&metrics);
            }
            Action::RecordEvent(event) => self.journal.record_event(&event),
            Action::RecordEvaluation { step, results } => {
                self.soundness.note_evaluation(&results);
                self.journal.record_evaluation(step, &results);
                self.mark_best(results.get("loss").map(|&loss| (step, loss)));
            }
            Action::Collect { hosts, version, reason, .. } => {
                self.collect(hosts[0], version, reason)
            }
            Action::AcknowledgeCheckpoint(step) => {
                self.saved_step = Some(step);
                self.mark_best([]);
                let acknowledge = Acknowledge { metrics_step: None, checkpoint_step: Some(step) };
                self.pool.send_to_all(&Message::Acknowledge(acknowledge));
            }
            Action::Dismiss(host) => self.send(host, Message::End(End { discard: false })),
            Action::End(outcome) => return Ok(Some(outcome)),
        }
        Ok(None)
    }

    /// On a full disk the job goes on unnoted: a later launch learns the generation from the ranks.
    fn note(&mut self, Membership { generation, oldest_valid, ranks }: Membership) {
        self.upload.take().inspect(|upload| upload.abort());
        self.journal.status.generation = generation;
        self.journal.status.ranks =
            ranks.iter().zip(0..).map(|(&id, rank)| self.rank_status(id, rank)).collect();
        self.record.generation = generation;
        self.record.oldest_valid_generation = oldest_valid;
        let host = |index: u32| self.pool.hosts[index as usize].host.to_record();
        self.record.ranks = ranks.iter().map(|id| (host(id.host), id.slot)).collect();
        self.ranks = ranks;
        self.refresh_status();
        let written = self.write_record();
        self.journal.note(written);
    }

    /// A launch's own worker is not recorded, since its ranks do not outlast the launch.
    pub(super) fn write_record(&mut self) -> Result<()> {
        let hosts = self.pool.hosts.iter().filter(|it| !it.state.is_vacant && !self.is_local);
        self.record.hosts = hosts.map(|it| it.host.to_record()).collect();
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
        let remote = self.pool.hosts[host as usize].files();
        let checkpoints = self.checkpoints.clone();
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
                .map(|()| vec![host])
                .map_err(|error| format!("{error:#}"));
            Done::Event(Event::StateSent { generation, result })
        }));
    }

    pub(super) fn announce_resume(&mut self, step: u64) {
        if self.announced.replace(step) != Some(step) {
            self.console.say(format!("resuming from {}", self.checkpoints.path(step).display()));
        }
    }

    fn collect(&mut self, host: u32, version: StateVersion, reason: SaveReason) {
        self.journal.flush();
        let entry = &self.pool.hosts[host as usize];
        let name = entry.host.to_string();
        let fetching =
            fetch(entry.files(), version, self.checkpoints.clone(), self.folder.location());
        self.tasks.spawn(async move {
            let result = fetching.await.map_err(|error| {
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
        let path = self.journal.metrics.path();
        let step = self.journal.metrics.last_step();
        self.tasks.spawn_blocking(move || {
            let acknowledge = Acknowledge {
                metrics_step: sync(&path).ok().map(|()| step),
                checkpoint_step: None,
            };
            Done::Send(None, Message::Acknowledge(acknowledge))
        });
    }
}

/// Fetches a checkpoint from a worker, again if the job's folder is moved or deleted meanwhile.
async fn fetch(
    remote: Option<RemoteFiles>,
    version: StateVersion,
    checkpoints: Checkpoints,
    folder: Location,
) -> Result<()> {
    let remote = remote.context("its host was lost")?;
    let mut attempts = 1..MAX_ATTEMPTS;
    loop {
        folder.await_return().await;
        let scratch = folder.scratch();
        let was_there = scratch.is_dir();
        match fetch_once(&remote, version, checkpoints.clone()).await {
            Err(_) if was_there && !scratch.is_dir() && attempts.next().is_some() => {}
            outcome => return outcome,
        }
    }
}

async fn fetch_once(
    remote: &RemoteFiles,
    version: StateVersion,
    checkpoints: Checkpoints,
) -> Result<()> {
    let draft = checkpoints.draft(&checkpoint_folder(version.step))?;
    for file in FILES {
        remote.get_checkpoint_file(&version.folder(), file, &draft.path()).await?;
    }
    tokio::task::spawn_blocking(move || checkpoints.commit(&draft, version.step)).await?
}

async fn put_all(remote: Option<RemoteFiles>, files: Vec<PathBuf>, generation: u64) -> Result<()> {
    let remote = remote.context("its host was lost")?;
    for file in files {
        let sending = remote.put_checkpoint_file(&file, &incoming_folder(generation)).await;
        sending.with_context(|| format!("it could not be sent {}", file.display()))?;
    }
    Ok(())
}
