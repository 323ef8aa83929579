//! Times an all-reduce over the hosts that reach each other.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use coord_doctor::HostReport;
use coord_doctor::network::Bandwidth;
use coord_proto::wire::ring_event::Event;
use coord_proto::wire::ring_order::Order;
use coord_proto::wire::{RingEvent, RingOrder, RingPlace};
use coord_transport::root_cause;
use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::peer::{Peer, milliseconds};

/// Leaves out the host with the most failed paths, until none of those is left.
pub fn connected<'a>(peers: &'a [Peer], reports: &[HostReport]) -> Vec<&'a Peer> {
    let paths = reports.iter().flat_map(|host| host.paths.iter().map(move |path| (host, path)));
    let failed = paths.filter(|(_, path)| path.error.is_some());
    let mut failed: Vec<_> = failed.map(|(from, path)| [&*from.host, &*path.to]).collect();
    let mut members: Vec<_> = peers.iter().collect();
    while !failed.is_empty() {
        let mut blame = HashMap::<_, usize>::new();
        failed.iter().flatten().for_each(|&host| *blame.entry(host).or_default() += 1);
        let (_, worst) =
            blame.into_iter().map(|(host, count)| (count, host)).max().expect("some failed");
        failed.retain(|pair| !pair.contains(&worst));
        members.retain(|peer| peer.name != worst);
    }
    members
}

/// There are at least two `peers`.
pub async fn measure(peers: &[&Peer], duration: Duration) -> Result<Bandwidth> {
    let (mut members, contacts): (Vec<_>, Vec<_>) =
        try_join_all(peers.iter().map(|peer| Member::join(peer))).await?.into_iter().unzip();
    let secret = uuid::Uuid::new_v4().into_bytes();
    let timings = members.iter_mut().enumerate().map(|(rank, member)| {
        member.ask(Order::Place(RingPlace {
            rank: rank as u32,
            world_size: peers.len() as u32,
            next: contacts[(rank + 1) % peers.len()].clone(),
            secret: secret.into(),
            milliseconds: milliseconds(duration),
        }))
    });
    let mut bytes = 0;
    let mut seconds = 0.0;
    for event in try_join_all(timings).await? {
        let Event::Timing(timing) = event else { bail!("a worker sent no timing") };
        bytes = timing.bytes;
        seconds = timing.seconds.max(seconds);
    }
    Ok(Bandwidth::new(peers.iter().map(|peer| peer.name.clone()).collect(), bytes, seconds))
}

struct Member<'a> {
    name: &'a str,
    orders: mpsc::UnboundedSender<RingOrder>,
    events: Streaming<RingEvent>,
}

impl<'a> Member<'a> {
    /// Returns its contact too.
    async fn join(peer: &'a Peer) -> Result<(Self, String)> {
        let name = &*peer.name;
        let (orders, queued) = mpsc::unbounded_channel();
        let call = peer.client.clone().time_ring(UnboundedReceiverStream::new(queued)).await;
        let events =
            call.map_err(|status| anyhow!("{name}: {}", root_cause(&status)))?.into_inner();
        let mut member = Self { name, orders, events };
        match member.ask(Order::Address(peer.address().to_string())).await? {
            Event::Contact(contact) => Ok((member, contact)),
            Event::Timing(_) => bail!("{name} sent no contact"),
        }
    }

    async fn ask(&mut self, order: Order) -> Result<Event> {
        let name = self.name;
        let _ = self.orders.send(RingOrder { order: Some(order) });
        let event = self.events.message().await;
        let event = event.map_err(|status| anyhow!("{name}: {}", root_cause(&status)))?;
        event.and_then(|event| event.event).with_context(|| format!("{name} hung up"))
    }
}
