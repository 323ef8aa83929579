//! The quick checks that a job makes of its workers, which give each an address that works.
//!
//! They only warn: a job finds out for itself what cannot work, and a link may be down for a moment.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail};
use coord_doctor::facts::Facts;
use coord_job::{DeviceKind, Inventory};
use futures_util::future::join_all;

use super::dial::Described;
use crate::network::peer::{self, Peer};
use crate::network::survey::Survey;

/// On a sound network nothing waits for this long.
const PATIENCE: Duration = Duration::from_secs(1);
const SURVEY: Survey = Survey {
    witnesses: 3,
    within_machines: false,
    patience: PATIENCE,
    last_patience: Some(Duration::from_secs(10)),
    answer_time: Duration::from_secs(30),
};

/// The workers that a job has checked, by their place in it.
#[derive(Default)]
pub struct Checks(Mutex<BTreeMap<usize, Place>>);

#[derive(Default)]
struct Place {
    /// With the worker's id.
    checked: Option<(String, Peer)>,
    is_held: bool,
    /// A worker that is to have no ranks needs no check.
    takes_ranks: bool,
}

impl Checks {
    /// Checks the workers against each other, and against those that the job holds.
    pub async fn run(&self, mut workers: Vec<(usize, &mut Described)>) {
        workers.retain(|(_, described)| described.peer.is_some());
        let mut peers = self.held();
        let first = peers.len();
        peers.extend(workers.iter().filter_map(|(_, described)| described.peer.clone()));
        let examining = join_all(workers.iter().map(|(_, described)| quick_facts(described)));
        let (mut reports, facts) = tokio::join!(SURVEY.run(&mut peers), examining);
        // What is wrong with the others alone has been said.
        reports[..first].iter_mut().for_each(|report| report.network = None);
        reports[first..].iter_mut().zip(facts).for_each(|(report, facts)| report.facts = facts);
        coord_doctor::judge::quick(&reports).iter().for_each(|verdict| tracing::warn!("{verdict}"));
        let mut places = self.0.lock().unwrap();
        for ((index, described), peer) in workers.into_iter().zip(peers.drain(first..)) {
            let listed = peer.network.worker_address;
            if !listed.is_loopback() && peer.address() != listed {
                tracing::info!("{}: its ranks use {}, not {listed}", peer.name, peer.address());
            }
            let place = places.entry(index).or_default();
            place.checked = Some((described.inventory.worker_id.clone(), peer.clone()));
            place.is_held = true;
            described.settle(peer);
        }
    }

    /// For a worker that comes while the job runs. One that only returns keeps its address.
    pub async fn admit(&self, index: usize, described: &mut Described) -> Result<()> {
        let (takes_ranks, checked) = {
            let mut places = self.0.lock().unwrap();
            let place = places.entry(index).or_default();
            (place.takes_ranks, place.checked.clone())
        };
        let Some(peer) = described.peer.clone().filter(|_| takes_ranks) else { return Ok(()) };
        check_within_reach(&peer, &described.inventory, &self.held())?;
        match checked.filter(|(worker_id, _)| *worker_id == described.inventory.worker_id) {
            Some((_, known)) => described.settle(Peer { route: known.route, ..peer }),
            None => self.run(vec![(index, described)]).await,
        }
        Ok(())
    }

    pub fn set_takes_ranks(&self, index: usize, takes_ranks: bool) {
        self.0.lock().unwrap().entry(index).or_default().takes_ranks = takes_ranks;
    }

    pub fn set_held(&self, index: usize, is_held: bool) {
        self.0.lock().unwrap().entry(index).or_default().is_held = is_held;
    }

    fn held(&self) -> Vec<Peer> {
        let places = self.0.lock().unwrap();
        let held = places.values().filter(|place| place.is_held);
        held.filter_map(|place| Some(place.checked.as_ref()?.1.clone())).collect()
    }
}

/// A job that began on one machine may listen on loopback, and a rank of the ring keeps its address.
fn check_within_reach(peer: &Peer, inventory: &Inventory, held: &[Peer]) -> Result<()> {
    let is_hidden =
        |it: &&Peer| it.address().is_loopback() && it.network.stack != peer.network.stack;
    if let Some(hidden) =
        held.iter().find(is_hidden).filter(|_| inventory.device() != DeviceKind::Cuda)
    {
        bail!(
            "the ranks on {} listen on {}, which no other machine reaches. Stop the job and launch \
             it again with both hosts listed",
            hidden.name,
            hidden.address()
        );
    }
    Ok(())
}

/// Of a host with NVIDIA's GPUs.
async fn quick_facts(Described { peer, inventory, .. }: &Described) -> Option<Facts> {
    let client = peer.as_ref().filter(|_| inventory.device() == DeviceKind::Cuda)?.client.clone();
    let reply = tokio::time::timeout(2 * PATIENCE, peer::examine(client, PATIENCE, true)).await;
    let mut facts: Facts = serde_json::from_str(&reply.ok()?.ok()?.facts).ok()?;
    facts.set_visible_gpus(inventory.gpus.clone());
    Some(facts)
}
