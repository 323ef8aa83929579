//! The job's hosts as they come and go, and what is sent to them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_job::{Command, Inventory, Job, RankSpec, Supervision};
use coord_proto::RankInput;
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{self, FromWorker};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tonic::Streaming;
use xxhash_rust::xxh3::xxh3_64;

use crate::cluster::RemoteFiles;
use crate::cluster::dial::{Dialer, Held, Link};
use crate::cluster::keeper::{Keeper, News};
use crate::folder::status::RankStatus;
use crate::hosts::Host;
use crate::machine::MemberId;
use crate::placement::{self, Member, Wishes};

/// How long workers get to end their ranks, before the coordinator leaves them to it.
const RELEASE_DEADLINE: Duration = Duration::from_secs(10);

/// One host. Its place in the fleet is its number for as long as the launch lasts.
pub struct Station {
    pub host: Host,
    /// False once it has been taken out of the hosts file.
    pub is_listed: bool,
    /// A former host, which is dialled only to hand over what it holds.
    pub is_visited: bool,
    pub link: Option<Link>,
    pub members: Vec<Member>,
    pub pids: BTreeMap<u32, u32>,
    /// Whether it may have a process of the job.
    pub may_have_ranks: bool,
    /// The last thing said against it, so that it is said once.
    pub complaint: Option<String>,
    /// As last described.
    inventory: Option<Inventory>,
    keeper: Option<JoinHandle<()>>,
}

pub struct Fleet<'a> {
    pub stations: Vec<Station>,
    job: &'a Job,
    supervision: Supervision,
    wishes: Wishes,
    dialer: Arc<Dialer>,
    environment: HashMap<String, String>,
    /// A hash of what every process of the job is started with.
    settings: u64,
    reporter: mpsc::UnboundedSender<(usize, News)>,
    pub news: mpsc::UnboundedReceiver<(usize, News)>,
}

impl<'a> Fleet<'a> {
    pub fn new(job: &'a Job, supervision: Supervision, wishes: Wishes, dialer: Dialer) -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let environment: BTreeMap<_, _> =
            variables.filter(|(name, _)| crate::is_shared_nccl_variable(name)).collect();
        let settings = format!("{job:?} {supervision:?} {:?} {environment:?}", wishes.threads);
        let (reporter, news) = mpsc::unbounded_channel();
        Self {
            stations: vec![],
            job,
            supervision,
            wishes,
            dialer: dialer.into(),
            environment: environment.into_iter().collect(),
            settings: xxh3_64(settings.as_bytes()),
            reporter,
            news,
        }
    }

    /// `held` comes with the host's members, for a worker that the launch has already checked.
    pub fn add(&mut self, host: Host, held: Option<(Held, Vec<Member>)>) -> Result<()> {
        let index = self.stations.len();
        self.stations.push(Station {
            host,
            is_listed: true,
            is_visited: false,
            link: None,
            members: vec![],
            pids: BTreeMap::new(),
            may_have_ranks: true,
            complaint: None,
            inventory: None,
            keeper: None,
        });
        let mut first = None;
        if let Some(((link, replies), members)) = held {
            self.adopt(index, link, members)?;
            first = Some(replies);
        }
        self.keep(index, first);
        Ok(())
    }

    pub fn visit(&mut self, host: Host) {
        self.add(host, None).expect("only a worker that is held can be unfit");
        self.dialer.checks.set_takes_ranks(self.stations.len() - 1, false);
        let station = self.stations.last_mut().expect("it was just added");
        (station.is_listed, station.is_visited) = (false, true);
    }

    fn keep(&mut self, index: usize, first: Option<Streaming<FromWorker>>) {
        let station = &mut self.stations[index];
        self.dialer.checks.set_takes_ranks(index, true);
        let keeper = Keeper {
            index,
            host: station.host.clone(),
            dialer: self.dialer.clone(),
            silence_deadline: self.supervision.heartbeat_timeout,
            news: self.reporter.clone(),
        };
        station.keeper = Some(tokio::spawn(keeper.keep(first)));
    }

    pub fn relist(&mut self, index: usize, host: Host) {
        let station = &mut self.stations[index];
        (station.host, station.is_listed, station.is_visited) = (host, true, false);
        self.dialer.checks.set_takes_ranks(index, true);
        if station.keeper.is_none() {
            self.keep(index, None);
        }
    }

    pub fn stop_dialling(&mut self, index: usize) {
        self.stations[index].keeper.take().inspect(|keeper| keeper.abort());
    }

