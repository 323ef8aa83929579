//! The memory that a rank takes on its device.

use anyhow::Result;
use coord_compute::Element;
use coord_job::{Algorithm, Precision, refuse};
use coord_model::Layout;
use coord_optim::{StateLayout, scratch_len, state_layouts};
use serde::Serialize;

/// The bytes of each thing that a rank keeps on its device.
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
    /// The part that no size of batch or record changes.
    pub fn of_state(
        layout: &Layout,
        optimizer: Algorithm,
        precision: Precision,
        is_on_host: bool,
    ) -> Self {
        let bytes_in = |precision| (layout.buffer_len() * Element::from(precision).bytes()) as u64;
        let working = if precision == Precision::F32 { 0 } else { bytes_in(precision) };
        let state: u64 = state_layouts(optimizer, layout).iter().map(StateLayout::bytes).sum();
        // A card that does not batch its products is charged too, so that all take one micro-batch.
        let scratch =
            scratch_len(optimizer, layout, !is_on_host) * Element::from(precision).bytes();
        Self {
            weights: bytes_in(Precision::F32) + working,
            gradients: bytes_in(Precision::F32),
            optimizer: state + scratch as u64,
            activations: 0,
            scratch: 0,
        }
    }

    /// The least that a rank could hold of the state, if so many `ranks` shard it.
    pub fn shared_by(self, ranks: u64) -> Self {
        let [weights, gradients, optimizer] =
            [self.weights, self.gradients, self.optimizer].map(|bytes| bytes / ranks);
        Self { weights, gradients, optimizer, ..self }
    }

    /// Refuses weights and state that take more than the `usable` bytes of `device`.
    pub fn check_state(&self, device: &str, usable: u64) -> Result<()> {
        let needed = self.weights + self.gradients + self.optimizer;
        if needed > usable {
            refuse!(
                "the weights and their state alone do not fit: with the gradients and optimizer, \
                 a rank needs at least {} MiB, and {device} has {} MiB. More ranks \
                 can share that, unless --zero_stage is 0. Or else choose a smaller model, or give \
                 each rank more memory",
                needed.div_ceil(1 << 20),
                usable >> 20
            );
        }
        Ok(())
    }

    pub fn total(&self) -> u64 {
        self.weights + self.gradients + self.optimizer + self.activations + self.scratch
    }
}
