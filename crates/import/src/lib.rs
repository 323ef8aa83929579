//! Other tools' weights and data, read as data: nothing in a file is ever run.

mod folder;
mod hub;
mod identify;
mod lmdb;
mod pickle;
mod pretrained;
mod pytorch;
mod sharded;
mod tensorflow;
mod tensors;

pub use hub::{ConfigCheck, Hub};
pub use lmdb::LmdbTexts;
pub use pretrained::Pretrained;
