//! Finding and loading NVIDIA's libraries; devices, streams and buffers.

mod blas;
mod cache;
#[macro_use]
mod driver;
mod device;
mod flag;
mod inventory;
mod libraries;
mod mailbox;
mod memory;
mod module;
mod nccl_build;
mod nvrtc;
mod search;
mod sensors;
mod staging;
mod stream;
pub mod survey;
mod visibility;

pub use blas::{Blas, Epilogue, Matrix, Product};
pub use device::Device;
pub use flag::Flag;
pub use inventory::visible_gpus;
pub use libraries::{
    FIXED_VARIABLES, KERNEL_CACHE_VARIABLE, NCCL, is_nccl_allowed, rank_environment, rank_libraries,
};
pub use mailbox::Mailbox;
pub use memory::{Memory, Span};
pub use module::{Argument, Block, MOST_ARGUMENTS, Module};
pub use nccl_build::check_nccl_suits_driver;
pub use sensors::Sensors;
pub use staging::Staging;
pub use stream::{Event, Stream};
