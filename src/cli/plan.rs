//! The command line of `coord plan`.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::value_parser;
use coord_config::flags::{ModelFlags, Precision};
use coord_config::values::{MAX_BATCH, batch};
use coord_data::default_length;
use coord_job::{Algorithm, ModelSpec, OrRefuse};
use coord_model::{Catalogue, Registry, positions};
use coord_shard_tool::Settings;
use coord_trainer::plan::{Question, mebibytes};
use serde::Serialize;

use crate::launch::ModelSource;

const MAX_LENGTH: i64 = 1 << 20;
const MAX_MEMORY: f64 = (1_u64 << 44) as f64;
/// Those of the table in the README of Google's BERT.
const TABLE_MODELS: [&str; 2] = ["bert_base", "bert_large"];
const TABLE_LENGTHS: [usize; 6] = [64, 128, 256, 320, 384, 512];

#[derive(clap::Args)]
#[command(mut_args = |flag| match flag.get_id().as_str() {
    "arch" => flag.help("A preset, such as bert_base, or a registered model"),
    _ => flag,
})]
pub struct Flags {
    /// One card's memory, such as 12GiB, 80GB or 24564MiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: u64,
    #[command(flatten)]
    model: ModelFlags,
    /// Tokens in the vocabulary of an --arch [default: 30522]
    #[arg(long, value_name = "N", display_order = 3, conflicts_with = "bert_config_file", value_parser = value_parser!(u32).range(1..))]
    vocab_size: Option<u32>,
    /// Tokens in a record [default: 128, or a causal model's context up to 2048]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LENGTH))]
    max_seq_length: Option<u32>,
    /// Masked tokens in a record [default: 15% of the length]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_LENGTH))]
    max_predictions_per_seq: Option<u32>,
    /// auto is bf16, as on Ampere and later; fp16 takes as much
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    precision: Precision,
    /// Plan for a launch with this flag
    #[arg(long)]
    recompute_activations: bool,
    /// Records in a step, over all GPUs, to show the accumulation for
    #[arg(long, value_name = "N", value_parser = batch())]
    train_batch_size: Option<u32>,
    /// GPUs in the job
    #[arg(long, alias = "ranks", value_name = "N", default_value_t = 1, value_parser = batch())]
    gpus: u32,
    /// Print the largest batches of bert_base and bert_large, at lengths 64 to 512
    #[arg(long, conflicts_with_all = ["arch", "bert_config_file", "max_seq_length", "max_predictions_per_seq", "train_batch_size", "gpus"])]
    table: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(flags: &Flags, registry: &Registry) -> Result<()> {
    let text = if flags.table { flags.table(registry) } else { flags.one_plan(registry) };
    Ok(write!(coord_telemetry::output::Stdout, "{}", text.or_refuse()?)?)
}

#[derive(Serialize)]
struct Cell {
    arch: &'static str,
    max_seq_length: usize,
    max_batch_size: usize,
}

impl Flags {
    fn one_plan(&self, registry: &Registry) -> Result<String> {
        let model = self.model(self.model.arch.as_deref(), registry)?;
        let usual = default_length(positions(&model)?, Catalogue(registry).text_layout(&model));
        let length = self.max_seq_length.map_or(usual, |length| length as usize);
        let plan = self.question(&model, length, registry).answer()?;
        Ok(if self.json { serde_json::to_string(&plan)? + "\n" } else { plan.to_string() })
    }

    fn table(&self, registry: &Registry) -> Result<String> {
        let mut cells = vec![];
        for arch in TABLE_MODELS {
            let model = self.model(Some(arch), registry)?;
            for length in TABLE_LENGTHS {
                let plan = self.question(&model, length, registry).answer()?;
                cells.push(Cell {
                    arch,
                    max_seq_length: length,
                    max_batch_size: plan.max_batch_size,
                });
            }
        }
        if self.json {
            return Ok(serde_json::to_string(&cells)? + "\n");
        }
        let heading = format!(
            "the largest batch on a card of {}, in {}\n\nmodel       length  batch\n",
            mebibytes(self.memory),
            self.precision()
        );
        let line = |cell: &Cell| {
            format!("{:<12}{:>6}{:>7}\n", cell.arch, cell.max_seq_length, cell.max_batch_size)
        };
        Ok([heading].into_iter().chain(cells.iter().map(line)).collect())
    }

    fn model(&self, arch: Option<&str>, registry: &Registry) -> Result<ModelSpec> {
        ensure!(
            arch.is_some() || self.model.bert_config_file.is_some(),
            "no model is named. Give --arch (such as bert_base), --bert_config_file or --table"
        );
        let flags = ModelFlags { arch: arch.map(String::from), ..self.model.clone() };
        ModelSource::new(&flags, registry, None)?
            .spec(self.vocab_size.map(|size| size as usize), None)
    }

    fn precision(&self) -> coord_job::Precision {
        match self.precision {
            Precision::F32 => coord_job::Precision::F32,
            Precision::Fp16 => coord_job::Precision::Fp16,
            Precision::Auto | Precision::Bf16 => coord_job::Precision::Bf16,
        }
    }

    fn question<'a>(
        &self,
        model: &'a ModelSpec,
        length: usize,
        registry: &'a Registry,
    ) -> Question<'a> {
        let ample = Settings { max_seq_length: length, ..Settings::default() }.ample_predictions();
        Question {
            registry,
            model,
            length,
            predictions: self.max_predictions_per_seq.map_or(ample, |count| count as usize),
            optimizer: Algorithm::default(),
            precision: self.precision(),
            recomputes: self.recompute_activations,
            memory: self.memory,
            scratch_bytes: coord_cuda::planned_scratch_bytes,
            gpus: self.gpus as usize,
            global_batch: self.train_batch_size.map(|batch| batch as usize),
            max_batch: MAX_BATCH as usize,
        }
    }
}

/// A bare number is refused, since it could mean bytes, MiB as in `nvidia-smi`, or GB.
fn size(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[number.len()..].to_ascii_lowercase().as_str() {
        "b" => 1.0,
        "mb" => 1e6,
        "gb" => 1e9,
        "tb" => 1e12,
        "m" | "mi" | "mib" => 1024_f64.powi(2),
        "g" | "gi" | "gib" => 1024_f64.powi(3),
        "t" | "ti" | "tib" => 1024_f64.powi(4),
        _ => return Err("expected a number and a unit, such as 12GiB, 80GB or 24564MiB".into()),
    };
    match number.trim().parse::<f64>().map(|number| number * unit) {
        Ok(bytes) if (1.0..=MAX_MEMORY).contains(&bytes) => Ok(bytes as u64),
        _ => Err("expected a size above 0 and up to 16TiB, such as 12GiB".into()),
    }
}
