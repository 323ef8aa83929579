//! A model's arithmetic, as model FLOPs count it: the products of one forward and one backward pass,
//! on the rows and the keys that they really meet. Padding and recomputation count for nothing.

use coord_compute::ops::LinearShape;
use coord_compute::ops::attention::Heads;

use super::inputs::RowSet;
use crate::api::Example;

/// Each multiply-add of the forward pass has two in the backward pass.
pub const FLOPS_OF_A_MULTIPLY_ADD: f64 = 6.0;

/// In multiply-adds of the forward pass.
#[derive(Default)]
pub(super) struct Flops {
    of_token: u64,
    of_prediction: u64,
    of_record: u64,
    /// Each kind of attention, and how many layers have it.
    attention: Vec<(Heads, u64)>,
}

impl Flops {
    pub fn add_product(&mut self, rows: RowSet, shape: LinearShape) {
        let of_row = (shape.inputs * shape.outputs) as u64;
        match rows {
            RowSet::Tokens => self.of_token += of_row,
            RowSet::Predictions => self.of_prediction += of_row,
            RowSet::Firsts => self.of_record += of_row,
            RowSet::Selected => {
                self.of_prediction += of_row;
                self.of_record += of_row;
            }
        }
    }

    pub fn add_attention(&mut self, heads: Heads) {
        match self.attention.iter_mut().find(|(known, _)| *known == heads) {
            Some((_, layers)) => *layers += 1,
            None => self.attention.push((heads, 1)),
        }
    }

    pub fn multiply_adds(&self, example: &Example) -> u64 {
        let tokens = example.tokens.len();
        let starts = || example.documents.iter().copied();
        let bounds = [0].into_iter().chain(starts()).zip(starts().chain([tokens]));
        let attention: u64 = bounds.map(|(start, end)| self.of_attention(end - start)).sum();
        let predictions = example.predictions.len() as u64;
        tokens as u64 * self.of_token
            + predictions * self.of_prediction
            + self.of_record
            + attention
    }

    /// A query meets each key that it sees, and that key's value.
    fn of_attention(&self, length: usize) -> u64 {
        let of_kind = |&(heads, layers): &(Heads, u64)| {
            let reach = heads.window.map_or(length, |window| window.min(length)) as u64;
            let length = length as u64;
            let up_to_itself = reach * length - reach * reach.saturating_sub(1) / 2;
            let pairs = if heads.causal { up_to_itself } else { 2 * up_to_itself - length };
            layers * pairs * (2 * heads.count * heads.size) as u64
        };
        self.attention.iter().map(of_kind).sum()
    }
}

#[test]
fn attention_counts_each_key_that_a_query_sees_in_its_own_document() {
    let mut example = Example { documents: vec![1, 4], ..Example::default() };
    example.tokens.extend(&[0; 12], 0);
    let document = |token: usize| example.documents.iter().filter(|&&start| start <= token).count();
    for (causal, window) in [(false, None), (true, None), (false, Some(3)), (true, Some(1))] {
        let mut flops = Flops::default();
        (0..2).for_each(|_| flops.add_attention(Heads { causal, window, ..Heads::new(3, 5) }));
        let sees = |&(query, key): &(usize, usize)| {
            document(query) == document(key)
                && (key <= query || !causal)
                && window.is_none_or(|window| query.abs_diff(key) < window)
        };
        let pairs = (0..12 * 12).map(|pair| (pair / 12, pair % 12)).filter(sees).count();
        assert_eq!(flops.multiply_adds(&example), (pairs * 2 * 2 * 3 * 5) as u64);
    }
}
