//! Named tensors on disk.
//!
//! A checkpoint is a Hugging Face model folder, plus the optimizer's state and a manifest.
//! The manifest is written last, and gives the job, the step and each file's size and checksum.

mod export;
mod file;
mod finite;
mod identity;
mod manifest;
mod part;
mod read;
mod shards;
mod write;

pub use export::{ExportFormat, ExportPrecision};
pub use finite::{NotFinite, check_finite};
pub use identity::{JOB_FILE, JobIdentity, STATUS_FILE, last_sound_step};
pub use manifest::{
    Counters, FORMAT_VERSION, NewerFormat, Progress, algorithms, counters, files, progress, seal,
    verify,
};
pub use part::{Extent, FilePart, Part, Receipt, TENSOR_FILES, Written};
pub use read::{TensorFile, parts};
pub use shards::{Shards, is_of_weights, shards_of, weights_in};
pub use write::{Checkpoint, Tensor, Values, transpose};

pub const CONFIG_FILE: &str = "config.json";
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// Lists the shards of a model that has no [`WEIGHTS_FILE`]. A checkpoint is never in shards.
pub const INDEX_FILE: &str = "model.safetensors.index.json";
pub const GENERATION_FILE: &str = "generation_config.json";
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";
pub const MANIFEST_FILE: &str = "checkpoint.json";

/// The files that a rank writes. [`seal`] adds the others.
pub const FILES: [&str; 4] = [CONFIG_FILE, WEIGHTS_FILE, OPTIMIZER_FILE, MANIFEST_FILE];

// Tensors go to and from disk as they lie in memory, and safetensors is little-endian.
const _: () = assert!(cfg!(target_endian = "little"));
