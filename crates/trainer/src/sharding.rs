//! Chooses how far a job's state is sharded, and says what a failure will then cost.

use std::fmt;

use anyhow::Result;
use coord_compute::Limits;
use coord_job::{
    Job, MemberId, Ownership, PieceSet, Precision, Sharding, ZeroStage, counted, refuse,
};
use coord_model::Assembly;

use crate::memory::{Budget, Workload};
use crate::sharded::ShardPlan;
use crate::workspace::all_features;

/// `--zero_stage` and `--state_copies`. `None` is `auto`.
#[derive(Clone, Copy, Default)]
pub struct Wish {
    pub stage: Option<ZeroStage>,
    pub copies: Option<usize>,
}

impl Wish {
    /// The best first. A second copy counts for more than the speed of stage 1.
    fn options(self, ranks: usize) -> Vec<(ZeroStage, usize)> {
        use ZeroStage::{Full, Optimizer, Unsharded};
        let all = [(Unsharded, 0), (Optimizer, 2), (Full, 2), (Optimizer, 1), (Full, 1)];
        let is_wanted = |&(stage, copies): &(ZeroStage, usize)| {
            self.stage.map_or(stage == Unsharded || ranks > 1, |wanted| wanted == stage)
                && (stage == Unsharded || self.copies.is_none_or(|wanted| wanted == copies))
        };
        all.into_iter().filter(is_wanted).collect()
    }
}

/// The least memory that any rank of a launch has.
pub struct RankMemory {
    /// For messages.
    pub device: String,
    pub usable_bytes: u64,
    /// The scratch memory that a card's backend takes. `None` for the host.
    pub scratch_bytes: Option<fn(Precision, &Limits) -> u64>,
}

pub struct Choice {
    pub stage: ZeroStage,
    members: Vec<MemberId>,
    /// Whether a rank can hold its part of the state, and a micro-batch.
    pub fits: bool,
    sharded: Option<Sharded>,
}

struct Sharded {
    plan: ShardPlan,
    ownership: Ownership,
    fullest: PieceSet,
    sharding: Sharding,
}

impl Choice {
    /// The first option that fits with a micro-batch of `records`, or else the one that needs least.
    pub(crate) fn new(
        workload: &Workload<'_>,
        budget: &Budget<'_>,
        members: &[MemberId],
        wish: Wish,
        records: usize,
    ) -> Result<Self> {
        let mut least: Option<(u64, Self)> = None;
        for (stage, copies) in wish.options(members.len()) {
            let mut choice = Self { stage, members: members.into(), fits: false, sharded: None };
            if let Some(plan) = workload.shard_plan(stage)? {
                let bare =
                    Workload { share: Some((&plan, &PieceSet::none(0))), ..workload.clone() };
                let capacity =
                    budget.usable_bytes.saturating_sub(bare.footprint(budget, records)?.total());
                let sharding = Sharding {
                    piece_bytes: plan.sizes(),
                    capacity,
                    copies: wish.copies.unwrap_or(2),
                };
                let ownership = Ownership::new(&sharding.piece_bytes, members, copies);
                choice.sharded =
                    Some(Sharded { fullest: plan.fullest(&ownership), plan, ownership, sharding });
            }
            let workload = Workload { share: choice.share(), ..workload.clone() };
            let needed = workload.footprint(budget, records)?.total();
            if needed <= budget.usable_bytes {
                return Ok(Self { fits: true, ..choice });
            }
            if least.as_ref().is_none_or(|(least, _)| needed < *least) {
                least = Some((needed, choice));
            }
        }
        Ok(least.expect("every wish has an option").1)
    }

