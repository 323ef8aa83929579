//! Uni-Core's `unicore-train`, with the task, model and loss of its BERT example.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use coord_model::{Catalogue, Registry};
use serde::Serialize;

use super::{Given, multiplied, notice};
use crate::cli::launch_flags::{
    Device, EvalSteps, LaunchFlags, MAX_STEPS, Precision, batch, interval,
};
use crate::cli::optimizer_flags::{Optimizer, Scheduler};

/// Uni-Core's own, and a small one to try things with.
const ARCHITECTURES: [&str; 5] = ["bert", "bert_tiny", "bert_base", "bert_large", "xlm"];

#[derive(Args)]
#[command(next_help_heading = "Uni-Core's flags")]
pub struct UnicoreFlags {
    /// A folder with train.lmdb, valid.lmdb and dict.txt
    #[arg(conflicts_with_all = ["input_file", "input_files_dir"])]
    data: Option<PathBuf>,
    /// Python is never run, so the task, model and loss must be built in
    #[arg(long, value_name = "DIR")]
    user_dir: Option<PathBuf>,
    /// The LMDB file to train on [default: train]
    #[arg(long, value_name = "NAME", requires = "data")]
    train_subset: Option<String>,
    /// The LMDB files to evaluate on, with commas [default: valid]
    #[arg(long, value_name = "NAMES", requires = "data", conflicts_with = "eval_file")]
    valid_subset: Option<String>,
    /// Records for each rank, before --update_freq
    #[arg(long, alias = "max_sentences", value_name = "N", conflicts_with = "train_batch_size", value_parser = batch())]
    batch_size: Option<u32>,
    /// The batch is multiplied by this
    #[arg(long, value_name = "N", value_parser = batch())]
    update_freq: Option<u32>,
    /// The step to train to
    #[arg(long, alias = "mu", value_name = "N", conflicts_with = "num_train_steps", value_parser = value_parser!(u64).range(..=MAX_STEPS))]
    max_update: Option<u64>,
    /// The most passes over the data
    #[arg(long, alias = "me", value_name = "N")]
    max_epoch: Option<u64>,
    #[arg(long, hide = true)]
    warmup_ratio: Option<f64>,
    #[arg(long, hide = true, conflicts_with_all = ["precision", "bf16", "amp", "manual_fp16"])]
    fp16: bool,
    #[arg(long, hide = true, conflicts_with_all = ["precision", "amp", "manual_fp16"])]
    bf16: bool,
    #[arg(long, hide = true, conflicts_with = "device")]
    cpu: bool,
    #[command(flatten)]
    intervals: Intervals,
    #[command(flatten)]
    model: ModelChanges,
}

#[derive(Args)]
struct Intervals {
    /// Steps between checkpoints [default: one at the end of each epoch]
    #[arg(long, value_name = "N", conflicts_with = "save_checkpoints_steps")]
    save_interval_updates: Option<u64>,
    /// Steps between evaluations [default: one at each checkpoint]
    #[arg(long, value_name = "N", conflicts_with = "eval_every_steps")]
    validate_interval_updates: Option<u64>,
    #[arg(long, hide = true, value_parser = interval())]
    save_interval: Option<u64>,
    #[arg(long, hide = true, value_parser = interval())]
    validate_interval: Option<u64>,
    #[arg(long, hide = true)]
    no_epoch_checkpoints: bool,
    #[arg(long, hide = true)]
    no_save: bool,
    #[arg(long, hide = true)]
    keep_interval_updates: Option<i64>,
    #[arg(long, hide = true)]
    keep_last_epochs: Option<i64>,
    #[arg(long, hide = true, conflicts_with = "do_eval")]
    disable_validation: bool,
    #[arg(long, hide = true, conflicts_with = "eval_batch_size", value_parser = batch())]
    batch_size_valid: Option<u32>,
}

/// Each field has the name of the configuration's key.
#[derive(Args, Serialize)]
struct ModelChanges {
    #[arg(long = "encoder_layers", hide = true)]
    num_hidden_layers: Option<u32>,
    #[arg(long = "encoder_embed_dim", hide = true)]
    hidden_size: Option<u32>,
    #[arg(long = "encoder_ffn_embed_dim", hide = true)]
    intermediate_size: Option<u32>,
    #[arg(long = "encoder_attention_heads", hide = true)]
    num_attention_heads: Option<u32>,
    #[arg(long = "max_seq_len", hide = true)]
    max_position_embeddings: Option<u32>,
    #[arg(long = "activation_fn", hide = true)]
    hidden_act: Option<String>,
    #[arg(long = "dropout", hide = true, value_parser = probability)]
    hidden_dropout_prob: Option<f64>,
    #[arg(long = "attention_dropout", hide = true, value_parser = probability)]
    attention_probs_dropout_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    emb_dropout: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    activation_dropout: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    mask_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    leave_unmasked_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    random_token_prob: Option<f64>,
    /// Python's `bool` of the text, so anything but nothing is true.
    #[arg(long, hide = true)]
    #[serde(skip)]
    post_ln: Option<String>,
}

