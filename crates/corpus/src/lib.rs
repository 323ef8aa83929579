//! Text to documents, tokens and training records. Nothing here knows the cluster.

mod corpus;
mod merges;
mod random;
mod records;
mod sentences;
mod settings;
mod spill;
mod statistics;
pub mod text;
mod tokenizer;
mod training;

pub use corpus::Corpus;
pub use records::{StreamedOrder, TextRecords, in_googles_order};
pub use settings::Settings;
pub use spill::{Spill, SpillState};
pub use statistics::Statistics;
pub use tokenizer::Tokenizer;
pub use training::train_vocabulary;

/// Is told how much more of some work is done.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);
