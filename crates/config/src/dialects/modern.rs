//! Our own defaults, which follow the model. `docs/recipes.md` gives the source of each.

use coord_job::OptimizerSpec;

use super::google;
use crate::family::{Family, ModelSummary};
use crate::flags::{EvalOrder, Optimizer, Scheduler};
use crate::settings::{Hyperparameters, Scaled, Warmup};

pub const OPTIMIZER: Optimizer = Optimizer::Adamw;

/// A job that has begun keeps the numbers of its `stored` optimizer, whatever its length is now.
pub fn defaults(model: ModelSummary, stored: Option<&OptimizerSpec>) -> Hyperparameters {
    let decoder = Hyperparameters {
        optimizer: OPTIMIZER,
        lr_scheduler: Scheduler::Wsd,
        adam_betas: [0.9, 0.95],
        adam_eps: 1e-8,
        weight_decay: 0.1,
        clip_norm: 1.0,
        learning_rate: Scaled::global(learning_rate(model)),
        warmup: Warmup::ShareUpTo { share: 0.1, most_steps: 2000 },
        auto_eval_order: EvalOrder::Sample,
        ..google::DEFAULTS
    };
    match (stored, model.family) {
        (Some(stored), _) => Hyperparameters {
            adam_betas: [stored.beta1, stored.beta2],
            adam_eps: stored.epsilon,
            weight_decay: stored.weight_decay,
            clip_norm: stored.clip_norm,
            learning_rate: Scaled::global(stored.learning_rate),
            warmup: Warmup::Steps(stored.warmup_steps),
            ..decoder
        },
        (None, Family::Llama) => decoder,
        (None, Family::ModernBert | Family::XlmRoberta) => Hyperparameters {
            adam_betas: [0.9, 0.98],
            adam_eps: 1e-6,
            weight_decay: 0.01,
            ..decoder
        },
    }
}

fn learning_rate(ModelSummary { family, hidden_size, is_pretrained }: ModelSummary) -> f64 {
    let at_width_128 = match family {
        Family::Llama => 3e-3,
        // An encoder learns from its masked tokens alone, so its gradients are noisier.
        Family::ModernBert => 1.5e-3,
        // It normalizes after each block, which diverges at lower rates.
        Family::XlmRoberta => 6e-4,
    };
    let from_scratch = at_width_128 * (128.0 / hidden_size.max(128) as f64).powf(2.0 / 3.0);
    let rate = if is_pretrained { from_scratch / 10.0 } else { from_scratch };
    // Two digits, so that the rate that a launch prints is the one to type.
    format!("{rate:.1e}").parse().unwrap_or(rate)
}
