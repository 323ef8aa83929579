//! Which addresses of a host are worth dialling, and what came of it. Nothing here does I/O.

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

pub const NCCL_INTERFACES: &str = "NCCL_SOCKET_IFNAME";
pub const NCCL_FAMILY: &str = "NCCL_SOCKET_FAMILY";
pub const NCCL_FILE: &str = "NCCL_CONF_FILE";

/// A worker's place in the network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    /// The same for workers that share their interfaces, and so their loopback.
    pub stack: String,
    pub interfaces: Vec<Interface>,
    /// The two ends of the coordinator's connection, as the worker sees them.
    pub worker_address: IpAddr,
    pub coordinator_address: IpAddr,
    pub offers_gpus: bool,
    /// The NCCL_SOCKET_IFNAME that its ranks get from the user.
    pub nccl_interfaces: Option<String>,
    /// The one in NCCL's own files, over which any variable wins.
    pub nccl_interfaces_on_file: Option<String>,
    /// Likewise, its NCCL_SOCKET_FAMILY.
    pub nccl_family_on_file: Option<String>,
}

/// One address of an interface.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix_length: u8,
}

/// Where a host's ranks await the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Route {
    pub address: IpAddr,
    pub interface: Option<String>,
}

/// One host's attempt to reach another.
#[derive(Clone, Debug, Serialize)]
pub struct Path {
    pub to: String,
    pub address: IpAddr,
    /// The one that it left by.
    pub interface: Option<String>,
    pub round_trip_seconds: Option<f64>,
    pub error: Option<String>,
}

/// An all-reduce over the ring, with one rank on each host.
#[derive(Clone, Debug, Serialize)]
pub struct Bandwidth {
    pub hosts: Vec<String>,
    pub bytes: u64,
    pub seconds: f64,
    /// `bytes / seconds`.
    pub bytes_per_second: f64,
    /// What each host sent, which compares with the speed of its link.
    pub link_bytes_per_second: f64,
}

impl Bandwidth {
    pub fn new(hosts: Vec<String>, bytes: u64, seconds: f64) -> Self {
        let bytes_per_second = bytes as f64 / seconds;
        let count = hosts.len() as f64;
        let link_bytes_per_second = bytes_per_second * 2.0 * (count - 1.0) / count;
        Self { hosts, bytes, seconds, bytes_per_second, link_bytes_per_second }
    }
}

