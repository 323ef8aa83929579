//! Makes the job that ranks receive.

use clap::ValueEnum;
use coord_job::{
    DataSpec, Evaluation, Job, LossScaling, ModelSpec, OptimizerSpec, Precision, Recipe, Schedule,
};
use serde_json::{Map, Value};

use super::{Hyperparameters, Resolved, Settings};
use crate::flags::{AllreducePrecision, DecayFlags, Scheduler};

impl Settings {
    pub fn job(
        &self,
        resolved: &Resolved,
        model: ModelSpec,
        data: DataSpec,
        evaluation: Option<Evaluation>,
        config_overrides: Map<String, Value>,
    ) -> Job {
        let Resolved { scale, timeline, .. } = resolved;
        Job {
            recipe: Recipe {
                model,
                data,
                seed: self.hyper.seed,
                global_batch: scale.train_batch_size,
                optimizer: self.optimizer(resolved),
            },
            steps: timeline.num_train_steps,
            train: self.trains(),
            checkpoint_interval: timeline.save_checkpoints_steps,
            micro_batch: self.step.micro_batch_size,
            evaluation,
            precision: scale.precision,
            loss_scaling: LossScaling {
                initial: self.loss_scale.init_loss_scale,
                window: self.loss_scale.loss_scale_window,
            },
            recompute_activations: self.step.recompute_activations,
            profile: self.watching.profile,
            allreduce_precision: match self.placement.allreduce_precision {
                AllreducePrecision::F32 => Precision::F32,
                AllreducePrecision::Bf16 => Precision::Bf16,
            },
            config_overrides,
        }
    }

    /// The optimizer and its schedule, as the flags that would choose them.
    pub fn optimizer_flags(&self, Resolved { scale, timeline, .. }: &Resolved) -> String {
        let Hyperparameters {
            adam_betas: [beta1, beta2], adam_eps, weight_decay, clip_norm, ..
        } = self.hyper;
        let flags = [
            ("optimizer", name(self.hyper.optimizer)),
            ("learning_rate", Some(format!("{:e}", scale.learning_rate))),
            ("lr_scheduler", name(self.hyper.lr_scheduler)),
            ("num_warmup_steps", Some(timeline.num_warmup_steps.to_string())),
            ("num_decay_steps", timeline.num_decay_steps.map(|steps| steps.to_string())),
            ("min_lr_ratio", self.cosine.min_lr_ratio.map(|ratio| ratio.to_string())),
            ("adam_betas", Some(format!("{beta1},{beta2}"))),
            ("adam_eps", Some(format!("{adam_eps:e}"))),
            ("weight_decay", Some(weight_decay.to_string())),
            ("clip_norm", Some(clip_norm.to_string())),
        ];
        let given =
            flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag} {}", value?)));
        given.collect::<Vec<_>>().join(" ")
    }

    fn optimizer(&self, Resolved { scale, timeline, .. }: &Resolved) -> OptimizerSpec {
        let hyper = &self.hyper;
        let decay = DecayFlags { total_num_update: timeline.total_num_update, ..self.decay };
        let floor = self.cosine.min_lr_ratio.unwrap_or(0.0);
        let names = self.no_weight_decay_names.iter().map(|name| name.trim().to_owned());
        OptimizerSpec {
            algorithm: self.algorithm(),
            schedule: match hyper.lr_scheduler {
                Scheduler::Linear => Schedule::Linear,
                Scheduler::LinearFromPeak => Schedule::LinearFromPeak,
                Scheduler::SquareRoot => Schedule::SquareRoot,
                Scheduler::Fixed => Schedule::Constant,
                Scheduler::Cosine => Schedule::Cosine { floor },
                Scheduler::Wsd => {
                    Schedule::Wsd { floor, decay_steps: timeline.num_decay_steps.unwrap_or(0) }
                }
                Scheduler::PolynomialDecay => Schedule::Polynomial {
                    end_rate: decay.end_learning_rate.unwrap_or(0.0),
                    power: decay.power.unwrap_or(1.0),
                    total_steps: decay.steps(),
                },
            },
            learning_rate: scale.learning_rate,
            warmup_steps: timeline.num_warmup_steps,
            beta1: hyper.adam_betas[0],
            beta2: hyper.adam_betas[1],
            epsilon: hyper.adam_eps,
            weight_decay: hyper.weight_decay,
            no_decay_names: names.filter(|name| !name.is_empty()).collect(),
            clip_norm: hyper.clip_norm,
        }
    }
}

fn name(value: impl ValueEnum) -> Option<String> {
    value.to_possible_value().map(|value| value.get_name().into())
}
