//! The [`Backend`] trait, with CPU and CUDA implementations.

mod backend;
mod buffer;
pub mod conformance;
pub mod cpu;
pub mod cuda;
mod dropout;
mod host;
pub mod ops;
mod pages;
pub mod reference;
mod update;
mod validate;

pub use backend::{Backend, LayerShape, Limits};
pub use buffer::{Buffer, Element, Storage};
pub use dropout::{Dropout, RowMask};
pub use host::{HostRead, HostStorage, HostWrite};
