//! Where a step's time goes.

use std::time::{Duration, Instant};

/// A kind of work in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Waiting for records, decoding them and sending them to the device.
    Input,
    Embedding,
    DenseForward,
    DenseBackward,
    AttentionForward,
    AttentionBackward,
    NormForward,
    NormBackward,
    /// Dropout that is not fused into another operation, and picking rows.
    Rows,
    OwnLayers,
    /// The projection onto classes and the loss, forward and backward.
    Loss,
    Recomputation,
    AllReduceWait,
    /// With the gradient's norm.
    Optimizer,
    /// Reports, checksums, checkpoints and evaluations.
    BetweenSteps,
}

impl Work {
    /// In the order of the variants.
    pub const NAMES: [&str; Self::BetweenSteps as usize + 1] = [
        "input",
        "embedding",
        "dense_forward",
        "dense_backward",
        "attention_forward",
        "attention_backward",
        "norm_forward",
        "norm_backward",
        "dropout_and_rows",
        "own_layers",
        "loss",
        "recomputation",
        "all_reduce_wait",
        "optimizer",
        "between_steps",
    ];
}

/// Charges every moment since its start to one kind of work.
pub struct Stopwatch {
    last_lap: Instant,
    spent: [Duration; Work::NAMES.len()],
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { last_lap: Instant::now(), spent: Default::default() }
    }

    /// The time since the last lap went into `work`.
    pub fn lap(&mut self, work: Work) {
        let before = std::mem::replace(&mut self.last_lap, Instant::now());
        self.spent[work as usize] += self.last_lap - before;
    }

    /// What the laps have added up to since the last call, in the order of [`Work::NAMES`].
    pub fn take(&mut self) -> [Duration; Work::NAMES.len()] {
        std::mem::take(&mut self.spent)
    }
}
