//! Layers, architectures, losses and optimizers, written once over
//! [`Backend`](coord_compute::Backend). Nothing here knows the device or the number of ranks.
//!
//! A trainer sees [`Task`], [`Model`] and [`Loss`]. A [`Registry`] assembles those from the three
//! parts of [`api`], which the built-in models and a user's own both implement.

pub mod api;
mod arena;
mod assembly;
pub mod bert;
mod blueprint;
mod catalogue;
mod context;
mod graph;
mod import;
mod inference;
mod init;
pub mod layers;
mod layout;
mod models;
mod optimizer;
mod registry;
mod schedule;
mod stopwatch;
mod task;
mod tasks;
mod weights;

pub use arena::{Arena, ArenaLen};
pub use assembly::Assembly;
pub use blueprint::{Blueprint, DropoutSite, Matrix};
pub use catalogue::{Catalogue, Choices, positions};
pub use context::{Context, Rows};
pub use import::{ImportReport, check_importable, initialize};
pub use inference::Query;
pub use init::Init;
pub use layout::{Layout, Parameter, StoredTensor};
pub use optimizer::{Optimizer, Update};
pub use registry::Registry;
pub use schedule::learning_rate;
pub use stopwatch::{Stopwatch, Work};
pub use task::{Backward, Features, Loss, Model, Task};
pub use weights::Weights;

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
