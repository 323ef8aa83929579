//! Records made by Google's rules, on all cores and in bounded memory.
//!
//! Each pass shuffles all documents and takes them a group at a time. A document draws from a
//! random stream of its own, so the result does not depend on the number of threads.

use anyhow::Result;
use coord_job::random::derive;
use rayon::prelude::*;

use crate::corpus::Document;
use crate::examples::{Example, encode_all};
use crate::pairs::for_each_pair;
use crate::random::{Keyed, Random};
use crate::{Progress, Settings, Spill, Tokenizer};

/// About how many tokens are in memory at once.
const GROUP_TOKENS: u64 = 4 << 20;

/// Gives `write` the encoded records in batches. `progress` counts the documents of `spill`, once
/// for each pass. `settings` must have passed [`Settings::check`].
pub fn in_streamed_order(
    spill: &Spill,
    vocabulary: &Tokenizer,
    settings: &Settings,
    progress: Progress<'_>,
    mut write: impl FnMut(&[Vec<u8>]) -> Result<()>,
) -> Result<()> {
    let mut order: Vec<usize> = (0..spill.documents()).collect();
    // Even the shortest document makes a whole record.
    let cost = |document| spill.words(document) + settings.max_seq_length as u64;
    for pass in 0..settings.dupe_factor as u64 {
        let pass_key = derive(settings.random_seed, pass);
        Keyed::new(derive(pass_key, 0)).shuffle(&mut order);
        for (group, number) in groups(&order, cost, GROUP_TOKENS).into_iter().zip(1..) {
            let key = derive(pass_key, number);
            let documents = group.par_iter().map(|&document| spill.load(document));
            let documents = documents.collect::<Result<Vec<_>>>()?;
            encode_all(&examples_of(&documents, vocabulary, settings, key), settings, &mut write)?;
            progress(group.len() as u64);
        }
    }
    Ok(())
}

/// Cuts `order` into runs of about equal cost, so that the last is no small remainder, which
/// would have few other documents to draw random segments from.
fn groups(order: &[usize], cost: impl Fn(usize) -> u64, limit: u64) -> Vec<&[usize]> {
    let total: u64 = order.iter().map(|&document| cost(document)).sum();
    let share = total.div_ceil(total.div_ceil(limit));
    let mut spent = 0;
    let ends_a_group = |&document: &usize| {
        let before = spent;
        spent += cost(document);
        spent / share > before / share
    };
    order.split_inclusive(ends_a_group).collect()
}

fn examples_of(
    documents: &[Document],
    vocabulary: &Tokenizer,
    settings: &Settings,
    key: u64,
) -> Vec<Example> {
    let of_document = |index: usize| {
        let mut random = Keyed::new(derive(key, 1 + index as u64));
        let mut examples = Vec::new();
        for_each_pair(documents, index, settings, &mut random, |pair, random| {
            examples.push(Example::new(pair, vocabulary, settings, random));
        });
        examples
    };
    let mut examples: Vec<_> =
        (0..documents.len()).into_par_iter().flat_map_iter(of_document).collect();
    Keyed::new(derive(key, 0)).shuffle(&mut examples);
    examples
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
