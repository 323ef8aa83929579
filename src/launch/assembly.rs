//! Puts the typed job together from its flags, data, model and ranks.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_coordinator::{Launch, TensorBoard};
use coord_import::Pretrained;
use coord_job::{DeviceKind, Evaluation, Job, Precision, Recipe, TokenLayout, counted};
use coord_model::Registry;
use coord_store::Url;
use serde_json::{Map, Value};

use super::corpus::Division;
use super::data::Data;
use super::model::ModelSource;
use super::own_shards::Places;
use super::saved::{self, Earlier, Saved};
use super::{Ranks, evaluation, job_files, settle};
use crate::cli::launch_flags::{AllreducePrecision, LaunchFlags};

/// A request whose files are chosen.
pub struct Divided {
    pub flags: LaunchFlags,
    pub files: Division,
    pub model: ModelSource,
}

impl Divided {
    pub fn into_launch(
        self,
        ranks: &Ranks,
        earlier: Option<&Earlier>,
        places: &Places,
        registry: &Registry,
    ) -> Result<(Launch, Saved)> {
        let Self { mut flags, files, model } = self;
        let (inputs, held_out) = (files.inputs.clone(), files.held_out.clone());
        let (first_ranks, precision) = settle_for_ranks(&mut flags, ranks, earlier)?;
        // A job that has a checkpoint of its own goes on from that, whatever it started from.
        let needs_weights = !earlier.is_some_and(|earlier| earlier.has_checkpoint);
        if needs_weights {
            model.check_files()?;
        }
        let initial_weights = model.weight_files(&places.folder.scratch())?;

        let eval_files = evaluation::Files::of(&inputs, held_out.as_ref());
        let only_evaluates_held_out = !flags.trains() && !flags.eval_file.is_empty();
        let own = if only_evaluates_held_out { places.held_out() } else { places.clone() };
        let data = Data::open(inputs, &flags, &model, &own, ranks)?;
        if let Some(earlier) = earlier.filter(|_| flags.trains()) {
            earlier.files.check_shards(&data.dataset.paths(), &data.dataset.spec())?;
        }
        let spec = model.spec(data.vocabulary_size(), data.dataset.token_format())?;
        let task = registry.assemble(&spec)?;
        if needs_weights {
            model.check_against_weights(&spec)?;
            model.check_importable(&initial_weights, &task)?;
        }
        data.check_fits(&data.dataset, &task, &spec)?;
        // Weights that exist have learned their positions from the id that they have.
        if earlier.is_none() && flags.init_checkpoint.is_none() {
            data.tokenizer.check_padding(&spec, registry)?;
        }
        let held_out = held_out.map(|inputs| {
            let dataset = data.open_held_out(inputs, &flags, &model, places)?;
            data.check_fits(&dataset, &task, &spec).map(|()| dataset)
        });
        let held_out = held_out.transpose().context("the evaluation data")?;

        settle::for_data(&mut flags, data.dataset.spec().records())?;
        let recipe = Recipe {
            data: data.dataset.spec(),
            seed: flags.seed,
            global_batch: flags.train_batch_size,
            optimizer: flags.optimizer.spec(),
            model: spec,
        };
        let evaluation =
            evaluation::settle(&mut flags, &eval_files, &data.dataset, held_out.as_ref(), earlier)?;
        let config_overrides = data.tokenizer.config_overrides(&recipe.model, registry);
        let job = job(recipe, &flags, evaluation, precision, config_overrides);
        if !flags.names_dialect {
            tracing::info!("dialect: google (Google's BERT), the default");
        }
        announce(&job, task.parameter_count(), ranks, flags.dry_run);
        let is_causal = model.text_layout()? == Some(TokenLayout::Packed);
        let companions =
            data.tokenizer.files(&flags, (&job.recipe.model, is_causal), &data.dataset)?;
        let dataset = match held_out {
            Some(held_out) => data.dataset.chain(held_out)?,
            None => data.dataset,
        };
        let tensorboard =
            flags.tensorboard_logdir.as_deref().map(TensorBoard::create).transpose()?;
        let (log_interval, tolerance) = (flags.log_interval, flags.faults.tolerance());
        let url = flags.output_dir.as_ref().map(Url::parse).transpose()?.flatten();
        let launch = Launch {
            job,
            dataset,
            initial_weights,
            companions,
            tensorboard,
            log_interval,
            tolerance,
            retention: flags.faults.retention(url.map(|url| url.to_string())),
            parameters: task.parameter_count(),
        };
        if let Some(name) = flags.init_checkpoint.as_mut().filter(|name| Pretrained::is_local(name))
        {
            *name = std::path::absolute::<&Path>(name)?;
        }
        let inputs = job_files::describe(&files)?;
        Ok((launch, Saved { settings: saved::describe(flags, first_ranks)?, inputs }))
    }
}

