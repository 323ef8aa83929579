//! What an `s3://` URL means in the place of a path.

mod shards;
mod upload;
mod weights;

pub use shards::ShardList;
pub use upload::write_shards;
pub use weights::find_weights;
