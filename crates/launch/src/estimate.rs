//! `coord plan --card`: a job's speed, from the ledger of one step.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;
use coord_compute::Element;
use coord_config::flags::PlanFlags;
use coord_cuda::{Card, Entry, Ledger, Paths};
use coord_job::{Precision, ZeroStage, describe_flops};
use coord_trainer::network_share::{
    BACKWARD_SHARE, NetworkShare, SMALL_SHARE, batch_for_the_same_wait,
};
use coord_trainer::plan::Question;
use serde::Serialize;

/// As in Chinchilla's models.
const TOKENS_FOR_A_PARAMETER: u64 = 20;

/// Of all GPUs together.
#[derive(Serialize)]
pub struct Estimate {
    card: &'static str,
    #[serde(skip)]
    gpus: usize,
    train_batch_size: usize,
    step_seconds: f64,
    tokens_per_second: f64,
    model_flops_per_second: f64,
    mfu: f64,
    num_train_tokens: u64,
    days: f64,
    /// The share of a step that it takes, if it was counted.
    network_share: Option<f64>,
    #[serde(skip)]
    hiding_batch: Option<usize>,
    #[serde(skip)]
    wire: Precision,
    /// Of the step's time, that in launches whose grids leave multiprocessors idle.
    idle_share: f64,
    /// Those that are off a fast path.
    plain_kernels: BTreeSet<&'static str>,
    /// Why layers take plain paths.
    causes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ledger: Option<Launches>,
}

/// On one GPU, in order.
#[derive(Serialize)]
struct Launches {
    micro_batch: Vec<Entry>,
    update: Vec<Entry>,
}

/// A step at one batch.
struct Step {
    batch: usize,
    /// On each GPU. The last may be a part of one.
    micro_batches: f64,
    /// Of the state, which is less than all if it is sharded.
    updated_share: f64,
    launches: Launches,
    /// For the network, if it is counted.
    waiting: Option<f64>,
    model_flops: f64,
    parameters: u64,
    causes: Vec<String>,
}

fn seconds(entries: &[Entry], counts: fn(&&Entry) -> bool) -> f64 {
    entries.iter().filter(counts).fold(0.0, |sum, entry| sum + entry.seconds)
}

impl Step {
    fn new(card: Card, question: Question<'_>, flags: &PlanFlags) -> Result<Self> {
        let Question { precision, gpus, .. } = question;
        let ledger = &mut Ledger::new(card, precision, Paths::asked_for(card.architecture)?);
        let (mut step, [batch, records]) = question.dry_step(ledger)?;
        // Making the optimizer has zeroed its state.
        ledger.take_entries(card);
        step.compute_micro_batch(ledger)?;
        let micro_batch = ledger.take_entries(card);
        step.update(ledger)?;
        let plan = question.answer()?;
        let micro_batches = batch.div_ceil(gpus) as f64 / records as f64;
        let waiting = flags.network_gbit.map(|gigabits| {
            let seconds_for = |precision: Precision| {
                (8 * Element::from(precision).bytes()) as f64 / (gigabits * 1e9)
            };
            // In a ring, an all-reduce sends all but a GPU's own part twice. A reduce and a
            // broadcast send everything once.
            let rounds =
                if plan.state_copies == 1 { 1.0 } else { 2.0 * (gpus - 1) as f64 / gpus as f64 };
            let (sum, gather) =
                (rounds * seconds_for(flags.allreduce_precision.into()), seconds_for(precision));
            let gather = if plan.state_copies == gpus { 0.0 } else { gather };
            let [early, late] = step.gradients().map(|count| count as f64);
            let compute = seconds(&micro_batch, |_| true);
            let uncovered =
                |each: f64, share: f64| (early * each - share * compute).max(0.0) + late * each;
            let forward = uncovered(gather, 1.0 - BACKWARD_SHARE);
            match plan.zero_stage {
                ZeroStage::Unsharded => uncovered(sum, BACKWARD_SHARE),
                ZeroStage::Optimizer => forward + uncovered(sum, BACKWARD_SHARE),
                ZeroStage::Full => {
                    micro_batches.ceil() * (forward + uncovered(gather + sum, BACKWARD_SHARE))
                }
            }
        });
        Ok(Self {
            batch,
            micro_batches,
            updated_share: plan.state_copies as f64 / gpus as f64,
            launches: Launches { micro_batch, update: ledger.take_entries(card) },
            waiting,
            model_flops: step.model_flops() * batch as f64 / records as f64,
            parameters: step.parameters(),
            causes: ledger.causes().to_vec(),
        })
    }

    fn seconds_in(&self, counts: fn(&&Entry) -> bool) -> f64 {
        let Launches { micro_batch, update } = &self.launches;
        self.micro_batches * seconds(micro_batch, counts)
            + self.updated_share * seconds(update, counts)
    }

    fn seconds(&self) -> f64 {
        self.seconds_in(|_| true) + self.waiting.unwrap_or(0.0)
    }

