//! The data order and the step loop, for any task, backend and collective.
//!
//! Start, resume and recovery are one path: some rank has state, from [`Trainer::initialize`],
//! [`Trainer::restore`] or earlier steps; all call [`Trainer::join`]; all call [`Trainer::step`].

mod buckets;
mod evaluate;
mod feed;
pub mod order;
mod permutation;
mod replica;
mod step;
mod trainer;
mod workspace;

pub use feed::{BadRecord, BlockSource};
pub use order::ORDER_VERSION;
pub use replica::Snapshot;
pub use step::{Requests, StepOutcome};
pub use trainer::Trainer;
