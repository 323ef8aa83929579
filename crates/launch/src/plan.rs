//! `coord plan`: what fits a card, and how fast it would train, with no GPU at hand.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use coord_config::default_optimizer;
use coord_config::flags::{ModelFlags, PlanFlags, Precision};
use coord_config::values::MAX_BATCH;
use coord_cuda::Card;
use coord_data::RecordDefaults;
use coord_job::{OrRefuse, SpecialIds, TokenFormat, refuse};
use coord_model::{Registry, positions};
use coord_shard_tool::Settings;
use coord_telemetry::output::Stdout;
use coord_trainer::plan::{Plan, Question, mebibytes};
use serde::Serialize;

use crate::estimate::Estimate;
use crate::memory::wish_of;
use crate::model::{ModelSource, dimension};

/// Those of the table in the README of Google's BERT.
const TABLE_MODELS: [&str; 2] = ["bert_base", "bert_large"];
const TABLE_LENGTHS: [usize; 6] = [64, 128, 256, 320, 384, 512];

/// The flags, with the card that they name and what follows from it.
struct Planning<'a> {
    flags: &'a PlanFlags,
    registry: &'a Registry,
    card: Option<Card>,
    memory: u64,
    precision: coord_job::Precision,
}

#[derive(Serialize)]
struct Answer {
    #[serde(flatten)]
    plan: Plan,
    /// With `--card`, if anything fits.
    #[serde(skip_serializing_if = "Option::is_none")]
    estimate: Option<Estimate>,
}

pub fn plan(flags: &PlanFlags, registry: &Registry) -> Result<()> {
    let card = flags.card.as_deref().map(Card::named).transpose().context("--card").or_refuse()?;
    let memory =
        flags.memory.or(card.map(Card::memory_bytes)).context("give --memory or --card")?;
    let planning = &Planning { flags, registry, card, memory, precision: precision(flags, card) };
    card.map_or(Ok(()), |card| card.check_precision(planning.precision)).or_refuse()?;
    if flags.network_gbit.is_some() && flags.gpus == 1 {
        refuse!("--network_gbit is the link between GPUs, and the plan is for one. Add --gpus");
    }
    if flags.table {
        return Ok(write!(Stdout, "{}", table(planning).or_refuse()?)?);
    }
    let length = flags.max_seq_length.map(|length| length as usize);
    let answer = answer(planning, flags.model.arch.as_deref(), length).or_refuse()?;
    if flags.json {
        writeln!(Stdout, "{}", serde_json::to_string(&answer)?)?;
    } else {
        write!(Stdout, "{}", answer.plan)?;
        answer.estimate.iter().try_for_each(|estimate| write!(Stdout, "\n{estimate}"))?;
    }
    match answer.plan.shortfall() {
        Some(shortfall) if flags.json => refuse!("{shortfall}"),
        Some(_) => refuse!("nothing fits a card of {}", mebibytes(memory)),
        None => Ok(()),
    }
}

#[derive(Serialize)]
struct Cell {
    arch: &'static str,
    max_seq_length: usize,
    max_batch_size: usize,
}

fn table(planning: &Planning<'_>) -> Result<String> {
    let mut cells = vec![];
    for arch in TABLE_MODELS {
        for length in TABLE_LENGTHS {
            let plan = answer(planning, Some(arch), Some(length))?.plan;
            cells.push(Cell { arch, max_seq_length: length, max_batch_size: plan.max_batch_size });
        }
    }
    if planning.flags.json {
        return Ok(serde_json::to_string(&cells)? + "\n");
    }
    let heading = format!(
        "the largest batch on a card of {}, in {}\n\nmodel       length  batch\n",
        mebibytes(planning.memory),
        planning.precision
    );
    let line = |cell: &Cell| {
        format!("{:<12}{:>6}{:>7}\n", cell.arch, cell.max_seq_length, cell.max_batch_size)
    };
    Ok([heading].into_iter().chain(cells.iter().map(line)).collect())
}

fn precision(flags: &PlanFlags, card: Option<Card>) -> coord_job::Precision {
    match flags.precision {
        Precision::Auto if let Some(card) = card => {
            coord_job::Precision::best_for(card.architecture)
        }
        Precision::F32 => coord_job::Precision::F32,
        Precision::Fp16 => coord_job::Precision::Fp16,
        Precision::Auto | Precision::Bf16 => coord_job::Precision::Bf16,
    }
}

fn answer(planning: &Planning<'_>, arch: Option<&str>, length: Option<usize>) -> Result<Answer> {
    let &Planning { flags, registry, card, memory, precision } = planning;
    ensure!(
        arch.is_some() || flags.model.model_config.is_some(),
        "no model is named. Give --arch (such as bert_base), --model_config or --table"
    );
    let named = ModelFlags { arch: arch.map(String::from), ..flags.model.clone() };
    let source = ModelSource::new(&named, registry, None)?;
    let summary = source.summary()?;
    let vocab_size = flags.vocab_size.map(|size| size as usize);
    let bare = source.spec(vocab_size, None)?;
    let layout = source.text_layout()?;
    let usual = RecordDefaults::new(summary.family, positions(&bare)?, layout);
    let mut records = Settings {
        layout,
        max_seq_length: length.unwrap_or(usual.max_seq_length),
        masked_lm_prob: flags.masked_lm_prob.unwrap_or(usual.masked_lm_prob),
        ..Settings::default()
    };
    records.max_predictions_per_seq =
        flags.max_predictions_per_seq.map_or(records.ample_predictions(), |count| count as usize);
    // Only in token shards are documents kept apart, which takes memory.
    let tokens = summary.family.and(token_format(&records, dimension(&bare, "vocab_size")?));
    let question = Question {
        registry,
        model: &source.spec(vocab_size, tokens)?,
        length: records.max_seq_length,
        predictions: records.max_predictions_per_seq,
        optimizer: flags.optimizer.unwrap_or(default_optimizer(summary)).algorithm(),
        precision,
        recomputes: flags.recompute_activations,
        memory,
        scratch_bytes: coord_cuda::planned_scratch_bytes,
        gpus: flags.gpus as usize,
        hosts: flags.hosts as usize,
        wish: wish_of(flags.sharding),
        global_batch: flags.train_batch_size.map(|batch| batch as usize),
        max_batch: MAX_BATCH as usize,
    };
    let plan = question.answer()?;
    let card = card.filter(|_| plan.max_batch_size > 0 && !flags.table);
    let estimate = card.map(|card| Estimate::new(card, question, flags)).transpose()?;
    Ok(Answer { plan, estimate })
}

/// That of the shards that a launch would make. The special tokens' ids have no bearing on memory.
fn token_format(records: &Settings, vocab_size: usize) -> Option<TokenFormat> {
    let specials = SpecialIds { start: 0, end: 0, pad: None, unknown: None, mask: Some(0) };
    records.token_format_with(vocab_size, specials)
}
