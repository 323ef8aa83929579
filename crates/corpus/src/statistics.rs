//! What a corpus looks like, and the warnings that save a run on it.

use crate::Settings;
use crate::lines::Event;

/// Lines of this many tokens or more are counted together.
const LONGEST_COUNTED: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct Statistics {
    pub documents: u64,
    pub sentences: u64,
    pub tokens: u64,
    unknown_tokens: u64,
    /// The tokens in all the lines of each length.
    tokens_by_line_length: Vec<u64>,
    in_document: bool,
}

impl Statistics {
    pub(crate) fn count(&mut self, event: &Event<'_>, unknown: u32) {
        let Event::Sentence(tokens) = event else {
            self.in_document = false;
            return;
        };
        self.documents += u64::from(!self.in_document);
        self.in_document = true;
        self.sentences += 1;
        self.tokens += tokens.len() as u64;
        self.unknown_tokens += tokens.iter().filter(|&&token| token == unknown).count() as u64;
        let length = tokens.len().min(LONGEST_COUNTED);
        if self.tokens_by_line_length.len() <= length {
            self.tokens_by_line_length.resize(length + 1, 0);
        }
        self.tokens_by_line_length[length] += tokens.len() as u64;
    }

    pub fn warnings(&self, settings: &Settings) -> Vec<String> {
        let percent = |tokens: u64| 100 * tokens / self.tokens.max(1);
        let mut warnings = Vec::new();
        if self.documents == 1 {
            warnings.push(
                "the text is one document, so next-sentence pairs will mean little; \
                 put a blank line between documents"
                    .to_owned(),
            );
        } else if self.documents == self.sentences {
            warnings.push(
                "every document is one sentence, so there are no true next-sentence pairs; \
                 put one sentence on each line, and blank lines between documents only"
                    .to_owned(),
            );
        }
        let overlong = self.tokens_by_line_length.iter().skip(settings.max_seq_length).sum();
        if percent(overlong) >= 25 {
            warnings.push(format!(
                "{}% of the text is in lines longer than --max_seq_length {}, which are cut in mid-sentence; \
                 put one sentence on each line",
                percent(overlong),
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
}
