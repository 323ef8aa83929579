//! The data order and the step loop, for any task, backend and collective.
//!
//! Start, resume and recovery are one path: some rank has state, from [`Trainer::initialize`],
//! [`Trainer::restore`] or earlier steps; all call [`Trainer::join`]; all call [`Trainer::step`].
//! With sharded state, [`Trainer::join_sharded`] takes the place of the first two.

mod batches;
mod buckets;
mod copy_on_write;
mod dry_step;
mod eval_plan;
mod evaluate;
mod feed;
mod footprint;
mod generation;
mod loader;
mod loss_scale;
pub mod memory;
pub mod network_share;
pub mod order;
mod permutation;
mod piece;
pub mod plan;
mod replica;
mod sharded;
pub mod sharding;
mod snapshot;
mod source;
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
pub use footprint::Footprint;
pub use order::ORDER_VERSION;
pub use sharded::Backup;
pub use snapshot::Snapshot;
pub use source::Source;
pub use step::{Requests, StepOutcome};
pub use trainer::Trainer;