/// Returns the ranks of the job's first launch, and its precision.
pub fn settle_for_ranks(
    flags: &mut LaunchFlags,
    ranks: &Ranks,
    earlier: Option<&Earlier>,
) -> Result<(u32, Precision)> {
    let first_ranks = settle::for_ranks(flags, ranks.count as u32, earlier)?;
    let precision = settle::precision(flags, ranks.device, &ranks.gpus, earlier)?;
    check_ranks(flags, ranks).map(|()| (first_ranks, precision))
}

fn check_ranks(flags: &LaunchFlags, ranks: &Ranks) -> Result<()> {
    let (train_batch_size, min_ranks) = (flags.train_batch_size, flags.faults.min_ranks);
    ensure!(
        ranks.count >= min_ranks as usize || !ranks.are_all_there,
        "--min_ranks is {min_ranks}, but the job has {ranks}. Add hosts, or lower it"
    );
    ensure!(
        !flags.trains() || train_batch_size as usize >= ranks.count,
        "--train_batch_size {train_batch_size} is the batch of all ranks together, too small for {ranks}. Raise it to {} or more",
        ranks.count
    );
    ensure!(
        flags.allreduce_precision == AllreducePrecision::F32 || ranks.device == DeviceKind::Cpu,
        "--allreduce_precision bf16 is for CPU ranks, and GPUs sum their gradients in f32. Give \
         --allreduce_precision f32"
    );
    if let Some(slice) = ranks.gpus.iter().find(|gpu| gpu.uuid.starts_with("MIG-")) {
        ensure!(
            ranks.count == 1,
            "the job has {ranks}, and {} is a MIG slice, which NCCL cannot join to another GPU. \
             Train on the slice alone (--ranks 1, or one host that offers only it), or name only \
             whole GPUs in CUDA_VISIBLE_DEVICES",
            slice.uuid
        );
    }
    Ok(())
}

fn job(
    recipe: Recipe,
    flags: &LaunchFlags,
    evaluation: Option<Evaluation>,
    precision: Precision,
    config_overrides: Map<String, Value>,
) -> Job {
    Job {
        recipe,
        steps: flags.steps(),
        train: flags.trains(),
        checkpoint_interval: flags.save_checkpoints_steps,
        micro_batch: flags.micro_batch_size,
        evaluation,
        precision,
        loss_scaling: flags.optimizer.loss_scaling(),
        recompute_activations: flags.recompute_activations,
        profile: flags.profile,
        allreduce_precision: match flags.allreduce_precision {
            AllreducePrecision::F32 => Precision::F32,
            AllreducePrecision::Bf16 => Precision::Bf16,
        },
        config_overrides,
    }
}

fn announce(job: &Job, parameters: u64, ranks: &Ranks, is_dry_run: bool) {
    let Recipe { optimizer, data, .. } = &job.recipe;
    if job.train && optimizer.warmup_steps > job.steps {
        tracing::warn!(
            "the warm-up ({} steps) is longer than the run ({}), so the learning rate never reaches {}. Lower --num_warmup_steps",
            optimizer.warmup_steps,
            job.steps,
            optimizer.learning_rate
        );
    }
    tracing::info!(
        "{}{} {:.2}M parameters on {} records in {}, with {ranks}, in {}",
        if is_dry_run { "it would be " } else { "" },
        if job.train { "training" } else { "evaluating, without --do_train," },
        parameters as f64 / 1e6,
        data.records(),
        counted(data.shards.len(), "shard"),
        job.precision,
    );
}
