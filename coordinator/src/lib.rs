//! Hosts, placement, the job's state machine and its folder.

mod checkpoints;
mod cluster;
mod driver;
pub mod folder;
pub mod hosts;
mod interruptions;
mod machine;
pub mod placement;
mod progress;
mod tensorboard;

pub use cluster::Cluster;
pub use driver::{Launch, run};
pub use interruptions::Interruptions;
pub use tensorboard::TensorBoard;
