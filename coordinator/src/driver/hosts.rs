//! Takes the job's hosts on and lets them go, and starts ranks on them.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_cluster::hosts::Host;
use coord_cluster::placement::Member;
use coord_cluster::pool::{HostEvent, Link};
use coord_folder::status::{IdleHost, RankStatus};
use coord_job::RankSpec;
use coord_proto::RankInput;
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{self, FromWorker, from_worker};

use super::Driver;
use crate::cluster::Listing;
use crate::machine::{Event, MemberId};

/// How long workers get to end their ranks, before the coordinator leaves them to it.
const RELEASE_DEADLINE: Duration = Duration::from_secs(10);
pub const TAKEN_OUT: &str = "its host was taken out of the hosts file";

impl Driver<'_> {
    pub(super) fn watch(&mut self, index: usize, listing: Listing) {
        self.pool.hosts[index].state.listing = listing;
        let heartbeat_timeout = self.settings.supervision.heartbeat_timeout;
        self.pool.watch(index, heartbeat_timeout, listing == Listing::Listed);
    }

    /// Takes on a worker that has come since the launch, if it suits the others.
    pub(super) fn admit(&mut self, index: usize, link: Link) -> Result<()> {
        self.check_knows_task(&link)?;
        match self.pool.hosts[index].state.listing {
            Listing::Former => self.pool.hosts[index].set_link(link, vec![]),
            _ => self.pool.admit(index, link, |it| it.state.listing == Listing::Listed)?,
        }
        self.adopt(index);
        Ok(())
    }

    pub(super) fn check_knows_task(&self, link: &Link) -> Result<()> {
        let task = &self.job.recipe.model.task;
        ensure!(
            link.inventory.tasks.contains(task),
            "{}: the worker does not know the task {task}. Run the same build there",
            link.files.name
        );
        Ok(())
    }

    /// Takes command of whatever the worker has of the job.
    pub(super) fn adopt(&mut self, index: usize) {
        let entry = &mut self.pool.hosts[index];
        let gpus: Vec<_> = entry.members.iter().map(|it| it.gpu().map(|gpu| &*gpu.uuid)).collect();
        entry.send(Message::Adopt(wire::Adopt {
            settings: self.settings.hash_on(&gpus),
            supervision: Some(self.settings.supervision.into()),
            slots: gpus.len() as u32,
        }));
        entry.state.warning = None;
        entry.state.is_vacant = false;
    }

    pub(super) fn on_hosts_file(&mut self, listed: Vec<Host>) {
        let lines = listed.into_iter().enumerate();
        let mut listed: BTreeMap<_, _> =
            lines.map(|(line, it)| (it.address(), (line, it))).collect();
        for index in 0..self.pool.hosts.len() {
            let entry = &mut self.pool.hosts[index];
            let was_listed = entry.state.listing == Listing::Listed;
            match listed.remove(&entry.host.address()) {
                Some((_, host)) if !was_listed || entry.link.is_none() => {
                    entry.host = host;
                    self.watch(index, Listing::Listed);
                }
                Some((_, host)) if host != entry.host => self.console.warn(format!(
                    "{host} keeps the devices that it has. To change them, take it out of the hosts file and put it back"
                )),
                None if was_listed => {
                    entry.state.listing = Listing::Removed;
                    if entry.link.is_none() {
                        entry.stop_watching();
                    }
                    self.handle(Event::HostLeaving { host: index as u32, reason: TAKEN_OUT.into() });
                }
                _ => {}
            }
        }
        for host in BTreeMap::from_iter(listed.into_values()).into_values() {
            self.console.say(format!("{host} was added to the hosts file"));
            let index = self.pool.add(host);
            self.watch(index, Listing::Listed);
        }
        let written = self.write_record();
        self.journal.note(written);
    }

    pub(super) fn send(&self, host: u32, message: Message) {
        self.pool.hosts[host as usize].send(message);
    }

    pub(super) fn deliver(&self, MemberId { host, slot }: MemberId, input: RankInput) {
        self.send(host, Message::Deliver(wire::Deliver { slot, message: Some(input.into()) }));
    }

    pub(super) fn start_rank(&self, id: MemberId) {
        let entry = &self.pool.hosts[id.host as usize];
        let Some((link, member)) = entry.link.as_ref().zip(entry.members.get(id.slot as usize))
        else {
            return;
        };
        let gpus = member.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        let mut environment = link.nccl_variables();
        environment.extend(self.settings.environment.clone());
        link.send(Message::Start(wire::Start { slot: id.slot, gpus, environment }));
        let spec = RankSpec {
            job: self.job.clone(),
            supervision: self.settings.supervision,
            device: member.device(),
            local_rank: member.local_rank,
            threads: member.threads,
            address: member.address,
        };
        self.deliver(id, RankInput::Spec(spec.into()));
    }

    pub(super) fn rank_status(&self, id: MemberId, rank: u32) -> RankStatus {
        let entry = &self.pool.hosts[id.host as usize];
        RankStatus {
            pid: entry.state.pids.get(&id.slot).copied(),
            machine: entry.inventory.as_ref().map(|it| it.machine.clone()),
            ..entry.rank_status(rank, entry.members.get(id.slot as usize).and_then(Member::gpu))
        }
    }

    /// Brings the ranks' paces and GPUs, the idle hosts and the estimates up to date.
    pub(super) fn refresh_status(&mut self) {
        self.journal.refresh_times();
        let status = &mut self.journal.status;
        // The ranks cut the batch as evenly as it goes.
        let world_size = status.ranks.len() as u64;
        let first_record =
            |rank| u64::from(rank) * u64::from(self.job.recipe.global_batch) / world_size;
        let mut busy = HashSet::new();
        for (rank, &id) in status.ranks.iter_mut().zip(&self.ranks) {
            let records = first_record(rank.rank + 1) - first_record(rank.rank);
            let pace = self.machine.pace(id);
            rank.step_seconds = pace.map(|(pace, _)| pace.as_secs_f64() * records as f64);
            rank.straggler = pace.is_some_and(|(_, is_straggler)| is_straggler);
            rank.gpu = self.pool.hosts[id.host as usize].gpu_stats(&rank.device);
            busy.insert(id.host as usize);
        }
        let hosts = self.pool.hosts.iter().enumerate();
        let idle = hosts
            .filter(|(index, it)| it.state.listing == Listing::Listed && !busy.contains(index));
        status.idle_hosts = idle
            .map(|(_, it)| IdleHost { host: it.host.to_string(), is_reachable: it.link.is_some() })
            .collect();
    }

    /// Ends the job on every host that can be reached, and waits until the workers are free.
    pub(super) async fn release(&mut self, discard: bool) {
        let pool = &mut self.pool;
        let end = Message::End(wire::End { discard });
        pool.send_to_all(&end);
        pool.hosts.iter_mut().filter(|it| it.link.is_none()).for_each(|it| it.stop_watching());
        let mut open = pool.hosts.iter().filter(|it| it.link.is_some()).count();
        let closing = async {
            while open > 0
                && let Some((index, event)) = pool.events.recv().await
            {
                let entry = &mut pool.hosts[index];
                match event {
                    // A worker that was still handing over has not heard the end.
                    HostEvent::Message(FromWorker {
                        message: Some(from_worker::Message::Holdings(_)),
                        ..
                    }) => entry.send(end.clone()),
                    HostEvent::Lost { cleanly, .. } if entry.link.take().is_some() => {
                        entry.state.is_vacant = cleanly;
                        entry.stop_watching();
                        open -= 1;
                    }
                    _ => {}
                }
            }
        };
        let _ = tokio::time::timeout(RELEASE_DEADLINE, closing).await;
    }
}
