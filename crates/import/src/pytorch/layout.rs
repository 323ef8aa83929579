//! Where a training script's checkpoint keeps the weights, among its optimizer's state and the rest.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::tensor;
use crate::identify::{DISTRIBUTED_CHECKPOINT, ZERO_CHECKPOINT};
use crate::pickle::{Id, Pickle};
use crate::tensors::Tensor;

/// The usual keys, in order of preference. Composer's weights are under `state`, then `model`.
const WRAPPERS: [&str; 8] =
    ["model", "state_dict", "model_state_dict", "module", "model_state", "net", "network", "state"];
/// Parts of the keys under which tensors are not weights.
const OTHER_STATE: [&str; 5] = ["optim", "sched", "scaler", "rng", "random"];
const MAX_DEPTH: usize = 6;

/// The tensors under a usual key. Without one, those under any keys, which become their prefixes.
pub fn weights(pickle: &Pickle) -> Vec<(String, Id)> {
    let is_matrix =
        |(_, id): &(String, Id)| tensor(pickle, *id).is_some_and(|(_, view)| view.shape.len() > 1);
    let (mut dictionary, mut found) = (pickle.root, flatten(pickle, pickle.root));
    for _ in 0..MAX_DEPTH {
        let values = WRAPPERS.iter().filter_map(|key| value(pickle, dictionary, key));
        let mut values = values.map(|id| (id, flatten(pickle, id)));
        let Some(wrapped) = values.find(|(_, tensors)| tensors.iter().any(is_matrix)) else {
            break;
        };
        (dictionary, found) = wrapped;
    }
    found
}

fn value(pickle: &Pickle, dictionary: Id, key: &str) -> Option<Id> {
    pickle.items(dictionary).find(|(own, _)| *own == key).map(|(_, id)| id)
}

fn flatten(pickle: &Pickle, root: Id) -> Vec<(String, Id)> {
    let (mut found, mut seen) = (Vec::new(), HashSet::from([root]));
    let mut pending = vec![(String::new(), root, 0)];
    while let Some((prefix, dictionary, depth)) = pending.pop() {
        for (key, id) in pickle.items(dictionary) {
            if tensor(pickle, id).is_some() {
                found.push((format!("{prefix}{key}"), id));
            } else if depth < MAX_DEPTH
                && !OTHER_STATE.iter().any(|part| key.to_lowercase().contains(part))
                && seen.insert(id)
            {
                pending.push((format!("{prefix}{key}."), id, depth + 1));
            }
        }
    }
    found
}

/// Refuses what one rank of several saved, and what holds no weights. `file` names it.
pub fn check_whole(pickle: &Pickle, tensors: &[Tensor], file: &str) -> Result<()> {
    let setting = |key| value(pickle, pickle.root, key);
    let ranks = setting("mp_world_size").and_then(|id| pickle.size(id)).unwrap_or(1);
    ensure!(
        ranks <= 1,
        "{file} is one of {ranks} model-parallel shards. Merge them with the tool that wrote them, and name the result"
    );
    if tensors.iter().any(|tensor| tensor.shape.len() > 1 && !tensor.shape.contains(&0)) {
        return Ok(());
    }
    // Under ZeRO 3, the file of the model's states holds an empty tensor for each weight.
    ensure!(
        setting("ds_version").or(setting("ds_config")).is_none() && !file.contains("zero_pp_rank_"),
        "{file} is one rank's shard of a DeepSpeed ZeRO checkpoint. {ZERO_CHECKPOINT}"
    );
    let is_sharded = |class: &str| class.ends_with(".DTensor") || class.ends_with(".ShardedTensor");
    ensure!(
        !pickle.globals().any(is_sharded)
            && !tensors.iter().any(|it| it.name.contains("flat_param")),
        "{file} is one rank's shard of an FSDP checkpoint. Save the full state dict, or use torch.distributed.checkpoint.save(). {DISTRIBUTED_CHECKPOINT}"
    );
    ensure!(
        setting("param_groups").is_none(),
        "{file} holds an optimizer's state. Name the file with the model's weights"
    );
    ensure!(!tensors.is_empty(), "{file} holds no weights. Save the state_dict()");
    Ok(())
}
