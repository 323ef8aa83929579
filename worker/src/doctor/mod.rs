//! The calls by which a coordinator learns of this host and of its way to the others.

mod beacons;
mod ring;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use coord_doctor::facts::Service;
use coord_doctor::gather::{self, Processes};
use coord_doctor::network::{Interface, NCCL_FAMILY, NCCL_INTERFACES, Network};
use coord_proto::PROTOCOL_VERSION;
use coord_proto::wire::doctor_server::Doctor;
use coord_proto::wire::{
    BeaconRequest, Beacons, Empty, ExamineReply, ExamineRequest, LocateReply, ReachReply,
    ReachRequest, RingEvent, RingOrder,
};
use if_addrs::IfAddr;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use crate::Offer;
use crate::host::Host;
use crate::nccl_settings::NcclSettings;
use crate::replies::{ip, refusal};
pub use ring::RING_SUBCOMMAND;

type Replies<T> = ReceiverStream<tonic::Result<T>>;

pub struct DoctorService(pub Arc<Host>);

#[tonic::async_trait]
impl Doctor for DoctorService {
    type OpenBeaconsStream = Replies<Beacons>;
    type TimeRingStream = Replies<RingEvent>;

    async fn examine(
        &self,
        request: Request<ExamineRequest>,
    ) -> tonic::Result<Response<ExamineReply>> {
        let ExamineRequest { patience_milliseconds, quick } = request.into_inner();
        let prober = Processes::new(Duration::from_millis(patience_milliseconds.into()));
        let state = self.0.state.root().map_err(refusal)?;
        let mut facts = match quick {
            true => gather::quick_facts(&prober, &state).await,
            false => gather::facts(&prober, &state).await,
        };
        facts.service = system_service();
        let lacks_cuda = facts.visible_gpus == Some(vec![]);
        let adapters = self.0.offer.adapters(lacks_cuda, || facts.adapters.clone());
        Ok(Response::new(ExamineReply {
            protocol: PROTOCOL_VERSION,
            release: env!("CARGO_PKG_VERSION").into(),
            worker_id: self.0.worker_id.clone(),
            cpu_slots: self.0.offer.cpu_slots(lacks_cuda && adapters.is_empty()),
            wgpu: matches!(self.0.offer, Offer::Wgpu { .. }) || !adapters.is_empty(),
            adapters: adapters.into_iter().map(|gpu| gpu.uuid).collect(),
            facts: serde_json::to_string(&facts).map_err(refusal)?,
        }))
    }

    async fn locate(&self, request: Request<Empty>) -> tonic::Result<Response<LocateReply>> {
        let mut network = network(&self.0, &request)?;
        if network.offers_gpus {
            let reading = tokio::task::spawn_blocking(|| NcclSettings::read(Default::default()));
            let settings = reading.await.map_err(refusal)?;
            network.nccl_interfaces_on_file = settings.on_file(NCCL_INTERFACES);
            network.nccl_family_on_file = settings.on_file(NCCL_FAMILY);
        }
        Ok(Response::new(LocateReply {
            network: serde_json::to_string(&network).map_err(refusal)?,
        }))
    }

    async fn open_beacons(
        &self,
        request: Request<BeaconRequest>,
    ) -> tonic::Result<Response<Replies<Beacons>>> {
        let (reply, replies) = mpsc::channel(1);
        tokio::spawn(beacons::serve(request.into_inner().addresses, reply));
        Ok(Response::new(replies.into()))
    }

    async fn reach(&self, request: Request<ReachRequest>) -> tonic::Result<Response<ReachReply>> {
        let ReachRequest { beacons, patience_milliseconds } = request.into_inner();
        let patience = Duration::from_millis(patience_milliseconds.into());
        Ok(Response::new(ReachReply { outcomes: beacons::reach(beacons, patience).await }))
    }

    async fn time_ring(
        &self,
        request: Request<Streaming<RingOrder>>,
    ) -> tonic::Result<Response<Replies<RingEvent>>> {
        let (reply, replies) = mpsc::channel(1);
        tokio::spawn(async move {
            tokio::select! {
                result = ring::take_part(request.into_inner(), &reply) => if let Err(error) = result {
                    let _ = reply.send(Err(refusal(error))).await;
                },
                () = reply.closed() => {}
            }
        });
        Ok(Response::new(replies.into()))
    }
}

/// systemd names the state folder of `deploy/coord-worker.service` in a variable.
fn system_service() -> Option<Service> {
    let venv = std::env::var("VIRTUAL_ENV").ok().filter(|it| !it.is_empty()).map(Into::into);
    (std::env::var_os("STATE_DIRECTORY")? == "/var/lib/coord").then_some(Service { venv })
}

fn network(host: &Host, request: &Request<Empty>) -> tonic::Result<Network> {
    let interface = |it: if_addrs::Interface| {
        let prefix_length = match &it.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        Interface { address: it.ip(), name: it.name, prefix_length }
    };
    let interfaces = if_addrs::get_if_addrs().context("cannot list the network's interfaces");
    let interfaces = interfaces.map_err(refusal)?.into_iter();
    Ok(Network {
        stack: coord_os::process::network_stack().unwrap_or_else(coord_os::user::host_name),
        interfaces: interfaces
            .filter(|it| it.ip().is_ipv4() || !it.is_link_local())
            .map(interface)
            .collect(),
        worker_address: ip(request.local_addr())?,
        coordinator_address: ip(request.remote_addr())?,
        nccl_interfaces_on_file: None,
        nccl_family_on_file: None,
        offers_gpus: !matches!(host.offer, Offer::CpuSlots(_) | Offer::Wgpu { .. }),
        nccl_interfaces: std::env::var(NCCL_INTERFACES).ok(),
    })
}
