//! The backend for NVIDIA GPUs: cuBLASLt for matrix products, and the kernels in `kernels/` for
//! the rest. The same operations fill a [`Ledger`], with no card at hand.

#[macro_use]
mod launch;
mod backend;
mod cards;
mod check;
mod gpu;
mod ledger;
mod ops;
mod paths;
mod roofline;
mod rounder;
mod scratch;
mod slow_layers;
mod storage;
mod sums;
mod timer;
mod transfers;
mod tuning;

use coord_compute::Limits;
use coord_job::Precision;

pub use backend::CudaBackend;
pub use cards::Card;
pub use ledger::Ledger;
pub use paths::{PLAIN_KERNELS_VARIABLE, Paths, TRY_KERNELS_VARIABLE};
pub use roofline::Entry;
pub use rounder::Rounder;
pub use storage::locate;
pub use timer::KERNEL_TIMES_VARIABLE;

/// What [`Backend::scratch_bytes`](coord_compute::Backend::scratch_bytes) would say on a card.
pub fn planned_scratch_bytes(precision: Precision, limits: &Limits) -> u64 {
    ops::scratch(&scratch::Sizing::new(precision, 0, limits)).bytes()
}
