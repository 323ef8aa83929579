//! torchrun's environment, and each rank's command line.

use std::collections::BTreeMap;
use std::ffi::OsString;

use coord_proto::wire::{Environment, Invocation, Prepared};

use crate::bytes_of;
use crate::command::Variables;
use crate::hosts::Node;
use crate::plan::Plan;

/// In an argument, this stands for the local rank, as under torchrun.
const LOCAL_RANK_MACRO: &str = "${local_rank}";

/// The user's part.
pub fn chosen(variables: &Variables) -> Environment {
    let wire = |map: &BTreeMap<String, OsString>| {
        map.iter().map(|(name, value)| (name.clone(), bytes_of(value))).collect()
    };
    Environment { fixed: wire(&variables.fixed), defaults: wire(&variables.defaults) }
}

/// One start of the group.
pub struct Start<'a> {
    pub plan: &'a Plan,
    pub run_id: &'a str,
    pub restarts: u32,
    pub nodes: &'a [Node],
    /// For each node.
    pub prepared: &'a [Prepared],
}

impl Start<'_> {
    pub fn world(&self) -> u32 {
        self.nodes.last().map_or(0, |node| node.ranks.end)
    }

    pub fn master_address(&self) -> String {
        let given = self.plan.options.master_address.clone();
        given.unwrap_or_else(|| self.nodes[0].place.address.to_string())
    }

    pub fn invocation(&self, node: usize, rank: u32) -> Invocation {
        let prepared = &self.prepared[node];
        let local_rank = rank - self.nodes[node].ranks.start;
        let argument = |argument: &OsString| match argument.to_str() {
            Some(text) => text.replace(LOCAL_RANK_MACRO, &local_rank.to_string()).into(),
            None => bytes_of(argument),
        };
        Invocation {
            program: prepared.program.clone(),
            arguments: self.plan.options.program.arguments.iter().map(argument).collect(),
            working_folder: prepared.working_folder.clone(),
            environment: Some(self.environment(node, rank)),
            umask: self.plan.umask,
        }
    }

    /// The UUIDs of the GPUs that a rank sees, each with its place among the node's.
    pub fn gpus(&self, node: usize, rank: u32) -> impl Iterator<Item = (usize, String)> {
        let Node { place, ranks, .. } = &self.nodes[node];
        let own = (rank - ranks.start) as usize % place.visible_gpus.len().max(1);
        let uuids = place.visible_gpus.iter().map(|gpu| gpu.uuid.clone()).enumerate();
        uuids.filter(move |(index, _)| !self.plan.options.virtual_local_rank || *index == own)
    }

    /// What goes before each of a rank's lines. `None` if they are only logged.
    pub fn line_prefix(&self, node: usize, rank: u32) -> Option<String> {
        let Node { machine, ranks, .. } = &self.nodes[node];
        let options = &self.plan.options;
        let local_rank = rank - ranks.start;
        let macros = [
            ("role_name", options.role.clone()),
            ("local_rank", local_rank.to_string()),
            ("rank", rank.to_string()),
            ("hostname", machine.clone()),
        ];
        let fill = |text: String, (name, value): &(&str, String)| {
            text.replace(&format!("${{{name}}}"), value).replace(&format!("${name}"), value)
        };
        let is_shown =
            options.shown_local_ranks.is_empty() || options.shown_local_ranks.contains(&local_rank);
        is_shown.then(|| macros.iter().fold(options.line_prefix.clone(), fill))
    }

    /// The worker adds what depends on its own files.
    fn environment(&self, node: usize, rank: u32) -> Environment {
        let ranks = &self.nodes[node].ranks;
        let options = &self.plan.options;
        let local_rank = if options.virtual_local_rank { 0 } else { rank - ranks.start };
        let torchruns = [
            ("RANK", rank.to_string()),
            ("LOCAL_RANK", local_rank.to_string()),
            ("GROUP_RANK", node.to_string()),
            ("ROLE_RANK", rank.to_string()),
            ("ROLE_NAME", options.role.clone()),
            ("WORLD_SIZE", self.world().to_string()),
            ("LOCAL_WORLD_SIZE", ranks.len().to_string()),
            ("GROUP_WORLD_SIZE", self.nodes.len().to_string()),
            ("ROLE_WORLD_SIZE", self.world().to_string()),
            ("MASTER_ADDR", self.master_address()),
            ("MASTER_PORT", self.prepared[0].master_port.to_string()),
            ("TORCHELASTIC_RESTART_COUNT", self.restarts.to_string()),
            ("TORCHELASTIC_MAX_RESTARTS", options.rules.max_restarts.to_string()),
            ("TORCHELASTIC_RUN_ID", self.run_id.into()),
            ("TORCHELASTIC_SIGNALS_TO_HANDLE", options.signals_to_handle.join(",")),
            // We host no store, so rank 0 must.
            ("TORCHELASTIC_USE_AGENT_STORE", "False".into()),
        ];
        let Environment { mut fixed, mut defaults } = chosen(&options.environment);
        fixed.extend(torchruns.map(|(name, value)| (name.into(), value.into())));
        let numbers = &self.prepared[node].gpu_numbers;
        let name = |(index, uuid)| numbers.get(index).map_or(uuid, u32::to_string);
        let gpus: Vec<_> = self.gpus(node, rank).map(name).collect();
        fixed.insert("CUDA_VISIBLE_DEVICES".into(), gpus.join(",").into());
        if !numbers.is_empty() {
            // NVML counts in this order too, and many a program sets it for itself.
            fixed.insert("CUDA_DEVICE_ORDER".into(), "PCI_BUS_ID".into());
        }
        if options.checkpoints.is_some() {
            let folder = self.prepared[node].checkpoint_folder.clone();
            fixed.insert("COORD_CHECKPOINT_DIR".into(), folder);
        }
        let mut unless_set = |name: &str, value: &str| {
            defaults.entry(name.into()).or_insert_with(|| value.into());
        };
        unless_set("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
        for (name, value) in &self.nodes[node].network_variables {
            unless_set(name, value);
        }
        if ranks.len() > 1 {
            unless_set("OMP_NUM_THREADS", "1");
        }
        Environment { fixed, defaults }
    }
}
