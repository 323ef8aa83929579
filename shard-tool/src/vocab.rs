//! `shard-tool vocab`: text to a WordPiece vocabulary.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_corpus::{Tokenizer, train_vocabulary};
use coord_job::OrRefuse;

use crate::inputs::require_text;
use crate::output::{NewFile, write_synced};
use crate::progress::{total_bytes, with_bar};

/// Returns the number of tokens written.
pub fn vocab(
    inputs: &[PathBuf],
    size: usize,
    lower_case: bool,
    output_file: &Path,
    overwrite: bool,
) -> Result<usize> {
    require_text(inputs)?;
    let file = NewFile::begin(output_file, overwrite, inputs)?;
    let vocabulary = train(inputs, size, lower_case)?;
    let tokens = vocabulary.tokens().len();
    if tokens < size {
        tracing::warn!("the text is too small for {size} tokens: {tokens} hold all of its words");
    }
    write_synced(file.path(), &vocabulary.stored().0)?;
    file.publish().map(|()| tokens)
}

/// The tokens of a `vocab.txt`, by id. Every error is a `Refusal`.
pub fn read_vocabulary(path: impl AsRef<Path>) -> Result<Vec<String>> {
    Ok(Tokenizer::load(path.as_ref(), None).or_refuse()?.tokens().to_vec())
}

pub(crate) fn train(inputs: &[PathBuf], size: usize, lower_case: bool) -> Result<Tokenizer> {
    with_bar("counting words", total_bytes(inputs), |bar| {
        train_vocabulary(inputs, size, lower_case, bar).or_refuse()
    })
}
