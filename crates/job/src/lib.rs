//! The typed job, its ids and its events. Nothing here does I/O.

mod adapter;
mod algorithms;
mod clock;
mod data;
mod device;
mod evaluation;
mod events;
mod gpu_stats;
mod messages;
mod metrics;
mod mixture;
mod optimizer;
mod ownership;
mod pieces;
mod precision;
pub mod random;
mod refusal;
mod spec;
mod supervision;
mod tokens;
mod wording;

pub use adapter::{ADAPTERS_VARIABLE, Adapter, AdapterKind, BUILT_WITHOUT_WGPU, ListAdapters};
pub use algorithms::{Algorithms, Choice};
pub use clock::StallFreeClock;
pub use data::{
    BLOCK_RECORDS, BlockId, DataSpec, FeatureKind, FeatureSummary, RecordId, ShardSummary,
};
pub use device::{DeviceKind, Gpu, Inventory, NCCL_VARIABLE, WgpuTraits};
pub use evaluation::{Coverage, EvalOrder, EvalPart, Evaluation, SOURCE_SEPARATOR};
pub use events::{EventKind, JobEvent};
pub use gpu_stats::GpuStats;
pub use messages::{
    Activity, Command, Form, Holding, Origin, RankAssignment, RankSpec, Report, Resharding,
    SaveReason, StatePart, StateVersion, Work, checkpoint_folder, draft_folder, incoming_folder,
};
pub use metrics::StepMetrics;
pub use mixture::{Mixture, Skip, Source, consecutive_ranges};
pub use optimizer::{Algorithm, OptimizerSpec, Schedule};
pub use ownership::{MemberId, Ownership, Sharding};
pub use pieces::{PieceSet, ZeroStage, divide_pieces};
pub use precision::{LossScaling, Precision, PrecisionRequest};
pub use refusal::{OrRefuse, Refusal};
pub use spec::{Fork, Job, ModelSpec, Recipe};
pub use supervision::Supervision;
pub use tokens::{
    MaskingSettings, SpecialIds, TOKENIZER_CODE_FILE, TOKENIZER_FILES, TokenFormat, TokenLayout,
};
pub use wording::{counted, describe_flops, first_few, rounded};

/// Where a worker listens unless it is told otherwise.
pub const DEFAULT_PORT: u16 = 7070;
