//! `coord plan`: what fits a card, by the trainer's own allocation plan and with no GPU at hand.

use std::fmt;

use anyhow::{Result, ensure};
use coord_compute::{Backend, Limits};
use coord_job::{Algorithm, MemberId, ModelSpec, Precision, ZeroStage, counted};
use coord_model::{Assembly, Registry, features_of_length, positions};
use serde::Serialize;

use crate::dry_step::DryStep;
use crate::footprint::Footprint;
use crate::memory::{Budget, Workload, even_part, usable_on_card};
use crate::sharding::{Choice, Wish};

/// A model on one kind of card.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub registry: &'a Registry,
    pub model: &'a ModelSpec,
    pub length: usize,
    /// Masked tokens in a record.
    pub predictions: usize,
    pub optimizer: Algorithm,
    pub precision: Precision,
    pub recomputes: bool,
    pub memory: u64,
    /// The scratch memory that the card's backend takes.
    pub scratch_bytes: fn(Precision, &Limits) -> u64,
    pub gpus: usize,
    /// That share them equally.
    pub hosts: usize,
    pub wish: Wish,
    pub global_batch: Option<usize>,
    /// The largest batch that a launch accepts, at which the search ends.
    pub max_batch: usize,
}

#[derive(Serialize)]
pub struct Plan {
    parameters: u64,
    max_seq_length: usize,
    max_predictions_per_seq: usize,
    precision: Precision,
    recompute_activations: bool,
    fits: bool,
    pub zero_stage: ZeroStage,
    /// How many GPUs hold each part of the state.
    pub state_copies: usize,
    /// What is sharded, and what a failure costs.
    #[serde(skip)]
    sharding: String,
    /// The most records that fit one card at once.
    pub max_batch_size: usize,
    gpus: usize,
    min_shards: usize,
    /// Absent if no global batch was given, or nothing fits.
    #[serde(flatten)]
    accumulation: Option<Accumulation>,
    memory: Memory,
}

#[derive(Serialize)]
struct Accumulation {
    train_batch_size: usize,
    micro_batch_size: usize,
    accumulation_steps: usize,
}

/// In bytes, for a micro-batch of `records`.
#[derive(Serialize)]
struct Memory {
    records: usize,
    #[serde(flatten)]
    footprint: Footprint,
    /// The sum of the footprint.
    allocated: u64,
    reserved: u64,
    card: u64,
}

impl Question<'_> {
    pub fn answer(self) -> Result<Plan> {
        let Self { length, precision, recomputes, gpus, .. } = self;
        self.check()?;
        let assembly = &self.registry.assemble(self.model)?;
        let workload = self.workload(assembly);
        let scratch_bytes = &|limits: &Limits| (self.scratch_bytes)(precision, limits);
        let budget = Budget { usable_bytes: usable_on_card(self.memory), scratch_bytes };
        let member = |rank| MemberId {
            host: (rank * self.hosts / gpus) as u32,
            slot: (rank % gpus.div_ceil(self.hosts)) as u32,
        };
        let members: Vec<_> = (0..gpus).map(member).collect();
        let choice = Choice::new(&workload, &budget, &members, self.wish, 1)?;
        let workload = Workload { share: choice.share(), ..workload };
        let largest = workload.most_records(&budget, self.max_batch)?;
        let accumulation = self.global_batch.filter(|_| largest > 0).map(|train_batch_size| {
            let share = train_batch_size.div_ceil(gpus);
            let micro_batch_size = even_part(share, largest.min(workload.ample_records()));
            let accumulation_steps = share.div_ceil(micro_batch_size);
            Accumulation { train_batch_size, micro_batch_size, accumulation_steps }
        });
        let records = accumulation.as_ref().map_or(largest.max(1), |it| it.micro_batch_size);
        let footprint = workload.footprint(&budget, records)?;
        Ok(Plan {
            parameters: assembly.parameter_count(),
            max_seq_length: length,
            max_predictions_per_seq: workload.network(1)?.limits.classified_rows,
            precision,
            recompute_activations: recomputes,
            fits: largest > 0,
            zero_stage: choice.stage,
            state_copies: choice.copies(),
            sharding: choice.to_string(),
            max_batch_size: largest,
            gpus,
            min_shards: gpus,
            accumulation,
            memory: Memory {
                records,
                allocated: footprint.total(),
                footprint,
                reserved: self.memory - budget.usable_bytes,
                card: self.memory,
            },
        })
    }

    /// The step that a launch would take, or without a batch the largest with no accumulation.
    /// Returns its global batch too, and the records of its micro-batch.
    pub fn dry_step(self, backend: &mut dyn Backend) -> Result<(DryStep, [usize; 2])> {
        let plan = self.answer()?;
        let assembly = &self.registry.assemble(self.model)?;
        let workload = self.workload(assembly);
        let records = plan.max_batch_size.min(workload.ample_records());
        let sizes = (plan.accumulation.as_ref()).map_or([self.gpus * records, records], |it| {
            [it.train_batch_size, it.micro_batch_size]
        });
        Ok((DryStep::new(&workload, backend, sizes[1])?, sizes))
    }

    fn workload(self, assembly: &Assembly) -> Workload<'_> {
        let Self { optimizer, precision, recomputes, .. } = self;
        let features = features_of_length(self.length, self.predictions);
        Workload {
            assembly,
            optimizer,
            features,
            precision,
            recomputes,
            is_on_host: false,
            share: None,
        }
    }

    fn check(&self) -> Result<()> {
        let Self { length: max_seq_length, predictions, gpus, .. } = *self;
        let positions = positions(self.model)?;
        ensure!(
            max_seq_length <= positions,
            "--max_seq_length {max_seq_length} is longer than the model's {positions} positions. Lower it, or raise max_position_embeddings with --model_changes"
        );
        ensure!(
            predictions <= max_seq_length,
            "--max_predictions_per_seq {predictions} is more than a record's {max_seq_length} tokens. Lower it"
        );
        ensure!(self.hosts <= gpus, "--hosts {} is more than --gpus {gpus}. Lower it", self.hosts);
        ensure!(
            self.global_batch.is_none_or(|batch| batch >= gpus),
            "--train_batch_size is the batch of all ranks together, too small for {gpus} GPUs. Raise it to {gpus} or more"
        );
        Ok(())
    }
}

