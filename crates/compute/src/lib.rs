//! The [`Backend`] trait, its operations, and the suite that holds a backend to them.

mod backend;
mod buffer;
pub mod conformance;
mod dropout;
mod host;
pub mod ops;
pub mod pages;
pub mod reference;
mod update;
pub mod validate;

pub use backend::{Backend, LayerShape, Limits};
pub use buffer::{Buffer, Element, Storage};
pub use dropout::{Dropout, RowMask};
pub use host::{HostRead, HostStorage, HostWrite};
