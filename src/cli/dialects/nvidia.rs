//! NVIDIA's multi-GPU `run_pretraining.py` for TensorFlow.

use anyhow::{Result, ensure};
use clap::Args;

use super::unused::{Unused, ignored};
use super::{Given, multiplied, notice};
use crate::cli::launch_flags::{LaunchFlags, Precision, batch};
use crate::cli::optimizer_flags::{Optimizer, Scheduler};

pub const UNUSED: &[Unused] = &[
    ignored("use_xla", "the kernels are fused already"),
    ignored(
        "allreduce_post_accumulation",
        "gradients are always summed over the whole batch first, and then clipped",
    ),
    ignored("report_loss dllog_path=", "every step's losses are in metrics.jsonl"),
    ignored("verbose_logging", "weights that are not found or not used are always reported"),
];

#[derive(Args)]
#[command(next_help_heading = "NVIDIA's flags")]
pub struct NvidiaFlags {
    /// Folders of training shards, with commas
    #[arg(long, value_name = "DIRS", conflicts_with = "input_file")]
    input_files_dir: Option<String>,
    /// Folders of held-out shards, for --do_eval
    #[arg(long, value_name = "DIRS", conflicts_with = "eval_file")]
    eval_files_dir: Option<String>,
    /// The batch and the learning rate are multiplied by the number of ranks
    #[arg(long)]
    horovod: bool,
    /// The batch is multiplied by this
    #[arg(long, value_name = "N", value_parser = batch())]
    num_accumulation_steps: Option<u32>,
    /// lamb or adam, each with NVIDIA's schedule [default: lamb]
    #[arg(long, value_name = "NAME", conflicts_with = "optimizer")]
    optimizer_type: Option<String>,
    /// Compute in the best 16-bit format [default: True]
    #[arg(long, alias = "use_fp16", conflicts_with = "precision")]
    amp: Option<bool>,
    /// Compute in fp16; it needs --noamp
    #[arg(long, conflicts_with = "precision")]
    manual_fp16: bool,
}

impl NvidiaFlags {
    /// A flag that only NVIDIA's commands have.
    pub fn sign(&self) -> Option<&'static str> {
        let folders = self.input_files_dir.is_some().then_some("--input_files_dir");
        self.horovod.then_some("--horovod").or(folders)
    }

    pub fn translate(self, flags: &mut LaunchFlags, given: &Given, is_dialect: bool) -> Result<()> {
        self.choose_precision(flags, given, is_dialect)?;
        self.choose_optimizer(flags, given, is_dialect);
        flags.train_batch_size =
            multiplied(flags.train_batch_size, self.num_accumulation_steps.unwrap_or(1))?;
        flags.relative.batch_per_rank = self.horovod;
        flags.relative.rate_per_rank = self.horovod;
        flags.input_file.extend(self.input_files_dir);
        match self.eval_files_dir {
            Some(_) if !flags.evaluates() => notice("--eval_files_dir", "--do_eval is not given"),
            folders => flags.eval_file.extend(folders),
        }
        Ok(())
    }

    fn choose_precision(
        &self,
        flags: &mut LaunchFlags,
        given: &Given,
        is_dialect: bool,
    ) -> Result<()> {
        let amp = self.amp.or((is_dialect && !given.has("precision")).then_some(true));
        ensure!(
            !(self.manual_fp16 && amp == Some(true)),
            "AMP and Manual Mixed Precision Training are both activated! Error. --amp is on unless --noamp is given; keep one of --amp and --manual_fp16"
        );
        (flags.precision, flags.relative.sixteen_bits) = match amp {
            _ if self.manual_fp16 => (Precision::Fp16, Some("--manual_fp16")),
            Some(true) => (Precision::Auto, Some("--amp")),
            Some(false) => (Precision::F32, None),
            None => return Ok(()),
        };
        Ok(())
    }

    fn choose_optimizer(&self, flags: &mut LaunchFlags, given: &Given, is_dialect: bool) {
        let chosen = &mut flags.optimizer;
        match self.optimizer_type.as_deref() {
            Some("lamb") => chosen.optimizer = Optimizer::Lamb,
            Some(other) => {
                if !other.eq_ignore_ascii_case("adam") {
                    tracing::warn!(
                        "--optimizer_type {other} means Adam, as in NVIDIA's script: only lamb in lower case is LAMB"
                    );
                }
                chosen.optimizer = Optimizer::GoogleAdam;
            }
            None if is_dialect => {
                given.default("optimizer", &mut chosen.optimizer, Optimizer::Lamb)
            }
            None => return,
        }
        let is_lamb = chosen.optimizer == Optimizer::Lamb;
        let scheduler = if is_lamb { Scheduler::SquareRoot } else { Scheduler::LinearFromPeak };
        given.default("lr_scheduler", &mut chosen.lr_scheduler, scheduler);
    }
}
