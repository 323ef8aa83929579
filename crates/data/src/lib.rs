//! From the user's inputs to an opened data set. Nothing here knows a model, beyond a few sizes.
//!
//! [`Corpus::find`] lists the files, and reads none whole. [`Corpus::divide`] chooses those to train
//! on and those to evaluate. [`Data::open`] makes shards of what is not yet shards, and opens them.

mod corpus;
mod dataset;
mod inputs;
mod job_files;
mod lmdb;
mod objects;
mod own_shards;
mod preprocessing;
mod raw_text;
mod tokenizer;

pub use corpus::{Corpus, Division};
pub use dataset::{Data, check_shard_count};
pub use inputs::Inputs;
pub use job_files::JobFiles;
pub use objects::{find_weights, write_shards};
pub use own_shards::{OwnShards, SHARDS};
pub use preprocessing::{Preprocessing, RecordDefaults};
pub use tokenizer::find_tokenizer;
