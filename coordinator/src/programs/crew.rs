//! The workers that a run holds, and the ranks that each is to have.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_job::{Inventory, Supervision};
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{self, ToPrograms, to_programs};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Plan;
use super::clocks::HostClock;
use super::remote::Remote;
use crate::Site;
use crate::cluster::all_or_every_failure;
use crate::cluster::dial::{Dialer, Link, START_GRACE, Unanswered};
use crate::cluster::keeper::{Keeper, News};
use crate::folder::JobFolder;
use crate::hosts::{Devices, Host};
use crate::placement::{self, Member, Wishes};

pub struct Station {
    pub host: Host,
    pub held: Option<Held>,
    /// Why it is not held.
    pub absence: String,
}

pub struct Held {
    pub link: Link,
    pub remote: Remote,
    pub clock: HostClock,
    pub is_leaving: bool,
    /// It cannot take part in the start that is being prepared.
    pub is_unfit: bool,
}

impl Held {
    fn is_ready(&self) -> bool {
        !self.is_leaving && !self.is_unfit
    }
}

/// One host's part in one start of the group.
#[derive(Clone)]
pub struct Node {
    pub station: usize,
    pub remote: Remote,
    /// What the host calls itself.
    pub machine: String,
    pub ranks: Range<u32>,
    /// The place of its first rank, which has the address and the GPUs of all.
    pub place: Member,
    /// What keeps NCCL and Gloo to the interface that was seen to work.
    pub network_variables: Vec<(String, String)>,
}

pub struct Crew {
    pub stations: Vec<Station>,
    pub news: mpsc::UnboundedReceiver<(usize, News)>,
    pub supervision: Supervision,
    seating: Seating,
    dialer: Arc<Dialer>,
    remotes_made: u64,
    keepers: Vec<JoinHandle<()>>,
}

impl Crew {
    /// Holds every host that answers, if those are enough. The others are dialled from then on.
    pub async fn assemble(
        site: Site,
        plan: &Plan,
        job: String,
        folder: &JobFolder,
    ) -> Result<Self> {
        let dialer = Arc::new(Dialer::new(&site.keys_folder, job, folder)?);
        let Plan { ranks_per_host, is_local, heartbeat_timeout, .. } = *plan;
        let seating = Seating { ranks_per_host, is_local, wishes: site.wishes };
        let hosts = site.hosts;
        let described = join_all(hosts.iter().map(|host| dialer.describe(host, START_GRACE))).await;
        let are_enough = described.iter().flatten().count() >= plan.rules.min_hosts;
        let described = described.into_iter().map(|result| match result {
            Err(error) if are_enough && error.is::<Unanswered>() => Ok(Err(format!("{error:#}"))),
            other => other.map(Ok),
        });
        let mut described = all_or_every_failure(&hosts, described)?;
        let answered = described.iter_mut().enumerate();
        let answered = answered.filter_map(|(index, it)| Some((index, it.as_mut().ok()?)));
        dialer.checks.run(answered.collect()).await;
        (0..hosts.len()).for_each(|index| dialer.checks.set_takes_ranks(index, true));
        let offers = hosts.iter().zip(&described);
        seating.seat(offers.filter_map(|(host, it)| Some((host, &it.as_ref().ok()?.inventory))))?;
        let holds = described.into_iter().enumerate().map(async |(index, it)| match it {
            Ok(described) => dialer.hold(index, described).await.map(Ok),
            Err(absence) => Ok(Err(absence)),
        });
        let held = all_or_every_failure(&hosts, join_all(holds).await)?;

        let (reporter, news) = mpsc::unbounded_channel();
        let (mut stations, mut links, mut keepers) = (vec![], vec![], vec![]);
        for (index, (host, held)) in hosts.into_iter().zip(held).enumerate() {
            let absence = held.as_ref().err().cloned().unwrap_or_default();
            let (link, replies) = held.ok().unzip();
            stations.push(Station { host: host.clone(), held: None, absence });
            links.extend(link.map(|link| (index, link)));
            let (dialer, news) = (dialer.clone(), reporter.clone());
            let keeper = Keeper { index, host, dialer, silence_deadline: heartbeat_timeout, news };
            keepers.push(tokio::spawn(keeper.keep(replies)));
        }
        let supervision =
            Supervision { heartbeat_timeout, orphan_timeout: Duration::ZERO, checksum_interval: 1 };
        let mut crew =
            Self { stations, news, supervision, seating, dialer, remotes_made: 0, keepers };
        links.into_iter().try_for_each(|(index, link)| crew.adopt(index, link))?;
        Ok(crew)
    }

    /// Takes on a worker that has come since the run began, if it suits the others.
    pub fn admit(&mut self, index: usize, link: Link) -> Result<()> {
        let others = self.ready().map(|(_, host, held)| (host, &held.link.inventory));
        self.seating.seat(others.chain([(&self.stations[index].host, &link.inventory)]))?;
        self.adopt(index, link)
    }

    fn adopt(&mut self, index: usize, link: Link) -> Result<()> {
        let station = &mut self.stations[index];
        self.remotes_made += 1;
        let remote = Remote::new(self.remotes_made, &station.host, &link, &self.dialer.keys)?;
        let supervision = Some(self.supervision.into());
        link.send(Message::Adopt(wire::Adopt { supervision, ..wire::Adopt::default() }));
        station.held = Some(Held {
            link,
            remote,
            clock: HostClock::default(),
            is_leaving: false,
            is_unfit: false,
        });
        Ok(())
    }

