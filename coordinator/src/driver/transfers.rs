//! State on its way to the workers, and checkpoints on their way back.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_cluster::files::{Collection, RemoteFiles};
use coord_job::{SaveReason, StateVersion, incoming_folder};

use super::{Done, Driver};
use crate::machine::{Event, Unsaved};

impl Driver<'_> {
    pub(super) fn send_state(&mut self, host: u32, generation: u64, checkpoint: Option<u64>) {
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

    pub(super) fn collect(
        &mut self,
        hosts: &[u32],
        is_in_parts: bool,
        version: StateVersion,
        reason: SaveReason,
    ) {
        self.journal.flush();
        let entries = hosts.iter().map(|&host| &self.pool.hosts[host as usize]);
        let names = entries.clone().map(|it| it.host.to_string()).collect::<Vec<_>>().join(", ");
        let remotes: Option<Vec<_>> = entries.map(|it| it.files()).collect();
        let (checkpoints, folder) = (self.checkpoints.clone(), self.folder.location());
        let collecting = async move {
            let hosts = remotes.context("its host was lost")?;
            Collection { hosts, is_in_parts, version, checkpoints, folder }.run().await
        };
        self.tasks.spawn(async move {
            let result = collecting.await.map_err(|error| {
                // What goes wrong on the worker arrives as text.
                let is_folders_fault = error.chain().any(|cause| cause.is::<std::io::Error>());
                let error = match reason == SaveReason::Orphaned && !is_folders_fault {
                    true => format!("passing over the copy on {names}: {error:#}"),
                    false => format!("{error:#}"),
                };
                Unsaved { error, is_folders_fault }
            });
            Done::Event(Event::Collected { version, result })
        });
    }
}

async fn put_all(remote: Option<RemoteFiles>, files: Vec<PathBuf>, generation: u64) -> Result<()> {
    let remote = remote.context("its host was lost")?;
    for file in files {
        let sending = remote.put_checkpoint_file(&file, &incoming_folder(generation)).await;
        sending.with_context(|| format!("it could not be sent {}", file.display()))?;
    }
    Ok(())
}
