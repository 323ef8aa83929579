//! Objects in S3, or in any server that speaks its protocol. Every call blocks, on any thread.

mod bucket;
mod cache;
mod connect;
mod credentials;
mod failure;
mod folders;
mod multipart;
mod origins;
mod presigned;
mod probe;
mod runtime;
mod settings;
mod transfer;
mod url;

pub use bucket::{Bucket, Object};
pub use failure::Unavailable;
pub use folders::{own_folder, own_folders};
pub use origins::origin_of;
pub use presigned::{is_on_loopback, read_presigned};
pub use probe::PROBE_FILE;
pub use url::Url;
