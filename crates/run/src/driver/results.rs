//! Collects what the ranks have written, once they have ended.

use anyhow::{Context, Result, bail};
use coord_folder::status::State;
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{Run, files_of};
use crate::blame;
use crate::group::Verdict;
use crate::hosts::{Node, RunHost};
use crate::outputs::Outputs;

impl Run<'_> {
    /// Ranks that exit with 0 have not finished if their results are gone.
    pub(super) async fn check_copies(&mut self, nodes: &[Node], mut verdict: Verdict) -> Verdict {
        if self.plan.code.is_none() {
            return verdict;
        }
        let checks = join_all(nodes.iter().map(|node| node.files.has_lost_copy()));
        // A host that does not answer is found out when its files are collected.
        let checks = self.supervisor.while_collecting(checks.map(Ok)).await.unwrap_or_default();
        for (node, _) in nodes.iter().zip(checks).filter(|(_, lost)| matches!(lost, Ok(true))) {
            if verdict == Verdict::Finished {
                let now = self.supervisor.now();
                verdict = self.supervisor.group.note_lost_copy(node.ranks.start as usize, now);
            } else {
                self.console.warn(blame::lost_copy(&node.files.name));
            }
        }
        verdict
    }

    pub(super) async fn collect_at_rest(&mut self, nodes: &[Node]) -> Result<()> {
        let Some(collection) = &mut self.collection else { return Ok(()) };
        let supervisor = &mut self.supervisor;
        let hosts = files_of(nodes.iter().filter(|node| node.is_in(&supervisor.pool)));
        collection.ending = supervisor.ending.clone();
        supervisor.while_collecting(collection.collect(&hosts)).await.context(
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
    pub(super) async fn collect_outputs(&mut self, is_chosen: fn(&RunHost) -> bool) -> Result<()> {
        let chosen = self.supervisor.pool.hosts.iter().filter(|it| is_chosen(it));
        let hosts: Vec<_> = chosen.filter_map(RunHost::files).collect();
        let ending = self.supervisor.ending.clone();
        let collection = self.collection.as_ref();
        let collecting = async {
            let mut result = Ok(());
            for host in &hosts {
                result =
                    result.and(self.outputs.collect(host, &ending, collection).await.map(drop));
            }
            result
        };
        self.supervisor
            .while_collecting(collecting)
            .await
            .context("the program's files were not collected")
    }

    /// A run has not succeeded while the files of its last start are not home.
    pub(super) async fn collect_last_outputs(&mut self, ending: Result<State>) -> Result<State> {
        let starts = self.supervisor.group.starts();
        if starts == 0 || self.plan.code.is_none() {
            return ending;
        }
        if let Err(error) = self.collect_outputs(|_| true).await {
            self.console.warn(format!("{error:#}"));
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
        self.console.warn(account);
        ending
    }
}
