//! Chooses the micro-batch, and holds the network and the arena that are sized for it.

use std::ops::Range;

use anyhow::{Context, Result};
use coord_collective::Collective;
use coord_compute::{Backend, Limits};
use coord_job::{Algorithms, Job, OrRefuse, PieceSet, Precision, refuse};
use coord_model::{Arena, Assembly, Features, Network};

use crate::memory::{Budget, Workload, even_part, usable_on_card};
use crate::order::share;
use crate::replica::Replica;
use crate::sharded::ShardPlan;
use crate::tuning;

/// On the host, more tokens at once take more memory and compute no faster.
const HOST_TOKENS: usize = 4096;
/// A wide model is nearly as fast with this many, and takes fewer if its activations are large.
const FEWEST_HOST_TOKENS: usize = 1024;
const HOST_ARENA_BYTES: u64 = 512 << 20;

pub(crate) struct Workspace {
    pub network: Network,
    pub arena: Arena,
    /// The most records in a micro-batch.
    pub capacity: usize,
    /// Those that its layers were checked with.
    algorithms: Algorithms,
}

impl Workspace {
    /// Makes one, unless the one that is `kept` still serves. All ranks call it, since they agree on
    /// the algorithms that they have timed for its layers.
    pub fn renew(
        kept: &mut Option<Self>,
        Replica { backend, algorithms, .. }: &mut Replica,
        collective: &mut dyn Collective,
        assembly: &Assembly,
        job: &Job,
        capacity: usize,
    ) -> Result<()> {
        let backend = &mut **backend;
        kept.take_if(|it| it.capacity != capacity || !algorithms.begins_with(&it.algorithms));
        let network = kept
            .is_none()
            .then(|| workload(backend, assembly, job).network(capacity))
            .transpose()?;
        if let Some(network) = &network {
            backend.reserve(&network.limits)?;
        }
        if tuning::is_tuned(backend) {
            let layers = network.as_ref().map_or(&[][..], |network| &network.layer_shapes);
            let timed = backend.tune(layers, algorithms)?;
            tuning::agree(collective, algorithms, timed)?;
            backend.use_algorithms(algorithms);
        }
        if let Some(network) = network {
            *kept = Some(Self::allocate(backend, network, capacity, algorithms.clone())?);
        }
        Ok(())
    }

    fn allocate(
        backend: &mut dyn Backend,
        network: Network,
        capacity: usize,
        algorithms: Algorithms,
    ) -> Result<Self> {
        // Before the arena, whose memory the check's buffers take.
        let checked = backend.check_layers(&network.layer_shapes).with_context(|| {
            let device = backend.description();
            format!("{device} failed the check at this job's shapes, so nothing is trained on it")
        });
        checked.or_refuse()?;
        Ok(Self { arena: Arena::allocate(backend, &network.arena)?, network, capacity, algorithms })
    }
}

pub(crate) fn workload<'a>(
    backend: &dyn Backend,
    assembly: &'a Assembly,
    job: &Job,
) -> Workload<'a> {
    Workload {
        assembly,
        optimizer: job.recipe.optimizer.algorithm,
        features: all_features(job),
        precision: job.precision,
        recomputes: job.recompute_activations,
        is_on_host: backend.memory_bytes().is_none(),
        share: None,
    }
}

/// The ranges of the features over training and held-out shards, all of which the model must hold.
pub(crate) fn all_features(job: &Job) -> Features {
    let mut all = job.recipe.data.clone();
    let held_out = job.evaluation.iter().flat_map(|evaluation| &evaluation.held_out);
    held_out.for_each(|data| all.widen_features(data));
    all.features
}

/// Cuts `records` into as few micro-batches as `capacity` allows, of nearly equal size.
pub(crate) fn micro_batches(records: usize, capacity: usize) -> impl Iterator<Item = Range<usize>> {
    cut_evenly(records, records.div_ceil(capacity))
}

pub(crate) fn cut_evenly(records: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count as u64)
        .map(move |index| share(index, count as u64, records as u64))
        .map(|part| part.start as usize..part.end as usize)
}

/// The same with recomputation, which is to save memory and not to spend it on more records.
fn host_records(workload: &Workload<'_>) -> Result<usize> {
    let network = workload.assembly.network(&workload.features, 1, false)?;
    let fits = (HOST_ARENA_BYTES / network.arena.bytes(Precision::F32).max(1)) as usize;
    Ok(fits.clamp(workload.records_in(FEWEST_HOST_TOKENS), workload.records_in(HOST_TOKENS)))
}

