//! A run from start to end: muster the hosts, prepare them, start the ranks, collect, and again.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_job::OrRefuse;
use coord_proto::wire::to_programs::Message as Request;
use coord_proto::wire::{Prepared, StartProgram};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::sync::mpsc;

use super::collection::Collection;
use super::crew::{Crew, Held, Node};
use super::delivery::Delivery;
use super::environment::Start;
use super::group::{Failure, Muster, Verdict};
use super::news::{Desk, Seat};
use super::outputs::Outputs;
use super::remote::{Remote, Unreachable};
use super::torn::Ending;
use super::{Plan, blame, stopped};
use crate::folder::status::{RankStatus, State};
use crate::folder::{Durability, JobFolder};
use crate::placement::Member;
use crate::{Interruptions, Site};

/// For the news of a host whose call has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// For the workers to hang up, and after a stop for our output to be read.
const CLOSING_DEADLINE: Duration = Duration::from_secs(10);

/// Runs the plan to its end. `approve` may refuse the ranks' places before anything is sent.
pub async fn run(
    plan: &Plan,
    site: Site,
    folder: &JobFolder,
    mut interruptions: Interruptions,
    approve: impl FnOnce(&[Member]) -> Result<()>,
) -> Result<()> {
    let delivery = Delivery::new(plan).or_refuse()?;
    let (remarker, remarks) = mpsc::unbounded_channel();
    let outputs = Outputs::open(plan, folder, remarker.clone()).or_refuse()?;
    let collection = plan.checkpoints.as_ref().map(|_| Collection::open(folder, remarker));
    let collection = collection.transpose().or_refuse()?;
    let crew = tokio::select! {
        crew = Crew::assemble(site, plan, outputs.job_id.clone(), folder) => crew.or_refuse()?,
        () = interruptions.stop() => return folder.note_early_stop().and(Err(stopped())),
    };
    let places = crew.nodes()?.into_iter().flat_map(|node| vec![node.place; node.ranks.len()]);
    approve(&places.collect::<Vec<_>>()).or_refuse()?;
    let desk = Desk::new(crew, plan, folder, interruptions, remarks)?;
    let run_id = plan.run_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let mut run = Run { plan, run_id, folder, desk, delivery, collection, outputs };
    let ending = run.until_the_end().await;
    let ending = run.collect_last_outputs(ending).await;
    run.close(ending).await
}

struct Run<'a> {
    plan: &'a Plan,
    run_id: String,
    folder: &'a JobFolder,
    desk: Desk<'a>,
    delivery: Delivery<'a>,
    collection: Option<Collection<'a>>,
    outputs: Outputs<'a>,
}

impl Desk<'_> {
    /// Attends to everything else while `work` goes on. `None` if `gives_up` came true first.
    async fn during<T>(
        &mut self,
        work: impl Future<Output = T>,
        gives_up: impl Fn(&Self) -> bool,
    ) -> Option<T> {
        let mut work = std::pin::pin!(work);
        while !gives_up(self) {
            tokio::select! {
                result = &mut work => return Some(result),
                () = self.attend() => {}
            }
        }
        None
    }

    /// Only a further Ctrl-C cuts this short.
    async fn while_collecting<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.look_after_folder(true);
        let aborts = self.aborts;
        let result = self.during(work, |desk| desk.aborts > aborts).await;
        self.pass_on_remarks();
        result.context("it was interrupted").flatten()
    }
}

