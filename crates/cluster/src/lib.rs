//! The workers of a job: finding, starting and deploying them, holding them in a pool, and moving
//! files to and from them. A launch and a user's program both stand on this.

pub mod deploy;
pub mod doctor;
pub mod files;
pub mod hosts;
mod network;
pub mod placement;
pub mod pool;
mod remote;
pub mod wording;
pub mod workers;