fn probability(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
    number.ok_or("expected a number from 0 to 1")
}

/// Uni-Core turns a count off with 0 or −1.
fn positive<T: PartialOrd + Default>(count: Option<T>) -> Option<T> {
    count.filter(|count| *count > T::default())
}

impl UnicoreFlags {
    /// A flag that only Uni-Core's commands have.
    pub fn sign(&self) -> Option<&'static str> {
        let user_dir = self.user_dir.is_some().then_some("--user-dir");
        let data = self.data.is_some().then_some("the data folder");
        user_dir.or(self.max_update.and(Some("--max-update"))).or(data)
    }

    pub fn translate(
        self,
        flags: &mut LaunchFlags,
        given: &Given,
        is_dialect: bool,
        registry: &Registry,
    ) -> Result<()> {
        if is_dialect {
            apply_defaults(flags, given);
        }
        if self.user_dir.is_some() {
            check_built_in(flags, registry)?;
        }
        self.model.translate(flags)?;
        self.choose_device(flags);
        self.choose_batches(flags, given)?;
        self.choose_length(flags, is_dialect)?;
        if self.intervals.disable_validation {
            flags.do_eval = Some(false);
        }
        if let Some(folder) = &self.data {
            self.choose_data(folder, flags)?;
        }
        self.intervals.translate(flags, given, is_dialect);
        Ok(())
    }

    fn choose_data(&self, folder: &Path, flags: &mut LaunchFlags) -> Result<()> {
        let file = |name: &str, fix: &str| {
            let path = folder.join(name);
            ensure!(path.exists(), "{} does not exist. {fix}", path.display());
            Ok(path)
        };
        let subset = |name: &str, fix: &str| {
            let path = file(&format!("{name}.lmdb"), fix)?;
            path.to_str().map(String::from).context("the data folder's name is not UTF-8")
        };
        let train = self.train_subset.as_deref().unwrap_or("train");
        flags.input_file =
            vec![subset(train, "Name Uni-Core's data folder, or give --input_file")?];
        if flags.vocab_file.is_none() {
            flags.vocab_file = Some(file("dict.txt", "Copy it there, or give --vocab_file")?);
        }
        if flags.do_eval != Some(false) && flags.eval_file.is_empty() {
            for name in self.valid_subset.as_deref().unwrap_or("valid").split(',') {
                let fix = "Give --valid-subset or --disable-validation";
                flags.eval_file.push(subset(name, fix)?);
            }
        }
        Ok(())
    }

    fn choose_device(&self, flags: &mut LaunchFlags) {
        if self.cpu {
            flags.device = Device::Cpu;
        }
        if self.fp16 {
            (flags.precision, flags.relative.sixteen_bits) = (Precision::Fp16, Some("--fp16"));
        } else if self.bf16 {
            (flags.precision, flags.relative.sixteen_bits) = (Precision::Bf16, Some("--bf16"));
        }
    }

    fn choose_batches(&self, flags: &mut LaunchFlags, given: &Given) -> Result<()> {
        let batch = self.batch_size.unwrap_or(flags.train_batch_size);
        flags.train_batch_size = multiplied(batch, self.update_freq.unwrap_or(1))?;
        flags.relative.batch_per_rank |= self.batch_size.is_some();
        if let Some(batch) = self.intervals.batch_size_valid.or(self.batch_size)
            && !given.has("eval_batch_size")
        {
            (flags.eval_batch_size, flags.relative.eval_batch_per_rank) = (batch, true);
        }
        Ok(())
    }

    fn choose_length(&self, flags: &mut LaunchFlags, is_dialect: bool) -> Result<()> {
        flags.num_train_steps = positive(self.max_update).or(flags.num_train_steps);
        flags.relative.train_epochs = positive(self.max_epoch);
        flags.relative.warmup_ratio = positive(self.warmup_ratio);
        ensure!(
            flags.relative.warmup_ratio.is_none_or(|ratio| ratio <= 1.0),
            "--warmup-ratio is a share of the run. Give a number up to 1"
        );
        let is_endless = flags.num_train_steps.is_none() && flags.relative.train_epochs.is_none();
        if is_dialect && is_endless && flags.trains() {
            let steps = flags.optimizer.decay_steps().min(MAX_STEPS);
            tracing::info!(
                "notice: without --max-update or --max-epoch, the job ends at step {steps}"
            );
            flags.num_train_steps = Some(steps);
        }
        Ok(())
    }
}

