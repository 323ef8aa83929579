//! Finding and loading NVIDIA's libraries; devices, streams and buffers.

mod driver;
mod inventory;
mod libraries;
mod search;
mod visibility;

pub use inventory::visible_gpus;
pub use libraries::{KERNEL_CACHE_VARIABLE, rank_environment};
