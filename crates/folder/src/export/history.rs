//! What a job's logs say of its training, for its card.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{EVALUATIONS_FILE, METRICS_FILE};

#[derive(Default)]
pub struct History {
    /// Fewer than the job's steps if lines were lost.
    pub recorded_steps: u64,
    /// Of the recorded steps.
    pub tokens: u64,
    pub last_loss: Option<f64>,
    /// Of the last step's weights, on data that is known not to be training data.
    pub held_out_loss: Option<f64>,
}

#[derive(Deserialize)]
struct Step {
    step: u64,
    loss: Option<f64>,
    tokens: u64,
}

#[derive(Deserialize)]
struct Evaluation {
    step: u64,
    loss: Option<f64>,
    coverage: Coverage,
}

#[derive(Deserialize)]
struct Coverage {
    training_data: Option<bool>,
}

impl History {
    /// Leaves out what cannot be read: a damaged log must not cost a job its model.
    pub fn read(folder: &Path, last_step: u64) -> Self {
        let mut history = Self::default();
        for line in lines::<Step>(&folder.join(METRICS_FILE)).filter(|it| it.step <= last_step) {
            history.recorded_steps += 1;
            history.tokens = history.tokens.saturating_add(line.tokens);
            history.last_loss = line.loss.filter(|_| line.step == last_step);
        }
        let held_out = lines::<Evaluation>(&folder.join(EVALUATIONS_FILE))
            .filter(|it| it.step == last_step && it.coverage.training_data == Some(false));
        Self { held_out_loss: held_out.last().and_then(|it| it.loss), ..history }
    }
}

fn lines<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    lines.map_while(Result::ok).filter_map(|line| serde_json::from_slice(&line).ok())
}
