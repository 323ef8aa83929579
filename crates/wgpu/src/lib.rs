//! The backend for any maker's GPU, through Vulkan, DirectX 12 or Metal.

mod adapters;
mod allocation;
mod backend;
mod bindings;
mod column_sums;
mod gpu;
mod kernel;
mod kernels;
mod native;
mod ops;
mod pipelines;
mod product;
mod queue;
mod scratch;
mod squares;
mod tally;
#[cfg(test)]
mod tests;
mod transfers;

pub use adapters::adapters;
pub use backend::WgpuBackend;
