//! Records made on all cores and in bounded memory.
//!
//! Each pass shuffles all units of the spill and takes them a group at a time. A document draws
//! from a random stream of its own, so the result does not depend on the number of threads.

use std::ops::Range;

use anyhow::Result;
use coord_job::TokenLayout;
use coord_job::random::derive;
use coord_records::{Batch, Framed};
use rayon::prelude::*;

use super::masked::Masker;
use super::pairs::for_each_pair;
use super::tokens::{self, TokenEncoder};
use crate::corpus::Document;
use crate::random::{Keyed, Random};
use crate::{Settings, Spill, Tokenizer};

/// About how many tokens are in memory at once.
const GROUP_TOKENS: usize = 2 << 20;
/// Into how many parts the work on a group is cut.
const TASKS: usize = 256;

/// `settings` must have been checked, also against the tokenizer.
pub struct StreamedOrder<'a> {
    pub spill: &'a Spill,
    pub tokenizer: &'a Tokenizer,
    pub settings: &'a Settings,
}

impl StreamedOrder<'_> {
    /// How many units all passes take together.
    pub fn units(&self) -> u64 {
        (self.spill.units() * self.settings.dupe_factor) as u64
    }

    /// Gives `write` each group's records and how many units are done with them, starting after
    /// `skip` units, which must be zero or a number that it was given before.
    pub fn make(
        &self,
        skip: u64,
        mut write: impl FnMut(&[Framed<'_>], u64) -> Result<()>,
    ) -> Result<()> {
        let units = self.spill.units();
        for pass in skip / units as u64..self.settings.dupe_factor as u64 {
            let pass_key = derive(self.settings.random_seed, pass);
            let mut order: Vec<usize> = (0..units).collect();
            Keyed::new(derive(pass_key, 0)).shuffle(&mut order);
            let mut done = pass * units as u64;
            for group in groups(&order, |unit| self.cost(unit), GROUP_TOKENS) {
                done += group.len() as u64;
                if done > skip {
                    let key = derive(pass_key, done);
                    let batches = self.records_of(group, derive(key, 0))?;
                    let mut records: Vec<_> = batches.iter().flat_map(Batch::records).collect();
                    Keyed::new(derive(key, 1)).shuffle(&mut records);
                    write(&records, done)?;
                }
            }
        }
        Ok(())
    }

    /// The size of a unit's records, in tokens or what takes as much room.
    fn cost(&self, unit: usize) -> usize {
        let Settings { layout, max_seq_length: length, max_predictions_per_seq: slots, .. } =
            *self.settings;
        let (tokens, documents) = self.spill.size_of(unit);
        // Even the shortest document makes a whole padded record.
        let records = tokens / length + documents;
        if layout.is_some() { tokens + 32 * documents } else { records * (length + slots + 32) }
    }

    fn records_of(&self, group: &[usize], key: u64) -> Result<Vec<Batch>> {
        let units = group.par_iter().map(|&unit| self.spill.load(unit));
        let mut documents: Vec<_> =
            units.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        Keyed::new(derive(key, 0)).shuffle(&mut documents);
        let (tokenizer, length) = (self.tokenizer, self.settings.max_seq_length);
        let (ids, records) = match self.settings.layout {
            Some(TokenLayout::Sentences) => tokens::full_sentences(&documents, tokenizer, length),
            Some(TokenLayout::Packed) => tokens::packed(&documents, tokenizer, length),
            Some(TokenLayout::Pairs) | None => {
                return Ok(in_parts(documents.len(), |part| self.pairs_of(&documents, part, key)));
            }
        };
        Ok(in_parts(records.len(), |part| {
            let mut encoder = TokenEncoder::new(tokenizer, self.settings.do_whole_word_mask);
            let mut batch = Batch::default();
            records[part].iter().for_each(|run| encoder.encode(&ids[run.clone()], &mut batch));
            batch
        }))
    }

    fn pairs_of(&self, documents: &[Document], part: Range<usize>, key: u64) -> Batch {
        let Self { tokenizer, settings, .. } = *self;
        let (mut masker, mut masks) = (Masker::new(tokenizer, settings), Vec::new());
        let mut encoder = TokenEncoder::new(tokenizer, settings.do_whole_word_mask);
        let mut batch = Batch::default();
        for index in part {
            let mut random = Keyed::new(derive(key, 1 + index as u64));
            for_each_pair(documents, index, settings, &mut random, |pair, random| {
                if settings.layout.is_some() {
                    return encoder.encode_pair(pair, &mut batch);
                }
                masks.clear();
                masker.choose(pair, random, &mut masks);
                masker.encode(pair, &masks, &mut batch);
            });
        }
        batch
    }
}

fn in_parts(count: usize, work: impl Fn(Range<usize>) -> Batch + Sync) -> Vec<Batch> {
    let parts = TASKS.min(count);
    (0..parts).into_par_iter().map(|n| work(count * n / parts..count * (n + 1) / parts)).collect()
}

/// Cuts `order` into runs of about equal cost, so that the last is no small remainder, which
/// would have few other documents to draw random segments from.
fn groups(order: &[usize], cost: impl Fn(usize) -> usize, limit: usize) -> Vec<&[usize]> {
    let total: usize = order.iter().map(|&unit| cost(unit)).sum();
    let share = total.div_ceil(total.div_ceil(limit));
    let mut spent = 0;
    let ends_a_group = |&unit: &usize| {
        let before = spent;
        spent += cost(unit);
        spent / share > before / share
    };
    order.split_inclusive(ends_a_group).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn groups_are_even_and_hold_every_document_once() {
        let order: Vec<usize> = (0..101).collect();
        let groups = super::groups(&order, |_| 10, 500);
        assert_eq!(groups.iter().map(|group| group.len()).collect::<Vec<_>>(), [34, 34, 33]);
        assert_eq!(groups.concat(), order);
    }
}
