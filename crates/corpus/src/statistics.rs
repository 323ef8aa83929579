//! What a corpus looks like, and the warnings that save a run on it.

use serde::{Deserialize, Serialize};

use crate::sentences::{Origin, Sentences};
use crate::whole_words::CONTINUES;
use crate::{Settings, Tokenizer};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Statistics {
    pub documents: u64,
    pub sentences: u64,
    pub tokens: u64,
    unknown_tokens: u64,
    /// The tokens in lines that no record can hold.
    overlong_tokens: u64,
    in_document: bool,
    lacks_chinese_words: bool,
    pub has_token_files: bool,
}

impl Statistics {
    pub(crate) fn note(&mut self, sentences: &Sentences) {
        self.lacks_chinese_words |= sentences.lacks_chinese_words;
        self.has_token_files |= sentences.origin != Origin::Text;
    }

    /// Counts a sentence, or the end of a document.
    pub(crate) fn count(
        &mut self,
        line: Option<&[u32]>,
        tokenizer: &Tokenizer,
        settings: &Settings,
    ) {
        let was_in_document = std::mem::replace(&mut self.in_document, line.is_some());
        let Some(tokens) = line else { return };
        let unknown = tokenizer.specials().unknown.unwrap_or(u32::MAX);
        self.documents += u64::from(!was_in_document);
        self.sentences += 1;
        self.tokens += tokens.len() as u64;
        self.unknown_tokens +=
            u64::from(tokens.iter().map(|&id| u32::from(id & !CONTINUES == unknown)).sum::<u32>());
        if tokens.len() >= settings.max_seq_length {
            self.overlong_tokens += tokens.len() as u64;
        }
    }

    pub fn warnings(&self, settings: &Settings) -> Vec<String> {
        let mut warnings = Vec::new();
        let has_sentences = settings.is_masked() && !self.has_token_files;
        if settings.is_masked() && self.has_token_files {
            warnings.push(
                "token files do not show where sentences end, so records are cut anywhere".into(),
            );
        }
        if has_sentences && settings.has_pairs() {
            warnings.extend(self.warning_about_pairs().map(String::from));
        }
        if self.lacks_chinese_words {
            warnings.push(
                "--do_whole_word_mask does nothing for the Chinese here: with --output_file, as in Google's script, \
                 and in token files, each character counts as a word. Give text, and --output_dir, to mask its words"
                    .to_owned(),
            );
        }
        let percent = |tokens: u64| 100 * tokens / self.tokens.max(1);
        if has_sentences && percent(self.overlong_tokens) >= 25 {
            warnings.push(format!(
                "{}% of the text is in lines longer than --max_seq_length {}, which are cut in mid-sentence; \
                 put one sentence on each line, or add --split_sentences",
                percent(self.overlong_tokens),
                settings.max_seq_length
            ));
        }
        if percent(self.unknown_tokens) >= 2 {
            warnings.push(format!(
                "{}% of the tokens are [UNK]; check --do_lower_case, or make a vocabulary \
                 that covers this text with `shard-tool vocab`",
                percent(self.unknown_tokens)
            ));
        }
        warnings
    }

    fn warning_about_pairs(&self) -> Option<&'static str> {
        if self.documents == 1 {
            return Some(
                "the text is one document, so next-sentence pairs will mean little; \
                 put a blank line between documents",
            );
        }
        (self.sentences * 100 <= self.documents * 105).then_some(
            "nearly every document is one sentence, so there are hardly any true next-sentence pairs; \
             put blank lines between documents only, or add --split_sentences if a line holds many sentences",
        )
    }
}

impl Settings {
    /// What can be told before any text is read.
    pub fn warnings(&self, tokenizer: &Tokenizer) -> Vec<String> {
        let mut warnings = Vec::new();
        // Special tokens such as `[CLS]` have capitals in every vocabulary.
        let is_cased =
            |token: &&String| !token.starts_with(['[', '<']) && token.to_lowercase() != **token;
        let sample = tokenizer.tokens().iter().step_by(1 + tokenizer.size() / 2000);
        if tokenizer.lower_case() && sample.clone().filter(is_cased).count() * 50 > sample.count() {
            warnings.push(
                "the vocabulary is cased, but the text is lower-cased, so no token with a capital is ever used; \
                 add --do_lower_case=False"
                    .to_owned(),
            );
        }
        let (length, most) = (self.max_seq_length, self.max_predictions_per_seq);
        if self.is_masked() && most + 1 < self.ample_predictions() {
            warnings.push(format!(
                "--max_predictions_per_seq {most} is too small for --max_seq_length {length} and --masked_lm_prob {}: \
                 only {:.1}% of a full record is masked; raise it to {}",
                self.masked_lm_prob,
                100.0 * most as f64 / length as f64,
                self.ample_predictions()
            ));
        }
        warnings
    }
}
