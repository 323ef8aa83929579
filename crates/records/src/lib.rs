//! TFRecord files, `tf.train.Example`, shard indexes and manifests. Nothing here knows a model.

mod dataset;
pub mod example;
mod frame;
mod index;
mod manifest;
mod reader;
mod summary;
mod wire;

pub use dataset::Dataset;
pub use frame::{FRAME_BYTES, MAX_RECORD_BYTES, Writer, records_in};
pub use index::{ShardIndex, ShardWriter};
pub use manifest::{
    MANIFEST_FILE, Manifest, TokenizerEntry, TokenizerInfo, TokenizerKind, VOCAB_FILE,
};
pub use reader::{Reader, is_tfrecord};
