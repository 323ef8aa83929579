//! The flags of `coord launch` that describe the optimizer. Their defaults are Google's.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use coord_job::{Algorithm, LossScaling, OptimizerSpec, Schedule};
use serde::Serialize;

use super::launch_flags::interval;

const DEFAULT_DECAY_STEPS: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Optimizer {
    Adam,
    Lamb,
    GoogleAdam,
    UnicoreAdam,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Scheduler {
    Linear,
    LinearFromPeak,
    SquareRoot,
    PolynomialDecay,
    Fixed,
}

#[derive(Args, Clone, Serialize)]
pub struct OptimizerFlags {
    /// The rate at its peak
    #[arg(long, alias = "lr", help_heading = "Optimizer", value_name = "RATE", default_value = "5e-5", value_parser = rate)]
    pub learning_rate: f64,
    /// Steps over which the learning rate rises from zero
    #[arg(
        long,
        alias = "warmup_updates",
        help_heading = "Optimizer",
        value_name = "N",
        default_value_t = 10_000
    )]
    pub num_warmup_steps: u64,
    /// adam (the dialect's), lamb, google_adam or unicore_adam
    #[arg(long, help_heading = "Optimizer", value_name = "NAME", value_enum, hide_possible_values = true, default_value_t = Optimizer::Adam)]
    pub optimizer: Optimizer,
    /// linear, linear_from_peak, square_root, polynomial_decay or fixed
    #[arg(long, help_heading = "Optimizer", value_name = "NAME", value_enum, hide_possible_values = true, default_value_t = Scheduler::Linear)]
    pub lr_scheduler: Scheduler,
    /// The step at which polynomial_decay ends [default: 1000000]
    #[arg(long, help_heading = "Optimizer", value_name = "N", value_parser = interval())]
    pub total_num_update: Option<u64>,
    /// The rate at which polynomial_decay ends [default: 0]
    #[arg(long, help_heading = "Optimizer", value_name = "RATE", value_parser = rate)]
    pub end_learning_rate: Option<f64>,
    /// The exponent of polynomial_decay [default: 1]
    #[arg(long, help_heading = "Optimizer", value_name = "X", value_parser = from_zero)]
    pub power: Option<f64>,
    /// The decay of the two moments
    #[arg(long, help_heading = "Optimizer", value_name = "B1,B2", default_value = "0.9,0.999", value_parser = betas)]
    pub adam_betas: [f64; 2],
    /// Added to the update's denominator
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value = "1e-6", value_parser = positive)]
    pub adam_eps: f64,
    /// It spares biases and gains
    #[arg(long, alias = "wd", help_heading = "Optimizer", value_name = "X", default_value_t = 0.01, value_parser = rate)]
    pub weight_decay: f64,
    /// Weight decay also spares the tensors whose names contain one of these
    #[arg(long, help_heading = "Optimizer", value_name = "A,B", value_delimiter = ',')]
    pub no_weight_decay_names: Vec<String>,
    /// The gradient's largest norm; 0 does not clip
    #[arg(long, help_heading = "Optimizer", value_name = "X", default_value_t = 1.0, value_parser = from_zero)]
    pub clip_norm: f64,
    /// The first loss scale of fp16
    #[arg(long, alias = "fp16_init_scale", help_heading = "Optimizer", value_name = "X", default_value_t = LossScaling::default().initial, value_parser = loss_scale)]
    pub init_loss_scale: f64,
    /// Steps without an overflow after which that scale doubles
    #[arg(long, alias = "fp16_scale_window", help_heading = "Optimizer", value_name = "N", default_value_t = LossScaling::default().window, value_parser = interval())]
    pub loss_scale_window: u64,
}

impl OptimizerFlags {
    pub fn check(&self) -> Result<()> {
        let Self { total_num_update, end_learning_rate, power, .. } = self;
        ensure!(
            self.lr_scheduler == Scheduler::PolynomialDecay
                || (total_num_update, end_learning_rate, power) == (&None, &None, &None),
            "--total_num_update, --end_learning_rate and --power shape one schedule only. Give --lr_scheduler polynomial_decay, or leave them out"
        );
        Ok(())
    }

    pub fn decay_steps(&self) -> u64 {
        self.total_num_update.unwrap_or(DEFAULT_DECAY_STEPS)
    }

    pub fn spec(&self) -> OptimizerSpec {
        let names = self.no_weight_decay_names.iter().map(|name| name.trim().to_owned());
        OptimizerSpec {
            algorithm: match self.optimizer {
                Optimizer::Adam | Optimizer::GoogleAdam => Algorithm::GoogleAdam,
                Optimizer::UnicoreAdam => Algorithm::UniCoreAdam,
                Optimizer::Lamb => Algorithm::Lamb,
            },
            schedule: match self.lr_scheduler {
                Scheduler::Linear => Schedule::Linear,
                Scheduler::LinearFromPeak => Schedule::LinearFromPeak,
                Scheduler::SquareRoot => Schedule::SquareRoot,
                Scheduler::Fixed => Schedule::Constant,
                Scheduler::PolynomialDecay => Schedule::Polynomial {
                    end_rate: self.end_learning_rate.unwrap_or(0.0),
                    power: self.power.unwrap_or(1.0),
                    total_steps: self.decay_steps(),
                },
            },
            learning_rate: self.learning_rate,
            warmup_steps: self.num_warmup_steps,
            beta1: self.adam_betas[0],
            beta2: self.adam_betas[1],
            epsilon: self.adam_eps,
            weight_decay: self.weight_decay,
            no_decay_names: names.filter(|name| !name.is_empty()).collect(),
            clip_norm: self.clip_norm,
        }
    }

    pub fn loss_scaling(&self) -> LossScaling {
        LossScaling { initial: self.init_loss_scale, window: self.loss_scale_window }
    }
}

fn number(text: &str, is_allowed: impl Fn(f64) -> bool) -> Option<f64> {
    text.trim().parse().ok().filter(|&number: &f64| number.is_finite() && is_allowed(number))
}

fn from_zero(text: &str) -> Result<f64, &'static str> {
    number(text, |number| number >= 0.0).ok_or("expected a number from 0, such as 1e-4")
}

/// The update is computed in f32, where a number beyond its range would become infinity or 0.
pub fn fits_f32(number: f64) -> bool {
    (number as f32).is_finite() && (number as f32 != 0.0 || number == 0.0)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = Some(from_zero(text)?).filter(|&rate| fits_f32(rate));
    rate.ok_or("expected a number that f32 can hold, such as 1e-4")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = number(text, |number| number > 0.0 && fits_f32(number));
    number.ok_or("expected a number above 0 that f32 can hold, such as 1e-6")
}

fn loss_scale(text: &str) -> Result<f64, &'static str> {
    number(text, |scale| (1.0..=1e30).contains(&scale)).ok_or("expected a number from 1 to 1e30")
}

/// Python's tuples and lists too.
fn betas(text: &str) -> Result<[f64; 2], &'static str> {
    let beta = |text| number(text, |beta| (0.0..1.0).contains(&beta));
    let pair = text.trim().trim_matches(['(', ')', '[', ']']).split_once(',');
    let betas = pair.and_then(|(first, second)| Some([beta(first)?, beta(second)?]));
    betas.ok_or("expected two numbers from 0 and below 1, such as '(0.9, 0.98)'")
}
