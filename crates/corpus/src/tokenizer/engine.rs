//! Text to ids. The `tokenizers` crate runs any pipeline, and faster code runs those that it is
//! tested to match.

use std::ops::Range;

use anyhow::{Result, anyhow};
use serde_json::json;
use unicode_normalization::{IsNormalized, is_nfc_quick};
use unicode_normalization_alignments::UnicodeNormalization;

use super::added::AddedTokens;
use super::bpe::Bpe;
use super::cuts::Cuts;
use super::general;
use super::pipeline::Pipeline;
use super::scratch::Scratch;
use super::vocabulary::Vocabulary;
use super::wordpiece::WordPiece;
use crate::chinese::is_han;

pub enum Engine {
    WordPiece(WordPiece, AddedTokens),
    Bpe(Box<ByteLevel>),
    General(Box<tokenizers::Tokenizer>),
}

pub struct ByteLevel {
    model: Bpe,
    /// Those that are looked for before the text is normalized, and those after.
    added: [AddedTokens; 2],
    composes: bool,
}

impl Engine {
    pub fn new(pipeline: &Pipeline) -> Result<Self> {
        Self::fast(pipeline)?.map_or_else(|| Self::general(pipeline), Ok)
    }

    fn fast(pipeline: &Pipeline) -> Result<Option<Self>> {
        let tokens = || pipeline.added.values();
        // White space that one token strips may be where the next one starts.
        let may_overlap = tokens().any(|token| token.rstrip)
            && tokens().any(|token| token.content.starts_with(char::is_whitespace));
        if pipeline.splits_special_tokens() || may_overlap || tokens().any(|it| it.single_word) {
            return Ok(None);
        }
        let added = |normalized| {
            AddedTokens::new(pipeline.added.iter().filter(|(_, it)| it.normalized == normalized))
        };
        let normalized = || tokens().filter(|token| token.normalized);
        if normalized().next().is_none()
            && let Some(model) = WordPiece::new(&pipeline.steps, &pipeline.vocabulary)
        {
            return Ok(Some(Self::WordPiece(model, added(false)?)));
        }
        let normalizer = &pipeline.steps.normalizer;
        let composes = *normalizer == json!({"type": "NFC"});
        if !(normalizer.is_null() || composes && normalized().all(|it| is_composed(&it.content))) {
            return Ok(None);
        }
        let Some(model) = Bpe::new(&pipeline.steps, &pipeline.vocabulary)? else { return Ok(None) };
        let added = [added(false)?, added(true)?];
        Ok(Some(Self::Bpe(Box::new(ByteLevel { model, added, composes }))))
    }

    pub fn general(pipeline: &Pipeline) -> Result<Self> {
        Ok(Self::General(Box::new(general::load(pipeline)?)))
    }

    /// Appends the ids of `text`, and passes all of `cuts`.
    pub fn push(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        cuts: &mut Cuts<'_>,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        match self {
            Self::WordPiece(model, added) => added.split(text, 0..text.len(), |run, id| match id {
                Some(id) => push_added(id, run, cuts, ids),
                None => model.push(vocabulary, text, run, cuts, scratch, ids),
            }),
            Self::Bpe(model) => model.push(vocabulary, text, cuts, scratch, ids),
            Self::General(tokenizer) => {
                let encoding = match cuts.ahead {
                    [] => tokenizer.encode_fast(text, false),
                    _ => tokenizer.encode(text, false),
                };
                let encoding = encoding.map_err(|error| anyhow!("the tokenizer fails: {error}"))?;
                for (&id, &(start, _)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
                    cuts.pass(start, ids.len());
                    ids.push(id);
                }
            }
        }
        cuts.pass(usize::MAX, ids.len());
        Ok(())
    }
}

fn push_added(id: u32, run: Range<usize>, cuts: &mut Cuts<'_>, ids: &mut Vec<u32>) {
    cuts.pass(run.start, ids.len());
    ids.push(id);
}

impl ByteLevel {
    fn push(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        cuts: &mut Cuts<'_>,
        scratch: &mut Scratch,
        ids: &mut Vec<u32>,
    ) {
        let [raw, normalized] = &self.added;
        let mut push_normalized = |text: &str, run, cuts: &mut Cuts<'_>, ids: &mut Vec<u32>| {
            normalized.split(text, run, |run, id| match id {
                Some(id) => push_added(id, run, cuts, ids),
                None => self.model.push(vocabulary, text, run, cuts, scratch, ids),
            });
        };
        raw.split(text, 0..text.len(), |run, id| match id {
            Some(id) => push_added(id, run, cuts, ids),
            None if !self.composes || is_composed(&text[run.clone()]) => {
                push_normalized(text, run, cuts, ids);
            }
            None => {
                let (composed, places) = compose(text, run.clone(), cuts.take_before(run.end));
                let mut cuts = Cuts { ahead: &places, counts: cuts.counts };
                push_normalized(&composed, 0..composed.len(), &mut cuts, ids);
                cuts.pass(usize::MAX, ids.len());
            }
        });
    }
}

fn is_composed(text: &str) -> bool {
    text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes
}

/// The NFC of `text[run]` by the tables that `tokenizers` has, and where `places` lie in it.
fn compose(text: &str, run: Range<usize>, places: &[usize]) -> (String, Vec<usize>) {
    let mut composed = String::new();
    let mut done = run.start;
    let text = &text[..run.end];
    let mut compose_to = |place: usize| {
        // Nothing joins these characters to what comes before them.
        let from = text.ceil_char_boundary(place.max(done));
        let end =
            text[from..].find(|c: char| c.is_ascii() || is_han(c)).map_or(run.end, |it| from + it);
        composed.extend(text[done..end].nfc().map(|(c, _)| c));
        done = end;
        composed.len()
    };
    let places = places.iter().map(|&place| compose_to(place)).collect();
    compose_to(run.end);
    (composed, places)
}
