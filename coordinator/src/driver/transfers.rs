//! State on its way to the workers, and checkpoints on their way back.

use anyhow::Context;
use coord_cluster::files::{Collection, send_state};
use coord_job::{SaveReason, StateVersion, incoming_folder};

use super::{Done, Driver};
use crate::machine::{Event, Unsaved};

impl Driver<'_> {
    pub(super) fn send_state(
        &mut self,
        host: u32,
        others: &[u32],
        generation: u64,
        checkpoint: Option<u64>,
    ) {
        let location = self.folder.location();
        let files = match checkpoint {
            Some(step) => {
                self.announce_resume(step);
                coord_checkpoint::files(&self.checkpoints.path(step))
            }
            None => Ok(self.initial_weights.iter().map(|it| location.follow(it)).collect()),
        };
        let remote = |host: u32| self.pool.hosts[host as usize].files();
        let first = remote(host);
        let (others, remotes): (Vec<_>, Vec<_>) =
            others.iter().filter_map(|&it| Some((it, remote(it)?))).unzip();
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
            let sending = async {
                let (files, first) = (files?, first.context("its host was lost")?);
                let (folder, scratch) = (incoming_folder(generation), location.scratch());
                let linked = send_state(&files, &folder, &first, &remotes, &scratch).await?;
                let linked = others.into_iter().zip(linked).filter(|it| it.1).map(|it| it.0);
                anyhow::Ok([host].into_iter().chain(linked).collect())
            };
            let result = sending.await.map_err(|error| format!("{error:#}"));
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
        let retention = self.pruner.retention.clone();
        let collecting = async move {
            let hosts = remotes.context("its host was lost")?;
            Collection { hosts, is_in_parts, version, checkpoints, folder }.run().await
        };
        self.tasks.spawn(async move {
            let result = collecting.await;
            retention.note_linked(matches!(result, Ok(true)));
            let result = result.map(drop).map_err(|error| {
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
