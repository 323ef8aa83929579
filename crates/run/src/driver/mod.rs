//! A run from start to end: wait for the hosts, prepare them, start the ranks, collect, and again.

mod results;
mod start;

use std::time::Duration;

use anyhow::{Result, bail};
use coord_cluster::files::RemoteFiles;
use coord_cluster::pool::ClusterSpec;
use coord_folder::status::State;
use coord_folder::text_log::Source;
use coord_folder::{Console, Interruptions, JobFolder};
use coord_job::{EventKind, OrRefuse};
use coord_os::files::Durability;

use crate::collection::Collection;
use crate::delivery::Delivery;
use crate::group::{Failure, Verdict};
use crate::hosts::{self, Node};
use crate::outputs::Outputs;
use crate::plan::Plan;
use crate::supervisor::Supervisor;
use crate::torn::Ending;
use crate::{blame, stopped};

/// For the workers to hang up, and after a stop for our output to be read.
const CLOSING_DEADLINE: Duration = Duration::from_secs(10);

pub async fn run(
    plan: &Plan,
    spec: &ClusterSpec,
    folder: &JobFolder,
    mut interruptions: Interruptions,
) -> Result<()> {
    let console = Console::open(folder.location());
    let delivery = Delivery::new(plan).or_refuse()?;
    let outputs = Outputs::open(plan, folder, console.clone()).or_refuse()?;
    let collection =
        plan.options.checkpoints.as_ref().map(|_| Collection::open(folder, console.clone()));
    let collection = collection.transpose().or_refuse()?;
    let path = folder.path();
    let pool = tokio::select! {
        pool = hosts::attach(spec, plan, outputs.job_id.clone(), &path) => pool.or_refuse()?,
        () = interruptions.stop() => return folder.note_early_stop().and(Err(stopped())),
    };
    let supervisor = Supervisor::new(pool, plan, folder, interruptions, console.clone())?;
    let run_id = plan.options.run_id.clone().unwrap_or_else(|| uuid::Uuid::new_v4().to_string());
    let mut run = Run { plan, run_id, folder, console, supervisor, delivery, collection, outputs };
    let ending = run.until_the_end().await;
    let ending = run.collect_last_outputs(ending).await;
    run.close(ending).await
}

struct Run<'a> {
    plan: &'a Plan,
    run_id: String,
    folder: &'a JobFolder,
    console: Console,
    supervisor: Supervisor<'a>,
    delivery: Delivery<'a>,
    collection: Option<Collection<'a>>,
    outputs: Outputs<'a>,
}

impl Run<'_> {
    async fn until_the_end(&mut self) -> Result<State> {
        loop {
            let Some((nodes, prepared)) = self.get_ready().await? else {
                return Ok(State::Stopped);
            };
            self.start(&nodes, &prepared)?;
            hosts::set_unfit(&mut self.supervisor.pool, &[]);
            let verdict = self.watch(&nodes).await;
            if verdict == Verdict::Finished {
                self.supervisor.ending = Ending::default();
            }
            let verdict = self.check_copies(&nodes, verdict).await;
            if let Verdict::Restart(failure) | Verdict::Failed(failure) = &verdict {
                let reason =
                    blame::headline(failure, &self.supervisor.status.ranks[failure.rank].host);
                self.supervisor.record(EventKind::Loss, Some(failure.rank as u32), reason);
            }
            let collected = self.collect_at_rest(&nodes).await;
            if let (Verdict::Restart(_) | Verdict::Failed(_), Err(error)) = (&verdict, &collected) {
                self.console.warn(format!("{error:#}"));
            }
            match verdict {
                Verdict::Finished => return collected.map(|()| State::Finished),
                Verdict::Stopped => return collected.map(|()| State::Stopped),
                Verdict::Failed(failure) => bail!(self.account(&failure)),
                Verdict::Restart(failure) => {
                    let count = self.supervisor.group.starts();
                    let most = self.plan.options.rules.max_restarts;
                    self.console.warn(self.account(&failure));
                    self.console.say(format!("restart {count} of at most {most}"));
                    self.supervisor.status.state = State::Starting;
                    self.supervisor.status.restarts = Some(count);
                }
            }
        }
    }

    fn account(&self, failure: &Failure) -> String {
        let Supervisor { status, ranks, .. } = &self.supervisor;
        blame::account(failure, &status.ranks[failure.rank].host, &ranks[failure.rank].last_lines)
    }

    /// Until no process of this start is left.
    async fn watch(&mut self, nodes: &[Node]) -> Verdict {
        let supervisor = &mut self.supervisor;
        if let Some((collection, wanted)) =
            self.collection.as_mut().zip(self.plan.options.checkpoints.as_ref())
        {
            let hosts = files_of(nodes.iter());
            let collecting = collection.keep_collecting(&hosts, wanted.interval);
            supervisor.during(collecting, |it| !it.group.is_undisturbed()).await;
        }
        loop {
            match supervisor.group.take_verdict() {
                Some(verdict) => return verdict,
                None => supervisor.next_event().await,
            }
        }
    }

    /// Frees the workers, completes the job's folder, and lets the output be read.
    async fn close(self, ending: Result<State>) -> Result<()> {
        let mut supervisor = self.supervisor;
        supervisor.is_closing = true;
        hosts::release(&supervisor.pool, |_| true);
        let are_free = |it: &Supervisor| it.pool.hosts.iter().all(|host| host.link.is_none());
        supervisor.during(tokio::time::sleep(CLOSING_DEADLINE), are_free).await;
        if supervisor.group.starts() == 0 && ending.is_err() {
            return ending.map(drop).or_refuse();
        }
        supervisor.status.waiting_for = None;
        supervisor.status.state = *ending.as_ref().unwrap_or(&State::Failed);
        match &ending {
            Ok(State::Stopped) => self.console.record(Source::Coordinator, &stopped().to_string()),
            Ok(state) => self.console.say(state.to_string()),
            Err(error) => {
                let error = format!("{error:#}");
                self.console.record(Source::Coordinator, &error);
                supervisor.status.error = Some(error);
            }
        }
        let (event, reason) = match supervisor.status.state {
            State::Finished => (EventKind::Finished, "every rank has ended well"),
            State::Stopped => (EventKind::Stopped, "a stop was requested"),
            _ => (EventKind::Failed, "the run has failed, and `coord logs` says why"),
        };
        supervisor.record(event, None, reason.into());
        supervisor.look_after_folder(true);
        supervisor.publish(Durability::Synced);
        let is_shown = |it: &Supervisor| !it.console.backlog().is_behind() || it.aborts > 0;
        supervisor
            .during(std::future::pending::<()>(), |it| is_shown(it) || it.group.is_stopping())
            .await;
        let is_over = |it: &Supervisor| is_shown(it) || it.console.backlog().is_stalled();
        supervisor.during(tokio::time::sleep(CLOSING_DEADLINE), is_over).await;
        if ending? == State::Stopped { Err(stopped()) } else { Ok(()) }
    }
}

fn files_of<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<RemoteFiles> {
    nodes.map(|node| node.files.clone()).collect()
}
