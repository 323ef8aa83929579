//! From facts to verdicts. Nothing here does I/O, and every version comes from `rules.toml`.

mod cards;
mod driver;
mod fit;
mod frameworks;
mod hosts;
mod libraries;
mod machine;
mod network;
mod service;
mod toolkits;

use coord_job::Adapter;

use crate::Version;
use crate::facts::{Card, Facts, Probe};
use crate::host::HostReport;
use crate::verdict::{Level, Verdict, merged};

/// One host under judgement.
struct Case<'a> {
    facts: &'a Facts,
    /// Whether it is a worker that is to offer GPUs, and so is of no use without.
    needs_gpus: bool,
    has_peers: bool,
}

impl Case<'_> {
    /// Those that ranks would get, or every one where that is not known.
    fn cards(&self) -> impl Iterator<Item = &Card> {
        // If none is visible and none was hidden, the driver is at fault.
        let are_hidden = self.facts.system.cuda_visible_devices.is_some();
        let visible = self.facts.visible_gpus.as_ref().filter(|all| are_hidden || !all.is_empty());
        let is_visible =
            move |card: &&Card| visible.is_none_or(|all| all.iter().any(|it| it.uuid == card.uuid));
        self.facts.gpus.iter().filter(is_visible)
    }

    fn capabilities(&self) -> impl Iterator<Item = (&Card, &Version)> {
        self.cards().filter_map(|card| Some((card, card.compute_capability.as_ref()?)))
    }

    fn has_gpus(&self) -> bool {
        self.cards().next().is_some()
    }

    fn has_several_ranks(&self) -> bool {
        self.has_peers || self.cards().count() > 1
    }
}

pub(crate) fn all(hosts: &[HostReport]) -> Vec<Verdict> {
    let mut verdicts: Vec<_> = hosts.iter().flat_map(|host| one(host, hosts.len() > 1)).collect();
    verdicts.extend(hosts::check(hosts));
    verdicts.extend(network::check(hosts));
    verdicts
}

fn one(host: &HostReport, has_peers: bool) -> Vec<Verdict> {
    let Some(facts) = &host.facts else { return vec![] };
    let is_for_cuda = host.worker.as_ref().map(|worker| worker.is_for_cuda());
    let case = Case { facts, needs_gpus: is_for_cuda == Some(true), has_peers };
    let checks = [
        driver::check,
        cards::check,
        service::check_libraries,
        toolkits::check,
        frameworks::check,
        machine::check,
    ];
    let mut verdicts: Vec<_> = checks.iter().flat_map(|check| check(&case)).collect();
    if is_for_cuda == Some(false) {
        // Nothing about CUDA can stop its ranks.
        verdicts.iter_mut().for_each(|verdict| verdict.level = verdict.level.max(Level::Warning));
    }
    if let Some(adapters) = host.worker.as_ref().and_then(|worker| worker.adapters.as_ref()) {
        verdicts.retain(|verdict| verdict.check != "no_gpu");
        if adapters.is_empty() && facts.failure(Probe::Adapters).is_none() {
            let cause = Adapter::why_none_is_usable(Some(&facts.adapters));
            let message = format!("the worker has no GPU to offer, because {cause}");
            verdicts.push(Verdict::new(Level::Problem, "no_adapter", message));
        }
    }
    verdicts.into_iter().map(|verdict| verdict.on(&host.host)).collect()
}

/// What bears on a launch, from the quick facts of hosts with GPUs and from the paths between hosts.
pub fn quick(hosts: &[HostReport]) -> Vec<Verdict> {
    let mut verdicts = network::check(hosts);
    for host in hosts {
        let Some(facts) = &host.facts else { continue };
        let case = Case { facts, needs_gpus: true, has_peers: hosts.len() > 1 };
        let found = service::check_libraries(&case).into_iter().chain(machine::check(&case));
        verdicts.extend(found.map(|verdict| verdict.on(&host.host)));
    }
    verdicts.retain(|verdict| verdict.level != Level::Note);
    merged(verdicts)
}

/// A path as one word for a shell.
fn quoted(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || "/._-+".contains(it));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
