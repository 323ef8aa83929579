//! Cuts a document into the pairs of segments that next-sentence prediction tells apart.
//! The order of the random draws is Google's, and must stay so.

use coord_job::SpecialIds;

use crate::Settings;
use crate::document::Document;
use crate::random::Random;

#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub first: &'a [u32],
    pub second: &'a [u32],
    pub second_is_random: bool,
}

/// Visits the pairs of `documents[index]`, lending `random` to the visitor between pairs.
pub fn for_each_pair<'a, R: Random>(
    documents: &'a [Document],
    index: usize,
    settings: &Settings,
    random: &mut R,
    mut visit: impl FnMut(Pair<'a>, &mut R),
) {
    let document = &documents[index];
    // The rest is for [CLS] and two [SEP].
    let max_tokens = settings.max_seq_length - 3;
    let is_short = random.unit() < settings.short_seq_prob;
    let target = if is_short { random.between(2, max_tokens) } else { max_tokens };
    let mut next = 0;
    while next < document.sentences() {
        let run = document.gather(next, target);
        let is_single = run.len() == 1;
        let cut = run.start + if is_single { 1 } else { random.between(1, run.len() - 1) };
        let first = document.tokens(run.start..cut);
        let second_is_random = is_single || random.coin();
        let second = if second_is_random {
            next = cut;
            random_segment(documents, index, target.saturating_sub(first.len()), random)
        } else {
            next = run.end;
            document.tokens(cut..run.end)
        };
        let mut pair = Pair { first, second, second_is_random };
        pair.trim(max_tokens, random);
        visit(pair, random);
    }
}

fn random_segment<'a>(
    documents: &'a [Document],
    avoided: usize,
    target: usize,
    random: &mut impl Random,
) -> &'a [u32] {
    let other = (0..10).map(|_| random.below(documents.len())).find(|&index| index != avoided);
    let document = &documents[other.unwrap_or(avoided)];
    document.tokens(document.gather(random.below(document.sentences()), target))
}

impl Pair<'_> {
    /// Replaces `tokens` with those of the record.
    pub fn spell(&self, specials: SpecialIds, tokens: &mut Vec<u32>) {
        tokens.clear();
        tokens.push(specials.start);
        for segment in [self.first, self.second] {
            tokens.extend_from_slice(segment);
            tokens.push(specials.end);
        }
    }

    fn trim(&mut self, max_tokens: usize, random: &mut impl Random) {
        let mut first = self.first.len();
        let mut second = self.second.len();
        let mut first_start = 0;
        let mut second_start = 0;
        // Without branches, since the draws cannot be predicted.
        for _ in max_tokens..first + second {
            let of_first = usize::from(first > second);
            let in_front = usize::from(random.coin());
            first -= of_first;
            first_start += of_first & in_front;
            second -= 1 - of_first;
            second_start += !of_first & in_front;
        }
        self.first = &self.first[first_start..][..first];
        self.second = &self.second[second_start..][..second];
    }
}
