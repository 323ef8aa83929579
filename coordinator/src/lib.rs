//! Hosts, placement, the job's state machine and its folder.

mod checkpoints;
mod cluster;
mod divergence;
mod doctor;
mod driver;
pub mod folder;
pub mod hosts;
mod interruptions;
pub mod machine;
pub mod mirror;
pub mod placement;
mod profile;
pub mod programs;
mod progress;
mod retention;
mod tensorboard;
pub mod watching;

pub use cluster::{Cluster, Site, dismiss_orphans, is_shared_nccl_variable};
pub use doctor::{Examination, examine};
pub use driver::{Launch, Tolerance, run};
pub use interruptions::Interruptions;
pub use retention::Retention;
pub use tensorboard::TensorBoard;
