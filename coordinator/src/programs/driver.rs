//! A run from start to end: muster the hosts, prepare them, start the ranks, collect, and again.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_job::OrRefuse;
use coord_proto::wire::to_programs::Message as Request;
use coord_proto::wire::{Prepared, StartProgram};
use tokio::sync::mpsc;

use super::collection::Collection;
use super::crew::{Crew, Node};
use super::delivery::Delivery;
use super::environment::Start;
use super::group::{Failure, Muster, Verdict};
use super::news::{Desk, Seat};
use super::remote::{Remote, Unreachable};
use super::{Plan, blame};
use crate::folder::status::{RankStatus, State};
use crate::folder::{Durability, JobFolder};
use crate::placement::Member;
use crate::{Interruptions, Site};

/// While a copy of the code holds the only checkpoints, as when our own disk is full.
const COLLECTION_RETRIES: u32 = 60;
const COLLECTION_PAUSE: Duration = Duration::from_secs(10);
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
    let collection = plan.checkpoints.as_ref().map(|_| Collection::open(folder, remarker));
    let collection = collection.transpose().or_refuse()?;
    let crew = tokio::select! {
        crew = Crew::assemble(site, plan, folder) => crew.or_refuse()?,
        () = interruptions.stop() => return folder.note_early_stop(),
    };
    let places = crew.nodes()?.into_iter().flat_map(|node| vec![node.place; node.ranks.len()]);
    approve(&places.collect::<Vec<_>>()).or_refuse()?;
    let desk = Desk::new(crew, plan.rules, folder, interruptions, remarks)?;
    let run_id = plan.run_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let mut run = Run { plan, run_id, folder, desk, delivery, collection };
    let ending = run.until_the_end().await;
    run.close(ending).await
}

struct Run<'a> {
    plan: &'a Plan,
    run_id: String,
    folder: &'a JobFolder,
    desk: Desk<'a>,
    delivery: Delivery<'a>,
    collection: Option<Collection>,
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
}

impl Run<'_> {
    async fn until_the_end(&mut self) -> Result<State> {
        loop {
            let Some((nodes, prepared)) = self.get_ready().await? else {
                return Ok(State::Stopped);
            };
            self.start(&nodes, &prepared);
            self.desk.crew.set_unfit(&[]);
            let verdict = self.watch(&nodes).await;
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
            let preparing = prepare(&nodes, &mut self.delivery, self.collection.as_mut());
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

    fn start(&mut self, nodes: &[Node], prepared: &[Prepared]) {
        let desk = &mut self.desk;
        let restarts = desk.group.starts();
        desk.pass_on_remarks();
        if restarts == 0 {
            self.folder.announce_page();
        }
        let start = Start { plan: self.plan, run_id: &self.run_id, restarts, nodes, prepared };
        let (world, mut statuses) = (start.world(), vec![]);
        desk.seats.clear();
        for (index, node) in nodes.iter().enumerate() {
            let gpus: Vec<_> = node.place.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
            for (local_rank, rank) in node.ranks.clone().enumerate() {
                let invocation = Some(start.invocation(index, rank));
                let shards = self.delivery.shards_of(rank, world, &prepared[index]);
                let request = StartProgram { rank, invocation, gpus: gpus.clone(), shards };
                desk.crew.send(node.station, Request::Start(request));
                desk.seats.push(Seat::on(node.station));
                let host = desk.crew.stations[node.station].host.to_string();
                let gpu = node.place.visible_gpus.get(local_rank % gpus.len().max(1));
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

    async fn collect_at_rest(&mut self, nodes: &[Node]) -> Result<()> {
        let Some(collection) = &mut self.collection else { return Ok(()) };
        let (desk, mut retries) = (&mut self.desk, 0);
        loop {
            let hosts = remotes(nodes.iter().filter(|node| desk.crew.still_has(node)));
            let result = desk.during(collection.collect(&hosts), |desk| desk.is_aborted).await;
            desk.pass_on_remarks();
            let result = result.context("it was interrupted").flatten();
            let Err(error) = result.context("the checkpoints were not collected") else {
                return Ok(());
            };
            let is_hopeless = desk.is_aborted || error.is::<Unreachable>();
            if is_hopeless || self.plan.code.is_none() || retries == COLLECTION_RETRIES {
                return Err(error);
            } else if retries == 0 {
                desk.console.warn(format!("{error:#}. Trying again for ten minutes, since the hosts' copies go with the run"));
            }
            retries += 1;
            desk.during(tokio::time::sleep(COLLECTION_PAUSE), |desk| desk.is_aborted).await;
        }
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
                desk.console.say(state.to_string());
            }
            Err(error) => {
                let error = format!("{error:#}");
                desk.console.record(&error);
                (desk.status.state, desk.status.error) = (State::Failed, Some(error));
            }
        }
        desk.publish(Durability::Synced);
        let is_shown = |desk: &Desk| !desk.console.is_behind() || desk.is_aborted;
        desk.during(std::future::pending::<()>(), |it| is_shown(it) || it.group.is_stopping())
            .await;
        desk.during(tokio::time::sleep(CLOSING_DEADLINE), is_shown).await;
        ending.map(drop)
    }
}

fn remotes<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<Remote> {
    nodes.map(|node| node.remote.clone()).collect()
}

async fn prepare(
    nodes: &[Node],
    delivery: &mut Delivery<'_>,
    collection: Option<&mut Collection>,
) -> Result<Vec<Prepared>> {
    let prepared = delivery.prepare(nodes).await?;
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
    delivery.prepare(nodes).await
}
