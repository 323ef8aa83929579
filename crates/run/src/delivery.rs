//! Gets the hosts ready for a start: the code, the checks, the shards and the checkpoints.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_cluster::files::Unreachable;
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{Preparation, Prepared, TreeEntry};
use coord_transport::tree;
use futures_util::future::{join_all, try_join_all};

use crate::changes::by_path;
use crate::hosts::Node;
use crate::plan::{Plan, RunOptions};
use crate::{bytes_of, environment};

pub struct Delivery<'a> {
    plan: &'a Plan,
    /// Each lies in a folder named by its number, since two may have the same name.
    shards: Vec<(PathBuf, TreeEntry)>,
    /// The workers that were sent the code, and whether each still has it.
    code_sent: HashMap<u64, bool>,
    /// The shards that each was sent.
    shards_sent: HashSet<(u64, usize)>,
    /// The hosts that stood in the way of the last preparation, and why.
    pub unfit: Vec<(usize, String)>,
}

impl<'a> Delivery<'a> {
    pub fn new(plan: &'a Plan) -> Result<Self> {
        let describe = |(number, path): (usize, &PathBuf)| {
            let file = std::fs::File::open(path).and_then(|file| file.metadata());
            let file = file.with_context(|| format!("cannot read {}", path.display()))?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Ok((std::path::absolute(path)?, tree::entry(format!("{number}/{name}"), &file)))
        };
        let shards = plan.shards.iter().enumerate().map(describe).collect::<Result<_>>()?;
        Ok(Self {
            plan,
            shards,
            code_sent: HashMap::new(),
            shards_sent: HashSet::new(),
            unfit: vec![],
        })
    }

    /// Has the code sent again to a host whose copy was deleted.
    pub async fn check_copy(&mut self, node: &Node) -> Result<()> {
        if self.plan.code.is_some() && node.files.has_lost_copy().await? {
            self.code_sent.insert(node.files.id, false);
        }
        Ok(())
    }

    /// Sends the code, and has every host check what it is to run. `kept` has the paths on each
    /// worker that the code must not overwrite.
    pub async fn prepare(
        &mut self,
        nodes: &[Node],
        kept: &HashMap<u64, HashSet<String>>,
    ) -> Result<Vec<Prepared>> {
        let one = async |node: &Node| {
            if let Some(code) = &self.plan.code
                && self.code_sent.get(&node.files.id) != Some(&true)
            {
                if !self.code_sent.is_empty() {
                    code.check_unchanged()?;
                }
                let files = code.files.iter().filter(|it| !kept[&node.files.id].contains(&it.path));
                let files = files.map(|entry| (code.folder.join(&entry.path), entry));
                node.files.put(Kind::Code, files).await?;
            }
            node.files.prepare(self.preparation(node)).await
        };
        let results = join_all(nodes.iter().map(one)).await;
        for (node, result) in nodes.iter().zip(&results) {
            match result {
                Ok(_) => _ = self.code_sent.insert(node.files.id, true),
                Err(error) if error.is::<Unreachable>() => {}
                Err(error) => self.unfit.push((node.host, error.root_cause().to_string())),
            }
        }
        every_one(results)
    }

    fn preparation(&self, node: &Node) -> Preparation {
        let RunOptions { program, checkpoints, master_port, .. } = &self.plan.options;
        Preparation {
            attachment: String::new(),
            working_folder: bytes_of(&self.plan.working_folder),
            programs: program.names.iter().map(bytes_of).collect(),
            environment: Some(environment::chosen(&self.plan.options.environment)),
            needed: program.script.iter().map(bytes_of).collect(),
            mentioned: program.mentioned.iter().map(bytes_of).collect(),
            checkpoint_folder: checkpoints.as_ref().map(|it| bytes_of(&it.folder)),
            master_port: node.ranks.contains(&0).then_some(master_port.unwrap_or(0).into()),
            gpus: node.place.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
        }
    }

    /// Shard i goes to rank i modulo the number of ranks, as under Horovod.
    fn numbers_of(&self, rank: u32, world: u32) -> impl Iterator<Item = usize> + use<> {
        (rank as usize..self.shards.len()).step_by(world as usize)
    }

    /// Returns whether any was due.
    pub async fn send_shards(&mut self, nodes: &[Node]) -> Result<bool> {
        let world = nodes.last().map_or(0, |node| node.ranks.end);
        let shards = self.shards.len() as u32;
        if (1..world).contains(&shards) {
            let surplus = nodes.iter().filter(|node| node.ranks.end > shards);
            self.unfit.extend(surplus.map(|node| (node.host, "no shard is left for it".into())));
            anyhow::bail!(
                "Input Files must be sharded: the hosts now offer {world} ranks, for {shards} shards. Split the shards, or give --nproc_per_node"
            );
        }
        let one = async |node: &Node| {
            let own = node.ranks.clone().flat_map(|rank| self.numbers_of(rank, world));
            let mut due: Vec<_> = own.map(|number| (node.files.id, number)).collect();
            if self.plan.is_local || due.is_empty() {
                return Ok(vec![]);
            }
            // The worker's state folder may have been emptied.
            let there = by_path(node.files.list(Kind::Shards).await?.entries);
            due.retain(|it| {
                !self.shards_sent.contains(it) || !there.contains_key(&self.shards[it.1].1.path)
            });
            let files = due.iter().map(|&(_, number)| &self.shards[number]);
            node.files.put(Kind::Shards, files.map(|(path, entry)| (path, entry))).await?;
            anyhow::Ok(due)
        };
        let sent = try_join_all(nodes.iter().map(one)).await?;
        self.shards_sent.extend(sent.iter().flatten());
        Ok(sent.iter().any(|sent| !sent.is_empty()))
    }

    /// The paths of a rank's shards on its host.
    pub fn shards_of(&self, rank: u32, world: u32, host: &Prepared) -> Vec<Vec<u8>> {
        let path = |(own, entry): &(PathBuf, TreeEntry)| match self.plan.is_local {
            true => bytes_of(own),
            false => [&host.shards_folder, entry.path.as_bytes()].join(&b'/'),
        };
        self.numbers_of(rank, world).map(|number| path(&self.shards[number])).collect()
    }
}

/// Names every host that has refused, so that all can be mended in one go.
fn every_one<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    let errors = results.iter().filter_map(|result| result.as_ref().err());
    let refusals = errors.filter(|error| !error.is::<Unreachable>());
    let refusals: Vec<_> = refusals.map(|error| format!("{error:#}")).collect();
    anyhow::ensure!(refusals.is_empty(), "{}", refusals.join("\n"));
    results.into_iter().collect()
}