impl Plan {
    /// Why nothing fits, and what would help. `None` if a record fits.
    pub fn shortfall(&self) -> Option<String> {
        let Memory { footprint, card, reserved, .. } = &self.memory;
        let recompute = if self.recompute_activations { "" } else { "--recompute_activations, " };
        let sharded = match self.zero_stage {
            ZeroStage::Unsharded => String::new(),
            stage => format!(" at stage {} on {}", u8::from(stage), counted(self.gpus, "GPU")),
        };
        (self.max_batch_size == 0).then(|| match footprint.check_state("the card", card - reserved) {
            Err(why) => format!("Not even one record fits{sharded}, because {why}"),
            Ok(()) => format!("Not even one record fits{sharded}. Try {recompute}shorter records, a smaller model or a larger card"),
        })
    }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{} MiB", (bytes + (1 << 19)) >> 20)
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "{:.1}M parameters in {}, on records of {} tokens with {} predictions\n",
            self.parameters as f64 / 1e6,
            self.precision,
            self.max_seq_length,
            self.max_predictions_per_seq
        )?;
        writeln!(out, "{}", self.memory)?;
        if let Some(shortfall) = self.shortfall() {
            return writeln!(out, "{shortfall}.");
        }
        writeln!(
            out,
            "{:<20}{} on each GPU",
            "largest batch",
            counted(self.max_batch_size, "record")
        )?;
        if let Some(Accumulation { train_batch_size, micro_batch_size, accumulation_steps }) =
            self.accumulation
        {
            writeln!(
                out,
                "{:<20}{accumulation_steps} × {micro_batch_size} on each GPU, for a global batch of {train_batch_size}",
                "accumulation"
            )?;
        }
        writeln!(out, "{:<20}{} or more, one for each GPU", "shards", self.min_shards)?;
        if self.gpus > 1 || !self.zero_stage.is_unsharded() {
            writeln!(out, "\n{}.", self.sharding)?;
        }
        Ok(())
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let needed = self.allocated + self.reserved;
        let rest = if needed <= self.card { "free" } else { "lacking" };
        writeln!(out, "memory, for a micro-batch of {}:", self.records)?;
        for (name, bytes) in [
            ("weights", self.footprint.weights),
            ("gradients", self.footprint.gradients),
            ("optimizer", self.footprint.optimizer),
            ("activations", self.footprint.activations),
            ("scratch", self.footprint.scratch),
            ("driver and NCCL", self.reserved),
            (rest, self.card.abs_diff(needed)),
            ("the card", self.card),
        ] {
            let share = 100.0 * bytes as f64 / self.card as f64;
            writeln!(out, "  {name:<16}{:>12} {share:>6.1}%", mebibytes(bytes))?;
        }
        Ok(())
    }
}