    /// Takes on a worker that has come since the launch, if it suits the others.
    pub fn admit(&mut self, index: usize, link: Link) -> Result<()> {
        if self.stations[index].is_visited {
            return self.adopt(index, link, vec![]);
        }
        let others =
            self.stations.iter().enumerate().filter(|&(other, it)| other != index && it.is_listed);
        let mut offers: Vec<_> =
            others.filter_map(|(_, it)| Some((&it.host, it.inventory.as_ref()?))).collect();
        offers.push((&self.stations[index].host, &link.inventory));
        let mut members = placement::place(&offers, self.wishes)?;
        members.retain(|member| member.host == offers.len() - 1);
        self.adopt(index, link, members)
    }

    fn adopt(&mut self, index: usize, link: Link, members: Vec<Member>) -> Result<()> {
        let (station, task) = (&mut self.stations[index], &self.job.recipe.model.task);
        ensure!(
            link.inventory.tasks.contains(task),
            "{}: the worker does not know the task {task}. Run the same build there",
            station.host
        );
        let devices: Vec<_> =
            members.iter().map(|member| member.gpu().map(|gpu| &gpu.uuid)).collect();
        link.send(Message::Adopt(wire::Adopt {
            settings: xxh3_64(format!("{} {devices:?}", self.settings).as_bytes()),
            supervision: Some(self.supervision.into()),
            slots: members.len() as u32,
        }));
        (station.inventory, station.members) = (Some(link.inventory.clone()), members);
        (station.link, station.complaint, station.may_have_ranks) = (Some(link), None, true);
        Ok(())
    }

    pub fn send(&self, host: u32, message: Message) {
        self.stations[host as usize].link.iter().for_each(|link| link.send(message.clone()));
    }

    pub fn send_to_all(&self, message: &Message) {
        self.stations.iter().flat_map(|it| &it.link).for_each(|link| link.send(message.clone()));
    }

    fn member(&self, id: MemberId) -> Option<&Member> {
        self.stations[id.host as usize].members.get(id.slot as usize)
    }

    pub fn start(&self, id: MemberId) {
        let Some(member) = self.member(id) else { return };
        let gpus = member.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        let link = self.stations[id.host as usize].link.as_ref();
        let mut environment = link.map(Link::nccl_variables).unwrap_or_default();
        environment.extend(self.environment.clone());
        self.send(id.host, Message::Start(wire::Start { slot: id.slot, gpus, environment }));
        let &Member { local_rank, threads, address, .. } = member;
        let (job, supervision, device) = (self.job.clone(), self.supervision, member.device());
        let spec = RankSpec { job, supervision, device, local_rank, threads, address };
        self.deliver(id, RankInput::Spec(spec.into()));
    }

    pub fn command(&self, id: MemberId, command: Command) {
        self.deliver(id, RankInput::Command(command));
    }

    fn deliver(&self, id: MemberId, input: RankInput) {
        self.send(
            id.host,
            Message::Deliver(wire::Deliver { slot: id.slot, message: Some(input.into()) }),
        );
    }

    pub fn files(&self, host: u32) -> Option<RemoteFiles> {
        self.stations[host as usize].link.as_ref().map(|link| link.files.clone())
    }

    pub fn statuses(&self, seats: &[MemberId]) -> Vec<RankStatus> {
        let status = |(&id, rank): (&MemberId, u32)| {
            let station = &self.stations[id.host as usize];
            let gpu = self.member(id).and_then(Member::gpu);
            RankStatus {
                rank,
                host: station.host.to_string(),
                pid: station.pids.get(&id.slot).copied(),
                device: gpu.map_or("cpu".into(), |gpu| gpu.uuid.clone()),
                device_name: gpu.map(|gpu| gpu.name.clone()),
                machine: station.inventory.as_ref().map(|it| it.machine.clone()),
                ..RankStatus::default()
            }
        };
        seats.iter().zip(0..).map(status).collect()
    }

    /// Ends the job on every host that can be reached, and waits until the workers are free.
    pub async fn release(&mut self, discard: bool) {
        self.send_to_all(&Message::End(wire::End { discard }));
        let mut open = 0;
        for index in 0..self.stations.len() {
            match self.stations[index].link {
                Some(_) => open += 1,
                None => self.stop_dialling(index),
            }
        }
        let closing = async {
            while open > 0
                && let Some((index, news)) = self.news.recv().await
            {
                match news {
                    // A worker that was still handing over has not heard the end.
                    News::Message(FromWorker {
                        message: Some(wire::from_worker::Message::Holdings(_)),
                        ..
                    }) => {
                        self.send(index as u32, Message::End(wire::End { discard }));
                    }
                    News::Lost { cleanly, .. } if self.stations[index].link.take().is_some() => {
                        self.stations[index].may_have_ranks = !cleanly;
                        self.stop_dialling(index);
                        open -= 1;
                    }
                    _ => {}
                }
            }
        };
        let _ = tokio::time::timeout(RELEASE_DEADLINE, closing).await;
    }
}

impl Drop for Fleet<'_> {
    fn drop(&mut self) {
        (0..self.stations.len()).for_each(|index| self.stop_dialling(index));
    }
}
