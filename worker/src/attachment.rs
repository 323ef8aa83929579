//! One coordinator's hold on the worker: its processes, and the traffic to and from them.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use coord_proto::RankInput;
use coord_proto::wire::{self, BlockKey, FromWorker, ToWorker, from_rank, from_worker, to_worker};
use tokio::process::Command;
use tokio::sync::{OwnedMutexGuard, mpsc};
use tonic::Streaming;

use crate::RANK_SUBCOMMAND;
use crate::cache::BlockCache;
use crate::process::{Outlet, Process, own_program};
use crate::service::Host;

/// Unbounded, so that this side never waits for a coordinator that is waiting for it. What the
/// ranks say is small, and paced by their steps.
pub type Replies = mpsc::UnboundedSender<tonic::Result<FromWorker>>;

pub struct Attachment {
    host: Arc<Host>,
    /// Holding the cache is what makes the worker busy.
    cache: OwnedMutexGuard<BlockCache>,
    replies: Replies,
    processes: HashMap<u32, Process>,
    /// The processes that wait for each block that was asked of the coordinator.
    awaited_blocks: HashMap<BlockKey, Vec<u32>>,
}

impl Attachment {
    pub fn new(
        host: Arc<Host>,
        cache: OwnedMutexGuard<BlockCache>,
        replies: Replies,
    ) -> Result<Self> {
        let folder = host.state.job();
        // A worker that was killed leaves the last job's files.
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(Self { host, cache, replies, processes: HashMap::new(), awaited_blocks: HashMap::new() })
    }

    /// Serves until the coordinator or the worker leaves. The coordinator's stream ends only once
    /// the processes are gone and the worker is free.
    pub async fn run(mut self, mut requests: Streaming<ToWorker>) {
        let result = self.relay(&mut requests).await;
        let killed: Vec<_> = self.processes.drain().map(|(_, process)| process.kill()).collect();
        for process in killed {
            let _ = process.await;
        }
        let _ = tokio::fs::remove_dir_all(self.host.state.job()).await;
        self.host.set_holder(None);
        drop(self.cache);
        match result {
            Ok(()) => tracing::info!("the job has ended"),
            Err(error) => {
                tracing::warn!("the job was ended: {error:#}");
                let _ = self.replies.send(Err(tonic::Status::aborted(format!("{error:#}"))));
            }
        }
    }

    async fn relay(&mut self, requests: &mut Streaming<ToWorker>) -> Result<()> {
        let (events, mut from_processes) = mpsc::channel(64);
        let mut shutdown = self.host.shutdown.subscribe();
        loop {
            tokio::select! {
                request = requests.message() => {
                    let lost = |status| anyhow!("lost the coordinator: {}", coord_transport::root_cause(&status));
                    let Some(request) = request.map_err(lost)? else { return Ok(()) };
                    self.on_request(request, &events)?;
                }
                Some(event) = from_processes.recv() => self.on_process_event(event),
                _ = shutdown.wait_for(|&stopping| stopping) => bail!("coord-worker was told to stop"),
            }
        }
    }

    fn on_request(&mut self, request: ToWorker, events: &mpsc::Sender<FromWorker>) -> Result<()> {
        match request.message {
            Some(to_worker::Message::Start(start)) => {
                let outlet = Outlet { process: start.process, events: events.clone() };
                let answer = match self
                    .rank_command(&start.gpus)
                    .and_then(|command| Process::spawn(command, outlet))
                {
                    Ok(process) => {
                        let started = from_worker::Message::Started(process.pid);
                        self.processes.insert(start.process, process);
                        started
                    }
                    Err(error) => from_worker::Message::NotStarted(format!("{error:#}")),
                };
                self.reply(start.process, answer);
            }
            Some(to_worker::Message::Deliver(wire::Deliver {
                process,
                message: Some(message),
            })) => {
                self.deliver(process, message);
            }
            Some(to_worker::Message::Block(wire::Block { key: Some(key), records })) => {
                let Some(waiting) = self.awaited_blocks.remove(&key) else { return Ok(()) };
                self.cache.put(key, &records);
                for process in waiting {
                    self.deliver(
                        process,
                        RankInput::Block { key, records: records.clone() }.into(),
                    );
                }
            }
            _ => bail!("the coordinator sent a message that this worker does not understand"),
        }
        Ok(())
    }

    fn on_process_event(&mut self, event: FromWorker) {
        match event.message {
            Some(from_worker::Message::Report(wire::FromRank {
                message: Some(from_rank::Message::BlockWanted(key)),
            })) => {
                self.serve_block(event.process, key);
            }
            Some(message) => self.reply(event.process, message),
            None => {}
        }
    }

    fn serve_block(&mut self, process: u32, key: BlockKey) {
        if let Some(records) = self.cache.get(key) {
            return self.deliver(process, RankInput::Block { key, records }.into());
        }
        let waiting = self.awaited_blocks.entry(key).or_default();
        waiting.push(process);
        if waiting.len() == 1 {
            self.reply(process, from_worker::Message::BlockWanted(key));
        }
    }

    fn rank_command(&self, gpus: &[String]) -> Result<Command> {
        if let Some(foreign) = gpus.iter().find(|uuid| !self.host.offers_gpu(uuid)) {
            bail!("{foreign} is not among the GPUs that this worker offers");
        }
        let mut command = own_program();
        command.arg(RANK_SUBCOMMAND).arg(self.host.state.job());
        command.env("CUDA_VISIBLE_DEVICES", gpus.join(","));
        if !gpus.is_empty() {
            command.envs(coord_cuda::rank_environment(self.host.state.root())?);
        }
        Ok(command)
    }

    fn deliver(&self, process: u32, message: wire::ToRank) {
        if let Some(process) = self.processes.get(&process) {
            process.send(message);
        }
    }

    /// A coordinator that is gone is noticed where its requests are read.
    fn reply(&self, process: u32, message: from_worker::Message) {
        let _ = self.replies.send(Ok(FromWorker { process, message: Some(message) }));
    }
}
