//! What a rank allocates on a card, and how many records fit it. Nothing here takes any memory.

use anyhow::Result;
use coord_compute::{Element, Limits};
use coord_job::{Precision, refuse};
use coord_model::{Features, Model, Task};

/// On the largest cards, more tokens at once take more memory and compute no faster.
const CARD_TOKENS: usize = 65536;

/// All that decides a model's memory, but for the size of the micro-batch.
pub struct Workload<'a> {
    pub task: &'a dyn Task,
    pub features: Features,
    pub precision: Precision,
    pub recomputes: bool,
}

/// The bytes of each thing that a rank keeps on its card.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// With their 16-bit copy, if there is one.
    pub weights: u64,
    pub gradients: u64,
    pub moments: u64,
    pub activations: u64,
    pub scratch: u64,
}

impl Footprint {
    pub fn total(&self) -> u64 {
        self.weights + self.gradients + self.moments + self.activations + self.scratch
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
    pub fn model(&self, records: usize) -> Result<Box<dyn Model>> {
        if !self.recomputes {
            return Ok(self.task.model(&self.features, records));
        }
        let Some(model) = self.task.recomputing_model(&self.features, records) else {
            refuse!(
                "--recompute_activations needs a model that marks its blocks with \
                 Graph::recomputable, and this one does not. Leave the flag out"
            );
        };
        Ok(model)
    }

    pub fn footprint(&self, card: &Card<'_>, records: usize) -> Result<Footprint> {
        let (model, parameters) = (self.model(records)?, self.task.layout().buffer_len() as u64);
        let in_f32 = parameters * size_of::<f32>() as u64;
        let working = match self.precision {
            Precision::F32 => 0,
            narrow => parameters * Element::from(narrow).bytes() as u64,
        };
        Ok(Footprint {
            weights: in_f32 + working,
            gradients: in_f32,
            moments: 2 * in_f32,
            activations: model.arena_len().bytes(self.precision),
            scratch: (card.scratch_bytes)(&model.limits()),
        })
    }

    /// The most records, up to `limit`, that fit the card at once. It may be none.
    pub fn most_records(&self, card: &Card<'_>, limit: usize) -> Result<usize> {
        let (mut fits, mut too_many) = (0, limit + 1);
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

    pub(crate) fn records_in(&self, tokens: usize) -> usize {
        (tokens / self.task.record_tokens(&self.features).max(1)).max(1)
    }
}

/// The largest of the fewest nearly equal parts of `records` that hold no more than `most`.
pub fn even_part(records: usize, most: usize) -> usize {
    records.div_ceil(records.div_ceil(most))
}
