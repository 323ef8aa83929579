//! Predicting masked tokens, from records with stored masks or from token shards.

use anyhow::{Result, ensure};
use coord_job::TokenLayout;

use super::fresh_masks::{FreshMasks, UniCoreRates};
use super::masked_records;
use crate::Features;
use crate::api::{Documents, Example, Record, Settings, Task, TextLayout, Tokens};
use crate::features::{self, NEXT_SENTENCE, POSITIONS, SEGMENTS, below};

/// With `PAIRS` it is BERT's task, which also reads segments and next-sentence labels wherever the
/// records have them.
pub struct MaskedLm<const PAIRS: bool> {
    vocab_size: usize,
    /// `None` for records with stored masks.
    fresh: Option<FreshMasks>,
    reads_pairs: bool,
    documents: Option<Documents>,
}

impl<const PAIRS: bool> MaskedLm<PAIRS> {
    /// Masks by Google's rules, at the rate that the shards ask for.
    pub fn new(settings: &Settings<'_>) -> Result<Self> {
        Self::with_rates(settings, None)
    }

    pub fn uni_core(settings: &Settings<'_>) -> Result<Self> {
        Self::with_rates(settings, Some(UniCoreRates::read(settings)?))
    }

    fn with_rates(settings: &Settings<'_>, rates: Option<UniCoreRates>) -> Result<Self> {
        let format = settings.tokens()?;
        let fresh = format.map(|format| FreshMasks::new(format, settings.mask_id()?, rates));
        Ok(Self {
            vocab_size: settings.vocab_size()?,
            fresh: fresh.transpose()?,
            reads_pairs: PAIRS && format.is_none_or(|format| format.layout == TokenLayout::Pairs),
            documents: Documents::new(settings)?,
        })
    }
}

impl<const PAIRS: bool> Task for MaskedLm<PAIRS> {
    fn example(&self, record: &mut Record<'_>, example: &mut Example) -> Result<()> {
        let stored_tokens = match &self.fresh {
            Some(masks) => masks.read(record, example)?,
            None => masked_records::read(record, self.vocab_size, example)?,
        };
        if self.reads_pairs { read_pair(record, stored_tokens, example) } else { Ok(()) }
    }

    fn text_layout() -> TextLayout {
        if PAIRS { TextLayout::MaskedPairs } else { TextLayout::Sentences }
    }

    fn check_data(&self, features: &Features) -> Result<()> {
        match &self.fresh {
            Some(masks) => {
                features::check_token_shards(features, self.reads_pairs, masks.whole_word)
            }
            None => features::check_masked_records(features),
        }
    }

    fn most_predictions(&self, features: &Features, tokens: usize) -> usize {
        match &self.fresh {
            Some(masks) => masks.most_predictions(tokens),
            None => features::longest(features, POSITIONS),
        }
    }

    fn documents(&self) -> Option<Documents> {
        self.documents
    }

    fn score_names(&self) -> [&'static str; 2] {
        ["masked_lm_loss", "masked_lm_accuracy"]
    }
}

fn read_pair(record: &Record<'_>, stored_tokens: usize, example: &mut Example) -> Result<()> {
    let segments = record.indices(SEGMENTS)?;
    let labels = record.indices(NEXT_SENTENCE)?;
    for (name, found, needed) in
        [(SEGMENTS, segments.len(), stored_tokens), (NEXT_SENTENCE, labels.len(), 1)]
    {
        ensure!(found == needed, "{name} has {found} values, and needs {needed}");
    }
    let Tokens { segments: own, positions, .. } = &mut example.tokens;
    // Only a mask with gaps sets a token's position apart from its index.
    if positions.last().is_none_or(|&last| last as usize == positions.len() - 1) {
        own.copy_from_slice(&segments[..positions.len()]);
    } else {
        own.iter_mut()
            .zip(positions)
            .for_each(|(own, position)| *own = segments[*position as usize]);
    }
    example.next_sentence = Some(below(NEXT_SENTENCE, labels[0].into(), 2)?);
    Ok(())
}
