//! The rank processes, as seen through their workers, and the blocks that they ask for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coord_job::{Assignment, BlockId, Command, Job, Report};
use coord_proto::RankInput;
use coord_proto::wire::{self, BlockKey, FromWorker, ToWorker, from_worker, to_worker};
use coord_records::Dataset;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::journal::Journal;
use crate::Cluster;
use crate::cluster::RemoteFiles;
use crate::folder::status::RankStatus;
use crate::hosts::Host;
use crate::machine::Event;
use crate::placement::Member;

/// How long workers get to end their ranks, before the coordinator leaves them to it.
const RELEASE_DEADLINE: Duration = Duration::from_secs(10);

pub enum News {
    Message { host: usize, message: FromWorker },
    HostLost { host: usize, reason: String },
    BlockRead { host: usize, key: BlockKey, records: Result<Vec<u8>> },
}

struct Link {
    host: Host,
    files: RemoteFiles,
    requests: mpsc::UnboundedSender<ToWorker>,
}

impl Link {
    /// A worker that is gone is noticed where its replies are read.
    fn send(&self, message: to_worker::Message) {
        let _ = self.requests.send(ToWorker { message: Some(message) });
    }
}

pub struct Ranks {
    links: Vec<Link>,
    members: Vec<Member>,
    dataset: Arc<Dataset>,
    shard_by_fingerprint: HashMap<u64, u32>,
    reporter: mpsc::UnboundedSender<News>,
    news: mpsc::UnboundedReceiver<News>,
}

impl Ranks {
    pub fn start(cluster: Cluster, job: &Job, dataset: Arc<Dataset>) -> Result<Self> {
        let (reporter, news) = mpsc::unbounded_channel();
        let task = &job.recipe.model.task;
        let mut links = Vec::new();
        for (index, worker) in cluster.workers.into_iter().enumerate() {
            ensure!(
                worker.tasks.contains(task),
                "{}: the worker does not know the task {task}. Run the same build there",
                worker.host
            );
            tokio::spawn(listen(index, worker.replies, reporter.clone()));
            links.push(Link { host: worker.host, files: worker.files, requests: worker.requests });
        }
        let shard_by_fingerprint =
            job.recipe.data.shards.iter().map(|shard| shard.fingerprint).zip(0..).collect();
        let ranks =
            Self { links, members: cluster.members, dataset, shard_by_fingerprint, reporter, news };
        let secret = [(); 2].map(|()| uuid::Uuid::new_v4().into_bytes()).concat();
        for (index, member) in ranks.members.iter().enumerate() {
            let gpus = member.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
            ranks
                .link(index)
                .send(to_worker::Message::Start(wire::Start { process: index as u32, gpus }));
            let &Member { local_rank, threads, address, .. } = member;
            let assignment = Assignment {
                job: job.clone(),
                device: member.device(),
                local_rank,
                threads,
                address,
                secret: secret.clone(),
            };
            ranks.deliver(index, RankInput::Assignment(assignment.into()));
        }
        Ok(ranks)
    }

    fn link(&self, member: usize) -> &Link {
        &self.links[self.members[member].host]
    }

    pub fn name(&self, member: usize) -> String {
        format!("rank {member} on {}", self.link(member).host)
    }

    pub fn names(&self) -> Vec<String> {
        (0..self.members.len()).map(|member| self.name(member)).collect()
    }

    pub fn statuses(&self) -> Vec<RankStatus> {
        let status = |(member, rank): (&Member, u32)| RankStatus {
            rank,
            host: self.links[member.host].host.to_string(),
            pid: None,
            device: member.gpu().map_or("cpu".into(), |gpu| gpu.uuid.clone()),
        };
        self.members.iter().zip(0..).map(status).collect()
    }

    pub fn files(&self, member: usize) -> RemoteFiles {
        self.link(member).files.clone()
    }

    pub fn command(&self, member: usize, command: Command) {
        self.deliver(member, RankInput::Command(command));
    }

