//! Text to documents, tokens and training records. Nothing here knows the cluster.

mod chinese;
mod corpus;
mod random;
mod records;
mod sentences;
mod settings;
mod spill;
mod statistics;
pub mod text;
mod tokenizer;
mod training;
mod whole_words;

pub use corpus::Corpus;
pub use records::{StreamedOrder, TextRecords, in_googles_order};
pub use settings::Settings;
pub use spill::{Spill, SpillState};
pub use statistics::Statistics;
pub use tokenizer::{Export, Tokenizer};
pub use training::{VocabularyKind, train_vocabulary};

/// Is told how much more of some work is done.
pub type Progress<'a> = &'a (dyn Fn(u64) + Sync);