    /// For the `members` of a launch. It refuses a state that they cannot hold, unless it
    /// `can_wait` for more. Whether an unsharded job's micro-batch fits is for its ranks to say.
    pub fn for_job(
        assembly: &Assembly,
        job: &Job,
        memory: &RankMemory,
        members: &[MemberId],
        wish: Wish,
        can_wait: bool,
    ) -> Result<Self> {
        let is_on_host = memory.scratch_bytes.is_none();
        let precision = if is_on_host { Precision::F32 } else { job.precision };
        let workload = Workload {
            assembly,
            optimizer: job.recipe.optimizer.algorithm,
            features: all_features(job),
            precision,
            recomputes: job.recompute_activations,
            is_on_host,
            share: None,
        };
        let scratch_bytes =
            &|limits: &Limits| memory.scratch_bytes.map_or(0, |it| it(precision, limits));
        let budget = &Budget { usable_bytes: memory.usable_bytes, scratch_bytes };
        let share = (job.recipe.global_batch as usize).div_ceil(members.len());
        let records = job.micro_batch.map_or(1, |asked| share.min(asked as usize));
        let choice = Self::new(&workload, budget, members, wish, records)?;
        if can_wait && !choice.fits && wish.stage != Some(ZeroStage::Unsharded) {
            let wish = Wish { stage: wish.stage.or(Some(ZeroStage::Full)), ..wish };
            let sharded = Self::new(&workload, budget, members, wish, records)?;
            // More ranks do not help if the micro-batch leaves no room for any piece.
            let has_room = sharded.sharded.as_ref().is_some_and(|it| it.sharding.capacity > 0);
            if has_room && members.len() < job.max_ranks() {
                return Ok(sharded);
            }
        }
        let footprint =
            Workload { share: choice.share(), ..workload }.footprint(budget, records)?;
        if choice.fits || choice.sharded.is_none() {
            return footprint.check_state(&memory.device, memory.usable_bytes).map(|()| choice);
        }

        let advice = [
            (wish.stage == Some(ZeroStage::Optimizer), "--zero_stage 3, "),
            (choice.copies() > 1, "--state_copies 1, "),
            (!job.recompute_activations, "--recompute_activations, "),
            (records > 1, "a smaller --micro_batch_size, "),
        ];
        refuse!(
            "the model does not fit, even at stage {} on {}: with a micro-batch of {records} a rank needs {} MiB, \
             and {} has {} MiB for it. Try {}more ranks or a smaller model",
            u8::from(choice.stage),
            counted(members.len(), "rank"),
            footprint.total().div_ceil(1 << 20),
            memory.device,
            memory.usable_bytes >> 20,
            String::from_iter(advice.into_iter().filter_map(|(helps, text)| helps.then_some(text)))
        );
    }

    pub(crate) fn share(&self) -> Option<(&ShardPlan, &PieceSet)> {
        self.sharded.as_ref().map(|it| (&it.plan, &it.fullest))
    }

    /// How many ranks hold each part of the state.
    pub fn copies(&self) -> usize {
        self.sharded.as_ref().map_or(self.members.len(), |it| it.ownership.copies)
    }

    pub fn sharding(&self) -> Option<Sharding> {
        self.sharded.as_ref().map(|it| it.sharding.clone())
    }
}

impl Sharded {
    /// The most that any host keeps of one backup.
    fn backup_bytes(&self, members: &[MemberId]) -> u64 {
        let ranks: Vec<_> = members.iter().enumerate().collect();
        let of_rank =
            |&(rank, _): &(usize, _)| self.plan.state_bytes(&self.ownership.backed_up_by(rank));
        let hosts = ranks.chunk_by(|one, next| one.1.host == next.1.host);
        hosts.map(|ranks| ranks.iter().map(of_rank).sum()).max().unwrap_or(0)
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans_hosts = self.members.iter().any(|it| it.host != self.members[0].host);
        let lost = if spans_hosts { "a rank or a host" } else { "a rank" };
        let Some(sharded) = &self.sharded else {
            return write!(
                out,
                "Every rank holds the whole state, so losing {lost} costs at most one step"
            );
        };
        let what = match self.stage {
            ZeroStage::Full => "The weights, gradients and optimizer state are sharded (stage 3)",
            _ => "The master weights and optimizer state are sharded (stage 1)",
        };
        if sharded.ownership.copies > 1 {
            return write!(out, "{what}, with two copies, so losing {lost} costs at most one step");
        }
        write!(
            out,
            "{what}, with one copy, so losing {lost} costs the steps since the last backup in host \
             memory. A backup takes {} MiB on a host; without that, a loss goes back to the last checkpoint",
            sharded.backup_bytes(&self.members).div_ceil(1 << 20)
        )
    }
}
