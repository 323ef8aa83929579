//! Whether the hosts reach each other.

use std::collections::{BTreeMap, HashSet};

use crate::host::HostReport;
use crate::network::{NCCL_INTERFACES, Path, nccl_takes};
use crate::verdict::Level::{Note, Problem, Warning};
use crate::verdict::Verdict;
use crate::wording::some_of;

pub fn check(hosts: &[HostReport]) -> Vec<Verdict> {
    let paths = || hosts.iter().flat_map(|host| host.paths.iter().map(|path| (&*host.host, path)));
    let sound = paths().filter(|(_, path)| path.error.is_none());
    let (diallers, reached): (HashSet<_>, HashSet<_>) =
        sound.map(|(from, path)| (from, &*path.to)).unzip();
    let mut failures: BTreeMap<&str, Vec<(&str, &Path)>> = BTreeMap::new();
    for (from, path) in paths().filter(|(_, path)| path.error.is_some()) {
        // A host that is cut off has its own verdict, and speaks against no other.
        let is_cut_off = !diallers.contains(from) && !reached.contains(from);
        if !(is_cut_off && reached.contains(&*path.to)) {
            failures.entry(&path.to).or_default().push((from, path));
        }
    }
    let verdicts = |host: &HostReport| {
        let trouble = failures.get(&*host.host).map(|failures| unreached(failures));
        let trouble = trouble.or_else(|| untried(host));
        let found = [trouble.or_else(|| other_address(host)), nccl_setting(host, hosts.len() > 1)];
        found.map(|verdict| Some(verdict?.on(&host.host)))
    };
    hosts.iter().flat_map(verdicts).flatten().collect()
}

fn unreached(failures: &[(&str, &Path)]) -> Verdict {
    let callers: Vec<_> = failures.iter().map(|(caller, _)| caller).collect();
    let (_, path) = failures[0];
    let error = path.error.as_deref().unwrap_or_default();
    let message = format!(
        "it is not reached from {} at {} ({error}), nor by all at another address",
        some_of(&callers),
        path.address
    );
    let fix = "Ranks connect on free TCP ports, so let the firewalls pass all TCP between the hosts. Start a container with --network host";
    Verdict::new(Problem, "host_not_reached", message).fix(fix)
}

fn untried(host: &HostReport) -> Option<Verdict> {
    let route = host.route.as_ref().filter(|_| !host.unheard_callers.is_empty())?;
    let message = format!(
        "a worker did not answer in time, so it is not known whether {} is reached from {}",
        route.address,
        some_of(&host.unheard_callers)
    );
    let fix = "Look for a stuck host with coord doctor, given --nodes and --timeout 30";
    Some(Verdict::new(Warning, "not_checked", message).fix(fix))
}

fn other_address(host: &HostReport) -> Option<Verdict> {
    let listed = host.network.as_ref()?.worker_address;
    let route = host.route.as_ref()?;
    let message = format!(
        "its name leads to {listed}. That is fine: its ranks use {}, where the other hosts reach it",
        route.address
    );
    (listed != route.address).then(|| Verdict::new(Note, "other_address", message))
}

fn nccl_setting(host: &HostReport, has_peers: bool) -> Option<Verdict> {
    let network = host.network.as_ref().filter(|network| network.offers_gpus)?;
    let setting = network.nccl_interfaces.as_ref()?;
    let is_taken = |name: &str| nccl_takes(setting, name);
    let route = host.route.as_ref().filter(|route| has_peers && !route.address.is_loopback());
    let verdict = if network.interfaces.iter().any(|interface| is_taken(&interface.name)) {
        let working = route?.interface.as_ref().filter(|name| !is_taken(name))?;
        let message = format!(
            "{NCCL_INTERFACES}={setting} leaves out {working}, on which the other hosts were seen to reach it"
        );
        Verdict::new(Warning, "nccl_interface_untried", message)
    } else {
        let message = format!("{NCCL_INTERFACES}={setting} names none of its interfaces");
        Verdict::new(Problem, "nccl_interface_missing", message)
    };
    let fix = "Correct it, in the variables or in nccl.conf, or leave the choice to coord";
    Some(verdict.fix(fix).command(format!("unset {NCCL_INTERFACES}")))
}

#[test]
fn a_users_choice_of_interface_is_held_against_the_one_that_works() {
    let checks = |setting: &str| {
        let interfaces = "eth0=10.0.0.1/24 docker0=172.17.0.1/16";
        let mut network = crate::network::tests::host("a", "10.0.0.1", "10.0.0.9", interfaces);
        network.nccl_interfaces = Some(setting.into());
        let route = Some(network.route_at(network.worker_address));
        let host = HostReport { network: Some(network), route, ..HostReport::default() };
        nccl_setting(&host, true).map(|verdict| verdict.check)
    };
    assert_eq!(checks("eth"), None);
    assert_eq!(checks("docker0"), Some("nccl_interface_untried"));
    assert_eq!(checks("ib0"), Some("nccl_interface_missing"));
}

#[test]
fn a_check_that_got_no_answer_is_no_pass() {
    let route = Some(crate::network::Route { address: [10, 0, 0, 1].into(), interface: None });
    let host = HostReport { route, unheard_callers: vec!["b".into()], ..HostReport::default() };
    assert_eq!(Vec::from_iter(super::quick(&[host]).iter().map(|it| it.check)), ["not_checked"]);
}
