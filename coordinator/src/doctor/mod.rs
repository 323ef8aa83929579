//! `coord doctor --nodes`: asks every worker at once, and waits for none for long.

mod bandwidth;
pub(crate) mod peer;
pub(crate) mod survey;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use coord_doctor::network::Bandwidth;
use coord_doctor::{HostReport, Level, Report, Verdict};
use coord_job::Inventory;
use coord_proto::wire::doctor_client::DoctorClient;
use coord_transport::{Keys, Role};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tonic::transport::Channel;

use crate::cluster::dial::{REDIAL_INTERVAL, check_protocol, explain};
use crate::hosts::Host;
use crate::placement::{self, Wishes};
use peer::Peer;
use survey::Survey;

/// So in a cluster of up to 65 hosts, each dials all the others.
const WITNESSES: usize = 64;

#[derive(Clone, Copy)]
pub struct Examination {
    /// For a host's probes. Every other wait is a part of it.
    pub patience: Duration,
    /// For how long the all-reduce is timed. Zero leaves it out.
    pub all_reduce_time: Duration,
}

impl Default for Examination {
    fn default() -> Self {
        Self { patience: Duration::from_millis(1500), all_reduce_time: Duration::from_millis(200) }
    }
}

/// Fails only over the keys. Whatever is wrong with a host is in the report.
pub async fn examine(
    hosts: &[Host],
    keys_folder: &Path,
    examination: Examination,
) -> Result<Report> {
    let keys = Keys::load(keys_folder, Role::Coordinator)?;
    let round = Rounds { examination, keys: &keys, started: Instant::now() };
    let channels = hosts.iter().map(|host| coord_transport::connect(&host.address(), &keys));
    let channels: Vec<_> = channels.collect::<Result<_>>()?;
    let workers = || hosts.iter().zip(channels.iter().cloned());

    let examined = join_all(workers().map(|(host, channel)| round.examine(host, channel))).shared();
    let networking = async {
        let located = join_all(workers().map(|(host, channel)| round.locate(host, channel))).await;
        let mut peers: Vec<_> = located.into_iter().flatten().collect();
        let patience = examination.patience / 5;
        let reports =
            Survey { witnesses: WITNESSES, within_machines: true, patience }.run(&mut peers).await;
        // Probes that are still at work would slow the ring.
        let _ = timeout_at(round.started + examination.patience / 2, examined.clone()).await;
        let timed = round.time(&bandwidth::connected(&peers, &reports)).await;
        (reports, timed)
    };
    let (examined, (surveyed, timed)) = tokio::join!(examined.clone(), networking);

    let mut surveyed: HashMap<_, _> =
        surveyed.into_iter().map(|it| (it.host.clone(), it)).collect();
    let mut verdicts = Vec::from_iter(misplacement(hosts, &examined));
    verdicts.extend(timed.as_ref().err().map(|error| {
        Verdict::new(
            Level::Warning,
            "all_reduce_failed",
            format!("the all-reduce failed: {error:#}"),
        )
    }));
    let mut reports = vec![];
    for (mut report, _) in examined {
        match surveyed.remove(&report.host) {
            Some(HostReport { network, route, paths, .. }) => {
                (report.network, report.route, report.paths) = (network, route, paths)
            }
            None if report.error.is_none() => verdicts.push(not_surveyed().on(&report.host)),
            None => {}
        }
        reports.push(report);
    }
    Ok(Report::new(reports, timed.unwrap_or_default(), verdicts))
}

fn not_surveyed() -> Verdict {
    Verdict::new(
        Level::Warning,
        "not_checked",
        "it did not tell its addresses in time, so its network was not checked",
    )
    .fix("Give it time with --timeout 30")
}

/// A host's report, and its worker's id.
type Examined = (HostReport, String);

struct Rounds<'a> {
    examination: Examination,
    keys: &'a Keys,
    started: Instant,
}

impl Rounds<'_> {
    /// A worker that was only just started is dialled again for a while.
    async fn call<T, F>(&self, host: &Host, wait: Duration, call: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = tonic::Result<T>>,
    {
        let grace = (self.examination.patience / 3).min(Duration::from_secs(1));
        let calling = async {
            loop {
                match call().await {
                    Err(status)
                        if coord_transport::is_refused(&status)
                            && self.started.elapsed() < grace =>
                    {
                        sleep(REDIAL_INTERVAL).await
                    }
                    result => return result.map_err(|status| explain(&status, host, self.keys)),
                }
            }
        };
        tokio::select! {
            biased;
            result = calling => result,
            () = sleep_until(self.started + wait) => Err(anyhow!(
                "the host does not answer on port {} within {wait:?}. Check that it is up, that no \
                 firewall blocks the port and that coord-worker is not stuck, or give it time with --timeout 30",
                host.port
            )),
        }
    }

    async fn examine(&self, host: &Host, channel: Channel) -> Examined {
        let (mut report, patience) = (HostReport::new(host.to_string()), self.examination.patience);
        let examining = async {
            let call = || peer::examine(DoctorClient::new(channel.clone()), patience, false);
            // The worker's own account of a probe that hangs should arrive first.
            let reply = self.call(host, patience + patience / 5, call).await?;
            report.offer(reply.release.clone(), reply.cpu_slots);
            check_protocol(reply.protocol, &reply.release)?;
            report.facts = Some(serde_json::from_str(&reply.facts)?);
            anyhow::Ok(reply.worker_id)
        };
        let worker_id = examining.await.map_err(|error| report.error = Some(format!("{error:#}")));
        (report, worker_id.unwrap_or_default())
    }

    async fn locate(&self, host: &Host, channel: Channel) -> Option<Peer> {
        self.call(host, self.examination.patience / 2, || Peer::locate(host, channel.clone()))
            .await
            .ok()
    }

    async fn time(&self, peers: &[&Peer]) -> Result<Option<Bandwidth>> {
        let Examination { patience, all_reduce_time } = self.examination;
        if peers.len() < 2 || all_reduce_time.is_zero() {
            return Ok(None);
        }
        let wait = patience / 2 + all_reduce_time;
        let timed = timeout(wait, bandwidth::measure(peers, all_reduce_time)).await;
        timed
            .map_err(|_| anyhow!("it did not end within {wait:?}. Give it time with --timeout 30"))?
            .map(Some)
    }
}

/// What a launch would say of the hosts file, given what the workers offer.
fn misplacement(hosts: &[Host], examined: &[Examined]) -> Option<Verdict> {
    let inventory = |(report, worker_id): &Examined| {
        let (facts, cpu_slots) = (report.facts.as_ref()?, report.worker.as_ref()?.cpu_slots);
        let gpus = facts.visible_gpus.clone().filter(|_| cpu_slots == 0).unwrap_or_default();
        let anywhere = std::net::Ipv4Addr::UNSPECIFIED.into();
        // A host that offers nothing has a verdict of its own.
        (cpu_slots > 0 || !gpus.is_empty()).then(|| Inventory {
            worker_id: worker_id.clone(),
            machine: facts.system.machine.clone(),
            processors: 1,
            gpus,
            cpu_slots,
            tasks: vec![],
            worker_address: anywhere,
            coordinator_address: anywhere,
        })
    };
    let inventories: Vec<_> = examined.iter().map(inventory).collect();
    let offers = hosts.iter().zip(&inventories).filter_map(|(host, it)| Some((host, it.as_ref()?)));
    let error = placement::place(&Vec::from_iter(offers), Wishes::default()).err()?;
    Some(Verdict::of_error("hosts_file", &format!("{error:#}")))
}
