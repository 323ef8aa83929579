//! `shard-tool vocab`: text to a WordPiece vocabulary.

use std::path::Path;

use anyhow::Result;
use coord_corpus::text::Texts;
use coord_corpus::{Tokenizer, train_vocabulary};
use coord_job::OrRefuse;

use crate::inputs::require_text;
use crate::output::{NewFile, write};
use crate::progress::{total_bytes, with_bar};

/// Returns the number of tokens written.
pub fn vocab(
    texts: &Texts,
    size: usize,
    lower_case: bool,
    output_file: &Path,
    overwrite: bool,
) -> Result<usize> {
    require_text(texts)?;
    texts.check_flags().or_refuse()?;
    let file = NewFile::begin(output_file, overwrite, &texts.paths)?;
    let vocabulary = train(texts, size, lower_case)?;
    let tokens = vocabulary.tokens().len();
    if tokens < size {
        tracing::warn!("the text is too small for {size} tokens: {tokens} hold all of its words");
    }
    write(file.path(), &vocabulary.stored().0)?;
    file.publish().map(|()| tokens)
}

/// The tokens of a `vocab.txt`, by id. Every error is a `Refusal`.
pub fn read_vocabulary(path: impl AsRef<Path>) -> Result<Vec<String>> {
    Ok(Tokenizer::load(path.as_ref(), None).or_refuse()?.tokens().to_vec())
}

pub(crate) fn train(texts: &Texts, size: usize, lower_case: bool) -> Result<Tokenizer> {
    with_bar("counting words", total_bytes(&texts.paths), |bar| {
        train_vocabulary(texts, size, lower_case, bar).or_refuse()
    })
}
