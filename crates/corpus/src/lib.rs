//! Text to documents, tokens and BERT's training examples. Nothing here knows the cluster.

mod corpus;
mod examples;
mod googles_order;
mod lines;
mod merges;
mod pairs;
mod random;
mod spill;
mod statistics;
mod streamed_order;
pub mod text;
mod token_records;
mod tokenizer;
mod training;

pub use corpus::Corpus;
pub use examples::Settings;
pub use googles_order::in_googles_order;
pub use spill::Spill;
pub use statistics::Statistics;
pub use streamed_order::in_streamed_order;
pub use token_records::text_record;
pub use tokenizer::Tokenizer;
pub use training::train_vocabulary;

/// Is told how much more of some work is done.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);
