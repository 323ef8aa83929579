//! The very records of Google's script: one random stream, and everything in memory.

use anyhow::Result;

use crate::examples::{Example, encode_all};
use crate::pairs::for_each_pair;
use crate::random::{MersenneTwister, Random};
use crate::{Corpus, Progress, Settings, Tokenizer};

/// Gives `write` the encoded records in batches. `progress` counts documents, once for each
/// pass. `settings` must have passed [`Settings::check`].
pub fn in_googles_order(
    corpus: Corpus,
    vocabulary: &Tokenizer,
    settings: &Settings,
    progress: Progress<'_>,
    mut write: impl FnMut(&[Vec<u8>]) -> Result<()>,
) -> Result<()> {
    let mut random = MersenneTwister::new(settings.random_seed);
    let mut documents = corpus.documents;
    random.shuffle(&mut documents);
    let mut examples = Vec::new();
    for _ in 0..settings.dupe_factor {
        for index in 0..documents.len() {
            for_each_pair(&documents, index, settings, &mut random, |pair, random| {
                examples.push(Example::new(pair, vocabulary, settings, random));
            });
            progress(1);
        }
    }
    random.shuffle(&mut examples);
    encode_all(&examples, settings, &mut write)
}
