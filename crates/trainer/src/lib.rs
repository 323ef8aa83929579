//! The data order and the step loop, for any task, backend and collective.
//!
//! Start, resume and recovery are one path: some rank has state, from [`Trainer::initialize`],
//! [`Trainer::restore`] or earlier steps; all call [`Trainer::join`]; all call [`Trainer::step`].

mod batches;
mod buckets;
mod copy_on_write;
mod dry_step;
mod eval_plan;
mod evaluate;
mod feed;
mod generation;
mod loader;
mod loss_scale;
pub mod memory;
pub mod network_share;
pub mod order;
mod permutation;
pub mod plan;
mod replica;
mod snapshot;
mod state;
mod step;
mod trainer;
mod tuning;
mod workspace;

pub use batches::Batches;
pub use coord_checkpoint::NotFinite;
pub use dry_step::DryStep;
pub use eval_plan::evaluation_records;
pub use feed::{BadRecord, BlockSource};
pub use order::ORDER_VERSION;
pub use snapshot::Snapshot;
pub use step::{Requests, StepOutcome};
pub use trainer::Trainer;