/// The size of the largest micro-batch of a rank that has `records` in each step. It depends on the
/// device's whole memory, never on what is free, so that a run can be repeated.
pub(crate) fn choose_capacity(
    backend: &dyn Backend,
    assembly: &Assembly,
    job: &Job,
    records: usize,
    share: Option<(&ShardPlan, &PieceSet)>,
) -> Result<usize> {
    const SHRINK: &str = "choose a smaller model, shorter records";
    let mut workload = Workload { share, ..workload(backend, assembly, job) };
    // Refuses a model that cannot recompute, if it is asked to.
    let Limits { rows, width, .. } = workload.network(1)?.limits;
    let (usable_bytes, usual) = match backend.memory_bytes() {
        Some(bytes) => (usable_on_card(bytes), workload.ample_records()),
        None => {
            // The host keeps everything in `f32`.
            workload.precision = Precision::F32;
            (coord_os::memory::limit().unwrap_or(u64::MAX), host_records(&workload)?)
        }
    };
    let budget =
        Budget { usable_bytes, scratch_bytes: &|limits: &Limits| backend.scratch_bytes(limits) };
    let device = backend.description();
    let records = records.max(1);
    let wanted = job.micro_batch.map_or(usual, |asked| asked as usize).min(records);
    let bindable = backend.largest_activation() / (rows * width).max(1);
    if bindable == 0 {
        refuse!(
            "the activations of one record are more than {device} can bind; {SHRINK} or another GPU"
        );
    }
    let fits = workload.most_records(&budget, wanted.min(bindable))?;
    if fits == bindable && fits < wanted && job.micro_batch.is_some() && share.is_none() {
        refuse!(
            "the activations of {wanted} records are more than {device} can bind; set \
             --micro_batch_size to {fits}, or omit it"
        );
    }
    let (too_many, advice) = match fits {
        0 if workload.recomputes => (1, format!("{SHRINK} or more memory")),
        0 => (1, format!("{SHRINK}, more memory or --recompute_activations")),
        // The launch has checked a sharded job, whose survivors must go on with larger shares.
        _ if fits < wanted && job.micro_batch.is_some() && share.is_none() => {
            (wanted, format!("set --micro_batch_size to {fits}, or omit it"))
        }
        _ => return Ok(even_part(records, fits)),
    };
    let footprint = workload.footprint(&budget, too_many)?;
    footprint.check_state(&device, usable_bytes)?;
    refuse!(
        "the model with a micro-batch of {too_many} needs {} MiB, and {device} has {} MiB for it; {advice}",
        footprint.total().div_ceil(1 << 20),
        usable_bytes >> 20
    );
}

#[cfg(test)]
mod tests {
    use coord_compute::reference::Reference;
    use coord_job::{DataSpec, OptimizerSpec, Recipe};
    use coord_model::{Catalogue, Choices, Registry, features_of_length};
    use serde_json::{Value, json};

    use super::*;

    /// On records of 128 tokens.
    fn job(arch: &str, micro_batch: Option<u32>) -> (Job, Assembly) {
        let registry = Registry::builtin();
        let recipe = Recipe {
            model: Catalogue(&registry).preset(arch, 30522, None).unwrap(),
            data: DataSpec { shards: Vec::new(), features: features_of_length(128, 20) },
            seed: 0,
            global_batch: 256,
            optimizer: OptimizerSpec::google(1e-4, 0),
            mixture: None,
            fork: None,
        };
        let assembly = registry.assemble(&recipe.model).unwrap();
        (Job { micro_batch, ..Job::new(recipe, 1) }, assembly)
    }

    #[test]
    fn the_host_takes_1024_to_4096_tokens_in_equal_parts_unless_told_otherwise() {
        let capacity = |arch, micro_batch, records| {
            let (job, assembly) = job(arch, micro_batch);
            choose_capacity(&Reference::default(), &assembly, &job, records, None).unwrap()
        };
        assert_eq!([5, 32, 33, 256].map(|it| capacity("bert_mini", None, it)), [5, 32, 17, 32]);
        assert_eq!([5, 8, 9, 256].map(|it| capacity("bert_base", None, it)), [5, 8, 5, 8]);
        assert_eq!([5, 256].map(|it| capacity("bert_base", Some(64), it)), [5, 64]);
    }

    #[test]
    fn the_host_takes_long_records_one_by_one_and_refuses_what_no_machine_holds() {
        let capacity = |changes: Value, micro_batch, records| {
            let registry = Registry::builtin();
            let (mut job, _) = job("llama_tiny", micro_batch);
            let choices =
                Choices { changes: serde_json::from_value(changes)?, ..Choices::default() };
            job.recipe.model = Catalogue(&registry).choose(&job.recipe.model, &choices)?;
            job.recipe.data.features = features_of_length(32_768, 0);
            choose_capacity(
                &Reference::default(),
                &registry.assemble(&job.recipe.model)?,
                &job,
                records,
                None,
            )
        };
        assert_eq!(capacity(json!({}), None, 32).unwrap(), 1);
        let huge =
            json!({"num_hidden_layers": 1024, "hidden_size": 16_384, "intermediate_size": 65_536});
        let message = capacity(huge, None, 1).unwrap_err().to_string();
        assert!(message.contains("state alone do not fit"), "{message}");
        let message = capacity(json!({}), Some(1 << 20), 1 << 20).unwrap_err().to_string();
        assert!(message.contains("set --micro_batch_size to"), "{message}");
    }
}
