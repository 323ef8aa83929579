//! What a rank allocates on its device, and how many records fit it. Nothing here takes any memory.

use anyhow::Result;
use coord_compute::Limits;
use coord_job::{Algorithm, PieceSet, Precision, ZeroStage};
use coord_model::{Assembly, Features, Network, record_tokens};

use crate::footprint::Footprint;
use crate::sharded::ShardPlan;

/// On the largest cards, more tokens at once take more memory and compute no faster.
const CARD_TOKENS: usize = 65536;

/// All that decides a model's memory, but for the size of the micro-batch.
#[derive(Clone)]
pub(crate) struct Workload<'a> {
    pub assembly: &'a Assembly,
    pub optimizer: Algorithm,
    pub features: Features,
    pub precision: Precision,
    pub recomputes: bool,
    pub is_on_host: bool,
    /// With sharding, the pieces that the rank holds.
    pub share: Option<(&'a ShardPlan, &'a PieceSet)>,
}

/// What a rank may allocate of a card with so many `bytes`. The rest is left to the driver and
/// libraries. NCCL alone can take 1.6 GB, and takes it after the arena.
pub fn usable_on_card(bytes: u64) -> u64 {
    bytes - (bytes / 10).max(3 << 30).min(bytes / 4)
}

pub(crate) struct Budget<'a> {
    pub usable_bytes: u64,
    pub scratch_bytes: &'a dyn Fn(&Limits) -> u64,
}

impl Workload<'_> {
    /// For micro-batches of up to `records`.
    pub fn network(&self, records: usize) -> Result<Network> {
        self.assembly.network(&self.features, records, self.recomputes)
    }

    pub fn footprint(&self, budget: &Budget<'_>, records: usize) -> Result<Footprint> {
        let network = self.network(records)?;
        Ok(Footprint {
            activations: network.arena.bytes(self.precision),
            scratch: (budget.scratch_bytes)(&network.limits),
            ..self.state()
        })
    }

    /// The part that no size of batch or record changes.
    pub fn state(&self) -> Footprint {
        let Self { assembly, optimizer, precision, is_on_host, .. } = *self;
        match self.share {
            Some((plan, pieces)) => plan.footprint(pieces, precision, is_on_host),
            None => Footprint::of_state(&assembly.layout, optimizer, precision, is_on_host),
        }
    }

    /// `None` at stage 0.
    pub fn shard_plan(&self, stage: ZeroStage) -> Result<Option<ShardPlan>> {
        let plan =
            || ShardPlan::new(&self.assembly.layout, &self.network(1)?, self.optimizer, stage);
        (!stage.is_unsharded()).then(plan).transpose()
    }

    /// The most records, up to `limit`, that fit at once. It may be none.
    pub fn most_records(&self, budget: &Budget<'_>, limit: usize) -> Result<usize> {
        let mut fits = 0;
        let mut too_many = limit + 1;
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            if self.footprint(budget, middle)?.total() <= budget.usable_bytes {
                fits = middle;
            } else {
                too_many = middle;
            }
        }
        Ok(fits)
    }

    /// The most records that a card is given at once, unless the job asks for more.
    pub fn ample_records(&self) -> usize {
        self.records_in(CARD_TOKENS)
    }

    pub fn records_in(&self, tokens: usize) -> usize {
        (tokens / record_tokens(&self.features).max(1)).max(1)
    }
}

/// The largest of the fewest nearly equal parts of `records` that hold no more than `most`.
pub(crate) fn even_part(records: usize, most: usize) -> usize {
    records.div_ceil(records.div_ceil(most))
}
