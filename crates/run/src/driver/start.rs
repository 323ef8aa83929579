//! Waits for enough hosts, prepares them, and starts the ranks.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_cluster::files::Unreachable;
use coord_folder::status::State;
use coord_job::{EventKind, counted};
use coord_proto::wire::to_programs::Message as Request;
use coord_proto::wire::{Prepared, StartProgram};

use super::{Run, files_of};
use crate::collection::Collection;
use crate::delivery::Delivery;
use crate::environment::Start;
use crate::group::{Rendezvous, Rules};
use crate::hosts::{self, Node, request};
use crate::outputs::Outputs;
use crate::supervisor::RankState;
use crate::torn::Ending;

/// For the loss of a host whose call has failed to be noticed.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

impl Run<'_> {
    /// `None` if the run was stopped meanwhile.
    pub(super) async fn get_ready(&mut self) -> Result<Option<(Vec<Node>, Vec<Prepared>)>> {
        let mut troubled_since = None;
        let mut left_out = vec![];
        while self.rendezvous().await? {
            let plan = self.plan;
            let nodes = hosts::nodes(&self.supervisor.pool, plan)?;
            let preparing =
                prepare(&nodes, &mut self.delivery, &mut self.outputs, self.collection.as_mut());
            let Some(result) = self.supervisor.during(preparing, |it| it.group.is_stopping()).await
            else {
                break;
            };
            let unfit = std::mem::take(&mut self.delivery.unfit);
            let can_spare_them = self.supervisor.group.starts() > 0
                && !unfit.is_empty()
                && nodes.len() >= plan.options.rules.min_hosts + unfit.len();
            let pool = &self.supervisor.pool;
            let is_whole = nodes.iter().all(|node| node.is_in(pool))
                && !pool.hosts.iter().any(hosts::is_leaving);
            match result {
                Ok(prepared) if is_whole => return Ok(Some((nodes, prepared))),
                Err(_) if can_spare_them => {
                    left_out.extend(unfit);
                    hosts::set_unfit(&mut self.supervisor.pool, &left_out);
                }
                Err(error) if is_whole => {
                    // A host's loss may show in a call before its heartbeats are missed.
                    let now = self.supervisor.now();
                    let patience = match error.is::<Unreachable>() {
                        true => 2 * plan.options.heartbeat_timeout,
                        false if self.supervisor.group.starts() > 0 => 4 * RETRY_PAUSE,
                        false => Duration::ZERO,
                    };
                    if now >= *troubled_since.get_or_insert(now) + patience {
                        return Err(error);
                    }
                    self.supervisor.during(tokio::time::sleep(RETRY_PAUSE), |_| false).await;
                }
                _ => troubled_since = None,
            }
        }
        Ok(None)
    }

    /// Waits for enough hosts. Returns false if the run was stopped meanwhile.
    async fn rendezvous(&mut self) -> Result<bool> {
        if let Err(error) = self.collect_outputs(hosts::is_leaving).await {
            self.console.warn(format!("{error:#}"));
        }
        let supervisor = &mut self.supervisor;
        let Rules { min_hosts, join_timeout, .. } = self.plan.options.rules;
        let since = supervisor.now();
        hosts::release(&supervisor.pool, hosts::is_leaving);
        while !supervisor.group.is_stopping() {
            let ready = supervisor.pool.hosts.iter().filter(|it| hosts::is_ready(it)).count();
            let waited = supervisor.now() - since;
            let shortfall = || format!("only {ready} of the {min_hosts} hosts needed answer");
            match supervisor.group.rendezvous(ready, waited) {
                Rendezvous::Start => return Ok(true),
                Rendezvous::Wait if supervisor.status.waiting_for.is_some() => {}
                Rendezvous::Wait => {
                    self.console.say(format!("{}; waiting up to {join_timeout:?}", shortfall()));
                    supervisor.status.state = State::Waiting;
                    supervisor.status.waiting_for = Some(shortfall());
                    supervisor.record(EventKind::Waiting, None, shortfall());
                }
                Rendezvous::TooFew => bail!(
                    "{}, after {join_timeout:?} (--join_timeout). With --nnodes MIN:MAX a run goes on with fewer\n{}",
                    shortfall(),
                    hosts::absences(&supervisor.pool).join("\n")
                ),
            }
            supervisor.next_event().await;
        }
        Ok(false)
    }

    pub(super) fn start(&mut self, nodes: &[Node], prepared: &[Prepared]) -> Result<()> {
        let supervisor = &mut self.supervisor;
        let restarts = supervisor.group.starts();
        let files = files_of(nodes.iter());
        let outputs =
            self.plan.code.as_ref().map(|_| self.outputs.expect_from(&files, restarts + 1));
        let checkpoints = self.collection.as_mut().map(|it| it.expect_from(&files, prepared));
        // A disk that has filled since the first start is no reason to end the run.
        if restarts == 0 {
            outputs.into_iter().chain(checkpoints).collect::<Result<()>>()?;
            self.folder.announce_page();
            if self
                .folder
                .earlier_status()
                .is_ok_and(|it| it.is_some_and(|it| it.state.is_under_way()))
            {
                let reason = "the last run's coordinator died, and its ranks with it".into();
                supervisor.record(EventKind::CoordinatorLost, None, reason);
            }
        }
        supervisor.ending = Ending::default();
        let start = Start { plan: self.plan, run_id: &self.run_id, restarts, nodes, prepared };
        let world = start.world();
        let mut statuses = vec![];
        let orphan_grace_ms =
            supervisor.group.orphan_grace(supervisor.pool.hosts.len()).as_millis() as u64;
        supervisor.ranks.clear();
        for (index, node) in nodes.iter().enumerate() {
            for (local_rank, rank) in node.ranks.clone().enumerate() {
                let invocation = Some(start.invocation(index, rank));
                let shards = self.delivery.shards_of(rank, world, &prepared[index]);
                let gpus = start.gpus(index, rank).map(|(_, uuid)| uuid).collect();
                let program = StartProgram { rank, invocation, gpus, shards, orphan_grace_ms };
                let host = &supervisor.pool.hosts[node.host];
                host.send(request(Request::Start(program)));
                supervisor.ranks.push(RankState::new(node.host, start.line_prefix(index, rank)));
                let gpus = &node.place.visible_gpus;
                statuses.push(host.rank_status(rank, gpus.get(local_rank % gpus.len().max(1))));
            }
        }
        let now = supervisor.now();
        supervisor.group.start(supervisor.ranks.iter().map(|state| state.host), now);
        supervisor.status.state = State::Running;
        supervisor.status.waiting_for = None;
        supervisor.status.ranks = statuses;
        for absence in hosts::absences(&supervisor.pool) {
            self.console.warn(format!("starting without {absence}"));
        }
        let ranks = format!("{} on {}", counted(world, "rank"), counted(nodes.len(), "host"));
        let most = self.plan.options.rules.max_restarts;
        let (event, reason) = match restarts {
            0 => (EventKind::Join, format!("starting {ranks}")),
            _ => (
                EventKind::Restarted,
                format!("restart {restarts} of at most {most}, with {ranks}"),
            ),
        };
        supervisor.record(event, None, reason);
        self.console.say(format!(
            "starting {ranks}, which meet at {} port {}; their logs are in {}",
            start.master_address(),
            prepared[0].master_port,
            self.folder.path().display()
        ));
        Ok(())
    }
}

async fn prepare(
    nodes: &[Node],
    delivery: &mut Delivery<'_>,
    outputs: &mut Outputs<'_>,
    collection: Option<&mut Collection<'_>>,
) -> Result<Vec<Prepared>> {
    for node in nodes {
        outputs.clear(&node.files).await.context("an earlier run's files were not collected")?;
        delivery.check_copy(node).await?;
    }
    let prepared = delivery.prepare(nodes, &outputs.cleared).await?;
    let has_sent_shards = delivery.send_shards(nodes).await?;
    if let Some(collection) = collection {
        let hosts = files_of(nodes.iter());
        // A host may have something newer than our copy, which must not be overwritten.
        collection.collect(&hosts).await?;
        collection.offer(&hosts).await?;
    } else if !has_sent_shards {
        return Ok(prepared);
    }
    // The port was free, but that may be long ago by now.
    delivery.prepare(nodes, &outputs.cleared).await
}
