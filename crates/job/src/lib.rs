//! The typed job, its ids and its events. Nothing here does I/O.

mod data;
mod device;
mod messages;
mod metrics;
mod optimizer;
mod precision;
pub mod random;
mod refusal;
mod spec;
mod tokens;

pub use data::{
    BLOCK_RECORDS, BlockId, DataSpec, FeatureKind, FeatureSummary, RecordId, ShardSummary,
};
pub use device::{DeviceKind, Gpu, Inventory};
pub use messages::{
    Assignment, Command, EventKind, INCOMING_FOLDER, JobEvent, Origin, Report, SaveReason, Seat,
    checkpoint_folder,
};
pub use metrics::StepMetrics;
pub use optimizer::{Algorithm, OptimizerSpec, Schedule};
pub use precision::{LossScaling, Precision, PrecisionRequest};
pub use refusal::{OrRefuse, Refusal};
pub use spec::{Evaluation, Job, ModelSpec, Recipe};
pub use tokens::{MaskingSettings, SpecialIds, TokenFormat, TokenLayout};
