//! Makes the job that ranks receive.

use coord_job::{
    DataSpec, Evaluation, Job, LossScaling, Mixture, ModelSpec, OptimizerSpec, Recipe, Schedule,
};
use serde_json::{Map, Value};

use super::{Resolved, Settings};
use crate::flags::{DecayFlags, Scheduler};

impl Settings {
    pub fn job(
        &self,
        resolved: &Resolved,
        model: ModelSpec,
        (data, mixture): (DataSpec, Option<Mixture>),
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
                mixture,
                fork: self.stored.as_ref().and_then(|stored| stored.fork.clone()),
            },
            steps: timeline.num_train_steps,
            resumed_rate: None,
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
            zero_stage: self.step.sharding.stage().unwrap_or_default(),
            profile: self.watching.profile,
            allreduce_precision: self.placement.allreduce_precision.into(),
            config_overrides,
        }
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
            z_loss: hyper.z_loss,
        }
    }
}
