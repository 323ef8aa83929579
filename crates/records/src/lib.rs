//! TFRecord files, `tf.train.Example`, shard indexes and manifests. Nothing here knows a model.

mod block_place;
mod dataset;
pub mod example;
mod familiar;
mod frame;
mod held;
mod index;
mod lengths;
mod manifest;
mod outline;
mod packed;
mod prefetch;
mod reader;
mod storage;
mod summary;
mod tokenizer;
mod unpacked;
mod wire;
mod writer;

pub use block_place::{BlockPlace, ShardPlace};
pub use dataset::Dataset;
pub use frame::{Batch, FRAME_BYTES, Framed, Writer, records_in};
pub use index::ShardIndex;
pub use manifest::{MANIFEST_FILE, Manifest};
pub use outline::Outline;
pub use prefetch::prefetch;
pub use reader::{Reader, is_tfrecord, place, starts_as_tfrecord};
pub use storage::{Disk, Storage};
pub use tokenizer::{TokenizerEntry, TokenizerInfo, TokenizerKind, VOCAB_FILE};
pub use writer::ShardWriter;
