//! `coord doctor --nodes`: asks every worker at once, and waits for none for long.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use coord_doctor::network::Bandwidth;
use coord_doctor::{HostReport, Level, Report, Verdict};
use coord_job::Inventory;
use coord_transport::{Keys, Role, is_refused};
use futures_util::FutureExt;
use futures_util::future::{Shared, join_all};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::hosts::Host;
use crate::network::bandwidth;
use crate::network::peer::{self, Peer};
use crate::network::survey::Survey;
use crate::placement::{self, ResourceRequest};
use crate::pool::dial::{REDIAL_INTERVAL, START_GRACE, check_protocol, explain};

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
    let located: Vec<_> = hosts.iter().map(|host| round.locate(host).shared()).collect();
    let examine = async |(host, peer): (&Host, Shared<_>)| round.examine(host, peer.await).await;
    let examined = join_all(hosts.iter().zip(located.clone()).map(examine)).shared();
    let networking = async {
        let halfway = round.started + examination.patience / 2;
        let prompt = join_all(located.iter().map(|peer| timeout_at(halfway, peer.clone()))).await;
        let mut peers: Vec<Peer> = prompt.into_iter().flatten().flatten().collect();
        let patience = examination.patience / 5;
        let survey = Survey {
            witnesses: WITNESSES,
            within_machines: true,
            patience,
            last_patience: None,
            answer_time: patience,
        };
        let reports = survey.run(&mut peers).await;
        // Probes that are still at work would slow the ring.
        let _ = timeout_at(halfway, examined.clone()).await;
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
            Some(HostReport { network, route, paths, unheard_callers, .. }) => {
                report = HostReport { network, route, paths, unheard_callers, ..report }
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

fn in_words(error: anyhow::Error) -> String {
    format!("{error:#}")
}

/// A host's report, and its worker's id.
type Examined = (HostReport, String);

struct Rounds<'a> {
    examination: Examination,
    keys: &'a Keys,
    started: Instant,
}

impl Rounds<'_> {
    async fn in_time<T>(
        &self,
        host: &Host,
        call: impl Future<Output = tonic::Result<T>>,
    ) -> Result<T> {
        // A worker's own account of a probe that hangs should arrive first.
        let wait = self.examination.patience + self.examination.patience / 5;
        let result = timeout_at(self.started + wait, call).await.map_err(|_| {
            anyhow!(
                "the host does not answer on port {} within {wait:?}. Check that it is up, that no \
                 firewall blocks the port and that coord-worker is not stuck, or give it time with \
                 --timeout 30",
                host.port
            )
        })?;
        result.map_err(|status| explain(&status, host, self.keys))
    }

    /// A worker that was only just started is dialled again for a while.
    async fn locate(&self, host: &Host) -> Result<Peer, String> {
        let grace = (self.examination.patience / 3).min(START_GRACE);
        let channel = coord_transport::connect(&host.address(), self.keys).map_err(in_words)?;
        let locating = async {
            loop {
                match Peer::locate(host, channel.clone()).await {
                    Err(status) if is_refused(&status) && self.started.elapsed() < grace => {
                        sleep(REDIAL_INTERVAL).await;
                    }
                    result => return result,
                }
            }
        };
        self.in_time(host, locating).await.map_err(in_words)
    }

    async fn examine(&self, host: &Host, peer: Result<Peer, String>) -> Examined {
        let mut report = HostReport::new(host.to_string());
        // The probes get what connecting has left, in round figures, so that hosts report alike.
        let step = self.examination.patience / 15;
        let spent = step * self.started.elapsed().div_duration_f64(step) as u32;
        let patience = self.examination.patience.saturating_sub(spent).max(step);
        let examining = async {
            let client = peer.map_err(anyhow::Error::msg)?.client;
            let reply = self.in_time(host, peer::examine(client, patience, false)).await?;
            report.offer(
                reply.release.clone(),
                reply.cpu_slots,
                reply.wgpu.then_some(reply.adapters),
            );
            check_protocol(reply.protocol, &reply.release)?;
            report.facts = Some(serde_json::from_str(&reply.facts)?);
            Ok(reply.worker_id)
        };
        let worker_id = examining.await.map_err(|error| report.error = Some(in_words(error)));
        (report, worker_id.unwrap_or_default())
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
        let facts = report.facts.as_ref()?;
        let worker = report.worker.as_ref()?;
        let (cpu_slots, gpus) = (worker.cpu_slots, worker.gpus(facts));
        let anywhere = std::net::Ipv4Addr::UNSPECIFIED.into();
        // A host that offers nothing has a verdict of its own.
        (cpu_slots > 0 || !gpus.is_empty()).then(|| Inventory {
            worker_id: worker_id.clone(),
            machine: facts.system.machine.clone(),
            processors: 1,
            gpus,
            // A missing NCCL has a verdict of its own.
            uses_nccl: false,
            cpu_slots,
            memory_bytes: None,
            tasks: vec![],
            worker_address: anywhere,
            coordinator_address: anywhere,
        })
    };
    let inventories: Vec<_> = examined.iter().map(inventory).collect();
    let offers = hosts.iter().zip(&inventories).filter_map(|(host, it)| Some((host, it.as_ref()?)));
    let error = placement::place(&Vec::from_iter(offers), ResourceRequest::default()).err()?;
    Some(Verdict::of_error("hosts_file", &format!("{error:#}")))
}