    /// The hosts that may be given ranks.
    pub fn ready(&self) -> impl Iterator<Item = (usize, &Host, &Held)> {
        self.stations.iter().enumerate().filter_map(|(index, station)| {
            let held = station.held.as_ref().filter(|held| held.is_ready())?;
            Some((index, &station.host, held))
        })
    }

    pub fn nodes(&self) -> Result<Vec<Node>> {
        let seats = self.seating.seat(self.ready().map(|(_, host, it)| (host, &it.link.inventory)));
        let mut next = 0;
        let node = |((station, _, held), (place, count)): ((_, _, &Held), _)| {
            next += count;
            let (remote, network_variables) = (held.remote.clone(), network_variables(&held.link));
            let machine = held.link.inventory.machine.clone();
            Node { station, remote, machine, ranks: next - count..next, place, network_variables }
        };
        Ok(self.ready().zip(seats?).map(node).collect())
    }

    /// Whether its worker is still held as it was when the node was made.
    pub fn still_has(&self, node: &Node) -> bool {
        self.stations[node.station].held.as_ref().is_some_and(|it| it.remote.id == node.remote.id)
    }

    pub fn send(&self, station: usize, message: to_programs::Message) {
        if let Some(held) = &self.stations[station].held {
            held.link.send(Message::Programs(ToPrograms { message: Some(message) }));
        }
    }

    pub fn send_to_all(&self, message: &to_programs::Message) {
        (0..self.stations.len()).for_each(|station| self.send(station, message.clone()));
    }

    /// Each of these workers hangs up once it is free.
    pub fn release(&self, is_chosen: fn(&Held) -> bool) {
        let held = self.stations.iter().flat_map(|station| &station.held);
        let end = Message::End(wire::End { discard: true });
        held.filter(|held| is_chosen(held)).for_each(|held| held.link.send(end.clone()));
    }

    /// Leaves these stations out of the next start, and takes any others back.
    pub fn set_unfit(&mut self, reasons: &[(usize, String)]) {
        for (index, station) in self.stations.iter_mut().enumerate() {
            let reason = reasons.iter().find(|(unfit, _)| *unfit == index);
            station.held.iter_mut().for_each(|held| held.is_unfit = reason.is_some());
            reason.into_iter().for_each(|(_, reason)| station.absence.clone_from(reason));
        }
    }

    pub fn stop_dialling(&mut self, station: usize) {
        self.keepers[station].abort();
    }

    /// A line for each host that is not held.
    pub fn absences(&self) -> Vec<String> {
        let absent =
            self.stations.iter().filter(|it| it.held.as_ref().is_none_or(|it| !it.is_ready()));
        absent.map(|station| format!("{}: {}", station.host, station.absence)).collect()
    }
}

/// Left to itself, Gloo takes the address of its host's name, which is often on loopback.
fn network_variables(link: &Link) -> Vec<(String, String)> {
    let route = link.peer.as_ref().and_then(|peer| peer.route.as_ref());
    let interface =
        route.filter(|it| !it.address.is_loopback()).and_then(|it| it.interface.clone());
    let for_gloo = interface.map(|name| ("GLOO_SOCKET_IFNAME".to_owned(), name));
    link.nccl_variables().into_iter().chain(for_gloo).collect()
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.keepers.iter().for_each(JoinHandle::abort);
    }
}

/// Fits `--nproc_per_node` to the hosts file, ahead of placement.
struct Seating {
    ranks_per_host: Option<u32>,
    is_local: bool,
    wishes: Wishes,
}

impl Seating {
    /// For each host, the place of its first rank and the number of its ranks.
    fn seat<'a>(
        &self,
        offers: impl Iterator<Item = (&'a Host, &'a Inventory)>,
    ) -> Result<Vec<(Member, u32)>> {
        let narrowed = offers.map(|(host, inventory)| {
            Ok((Host { devices: self.devices(host, inventory)?, ..host.clone() }, inventory))
        });
        let narrowed: Vec<_> = narrowed.collect::<Result<_>>()?;
        let offers: Vec<_> = narrowed.iter().map(|(host, inventory)| (host, *inventory)).collect();
        let members = placement::place(&offers, self.wishes)?;
        let seat =
            |own: &[Member]| (own[0].clone(), self.ranks_per_host.unwrap_or(own.len() as u32));
        Ok(members.chunk_by(|a, b| a.host == b.host).map(seat).collect())
    }

    fn devices(&self, host: &Host, inventory: &Inventory) -> Result<Devices> {
        let Some(wanted) = self.ranks_per_host else { return Ok(host.devices.clone()) };
        // On the user's own machine, ranks may outnumber the GPUs, as under torchrun.
        if self.is_local && wanted as usize > inventory.gpus.len() {
            return Ok(Devices::All);
        }
        let (listed, devices) = match &host.devices {
            Devices::All => (wanted, Devices::First(wanted)),
            &Devices::First(slots) => (slots, Devices::First(wanted)),
            Devices::Listed(gpus) => {
                let first = gpus.iter().copied().take(wanted as usize).collect();
                (gpus.len() as u32, Devices::Listed(first))
            }
        };
        ensure!(
            self.is_local || wanted <= listed,
            "--nproc_per_node is {wanted}, but the hosts file gives {host} only {listed}. Ask for fewer"
        );
        Ok(devices)
    }
}
