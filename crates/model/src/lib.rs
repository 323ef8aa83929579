//! Architectures, tasks and losses, written once over [`Backend`](coord_compute::Backend). Nothing
//! here knows the device or the number of ranks.
//!
//! The built-in models and a user's own implement the same traits, those of [`api`]. A [`Registry`]
//! joins a task, a model and a loss into an [`Assembly`], which makes the [`Network`] that a trainer
//! runs.

pub mod api;
mod arena;
mod assembly;
mod bounds;
mod catalogue;
mod features;
mod graph;
mod import;
mod inference;
mod init;
mod layout;
mod models;
mod profiler;
mod registry;
pub mod scores;
mod tasks;
mod weights;

pub use api::settings::DOCUMENTS_KEY;
pub use arena::{Arena, ArenaLayout};
pub use assembly::Assembly;
pub use catalogue::{Catalogue, Choices, positions, token_format};
pub use features::{Features, features_of_length, record_tokens};
pub use graph::{Backward, FLOPS_OF_A_MULTIPLY_ADD, Network, Visit};
pub use import::{ImportReport, InitialWeights, check_importable, upload_parts};
pub use inference::{Generator, Predictor, Trained};
pub use init::Init;
pub use layout::{Declaration, Layout, Parameter, StoredTensor};
pub use profiler::Profiler;
pub use registry::Registry;
pub use weights::{Parameters, Weights};

/// A job's seed feeds several generators, which these numbers keep apart.
#[derive(Clone, Copy)]
pub enum Stream {
    Weights = 0,
    Dropout = 1,
    DataOrder = 2,
    Masks = 3,
}

impl Stream {
    pub fn key(self, seed: u64) -> u64 {
        coord_job::random::derive(seed, self as u64)
    }
}