    fn network_share(&self) -> f64 {
        self.waiting.unwrap_or(0.0) / self.seconds()
    }

    /// Another batch has other micro-batches, and so another wait. So each guess gets its ledger.
    fn hiding_batch(
        &self,
        card: Card,
        question: Question<'_>,
        flags: &PlanFlags,
    ) -> Result<Option<usize>> {
        if self.network_share() <= SMALL_SHARE {
            return Ok(Some(self.batch));
        }
        let guess = batch_for_the_same_wait(self.network_share(), self.batch, question.gpus);
        let larger = guess.max(self.batch + question.gpus);
        if larger > question.max_batch {
            return Ok(None);
        }
        let question = Question { global_batch: Some(larger), ..question };
        Self::new(card, question, flags)?.hiding_batch(card, question, flags)
    }
}

impl Estimate {
    pub fn new(card: Card, question: Question<'_>, flags: &PlanFlags) -> Result<Self> {
        let Question { precision, gpus, length, .. } = question;
        let step = Step::new(card, question, flags)?;
        let step_seconds = step.seconds();
        let tokens_per_second = (step.batch * length) as f64 / step_seconds;
        let model_flops_per_second = step.model_flops / step_seconds;
        let num_train_tokens =
            flags.num_train_tokens.unwrap_or(TOKENS_FOR_A_PARAMETER * step.parameters);
        let Launches { micro_batch, update } = &step.launches;
        let plain = micro_batch.iter().chain(update).filter(|entry| entry.is_plain);
        Ok(Self {
            card: card.name,
            gpus,
            train_batch_size: step.batch,
            step_seconds,
            tokens_per_second,
            model_flops_per_second,
            mfu: model_flops_per_second / (gpus as f64 * card.peak_flops(precision)),
            num_train_tokens,
            days: num_train_tokens as f64 / tokens_per_second / 86_400.0,
            network_share: step.waiting.map(|_| step.network_share()),
            hiding_batch: step.hiding_batch(card, question, flags)?,
            wire: flags.allreduce_precision.into(),
            idle_share: step.seconds_in(|entry| entry.is_idle) / step_seconds,
            plain_kernels: plain.map(|entry| entry.kernel).collect(),
            causes: step.causes,
            ledger: flags.ledger.then_some(step.launches),
        })
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { card, gpus, train_batch_size: batch, days, hiding_batch, wire, .. } = *self;
        writeln!(out, "an estimate for {gpus} × {card}, not a measurement:")?;
        let mut line = |name: &str, text: String| writeln!(out, "  {name:<18}{text}");
        line("step", format!("{:.1} ms, for a batch of {batch}", 1e3 * self.step_seconds))?;
        line("tokens a second", format!("{:.0}", self.tokens_per_second))?;
        line("model FLOP/s", describe_flops(self.model_flops_per_second, Some(self.mfu)))?;
        let tokens = self.num_train_tokens as f64 / 1e9;
        line("days", format!("{days:.2} ({:.1} hours), for {tokens:.3}B tokens", 24.0 * days))?;
        line("idle grids", format!("{:.1}% of a step", 100.0 * self.idle_share))?;
        if !self.plain_kernels.is_empty() {
            line("plain paths", Vec::from_iter(self.plain_kernels.iter().copied()).join(", "))?;
        }
        let network = match self.network_share {
            Some(share) => Some(NetworkShare { share, batch, hiding_batch, wire }.to_string()),
            None => (gpus > 1).then(|| "the network is not counted; give --network_gbit".into()),
        };
        self.causes.iter().chain(&network).try_for_each(|note| writeln!(out, "  note: {note}"))?;
        let Some(Launches { micro_batch, update }) = &self.ledger else { return Ok(()) };
        list(out, "each micro-batch", micro_batch)?;
        list(out, "the update", update)
    }
}

fn list(out: &mut fmt::Formatter<'_>, title: &str, entries: &[Entry]) -> fmt::Result {
    let milliseconds = 1e3 * seconds(entries, |_| true);
    writeln!(out, "\n{title}: {} launches, {milliseconds:.2} ms", entries.len())?;
    writeln!(
        out,
        "  {:<32}{:>24}{:>10}{:>10}{:>10}",
        "kernel", "grid or product", "MB", "GFLOP", "µs"
    )?;
    entries.iter().try_for_each(|entry| {
        let shape = entry.grid.or(entry.product).map(|[x, y, z]| format!("{x} × {y} × {z}"));
        writeln!(
            out,
            "  {:<32}{:>24}{:>10.1}{:>10.1}{:>10.1}{}{}",
            entry.kernel,
            shape.unwrap_or_default(),
            entry.bytes as f64 / 1e6,
            entry.flops as f64 / 1e9,
            entry.seconds * 1e6,
            if entry.is_idle { "  idle" } else { "" },
            if entry.is_plain { "  plain" } else { "" },
        )
    })
}
