//! What a corpus looks like, and the warnings that save a run on it.

use serde::{Deserialize, Serialize};

use crate::sentences::{Origin, Sentences};
use crate::whole_words::CONTINUES;
use crate::{Settings, Source};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Statistics {
    pub documents: u64,
    pub sentences: u64,
    tokens: u64,
    unknown_tokens: u64,
    /// The tokens in lines that no record can hold.
    overlong_tokens: u64,
    in_document: bool,
    lacks_chinese_words: bool,
    has_token_files: bool,
}

impl Statistics {
    pub(crate) fn note(&mut self, sentences: &Sentences) {
        self.lacks_chinese_words |= sentences.lacks_chinese_words;
        self.has_token_files |= sentences.origin != Origin::Text;
    }

    /// Counts a sentence, or the end of a document.
    pub(crate) fn count(&mut self, line: Option<&[u32]>, source: Source<'_>) {
        let was_in_document = std::mem::replace(&mut self.in_document, line.is_some());
        let Some(tokens) = line else { return };
        let unknown = source.tokenizer.specials().unknown.unwrap_or(u32::MAX);
        self.documents += u64::from(!was_in_document);
        self.sentences += 1;
        self.tokens += tokens.len() as u64;
        self.unknown_tokens +=
            u64::from(tokens.iter().map(|&id| u32::from(id & !CONTINUES == unknown)).sum::<u32>());
        if tokens.len() >= source.settings.max_seq_length {
            self.overlong_tokens += tokens.len() as u64;
        }
    }

    /// Logs what was read, and what is amiss with it.
    pub fn report(&self, settings: &Settings) {
        let Self { documents, sentences, tokens, .. } = self;
        if self.has_token_files {
            tracing::info!("read {tokens} tokens");
        } else if settings.is_masked() {
            tracing::info!("read {documents} documents, {sentences} sentences, {tokens} tokens");
        } else {
            tracing::info!("read {documents} documents, {tokens} tokens");
        }
        let has_sentences = settings.is_masked() && !self.has_token_files;
        if settings.is_masked() && self.has_token_files {
            tracing::warn!(
                "token files do not show where sentences end, so records are cut anywhere"
            );
        }
        if has_sentences && settings.has_pairs() {
            self.warn_about_pairs();
        }
        if self.lacks_chinese_words {
            tracing::warn!(
                "--do_whole_word_mask does nothing for the Chinese here: with --output_file, as in Google's script, \
                 and in token files, each character counts as a word. Give text, and --output_dir, to mask its words"
            );
        }
        let percent = |tokens: u64| 100 * tokens / self.tokens.max(1);
        if has_sentences && percent(self.overlong_tokens) >= 25 {
            tracing::warn!(
                "{}% of the text is in lines longer than --max_seq_length {}, which are cut in mid-sentence; \
                 put one sentence on each line, or add --split_sentences",
                percent(self.overlong_tokens),
                settings.max_seq_length
            );
        }
        if percent(self.unknown_tokens) >= 2 {
            tracing::warn!(
                "{}% of the tokens are [UNK]; check --do_lower_case, or make a vocabulary \
                 that covers this text with `shard-tool vocab`",
                percent(self.unknown_tokens)
            );
        }
    }

    fn warn_about_pairs(&self) {
        if self.documents == 1 {
            tracing::warn!(
                "the text is one document, so next-sentence pairs will mean little; \
                 put a blank line between documents"
            );
        } else if self.sentences * 100 <= self.documents * 105 {
            tracing::warn!(
                "nearly every document is one sentence, so there are hardly any true next-sentence pairs; \
                 put blank lines between documents only, or add --split_sentences if a line holds many sentences"
            );
        }
    }
}
