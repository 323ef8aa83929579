//! What decides how text becomes records.

use coord_config::Settings;
use coord_config::flags::RecordFlags;
use coord_import::Pretrained;
use coord_job::TokenLayout;

#[derive(Clone, Copy)]
pub struct Preprocessing<'a> {
    pub settings: &'a Settings,
    /// Those of the settings, except for held-out text, which is cut as the training data was.
    pub records: RecordFlags,
    /// Those that the job starts from, beside which a tokenizer may lie.
    pub weights: Option<&'a Pretrained>,
    /// The size of a vocabulary that has to be trained.
    pub vocab_size: usize,
    /// The most tokens that the model takes.
    pub positions: usize,
    /// That of token shards, or `None` for BERT's masked records.
    pub layout: Option<TokenLayout>,
}

/// The tokens in a record of raw text. Google's BERT starts at 128, and a causal model is no use
/// beyond the length that it was trained on.
pub fn default_length(positions: usize, layout: Option<TokenLayout>) -> usize {
    positions.min(if layout == Some(TokenLayout::Packed) { 2048 } else { 128 })
}
