//! Documents as tokenized sentences. A document is tokenized whole, and then cut between tokens.

use anyhow::{Result, bail};

use crate::text::{Borders, Part, Passage, Work, map_work, sentence_starts, strip};
use crate::whole_words::{ChineseWords, mark_pieces};
use crate::{Progress, Source, chinese};

/// The tokens of some sentences, and where each ends among them; `None` ends a document.
#[derive(Default)]
pub struct Sentences {
    tokens: Vec<u32>,
    ends: Vec<Option<u32>>,
    /// Whether whole words were asked for, and Chinese ones not looked for.
    pub lacks_chinese_words: bool,
    pub origin: Origin,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    #[default]
    Text,
    /// They show no sentences, and have any start tokens already.
    Ids,
    /// No document is known to end here, so it gets no end token.
    EndOfIds,
}

impl Sentences {
    /// Each sentence's tokens, or `None` where a document ends, which may be an empty one.
    pub fn iter(&self) -> impl Iterator<Item = Option<&[u32]>> {
        let mut start = 0;
        self.ends.iter().map(move |&end| {
            let end = end? as usize;
            Some(&self.tokens[std::mem::replace(&mut start, end)..end])
        })
    }

    /// Ends a sentence at each of `ends` that leaves it some tokens.
    fn end_sentences(&mut self, mut start: usize, ends: impl IntoIterator<Item = usize>) {
        for end in ends {
            if end > start {
                self.ends.push(Some(end as u32));
                start = end;
            }
        }
    }
}

impl Source<'_> {
    /// Tokenizes all but the first `skip` pieces of work on all cores, and gives them to `consume`
    /// in order. Faults of the text are refusals.
    pub(crate) fn tokenize(
        &self,
        borders: Borders,
        skip: u64,
        progress: Progress<'_>,
        consume: impl FnMut(Vec<Sentences>) -> Result<()>,
    ) -> Result<()> {
        let map = |work: &Work| match work {
            Work::Text(text, passages) => self.of_text(text, passages, borders),
            Work::Ids { file, ids, parts } => self.of_ids(file, ids, parts),
            Work::EndOfIds => {
                Ok(Sentences { ends: vec![None], origin: Origin::EndOfIds, ..Default::default() })
            }
        };
        map_work(self.texts, borders, skip, progress, map, consume)
    }

    fn of_text(&self, all: &str, passages: &[Passage], borders: Borders) -> Result<Sentences> {
        let mut found =
            Sentences { tokens: Vec::with_capacity(all.len() / 3), ..Default::default() };
        let marks_words = self.settings.do_whole_word_mask;
        let finds_chinese = marks_words && borders != Borders::Googles;
        found.lacks_chinese_words =
            marks_words && !finds_chinese && chinese::runs(all).next().is_some();
        let mut encoder = self.tokenizer.encoder();
        let mut starts = Vec::new();
        let mut cuts = Vec::new();
        let mut counts = Vec::new();
        for Passage { window, own, ends_document } in passages {
            let text = &all[window.clone()];
            let first = found.tokens.len();
            self.list_sentences(text, &mut starts);
            starts.retain(|start| own.contains(start));
            starts.extend(Some(own.end).filter(|&end| end < text.len()));
            let words = if finds_chinese { ChineseWords::find(text) } else { Default::default() };
            cuts.clear();
            cuts.extend(Some(own.start).filter(|&start| start > 0));
            cuts.extend(starts.iter().copied().chain(words.cuts()));
            cuts.sort();
            counts.clear();
            encoder.push(text, &cuts, &mut counts, &mut found.tokens)?;

            let last = found.tokens.len();
            let index_at = |place: usize| match cuts.binary_search(&place) {
                Ok(cut) => counts[cut],
                Err(_) if place == 0 => first,
                Err(_) => last,
            };
            if marks_words {
                words.mark(&mut found.tokens, index_at);
                mark_pieces(&mut found.tokens[first..], self.tokenizer);
            }
            let start = index_at(own.start);
            let end = index_at(own.end);
            found.tokens.truncate(end);
            found.tokens.drain(first..start);
            // `starts` ascends and all of it is in `cuts`, so one pass finds them.
            let mut passed = cuts.iter().zip(&counts);
            let count_at = |place| passed.find(|(cut, _)| *cut == place).map(|(_, count)| *count);
            let ends = starts.iter().filter_map(count_at).chain([end]);
            found.end_sentences(first, ends.map(|end| end - (start - first)));
            found.ends.extend(ends_document.then_some(None));
        }
        Ok(found)
    }

    /// Lists where the sentences after the first start, if records are made of sentences.
    fn list_sentences(&self, text: &str, starts: &mut Vec<usize>) {
        starts.clear();
        if !self.settings.is_masked() {
            return;
        }
        if self.texts.options.split_sentences {
            return starts.extend(sentence_starts(text));
        }
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', text.as_bytes()).chain([text.len()]) {
            let line = &text[start..end];
            // Blank lines stay with the sentence before them.
            if start > 0
                && (line.starts_with(|c: char| c.is_ascii_graphic()) || !strip(line).is_empty())
            {
                starts.push(start);
            }
            start = end + 1;
        }
    }

    /// Packed ids stay as they are, but for padding. The other layouts bring their own special tokens.
    fn of_ids(&self, file: &str, ids: &[u32], parts: &[Part]) -> Result<Sentences> {
        let tokenizer = self.tokenizer;
        let mut found = Sentences { origin: Origin::Ids, ..Default::default() };
        let size = tokenizer.size();
        let masked = tokenizer.specials();
        let causal = tokenizer.causal_specials();
        let is_border = |id: &u32| {
            let is_special =
                [masked.start, masked.end, causal.end].contains(id) || Some(*id) == masked.pad;
            is_special && self.settings.is_masked()
        };
        for Part { range, ends_document } in parts {
            let mut ids = &ids[range.clone()];
            while let [.., before, last] = *ids
                && *ends_document
                && if last == causal.end { before == last } else { Some(last) == causal.pad }
            {
                ids.split_off_last();
            }
            if let Some(id) = ids.iter().max().filter(|&&id| id as usize >= size) {
                bail!(
                    "{file} holds the token id {id}, but {} has {size} tokens. Give the tokenizer \
                     that it was made with as --tokenizer, and check any --input_format",
                    tokenizer.name()
                );
            }
            for (number, document) in ids.split(is_border).enumerate() {
                if number > 0 && found.ends.last() != Some(&None) {
                    found.ends.push(None);
                }
                let start = found.tokens.len();
                found.tokens.extend_from_slice(document);
                if self.settings.do_whole_word_mask {
                    mark_pieces(&mut found.tokens[start..], tokenizer);
                    found.lacks_chinese_words |=
                        tokenizer.decode(document).contains(chinese::is_han);
                }
                found.end_sentences(start, [found.tokens.len()]);
            }
            found.ends.extend(ends_document.then_some(None));
        }
        Ok(found)
    }
}
