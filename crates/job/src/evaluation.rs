//! What to evaluate on, and how much of it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::DataSpec;

/// An evaluation after training, and perhaps during it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Evaluation {
    /// Records in a batch. The reported `loss` is the mean over batches.
    pub batch: u32,
    /// The most batches. `None` reads every record once.
    pub steps: Option<u64>,
    pub order: EvalOrder,
    /// `None` evaluates on the recipe's shards.
    pub held_out: Option<DataSpec>,
    /// Whether the model is trained on any of those records. `None` if that is not known.
    pub has_training_data: Option<bool>,
    /// Training steps between evaluations. `None` evaluates only at the end.
    pub interval: Option<u64>,
}

/// Which records fill the batches of an evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EvalOrder {
    /// Records from all over the shards, and none twice.
    Sample,
    /// Google's: the first records, wrapping at the end of the shards.
    Sequential,
}

impl Evaluation {
    /// Google's: the first `steps` batches of the training shards, after training.
    pub fn new(batch: u32, steps: u64) -> Self {
        Self {
            batch,
            steps: Some(steps),
            order: EvalOrder::Sequential,
            held_out: None,
            has_training_data: Some(true),
            interval: None,
        }
    }

    /// `training` is the data of the job's recipe.
    pub fn coverage(&self, training: &DataSpec) -> Coverage {
        let total_records = self.held_out.as_ref().unwrap_or(training).records();
        let asked = self.steps.map(|steps| steps.saturating_mul(self.batch.into()));
        let records = match self.order {
            EvalOrder::Sample => asked.unwrap_or(total_records).min(total_records),
            EvalOrder::Sequential => asked.unwrap_or(total_records),
        };
        Coverage {
            records,
            total_records,
            order: self.order,
            training_data: self.has_training_data,
        }
    }
}

/// What the scores of an evaluation rest on: the `coverage` of a line in `evaluations.jsonl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Coverage {
    /// One that is read twice counts twice.
    pub records: u64,
    pub total_records: u64,
    pub order: EvalOrder,
    pub training_data: Option<bool>,
}

impl fmt::Display for Coverage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { records, total_records: total, order, training_data } = *self;
        if records == total {
            write!(formatter, "all {total} records")?;
        } else if records > total {
            write!(formatter, "all {total} records, repeated in order to make {records},")?;
        } else {
            let which = if order == EvalOrder::Sample { "an even sample of" } else { "the first" };
            // Rounded down, so that a part never shows as 100%.
            let percent = match u128::from(records) * 1000 / u128::from(total) {
                0 => "under 0.1".into(),
                tenths => format!("{}.{}", tenths / 10, tenths % 10),
            };
            write!(formatter, "{which} {records} of the {total} records ({percent}%)")?;
        }
        formatter.write_str(match training_data {
            Some(true) => " of input that holds training data",
            Some(false) => " of held-out data",
            None => " of input that may be training data",
        })
    }
}
