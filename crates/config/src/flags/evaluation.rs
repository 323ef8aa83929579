//! The flags of `coord launch` that say what is evaluated, and when.

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::values::{MAX_STEPS, batch, interval};

#[derive(Args)]
#[command(next_help_heading = "Evaluation")]
pub struct EvaluationFlags {
    /// Evaluate at the end, into eval_results.txt [default: if there is a validation split, or either of the next two is given]
    #[arg(long)]
    pub do_eval: Option<bool>,
    /// Held-out shards or text [default: the input's validation split, or else the training shards]
    #[arg(long, num_args = 1.., value_name = "FILES")]
    pub eval_file: Vec<String>,
    /// Also evaluate during training, every so many steps
    #[arg(long, value_name = "N", value_parser = interval())]
    pub eval_every_steps: Option<u64>,
    /// Records in an evaluation batch [default: 8]
    #[arg(long, value_name = "N", value_parser = batch())]
    pub eval_batch_size: Option<u32>,
    /// The most batches to evaluate, or all for every record once [default: 100]
    #[arg(long, alias = "max_valid_steps", value_name = "N", value_parser = eval_steps)]
    pub max_eval_steps: Option<EvalSteps>,
    /// An even sample or the first records; auto samples, except of one file in Google's dialect
    #[arg(long, value_enum, default_value_t = EvalOrder::Auto)]
    pub eval_order: EvalOrder,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalSteps {
    /// Every record once.
    All,
    #[serde(untagged)]
    Batches(u64),
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalOrder {
    Auto,
    Sample,
    Sequential,
}

fn eval_steps(text: &str) -> Result<EvalSteps, String> {
    match text.parse() {
        Ok(batches @ 1..=MAX_STEPS) => Ok(EvalSteps::Batches(batches)),
        _ if text == "all" => Ok(EvalSteps::All),
        _ => Err(format!("expected all, or a number in 1..={MAX_STEPS}")),
    }
}