fn apply_defaults(flags: &mut LaunchFlags, given: &Given) {
    let optimizer = &mut flags.optimizer;
    if optimizer.optimizer == Optimizer::Adam {
        optimizer.optimizer = Optimizer::UnicoreAdam;
    }
    given.default("lr_scheduler", &mut optimizer.lr_scheduler, Scheduler::Fixed);
    given.default("learning_rate", &mut optimizer.learning_rate, 0.25);
    given.default("num_warmup_steps", &mut optimizer.num_warmup_steps, 0);
    given.default("adam_eps", &mut optimizer.adam_eps, 1e-8);
    given.default("weight_decay", &mut optimizer.weight_decay, 0.0);
    given.default("clip_norm", &mut optimizer.clip_norm, 0.0);
    given.default("seed", &mut flags.seed, 1);
    given.default("max_eval_steps", &mut flags.max_eval_steps, EvalSteps::All);
    given.default("save_checkpoints_steps", &mut flags.save_checkpoints_steps, MAX_STEPS);
    if flags.relative.sixteen_bits.is_none() {
        given.default("precision", &mut flags.precision, Precision::F32);
    }
    flags.output_dir.get_or_insert("checkpoints".into());
    if let Some(arch) = flags.arch.as_mut().filter(|arch| ARCHITECTURES.contains(&arch.as_str())) {
        arch.insert_str(0, "unicore_");
    }
    // Its BERT comes with this task and this loss.
    flags.task.take_if(|task| task == "bert");
    flags.loss.take_if(|loss| loss == "masked_lm");
}

fn check_built_in<'a>(flags: &LaunchFlags, registry: &'a Registry) -> Result<()> {
    let catalogue = &Catalogue(registry);
    let parts = [
        ("--task", &flags.task, Catalogue::has_task as fn(&Catalogue<'a>, &str) -> bool),
        ("--arch", &flags.arch, Catalogue::has_model),
        ("--loss", &flags.loss, Catalogue::has_loss),
    ];
    let foreign = parts.into_iter().filter_map(|(flag, name, is_known)| {
        name.as_ref().filter(|name| !is_known(catalogue, name)).map(|name| format!("{flag} {name}"))
    });
    let foreign = foreign.collect::<Vec<_>>().join(", ");
    ensure!(
        foreign.is_empty(),
        "--user-dir holds Python, which coord launch does not run, and these are not built in: {foreign}. \
        Start unicore-train itself on the hosts with `coord run`, or add them to the registry in Rust (docs/models.md)"
    );
    notice("--user-dir", "the task, model and loss are built in, and no Python is run");
    Ok(())
}

impl ModelChanges {
    fn translate(&self, flags: &mut LaunchFlags) -> Result<()> {
        let changes: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        flags.model_changes.extend(changes.into_iter().filter(|(_, value)| !value.is_null()));
        if let Some(text) = &self.post_ln {
            if ["false", "0"].contains(&text.to_lowercase().as_str()) {
                tracing::warn!(
                    "--post-ln {text} means true, as in Uni-Core. Give --post-ln '' for pre-LN"
                );
            }
            flags.model_changes.insert("post_ln".into(), (!text.is_empty()).into());
        }
        Ok(())
    }
}

impl Intervals {
    /// Uni-Core can count in steps and in epochs at once. Here steps win.
    fn translate(&self, flags: &mut LaunchFlags, given: &Given, is_dialect: bool) {
        let by_epoch = is_dialect && !self.no_epoch_checkpoints;
        let save_steps = positive(self.save_interval_updates);
        let save_epochs = self.save_interval.or(by_epoch.then_some(1));
        if self.no_save {
            tracing::info!(
                "notice: --no-save still saves the last step, which is the job's result"
            );
            flags.save_checkpoints_steps = MAX_STEPS;
        } else if save_steps.is_none() && !given.has("save_checkpoints_steps") {
            flags.relative.epochs_between_checkpoints =
                save_epochs.filter(|_| !self.no_epoch_checkpoints);
        } else {
            flags.save_checkpoints_steps = save_steps.unwrap_or(flags.save_checkpoints_steps);
            if save_epochs.is_some() {
                tracing::info!(
                    "notice: checkpoints follow the interval in steps, and not the epochs too"
                );
            }
        }
        self.choose_retention(flags);

        let eval_steps = positive(self.validate_interval_updates).or(flags.eval_every_steps);
        flags.eval_every_steps =
            eval_steps.or(save_steps.filter(|_| is_dialect && flags.evaluates()));
        if flags.eval_every_steps.is_none() && !self.no_epoch_checkpoints {
            flags.relative.epochs_between_evaluations =
                self.validate_interval.or((by_epoch && flags.evaluates()).then_some(1));
        } else if self.validate_interval.is_some() {
            notice("--validate-interval", "evaluations do not follow the epochs here");
        }
    }

    fn choose_retention(&self, flags: &mut LaunchFlags) {
        let mut counts = [
            ("--keep-interval-updates", positive(self.keep_interval_updates)),
            ("--keep-last-epochs", positive(self.keep_last_epochs)),
        ];
        if flags.relative.epochs_between_checkpoints.is_some() {
            counts.reverse();
        }
        let [(_, kept), (other, ignored)] = counts;
        if let Some(kept) = kept {
            flags.faults.keep_checkpoint_max = kept.unsigned_abs();
        }
        if ignored.is_some() {
            notice(other, "this job saves no checkpoints of that kind");
        }
    }
}
