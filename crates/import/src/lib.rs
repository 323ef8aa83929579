//! Other tools' weights and data, read as data: nothing in a file is ever run.

mod hub;
mod lmdb;
mod pickle;
mod pretrained;
mod pytorch;
mod sharded;
mod tensorflow;
mod tensors;

pub use hub::Hub;
pub use lmdb::LmdbTexts;
pub use pretrained::Pretrained;
