//! Evaluation. Each rank takes a run of whole batches, so unless their weights are sharded the
//! ranks meet only at the end of a part.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::ops::{AddAssign, Range};

use anyhow::{Context as _, Result, ensure};
use coord_job::{Evaluation, Job, OrRefuse, SOURCE_SEPARATOR, refuse};
use coord_model::Assembly;
use coord_model::scores::{COUNTS, TOTALS};

use crate::eval_plan::Plan;
use crate::generation::Joined;
use crate::workspace::all_features;

/// Micro-batches whose blocks are requested ahead.
const LOOKAHEAD: usize = 16;
/// Each record of a sample may lie in a block of its own, so the look-ahead also ends at this many.
const LOOKAHEAD_BLOCKS: usize = 64;

/// Refuses an evaluation that could not run.
pub(crate) fn check(job: &Job, assembly: &Assembly, evaluation: &Evaluation) -> Result<()> {
    if evaluation.batch == 0 || evaluation.steps == Some(0) {
        refuse!("the evaluation is empty; set --eval_batch_size and --max_eval_steps to 1 or more");
    }
    let Some(held_out) = &evaluation.held_out else { return Ok(()) };
    let of_job = job.evaluation.as_ref().and_then(|own| own.held_out.as_ref());
    ensure!(of_job == Some(held_out), "these held-out shards are not part of the job");
    if held_out.records() == 0 {
        refuse!("the held-out shards hold no records; check the files to evaluate on");
    }
    assembly.check_data(&held_out.features).context("in the held-out shards").or_refuse()?;
    assembly
        .check_data(&all_features(job))
        .context("the held-out and training shards differ; make both with the same settings")
        .or_refuse()
}

#[derive(Default)]
struct Sums {
    /// Of each batch's own loss, times its weight.
    loss: f64,
    totals: [f64; TOTALS],
    counts: [u64; COUNTS],
    predictions: u64,
    /// Of the text of their labels.
    bytes: u64,
}

/// Numbers of which the whole evaluation has the weighted mean of its parts'.
#[derive(Default)]
struct Means {
    scores: BTreeMap<&'static str, f64>,
    prediction_loss: f64,
    prediction_bytes: f64,
}

impl Means {
    fn add(&mut self, other: &Self, weight: f64) {
        for (name, score) in &other.scores {
            *self.scores.entry(name).or_default() += weight * score;
        }
        self.prediction_loss += weight * other.prediction_loss;
        self.prediction_bytes += weight * other.prediction_bytes;
    }

    fn results(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let Self { prediction_loss: loss, prediction_bytes: bytes, .. } = *self;
        let of_text = [("perplexity", loss.exp()), ("bits_per_byte", loss / LN_2 / bytes)];
        self.scores.clone().into_iter().chain(of_text.into_iter().filter(move |_| bytes > 0.0))
    }
}

fn add_to<T: AddAssign + Copy>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}