    fn deliver(&self, member: usize, input: RankInput) {
        let deliver = wire::Deliver { process: member as u32, message: Some(input.into()) };
        self.link(member).send(to_worker::Message::Deliver(deliver));
    }

    pub async fn next_news(&mut self) -> News {
        self.news.recv().await.expect("`self.reporter` keeps the channel open")
    }

    /// Deals with what the state machine need not know, and returns the rest.
    pub fn interpret(&self, news: News, journal: &mut Journal<'_>) -> Vec<Event> {
        match news {
            News::Message { host, message } => self
                .on_message(host, message, journal)
                .unwrap_or_else(|error| {
                    Some(Event::Fault(format!("{}: {error:#}", self.links[host].host)))
                })
                .into_iter()
                .collect(),
            News::HostLost { host, reason } => {
                let on_host =
                    (0..self.members.len()).filter(|&member| self.members[member].host == host);
                on_host.map(|member| Event::Lost { member, reason: reason.clone() }).collect()
            }
            News::BlockRead { host, key, records: Ok(records) } => {
                self.links[host]
                    .send(to_worker::Message::Block(wire::Block { key: Some(key), records }));
                vec![]
            }
            News::BlockRead { records: Err(error), .. } => vec![Event::Fault(format!("{error:#}"))],
        }
    }

    fn on_message(
        &self,
        host: usize,
        message: FromWorker,
        journal: &mut Journal<'_>,
    ) -> Result<Option<Event>> {
        let member = message.process as usize;
        ensure!(
            self.members.get(member).is_some_and(|own| own.host == host),
            "the worker spoke for a rank that is not its own"
        );
        match message.message.context("the worker sent a message of an unknown kind")? {
            from_worker::Message::Started(pid) => journal.note_pid(member, pid),
            from_worker::Message::Output(line) => journal.say(&format!("[rank {member}] {line}")),
            from_worker::Message::BlockWanted(key) => self.read_block(host, key)?,
            from_worker::Message::Report(report) => {
                return Ok(Some(match report.try_into()? {
                    Report::BadRecord { record, reason } => Event::Fault(format!(
                        "{}: {reason}. Make that shard again",
                        self.dataset.locate(record)?
                    )),
                    report => Event::Report { member, report },
                }));
            }
            from_worker::Message::NotStarted(message) => {
                return Ok(Some(Event::Report {
                    member,
                    report: Report::Failed { message, refused: true },
                }));
            }
            from_worker::Message::Exited(status) => {
                return Ok(Some(Event::Lost {
                    member,
                    reason: format!("its process ended with {status}"),
                }));
            }
        }
        Ok(None)
    }

    fn read_block(&self, host: usize, key: BlockKey) -> Result<()> {
        let shard = self.shard_by_fingerprint.get(&key.fingerprint);
        let id = BlockId {
            shard: *shard.ok_or_else(|| anyhow!("the worker asked for a shard of another job"))?,
            block: key.block,
        };
        let (dataset, reporter) = (self.dataset.clone(), self.reporter.clone());
        tokio::task::spawn_blocking(move || {
            reporter.send(News::BlockRead { host, key, records: dataset.read_block(id) })
        });
        Ok(())
    }

    /// Lets the workers go, and waits until they have ended their ranks and are free again.
    pub async fn release(self) {
        let Self { links, reporter, mut news, .. } = self;
        drop((links, reporter));
        let _ =
            tokio::time::timeout(RELEASE_DEADLINE, async { while news.recv().await.is_some() {} })
                .await;
    }
}

async fn listen(
    host: usize,
    mut replies: Streaming<FromWorker>,
    reporter: mpsc::UnboundedSender<News>,
) {
    let cause = loop {
        match replies.message().await {
            Ok(Some(message)) => drop(reporter.send(News::Message { host, message })),
            Ok(None) => break "it hung up".into(),
            Err(status) => break coord_transport::root_cause(&status),
        }
    };
    let _ = reporter.send(News::HostLost { host, reason: format!("its worker is gone ({cause})") });
}
