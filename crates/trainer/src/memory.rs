//! What a rank allocates on a card, and how many records fit it. Nothing here takes any memory.

use anyhow::Result;
use coord_compute::{Element, Limits};
use coord_job::{Algorithm, Precision};
use coord_model::{Assembly, Features, Network, record_tokens};
use coord_optim::{StateLayout, state_layouts};
use serde::Serialize;

/// On the largest cards, more tokens at once take more memory and compute no faster.
const CARD_TOKENS: usize = 65536;

/// All that decides a model's memory, but for the size of the micro-batch.
pub struct Workload<'a> {
    pub assembly: &'a Assembly,
    pub optimizer: Algorithm,
    pub features: Features,
    pub precision: Precision,
    pub recomputes: bool,
}

/// The bytes of each thing that a rank keeps on its card.
#[derive(Serialize)]
pub struct Footprint {
    /// With their 16-bit copy, if there is one.
    pub weights: u64,
    pub gradients: u64,
    pub optimizer: u64,
    pub activations: u64,
    pub scratch: u64,
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.weights + self.gradients + self.optimizer + self.activations + self.scratch
    }
}

pub struct Card<'a> {
    /// Its whole memory.
    pub bytes: u64,
    pub scratch_bytes: &'a dyn Fn(&Limits) -> u64,
}

impl Card<'_> {
    /// Left to the driver and libraries. NCCL alone can take 1.6 GB, and takes it after the arena.
    pub fn reserved_bytes(&self) -> u64 {
        (self.bytes / 10).max(3 << 30).min(self.bytes / 4)
    }

    pub fn usable_bytes(&self) -> u64 {
        self.bytes - self.reserved_bytes()
    }
}

impl Workload<'_> {
    /// For micro-batches of up to `records`.
    pub fn network(&self, records: usize) -> Result<Network> {
        self.assembly.network(&self.features, records, self.recomputes)
    }

    pub fn footprint(&self, card: &Card<'_>, records: usize) -> Result<Footprint> {
        let network = self.network(records)?;
        let layout = &self.assembly.layout;
        let bytes_in = |precision| (layout.buffer_len() * Element::from(precision).bytes()) as u64;
        let working = if self.precision == Precision::F32 { 0 } else { bytes_in(self.precision) };
        Ok(Footprint {
            weights: bytes_in(Precision::F32) + working,
            gradients: bytes_in(Precision::F32),
            optimizer: state_layouts(self.optimizer, layout).iter().map(StateLayout::bytes).sum(),
            activations: network.arena.bytes(self.precision),
            scratch: (card.scratch_bytes)(&network.limits),
        })
    }

    /// The most records, up to `limit`, that fit the card at once. It may be none.
    pub fn most_records(&self, card: &Card<'_>, limit: usize) -> Result<usize> {
        let mut fits = 0;
        let mut too_many = limit + 1;
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            if self.footprint(card, middle)?.total() <= card.usable_bytes() {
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
pub fn even_part(records: usize, most: usize) -> usize {
    records.div_ceil(records.div_ceil(most))
}