impl Run<'_> {
    async fn until_the_end(&mut self) -> Result<State> {
        loop {
            let Some((nodes, prepared)) = self.get_ready().await? else {
                return Ok(State::Stopped);
            };
            self.start(&nodes, &prepared)?;
            self.desk.crew.set_unfit(&[]);
            let verdict = self.watch(&nodes).await;
            if verdict == Verdict::Finished {
                self.desk.ending = Ending::default();
            }
            let verdict = self.check_copies(&nodes, verdict).await;
            let collected = self.collect_at_rest(&nodes).await;
            if let (Verdict::Restart(_) | Verdict::Failed(_), Err(error)) = (&verdict, &collected) {
                self.desk.console.warn(format!("{error:#}"));
            }
            match verdict {
                Verdict::Finished => return collected.map(|()| State::Finished),
                Verdict::Stopped => return collected.map(|()| State::Stopped),
                Verdict::Failed(failure) => bail!(self.account(&failure)),
                Verdict::Restart(failure) => {
                    let (count, most) = (self.desk.group.starts(), self.plan.rules.max_restarts);
                    let account = self.account(&failure);
                    self.desk.console.warn(account);
                    self.desk.console.say(format!("restart {count} of at most {most}"));
                    (self.desk.status.state, self.desk.status.restarts) =
                        (State::Starting, Some(count));
                }
            }
        }
    }

    fn account(&self, failure: &Failure) -> String {
        let rank = failure.rank;
        blame::account(
            failure,
            &self.desk.status.ranks[rank].host,
            &self.desk.seats[rank].last_lines,
        )
    }

    /// `None` if the run was stopped meanwhile.
    async fn get_ready(&mut self) -> Result<Option<(Vec<Node>, Vec<Prepared>)>> {
        let (mut troubled_since, mut left_out) = (None, vec![]);
        while self.muster().await? {
            let (nodes, plan) = (self.desk.crew.nodes()?, self.plan);
            let preparing =
                prepare(&nodes, &mut self.delivery, &mut self.outputs, self.collection.as_mut());
            let Some(result) = self.desk.during(preparing, |it| it.group.is_stopping()).await
            else {
                break;
            };
            let (crew, unfit) = (&self.desk.crew, std::mem::take(&mut self.delivery.unfit));
            let can_spare_them = self.desk.group.starts() > 0
                && !unfit.is_empty()
                && nodes.len() >= plan.rules.min_hosts + unfit.len();
            let is_whole = nodes.iter().all(|node| crew.still_has(node))
                && !crew.stations.iter().flat_map(|it| &it.held).any(|held| held.is_leaving);
            match result {
                Ok(prepared) if is_whole => return Ok(Some((nodes, prepared))),
                Err(_) if can_spare_them => {
                    left_out.extend(unfit);
                    self.desk.crew.set_unfit(&left_out);
                }
                Err(error) if is_whole => {
                    // A host's loss may show in a call before its heartbeats are missed.
                    let now = self.desk.now();
                    let patience = match error.is::<Unreachable>() {
                        true => 2 * plan.heartbeat_timeout,
                        false if self.desk.group.starts() > 0 => 4 * RETRY_PAUSE,
                        false => Duration::ZERO,
                    };
                    if now >= *troubled_since.get_or_insert(now) + patience {
                        return Err(error);
                    }
                    self.desk.during(tokio::time::sleep(RETRY_PAUSE), |_| false).await;
                }
                _ => troubled_since = None,
            }
        }
        Ok(None)
    }

    /// Waits for enough hosts. Returns false if the run was stopped meanwhile.
    async fn muster(&mut self) -> Result<bool> {
        if let Err(error) = self.collect_outputs(|held| held.is_leaving).await {
            self.desk.console.warn(format!("{error:#}"));
        }
        let (desk, rules) = (&mut self.desk, self.plan.rules);
        let since = desk.now();
        desk.crew.release(|held| held.is_leaving);
        while !desk.group.is_stopping() {
            let (hosts, waited) = (desk.crew.ready().count(), desk.now() - since);
            let shortfall =
                || format!("only {hosts} of the {} hosts needed answer", rules.min_hosts);
            match desk.group.muster(hosts, waited) {
                Muster::Start => return Ok(true),
                Muster::Wait if desk.status.waiting_for.is_some() => {}
                Muster::Wait => {
                    desk.console.say(format!(
                        "{}; waiting up to {:?}",
                        shortfall(),
                        rules.join_timeout
                    ));
                    (desk.status.state, desk.status.waiting_for) =
                        (State::Waiting, Some(shortfall()));
                }
                Muster::TooFew => bail!(
                    "{}, after {:?} (--join_timeout). With --nnodes MIN:MAX a run goes on with fewer\n{}",
                    shortfall(),
                    rules.join_timeout,
                    desk.crew.absences().join("\n")
                ),
            }
            desk.attend().await;
        }
        Ok(false)
    }

    fn start(&mut self, nodes: &[Node], prepared: &[Prepared]) -> Result<()> {
        let desk = &mut self.desk;
        let (restarts, hosts) = (desk.group.starts(), remotes(nodes.iter()));
        let outputs =
            self.plan.code.as_ref().map(|_| self.outputs.expect_from(&hosts, restarts + 1));
        let checkpoints = self.collection.as_mut().map(|it| it.expect_from(&hosts, prepared));
        // A disk that has filled since the first start is no reason to end the run.
        if restarts == 0 {
            outputs.into_iter().chain(checkpoints).collect::<Result<()>>()?;
        }
        desk.ending = Ending::default();
        desk.pass_on_remarks();
        if restarts == 0 {
            self.folder.announce_page();
        }
        let start = Start { plan: self.plan, run_id: &self.run_id, restarts, nodes, prepared };
        let (world, mut statuses) = (start.world(), vec![]);
        let orphan_grace_ms = desk.group.orphan_grace(desk.crew.stations.len()).as_millis() as u64;
        desk.seats.clear();
        desk.console.prefixes.clear();
        for (index, node) in nodes.iter().enumerate() {
            for (local_rank, rank) in node.ranks.clone().enumerate() {
                let invocation = Some(start.invocation(index, rank));
                let shards = self.delivery.shards_of(rank, world, &prepared[index]);
                let gpus = start.gpus(index, rank).map(|(_, uuid)| uuid).collect();
                let request = StartProgram { rank, invocation, gpus, shards, orphan_grace_ms };
                desk.console.prefixes.push(start.line_prefix(index, rank));
                desk.crew.send(node.station, Request::Start(request));
                desk.seats.push(Seat::on(node.station));
                let host = desk.crew.stations[node.station].host.to_string();
                let gpus = &node.place.visible_gpus;
                let gpu = gpus.get(local_rank % gpus.len().max(1));
                let device = gpu.map_or("cpu", |gpu| &gpu.uuid).into();
                let device_name = gpu.map(|gpu| gpu.name.clone());
                statuses.push(RankStatus {
                    rank,
                    host,
                    device,
                    device_name,
                    ..RankStatus::default()
                });
            }
        }
        let now = desk.now();
        desk.group.start(desk.seats.iter().map(|seat| seat.station), now);
        (desk.status.state, desk.status.waiting_for) = (State::Running, None);
        desk.status.ranks = statuses;
        for absence in desk.crew.absences() {
            desk.console.warn(format!("starting without {absence}"));
        }
        let plural = |count: usize| if count == 1 { "" } else { "s" };
        desk.console.say(format!(
            "starting {world} rank{} on {} host{}, which meet at {} port {}; their logs are in {}",
            plural(world as usize),
            nodes.len(),
            plural(nodes.len()),
            start.master_address(),
            prepared[0].master_port,
            self.folder.path().display()
        ));
        Ok(())
    }

    /// Until no process of this start is left.
    async fn watch(&mut self, nodes: &[Node]) -> Verdict {
        let desk = &mut self.desk;
        if let Some((collection, wanted)) =
            self.collection.as_mut().zip(self.plan.checkpoints.as_ref())
        {
            let hosts = remotes(nodes.iter());
            let collecting = collection.keep_collecting(&hosts, wanted.interval);
            desk.during(collecting, |desk| !desk.group.is_undisturbed()).await;
        }
        loop {
            match desk.group.take_verdict() {
                Some(verdict) => return verdict,
                None => desk.attend().await,
            }
        }
    }

    /// Ranks that exit with 0 have not finished if their results are gone.
    async fn check_copies(&mut self, nodes: &[Node], mut verdict: Verdict) -> Verdict {
        if self.plan.code.is_none() {
            return verdict;
        }
        let checks = join_all(nodes.iter().map(|node| node.remote.has_lost_copy()));
        // A host that does not answer is found out when its files are collected.
        let checks = self.desk.while_collecting(checks.map(Ok)).await.unwrap_or_default();
        for (node, _) in nodes.iter().zip(checks).filter(|(_, lost)| matches!(lost, Ok(true))) {
            if verdict == Verdict::Finished {
                let now = self.desk.now();
                verdict = self.desk.group.note_lost_copy(node.ranks.start as usize, now);
            } else {
                self.desk.console.warn(blame::lost_copy(&node.remote.name));
            }
        }
        verdict
    }

    async fn collect_at_rest(&mut self, nodes: &[Node]) -> Result<()> {
        let Some(collection) = &mut self.collection else { return Ok(()) };
        let desk = &mut self.desk;
        let hosts = remotes(nodes.iter().filter(|node| desk.crew.still_has(node)));
        collection.ending = desk.ending.clone();
        desk.while_collecting(collection.collect(&hosts)).await.context(
            "the checkpoints stay on the hosts until the next run with this --output_dir, since they could not be collected",
        )?;
        if hosts.len() == nodes.len() {
            collection.note_complete();
        }
        if let Some(why) = &collection.left_out {
            bail!("not all of the checkpoint folder was collected: {why}");
        }
        Ok(())
    }

    /// From each of the chosen hosts, even if another fails.
    async fn collect_outputs(&mut self, is_chosen: fn(&Held) -> bool) -> Result<()> {
        let held = self.desk.crew.stations.iter().flat_map(|station| &station.held);
        let hosts: Vec<_> = held.filter(|it| is_chosen(it)).map(|it| it.remote.clone()).collect();
        let (ending, collection) = (self.desk.ending.clone(), self.collection.as_ref());
        let collecting = async {
            let mut result = Ok(());
            for host in &hosts {
                result =
                    result.and(self.outputs.collect(host, &ending, collection).await.map(drop));
            }
            result
        };
        self.desk
            .while_collecting(collecting)
            .await
            .context("the program's files were not collected")
    }

    /// A run has not succeeded while the files of its last start are not home.
    async fn collect_last_outputs(&mut self, ending: Result<State>) -> Result<State> {
        let starts = self.desk.group.starts();
        if starts == 0 || self.plan.code.is_none() {
            return ending;
        }
        if let Err(error) = self.collect_outputs(|_| true).await {
            self.desk.console.warn(format!("{error:#}"));
        }
        let Outputs { owed, job_id, .. } = &self.outputs;
        if owed.is_empty() {
            return ending;
        }
        // The folder may have been deleted and made again.
        let _ = self.outputs.store_id();
        let hosts = Vec::from_iter(owed.keys().cloned()).join(", ");
        let account = format!(
            "what the program wrote on {hosts} is still in the worker's state folder, under jobs-1/{job_id}. The next run there with --output_dir {} collects it, even one of the command `true`",
            self.folder.path().display()
        );
        if ending.is_ok() && owed.values().any(|&start| start == starts) {
            bail!(account);
        }
        self.desk.console.warn(account);
        ending
    }

    /// Frees the workers, completes the job's folder, and lets the output be read.
    async fn close(self, ending: Result<State>) -> Result<()> {
        let mut desk = self.desk;
        desk.is_closing = true;
        desk.crew.release(|_| true);
        let are_free = |desk: &Desk| desk.crew.stations.iter().all(|it| it.held.is_none());
        desk.during(tokio::time::sleep(CLOSING_DEADLINE), are_free).await;
        if desk.group.starts() == 0 && ending.is_err() {
            return ending.map(drop).or_refuse();
        }
        desk.status.waiting_for = None;
        match &ending {
            Ok(state) => {
                desk.status.state = *state;
                match state {
                    State::Stopped => desk.console.record(&stopped().to_string()),
                    _ => desk.console.say(state.to_string()),
                }
            }
            Err(error) => {
                let error = format!("{error:#}");
                desk.console.record(&error);
                (desk.status.state, desk.status.error) = (State::Failed, Some(error));
            }
        }
        desk.look_after_folder(true);
        desk.publish(Durability::Synced);
        let is_shown = |desk: &Desk| !desk.console.is_behind() || desk.aborts > 0;
        desk.during(std::future::pending::<()>(), |it| is_shown(it) || it.group.is_stopping())
            .await;
        let is_over = |desk: &Desk| is_shown(desk) || desk.console.is_stalled();
        desk.during(tokio::time::sleep(CLOSING_DEADLINE), is_over).await;
        if ending? == State::Stopped { Err(stopped()) } else { Ok(()) }
    }
}

fn remotes<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<Remote> {
    nodes.map(|node| node.remote.clone()).collect()
}

async fn prepare(
    nodes: &[Node],
    delivery: &mut Delivery<'_>,
    outputs: &mut Outputs<'_>,
    collection: Option<&mut Collection<'_>>,
) -> Result<Vec<Prepared>> {
    for node in nodes {
        outputs.clear(&node.remote).await.context("an earlier run's files were not collected")?;
        delivery.check_copy(node).await?;
    }
    let prepared = delivery.prepare(nodes, &outputs.cleared).await?;
    let has_sent_shards = delivery.send_shards(nodes).await?;
    if let Some(collection) = collection {
        let hosts = remotes(nodes.iter());
        // A host may have something newer than our copy, which must not be overwritten.
        collection.collect(&hosts).await?;
        collection.offer(&hosts).await?;
    } else if !has_sent_shards {
        return Ok(prepared);
    }
    // The port was free, but that may be long ago by now.
    delivery.prepare(nodes, &outputs.cleared).await
}
