//! A launch: its state machine, and the driver that connects it to the workers and the job's folder.

mod cluster;
mod divergence;
mod driver;
pub mod machine;
mod profile;
mod progress;
mod stop;
mod tensorboard;
mod timekeeper;

pub use cluster::Cluster;
pub use driver::{Launch, Tolerance, run};
pub use stop::stop;
pub use tensorboard::TensorBoard;
