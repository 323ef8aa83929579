//! Objects in S3, or in any server that speaks its protocol. Every call blocks, on any thread.

mod bucket;
mod cache;
mod connect;
mod failure;
mod runtime;
mod transfer;
mod url;

pub use bucket::{Bucket, Object};
pub use cache::own_folder;
pub use failure::Unavailable;
pub use url::Url;
