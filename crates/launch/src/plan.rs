//! `coord plan`: what fits a card of a given size, with no GPU at hand.

use std::io::Write;

use anyhow::{Result, ensure};
use coord_config::flags::{ModelFlags, PlanFlags, Precision};
use coord_config::values::MAX_BATCH;
use coord_data::RecordDefaults;
use coord_job::{Algorithm, ModelSpec, OrRefuse};
use coord_model::{Catalogue, Registry, positions};
use coord_shard_tool::Settings;
use coord_trainer::plan::{Question, mebibytes};
use serde::Serialize;

use crate::model::ModelSource;

/// Those of the table in the README of Google's BERT.
const TABLE_MODELS: [&str; 2] = ["bert_base", "bert_large"];
const TABLE_LENGTHS: [usize; 6] = [64, 128, 256, 320, 384, 512];

pub fn plan(flags: &PlanFlags, registry: &Registry) -> Result<()> {
    let text = if flags.table { table(flags, registry) } else { one_plan(flags, registry) };
    Ok(write!(coord_telemetry::output::Stdout, "{}", text.or_refuse()?)?)
}

#[derive(Serialize)]
struct Cell {
    arch: &'static str,
    max_seq_length: usize,
    max_batch_size: usize,
}

fn one_plan(flags: &PlanFlags, registry: &Registry) -> Result<String> {
    let model = model(flags, flags.model.arch.as_deref(), registry)?;
    let usual =
        RecordDefaults::new(None, positions(&model)?, Catalogue(registry).text_layout(&model))
            .max_seq_length;
    let length = flags.max_seq_length.map_or(usual, |length| length as usize);
    let plan = question(flags, &model, length, registry).answer()?;
    Ok(if flags.json { serde_json::to_string(&plan)? + "\n" } else { plan.to_string() })
}

fn table(flags: &PlanFlags, registry: &Registry) -> Result<String> {
    let mut cells = vec![];
    for arch in TABLE_MODELS {
        let model = model(flags, Some(arch), registry)?;
        for length in TABLE_LENGTHS {
            let plan = question(flags, &model, length, registry).answer()?;
            cells.push(Cell { arch, max_seq_length: length, max_batch_size: plan.max_batch_size });
        }
    }
    if flags.json {
        return Ok(serde_json::to_string(&cells)? + "\n");
    }
    let heading = format!(
        "the largest batch on a card of {}, in {}\n\nmodel       length  batch\n",
        mebibytes(flags.memory),
        precision(flags)
    );
    let line = |cell: &Cell| {
        format!("{:<12}{:>6}{:>7}\n", cell.arch, cell.max_seq_length, cell.max_batch_size)
    };
    Ok([heading].into_iter().chain(cells.iter().map(line)).collect())
}

fn model(flags: &PlanFlags, arch: Option<&str>, registry: &Registry) -> Result<ModelSpec> {
    ensure!(
        arch.is_some() || flags.model.model_config.is_some(),
        "no model is named. Give --arch (such as bert_base), --model_config or --table"
    );
    let vocab_size = flags.vocab_size.map(|size| size as usize);
    let flags = ModelFlags { arch: arch.map(String::from), ..flags.model.clone() };
    ModelSource::new(&flags, registry, None)?.spec(vocab_size, None)
}

fn precision(flags: &PlanFlags) -> coord_job::Precision {
    match flags.precision {
        Precision::F32 => coord_job::Precision::F32,
        Precision::Fp16 => coord_job::Precision::Fp16,
        Precision::Auto | Precision::Bf16 => coord_job::Precision::Bf16,
    }
}

fn question<'a>(
    flags: &PlanFlags,
    model: &'a ModelSpec,
    length: usize,
    registry: &'a Registry,
) -> Question<'a> {
    let ample = Settings { max_seq_length: length, ..Settings::default() }.ample_predictions();
    Question {
        registry,
        model,
        length,
        predictions: flags.max_predictions_per_seq.map_or(ample, |count| count as usize),
        optimizer: Algorithm::default(),
        precision: precision(flags),
        recomputes: flags.recompute_activations,
        memory: flags.memory,
        scratch_bytes: coord_cuda::planned_scratch_bytes,
        gpus: flags.gpus as usize,
        global_batch: flags.train_batch_size.map(|batch| batch as usize),
        max_batch: MAX_BATCH as usize,
    }
}
