//! Hosts that are away, and hosts that differ.

use std::collections::{BTreeMap, BTreeSet};

use crate::Version;
use crate::facts::{Facts, Libraries, Library};
use crate::host::HostReport;
use crate::rules::RULES;
use crate::verdict::Level::{self, Note, Problem, Warning};
use crate::verdict::Verdict;
use crate::wording::some_of;

/// Something in which hosts may differ.
struct Property {
    level: Level,
    check: &'static str,
    name: &'static str,
    of: fn(&Facts) -> Option<String>,
    /// Whether the other hosts may be told to take this value.
    is_sound: fn(&str) -> bool,
    consequence: &'static str,
}

const PROPERTIES: [Property; 4] = [
    Property {
        level: Problem,
        check: "hosts_differ_in_nccl",
        name: "NCCL",
        of: |facts| version(facts, |libraries| &libraries.nccl),
        is_sound: |nccl| Version::parse(nccl).is_none_or(|it| RULES.nccl_hang(&it).is_none()),
        consequence: "NCCL refuses to join different versions",
    },
    Property {
        level: Warning,
        check: "hosts_differ_in_gpus",
        name: "their GPUs",
        of: models,
        is_sound: |_| true,
        consequence: "Every step waits for the slowest card, and the oldest decides the precision",
    },
    Property {
        level: Warning,
        check: "hosts_differ_in_cublas",
        name: "cuBLASLt",
        of: |facts| version(facts, |libraries| &libraries.cublas),
        is_sound: |_| true,
        consequence: "A job runs, but its last bits depend on which host has which rank",
    },
    Property {
        level: Note,
        check: "hosts_differ_in_driver",
        name: "their drivers",
        of: |facts| facts.driver.version.as_ref().map(ToString::to_string),
        is_sound: |_| true,
        consequence: "That is fine where each suits its own host",
    },
];

fn version(facts: &Facts, pick: fn(&Libraries) -> &Option<Library>) -> Option<String> {
    Some(pick(facts.libraries.as_ref()?).as_ref()?.version.as_ref()?.to_string())
}

fn models(facts: &Facts) -> Option<String> {
    let names: BTreeSet<_> = facts.visible_gpus.as_ref()?.iter().map(|gpu| &*gpu.name).collect();
    (!names.is_empty()).then(|| Vec::from_iter(names).join(" and "))
}

pub fn check(hosts: &[HostReport]) -> Vec<Verdict> {
    let away = hosts.iter().filter_map(away);
    away.chain(PROPERTIES.iter().filter_map(|it| difference(hosts, it))).collect()
}

fn away(host: &HostReport) -> Option<Verdict> {
    Some(Verdict::of_error("host_away", host.error.as_ref()?).on(&host.host))
}

fn difference(hosts: &[HostReport], kind: &Property) -> Option<Verdict> {
    let mut groups: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for host in hosts.iter().filter(|it| it.worker.as_ref().is_some_and(|it| it.is_for_cuda())) {
        if let Some(value) = host.facts.as_ref().and_then(kind.of) {
            groups.entry(value).or_default().push(&host.host);
        }
    }
    let best = groups.iter().max_by_key(|(value, hosts)| ((kind.is_sound)(value), hosts.len()));
    let (commonest, _) = best.filter(|_| groups.len() > 1)?;
    let listed: Vec<_> =
        groups.iter().map(|(value, hosts)| format!("{value} on {}", some_of(hosts))).collect();
    let message =
        format!("the hosts differ in {}: {}. {}", kind.name, listed.join("; "), kind.consequence);
    let verdict = Verdict::new(kind.level, kind.check, message);
    Some(match kind.level {
        Note => verdict,
        _ => verdict.fix(format!("Give every host {commonest}, or list only hosts that are alike")),
    })
}