impl Interface {
    fn is_on_link_with(&self, other: IpAddr) -> bool {
        let shared_bits = match (self.address, other) {
            (IpAddr::V4(ours), IpAddr::V4(other)) => {
                (ours.to_bits() ^ other.to_bits()).leading_zeros()
            }
            (IpAddr::V6(ours), IpAddr::V6(other)) => {
                (ours.to_bits() ^ other.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        shared_bits >= self.prefix_length.into()
    }
}

impl Network {
    pub fn interface_of(&self, address: IpAddr) -> Option<String> {
        self.interfaces.iter().find(|it| it.address == address).map(|it| it.name.clone())
    }

    pub fn route_at(&self, address: IpAddr) -> Route {
        Route { address, interface: self.interface_of(address) }
    }

    fn is_on_link_with(&self, address: IpAddr) -> bool {
        self.interfaces.iter().any(|interface| interface.is_on_link_with(address))
    }
}

impl Route {
    /// Keeps NCCL off bridges and tunnels. On loopback it is left to choose.
    pub fn nccl_variables(&self) -> Vec<(String, String)> {
        let Some(name) = self.interface.as_ref().filter(|_| !self.address.is_loopback()) else {
            return vec![];
        };
        let mut variables = vec![(NCCL_INTERFACES.into(), format!("={name}"))];
        if self.address.is_ipv6() {
            variables.push((NCCL_FAMILY.into(), "AF_INET6".into()));
        }
        variables
    }
}

/// Whether NCCL takes an interface under this NCCL_SOCKET_IFNAME: a list of prefixes, which `^`
/// excludes and `=` makes whole names.
pub fn nccl_takes(setting: &str, interface: &str) -> bool {
    let (excludes, list) = setting.strip_prefix('^').map_or((false, setting), |rest| (true, rest));
    let (is_exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    let mut names =
        list.split(',').filter_map(|entry| entry.split(':').next()).filter(|it| !it.is_empty());
    names.any(|name| if is_exact { interface == name } else { interface.starts_with(name) })
        != excludes
}

/// The workers of one job.
pub struct Map<'a> {
    hosts: Vec<&'a Network>,
    /// The stack that has an address, or `None` if several have, as with a docker bridge.
    owners: HashMap<IpAddr, Option<&'a str>>,
    /// Our own addresses, as the workers see them.
    ours: Vec<IpAddr>,
    is_one_stack: bool,
}

impl<'a> Map<'a> {
    pub fn new(hosts: Vec<&'a Network>) -> Self {
        let mut owners = HashMap::new();
        for host in &hosts {
            for interface in &host.interfaces {
                let owner = owners.entry(interface.address).or_insert(Some(&*host.stack));
                *owner = owner.filter(|&stack| stack == host.stack);
            }
        }
        let mut ours: Vec<_> = hosts.iter().map(|host| host.coordinator_address).collect();
        ours.sort();
        ours.dedup();
        let is_one_stack = hosts.windows(2).all(|pair| pair[0].stack == pair[1].stack);
        Self { hosts, owners, ours, is_one_stack }
    }

    pub fn is_one_stack(&self) -> bool {
        self.is_one_stack
    }

    /// The addresses at which the others may reach a host, the most wanted first: InfiniBand that
    /// joins all GPUs, as NCCL would have it, and then the address that the hosts file leads to.
    pub fn candidates(&self, host: &Network) -> Vec<IpAddr> {
        if self.is_one_stack {
            // As long as any worker is reached from outside, more may come from there.
            let is_public = |it: &&IpAddr| !it.is_loopback() && host.interface_of(**it).is_some();
            let public =
                self.ours.iter().find(is_public).filter(|_| host.worker_address.is_loopback());
            return vec![public.copied().unwrap_or(host.worker_address)];
        }
        let is_worth_it = |address: IpAddr| {
            let is_its_own = self.owners.get(&address).is_some_and(Option::is_some);
            let mut others = self.hosts.iter().filter(|other| other.stack != host.stack);
            // Such an address may as well be that of the link to a board's controller.
            let is_link_local = matches!(address, IpAddr::V4(it) if it.is_link_local());
            let is_meant = !is_link_local || self.is_known(host, address);
            is_its_own && is_meant && others.any(|other| self.may_dial(other, host, address))
        };
        let mut interfaces: Vec<_> =
            host.interfaces.iter().filter(|it| is_worth_it(it.address)).collect();
        interfaces.sort_by_cached_key(|it| {
            let is_infiniband = host.offers_gpus
                && it.name.starts_with("ib")
                && self.hosts.iter().all(|other| self.may_dial(other, host, it.address));
            (!is_infiniband, !self.is_known(host, it.address), it.address.is_ipv6())
        });
        interfaces.iter().map(|interface| interface.address).collect()
    }

    /// Whether it has carried one of our own connections to a worker.
    fn is_known(&self, host: &Network, address: IpAddr) -> bool {
        address == host.worker_address || self.ours.binary_search(&address).is_ok()
    }

    /// A private address may be a stranger's beyond its own link, so none is dialled from there
    /// unless it is known.
    pub fn may_dial(&self, from: &Network, to: &Network, address: IpAddr) -> bool {
        let is_local = address.is_loopback() || from.interface_of(address).is_some();
        let is_near = self.is_known(to, address) || from.is_on_link_with(address);
        from.stack == to.stack || (is_near && !is_local)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// `interfaces` are `name=address/prefix`.
    pub(crate) fn host(stack: &str, reached_at: &str, from: &str, interfaces: &str) -> Network {
        let interface = |word: &str| {
            let [name, address, prefix] = word.split(['=', '/']).collect::<Vec<_>>()[..] else {
                panic!("{word}")
            };
            Interface {
                name: name.into(),
                address: address.parse().unwrap(),
                prefix_length: prefix.parse().unwrap(),
            }
        };
        Network {
            stack: stack.into(),
            interfaces: interfaces.split(' ').chain(["lo=127.0.0.1/8"]).map(interface).collect(),
            worker_address: reached_at.parse().unwrap(),
            coordinator_address: from.parse().unwrap(),
            offers_gpus: true,
            nccl_interfaces: None,
            nccl_interfaces_on_file: None,
            nccl_family_on_file: None,
        }
    }

    fn candidates(hosts: &[Network]) -> Vec<String> {
        let map = Map::new(hosts.iter().collect());
        let names = |host: &Network| {
            let names = map.candidates(host).into_iter().filter_map(|it| host.interface_of(it));
            names.collect::<Vec<_>>().join(" ")
        };
        hosts.iter().map(names).collect()
    }

    #[test]
    fn loopback_and_bridges_are_never_offered_to_other_hosts() {
        let hosts = [
            host("a", "127.0.1.1", "127.0.0.1", "docker0=172.17.0.1/16 eth0=10.0.1.1/24"),
            host(
                "b",
                "10.0.2.1",
                "10.0.1.1",
                "docker0=172.17.0.1/16 br0=172.18.0.1/16 eno1=10.0.2.1/24",
            ),
        ];
        assert_eq!(candidates(&hosts), ["eth0", "eno1"]);
    }

    #[test]
    fn infiniband_comes_first_between_gpus_and_then_the_listed_address() {
        let mut hosts = [1, 2].map(|n| {
            let interfaces =
                format!("v6=fd00::{n}/64 eth0=10.0.0.{n}/24 eth1=10.0.1.{n}/24 ib0=10.9.0.{n}/16");
            host(&n.to_string(), &format!("10.0.1.{n}"), "192.0.2.9", &interfaces)
        });
        hosts[1].offers_gpus = false;
        assert_eq!(candidates(&hosts), ["ib0 eth1 eth0 v6", "eth1 eth0 ib0 v6"]);
    }

    #[test]
    fn a_link_local_address_is_offered_only_if_it_is_listed() {
        let listed_on = |network: &str| {
            candidates(&[1, 2].map(|n| {
                let interfaces = format!("lan=10.0.0.{n}/24 cable=169.254.7.{n}/16");
                host(&n.to_string(), &format!("{network}.{n}"), "192.0.2.9", &interfaces)
            }))
        };
        assert_eq!(listed_on("169.254.7"), ["cable lan", "cable lan"]);
        assert_eq!(listed_on("10.0.0"), ["lan", "lan"]);
    }

    #[test]
    fn workers_on_one_machine_stay_on_loopback() {
        let host = host("a", "127.0.0.1", "127.0.0.1", "eth0=10.0.0.1/24");
        assert_eq!(candidates(&[host.clone(), host.clone()]), ["lo", "lo"]);
        assert!(host.route_at(host.worker_address).nccl_variables().is_empty());
    }

    #[test]
    fn containers_with_one_address_have_none_to_offer() {
        let hosts = ["a", "b"].map(|it| host(it, "172.17.0.2", "172.17.0.1", "eth0=172.17.0.2/16"));
        assert_eq!(candidates(&hosts), ["", ""]);
    }

    #[test]
    fn nccls_list_of_interfaces_is_read_as_nccl_reads_it() {
        let taken = |setting| ["eth0", "eth01", "docker0"].map(|it| nccl_takes(setting, it));
        assert_eq!(taken("eth"), [true, true, false]);
        assert_eq!(taken("=eth0,docker"), [true, false, false]);
        assert_eq!(taken("^docker,lo"), [true, true, false]);
        assert_eq!(taken("^=eth0"), [false, true, true]);
    }
}
