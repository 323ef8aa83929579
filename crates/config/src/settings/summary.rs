//! What a launch says of the run that it is about to make, and of numbers that make no sense.

use clap::ValueEnum;
use coord_job::{Job, Schedule, counted, rounded};

use super::rules::Sizes;
use super::{Hyperparameters, Resolved, Settings};
use crate::notices::Notices;

/// A run is warned of when it reads a source this many times more often than is useful.
const EXCESS: f64 = 4.0;

impl Settings {
    pub fn summarise(&self, job: &Job, resolved: &Resolved, sizes: &Sizes, notices: &mut Notices) {
        let batch = job.recipe.global_batch;
        let mixture = job.recipe.mixture();
        // Of each source, by the end of a step.
        let tokens_after = |step: u64| -> Vec<f64> {
            let read = mixture.positions(step, batch).into_iter().zip(&sizes.sources);
            read.map(|(next, source)| next.start as f64 * source.record_tokens).collect()
        };
        let epochs_after = |step| -> Vec<f64> {
            tokens_after(step).iter().zip(&sizes.sources).map(|(it, of)| it / of.tokens).collect()
        };
        let epochs = epochs_after(job.steps);
        let mut line = format!("{} of {}", counted(job.steps, "step"), counted(batch, "record"));
        if self.counts_tokens() {
            let fork = job.recipe.fork.as_ref();
            let (first, trained) = fork.map_or((0, 0), |fork| (fork.step, fork.tokens));
            let each = f64::from(batch) * sizes.record_tokens();
            let all = trained as f64 + job.steps.saturating_sub(first) as f64 * each;
            line += &format!(" ({} tokens), {} tokens in all", rounded(each), rounded(all));
        }
        if !mixture.has_names() {
            line += &format!(": {} epochs", shown(epochs[0]));
            if self.counts_tokens() {
                line += &format!(" of {} tokens", rounded(sizes.sources[0].tokens));
            }
        }
        notices.info(line);
        let has_skipped = job.recipe.fork.as_ref().is_some_and(|fork| fork.skipped.is_some());
        let skipped = if has_skipped { ", with those skipped" } else { "" };
        for ((source, epochs), tokens) in
            sizes.sources.iter().zip(&epochs).zip(tokens_after(job.steps))
        {
            let Some(name) = &source.name else { continue };
            notices.info(format!(
                "  {name}: {}% of each step, {} tokens in all{skipped}: {} epochs of {} tokens",
                (1e6 * source.share).round() / 1e4,
                rounded(tokens),
                shown(*epochs),
                rounded(source.tokens)
            ));
        }
        notices.info(self.optimizer_flags(resolved));

        let warmup = job.recipe.optimizer.warmup_steps;
        let in_warmup = epochs_after(warmup.min(job.steps)).into_iter().fold(0.0, f64::max);
        warn_of_schedule(job, Some(in_warmup).filter(|&it| it > sizes.useful_epochs()), notices);
        for (source, epochs) in sizes.sources.iter().zip(epochs) {
            if source.share > 0.0 && epochs > EXCESS * sizes.useful_epochs() {
                let (what, remedy) = match &source.name {
                    Some(name) => (format!("--source {name}"), "Lower its weight, shorten the run"),
                    None => ("its text".into(), "Shorten it"),
                };
                notices.warn(format!(
                    "the run reads {what} for {} epochs, and after about {} a model mostly learns it by heart. {remedy} with --num_train_epochs, or add text",
                    shown(epochs),
                    sizes.useful_epochs()
                ));
            }
        }
    }

    /// The optimizer and its schedule, as the flags that would choose them.
    fn optimizer_flags(&self, Resolved { scale, timeline, .. }: &Resolved) -> String {
        let Hyperparameters {
            adam_betas: [beta1, beta2],
            adam_eps,
            weight_decay,
            clip_norm,
            z_loss,
            ..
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
            ("z_loss", (z_loss > 0.0).then(|| format!("{z_loss:e}"))),
        ];
        let given =
            flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag} {}", value?)));
        given.collect::<Vec<_>>().join(" ")
    }
}

/// `too_many_epochs` are those of a warm-up that uses up the text.
fn warn_of_schedule(job: &Job, too_many_epochs: Option<f64>, notices: &mut Notices) {
    let (steps, optimizer) = (job.steps, &job.recipe.optimizer);
    let warmup = optimizer.warmup_steps;
    let fault = match (optimizer.schedule, too_many_epochs) {
        _ if warmup > steps => format!(
            "is longer than the run ({steps}), so the learning rate never reaches {}",
            optimizer.learning_rate
        ),
        _ if 2 * warmup > steps => format!("takes most of the run ({steps})"),
        (Schedule::Wsd { decay_steps, .. }, _) if decay_steps > steps - warmup => {
            return notices.warn(format!(
                "the warm-up ({warmup} steps) and the decay ({decay_steps}) overlap in a run of {steps}. Lower --num_decay_steps"
            ));
        }
        (_, Some(epochs)) if job.recipe.first_step() < warmup => {
            format!("alone reads the text for {} epochs", shown(epochs))
        }
        _ => return,
    };
    notices.warn(format!("the warm-up ({warmup} steps) {fault}. Lower --num_warmup_steps"));
}

fn shown(epochs: f64) -> String {
    match epochs {
        0.0 => "0".into(),
        ..0.01 => format!("{epochs:.1e}"),
        ..100.0 => format!("{epochs:.2}"),
        _ => format!("{epochs:.0}"),
    }
}

fn name(value: impl ValueEnum) -> Option<String> {
    value.to_possible_value().map(|value| value.get_name().into())
}
