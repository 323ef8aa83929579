//! Which of a library's algorithms a job multiplies with. They are chosen by timing, and each sums
//! in its own order, so the choice is part of the job's state.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// A hash of the card, the library's version, and all of a product's shape but its tokens.
    pub product: u64,
    /// The tokens that it was timed on.
    pub rows: u64,
    /// The fastest algorithm's place among those that the library offers for so many.
    pub candidate: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Algorithms(Vec<Choice>);

impl Algorithms {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Batches differ in their tokens, so a choice serves from half as many to half as many again.
    /// The earliest counts, so that a later one never changes what a product takes.
    pub fn find(&self, product: u64, rows: u64) -> Option<Choice> {
        let serves = |choice: &Choice| {
            choice.product == product && choice.rows.abs_diff(rows) <= choice.rows / 2
        };
        self.0.iter().copied().find(serves)
    }

    /// Unless an earlier choice serves that product.
    pub fn add(&mut self, choice: Choice) {
        if self.find(choice.product, choice.rows).is_none() {
            self.0.push(choice);
        }
    }

    pub fn extend(&mut self, later: &Self) {
        later.0.iter().for_each(|&choice| self.add(choice));
    }

    pub fn begins_with(&self, earlier: &Self) -> bool {
        self.0.starts_with(&earlier.0)
    }

    /// Those that `known` leaves open.
    pub fn beyond(mut self, known: &Self) -> Self {
        self.0.retain(|choice| known.find(choice.product, choice.rows).is_none());
        self
    }

    pub fn to_words(&self) -> Vec<u64> {
        self.0.iter().flat_map(|it| [it.product, it.rows, it.candidate]).collect()
    }

    pub fn from_words(words: &[u64]) -> Self {
        let choice = |&[product, rows, candidate]: &[u64; 3]| Choice { product, rows, candidate };
        Self(words.as_chunks().0.iter().map(choice).collect())
    }
}

#[test]
fn a_product_takes_the_earliest_choice_that_serves_it() {
    let mut known = Algorithms::from_words(&[7, 1000, 1]);
    known.extend(&Algorithms::from_words(&[7, 900, 2, 7, 2000, 3, 8, 900, 4]));
    assert_eq!(known.to_words(), [7, 1000, 1, 7, 2000, 3, 8, 900, 4]);
    let found = [499, 500, 1500, 1501, 3001].map(|rows| known.find(7, rows).map(|it| it.candidate));
    assert_eq!(found, [None, Some(1), Some(1), Some(3), None]);
}
