//! `shard-tool vocab`: text to a WordPiece vocabulary or a byte-level BPE.

use std::path::Path;

use anyhow::Result;
use coord_corpus::text::Texts;
use coord_corpus::{Tokenizer, VocabularyKind, train_vocabulary};
use coord_job::{OrRefuse, refuse};

use crate::inputs::{require_text, total_bytes};
use crate::output::{NewFile, write};
use crate::progress::with_bar;

/// Returns the number of tokens written.
pub fn vocab(
    texts: &Texts,
    size: usize,
    kind: VocabularyKind,
    output_file: &Path,
    overwrite: bool,
) -> Result<usize> {
    require_text(texts)?;
    texts.check_flags().or_refuse()?;
    let name = output_file.display();
    let extension = output_file.extension().unwrap_or_default();
    match kind {
        VocabularyKind::ByteLevelBpe | VocabularyKind::QwenBpe if extension == "txt" => {
            let kind = if kind == VocabularyKind::QwenBpe { "qwen" } else { "bpe" };
            refuse!("--kind {kind} writes JSON, not {name}; call the file tokenizer.json")
        }
        VocabularyKind::WordPiece { .. } if extension == "json" => {
            refuse!("{name} would hold lines, not JSON; call it vocab.txt, or add --kind bpe")
        }
        _ => {}
    }
    let file = NewFile::begin(output_file, overwrite, &texts.paths)?;
    let vocabulary = train(texts, size, kind)?;
    let tokens = vocabulary.size();
    if tokens < size {
        tracing::warn!("the text is too small for {size} tokens: {tokens} hold all of its words");
    }
    vocabulary.stored_files().try_for_each(|(_, contents)| write(file.path(), contents))?;
    file.publish().map(|()| tokens)
}

pub(crate) fn train(texts: &Texts, size: usize, kind: VocabularyKind) -> Result<Tokenizer> {
    with_bar("counting words", total_bytes(&texts.paths), |bar| {
        train_vocabulary(texts, size, kind, bar).or_refuse()
    })
}