impl Joined<'_> {
    pub fn evaluate(&mut self, evaluation: &Evaluation) -> Result<BTreeMap<String, f64>> {
        let total: f64 = evaluation.parts.iter().map(|part| part.weight).sum();
        let mut whole = Means::default();
        let mut results = BTreeMap::new();
        for part in &evaluation.parts {
            let means = self.evaluate_part(evaluation, &Plan::new(self.job, evaluation, part)?)?;
            if part.weight > 0.0 {
                whole.add(&means, part.weight / total);
            }
            if let Some(source) = &part.source {
                let named = |(name, score)| (format!("{source}{SOURCE_SEPARATOR}{name}"), score);
                results.extend(means.results().map(named));
            }
        }
        results.extend(whole.results().map(|(name, score)| (name.to_owned(), score)));
        results.insert("global_step".into(), self.replica.state()?.steps as f64);
        Ok(results)
    }

    fn evaluate_part(&mut self, evaluation: &Evaluation, plan: &Plan) -> Result<Means> {
        let batches = plan.batches_of(self.collective.rank(), self.collective.world_size());
        self.loader.clear();
        let lacking = self.passes_lacking(plan, batches.clone())?;
        let own = self.evaluate_batches(plan, batches, evaluation.token_bytes.as_deref())?;
        (0..lacking).try_for_each(|_| self.infer(0..0))?;
        let sums = self.sum_over_ranks(own)?;
        let scores = &self.assembly.scores;
        let results = scores.results(&sums.totals, &sums.counts);
        let loss = match evaluation.token_bytes {
            Some(_) => scores.loss(&sums.totals, &sums.counts),
            None => sums.loss / plan.weight_of(0..plan.batches),
        };
        Ok(Means {
            prediction_loss: results[0].1,
            prediction_bytes: sums.bytes as f64 / sums.predictions.max(1) as f64,
            scores: results.into_iter().chain([("loss", loss)]).collect(),
        })
    }

    /// How many fewer micro-batches this rank has than another that needs its weights for them.
    fn passes_lacking(&mut self, plan: &Plan, batches: Range<u64>) -> Result<u64> {
        if self.replica.shards.is_none() {
            return Ok(0);
        }
        let capacity = self.workspace.capacity;
        let own = batches.map(|batch| plan.micro_batches(batch, capacity).count() as u64).sum();
        Ok(self.collective.all_gather(&[own])?.into_iter().fold(own, u64::max) - own)
    }

    fn evaluate_batches(
        &mut self,
        plan: &Plan,
        batches: Range<u64>,
        token_bytes: Option<&[u16]>,
    ) -> Result<Sums> {
        let capacity = self.workspace.capacity;
        let upcoming = batches.clone().flat_map(|batch| plan.micro_batches(batch, capacity));
        let mut upcoming = upcoming.map(|indices| indices.map(|at| plan.record(at)).collect());
        let mut sums = Sums::default();
        for batch in batches {
            let mut counts = [0; COUNTS];
            for records in plan.micro_batches(batch, capacity) {
                let (feed, network) = (&mut self.loader.feed, &mut self.workspace.network);
                while feed.queued() < LOOKAHEAD
                    && feed.queued_blocks() < LOOKAHEAD_BLOCKS
                    && let Some(queued) = upcoming.next()
                {
                    feed.enqueue(queued)?;
                }
                network.begin_batch(None);
                // Slots only key dropout, which is off.
                feed.read(|record| network.push(0, record, &mut counts).map(drop))?;
                for label in network.labels() {
                    let bytes = token_bytes.and_then(|all| all.get(label as usize));
                    sums.bytes += bytes.map_or(0, |&bytes| u64::from(bytes));
                    sums.predictions += 1;
                }
                self.infer(0..records.count())?;
            }
            let totals = self.replica.weights.take_totals(&mut *self.replica.backend)?;
            sums.loss +=
                plan.weight_of(batch..batch + 1) * self.assembly.scores.loss(&totals, &counts);
            add_to(&mut sums.totals, &totals);
            add_to(&mut sums.counts, &counts);
        }
        Ok(sums)
    }

    /// Each rank's sums travel as bits, so that all add the same `f64`s in order.
    fn sum_over_ranks(&mut self, own: Sums) -> Result<Sums> {
        let mut whole = [&own.counts[..], &[own.predictions, own.bytes]].concat();
        self.collective.sum_counters(&mut whole)?;
        let (counts, predictions, bytes) =
            (whole[..COUNTS].try_into()?, whole[COUNTS], whole[COUNTS + 1]);
        let mut sums = Sums { counts, predictions, bytes, ..Sums::default() };
        let row: Vec<u64> = [own.loss].into_iter().chain(own.totals).map(f64::to_bits).collect();
        let table: Vec<f64> =
            self.collective.all_gather(&row)?.into_iter().map(f64::from_bits).collect();
        for row in table.chunks(row.len()) {
            sums.loss += row[0];
            add_to(&mut sums.totals, &row[1..]);
        }
        Ok(sums)
    }
}
