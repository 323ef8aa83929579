//! A worker, as far as the checks need it.

use std::net::IpAddr;
use std::time::Duration;

use coord_doctor::HostReport;
use coord_doctor::network::{NCCL_FAMILY, NCCL_FILE, NCCL_INTERFACES, Network, Route};
use coord_proto::wire::doctor_client::DoctorClient;
use coord_proto::wire::{Empty, ExamineReply, ExamineRequest};
use tonic::Status;
use tonic::transport::Channel;

use crate::hosts::Host;

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub client: DoctorClient<Channel>,
    pub network: Network,
    /// Once it is chosen it stays, since ranks may be using it.
    pub route: Option<Route>,
}

impl Peer {
    pub async fn locate(host: &Host, channel: Channel) -> tonic::Result<Self> {
        let mut client = DoctorClient::new(channel);
        let json = client.locate(Empty {}).await?.into_inner().network;
        let mut network: Network = serde_json::from_str(&json)
            .map_err(|error| Status::unimplemented(error.to_string()))?;
        // The ranks get ours unless the worker has its own, and NCCL's files come last.
        network.nccl_interfaces = network
            .nccl_interfaces
            .or(std::env::var(NCCL_INTERFACES).ok())
            .or(network.nccl_interfaces_on_file.clone());
        Ok(Self { name: host.to_string(), client, network, route: None })
    }

    pub fn address(&self) -> IpAddr {
        self.route.as_ref().map_or(self.network.worker_address, |route| route.address)
    }

    /// None if the user has chosen NCCL's interfaces, or may have in a file that only we name.
    pub fn nccl_variables(&self) -> Vec<(String, String)> {
        let names_a_file = std::env::var_os(NCCL_FILE).is_some_and(|path| !path.is_empty());
        let is_chosen = names_a_file || self.network.nccl_interfaces.is_some();
        let route = self.route.as_ref().filter(|_| !is_chosen);
        let mut variables = route.map(Route::nccl_variables).unwrap_or_default();
        variables
            .retain(|(name, _)| name != NCCL_FAMILY || self.network.nccl_family_on_file.is_none());
        variables
    }

    pub fn report(&self) -> HostReport {
        let network = Some(self.network.clone());
        let route = self.route.clone();
        HostReport { network, route, ..HostReport::new(self.name.clone()) }
    }
}

pub async fn examine(
    mut client: DoctorClient<Channel>,
    patience: Duration,
    quick: bool,
) -> tonic::Result<ExamineReply> {
    let request = ExamineRequest { patience_milliseconds: milliseconds(patience), quick };
    Ok(client.examine(request).await?.into_inner())
}

pub fn milliseconds(time: Duration) -> u32 {
    time.as_millis().try_into().unwrap_or(u32::MAX)
}
