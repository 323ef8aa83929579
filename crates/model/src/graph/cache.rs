//! The keys and values of a text so far, so that generating a token computes only that token.

use rayon::prelude::*;

/// One layer's attention, as far as the cache needs to know it.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub queries: usize,
    pub key_value_heads: usize,
    pub size: usize,
    pub window: Option<usize>,
}

/// It lies in host memory, in `f32`.
#[derive(Default)]
pub(crate) struct KeyValueCache {
    /// For each layer of attention and each of its heads of keys and values.
    layers: Vec<Vec<Head>>,
}

/// A row of each for every token.
#[derive(Default)]
struct Head {
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl KeyValueCache {
    /// Adds the keys and values in the rows of `qkv`, which go on with the text, and returns the
    /// causal attention of their queries to the whole text.
    pub(super) fn attend(&mut self, layer: usize, heads: Heads, qkv: &[f32]) -> Vec<f32> {
        let Heads { queries, key_value_heads: shared, size, window } = heads;
        self.layers.resize_with(self.layers.len().max(layer + 1), Vec::new);
        let cached = &mut self.layers[layer];
        cached.resize_with(shared, Head::default);
        let earlier = cached[0].keys.len() / size;
        let width = (queries + 2 * shared) * size;
        let part = |row: usize, head: usize| &qkv[row * width + head * size..][..size];
        let rows = qkv.len() / width;
        for (index, head) in cached.iter_mut().enumerate() {
            for row in 0..rows {
                head.keys.extend_from_slice(part(row, queries + index));
                head.values.extend_from_slice(part(row, queries + shared + index));
            }
        }
        let mut output = vec![0.0; rows * queries * size];
        output.par_chunks_mut(size).enumerate().for_each(|(index, output)| {
            let row = index / queries;
            let head = index % queries;
            let end = earlier + row + 1;
            let start = window.map_or(0, |window| end.saturating_sub(window));
            let Head { keys, values } = &cached[head / (queries / shared)];
            let [keys, values] = [keys, values].map(|all| &all[start * size..end * size]);
            attend(part(row, head), keys, values, output);
        });
        output
    }
}

fn attend(query: &[f32], keys: &[f32], values: &[f32], output: &mut [f32]) {
    let scale = 1.0 / (query.len() as f32).sqrt();
    let mut weights: Vec<f32> =
        keys.chunks(query.len()).map(|key| dot(query, key) * scale).collect();
    let largest = weights.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    weights.iter_mut().for_each(|weight| *weight = (*weight - largest).exp());
    let total: f32 = weights.iter().sum();
    for (weight, value) in weights.iter().zip(values.chunks(query.len())) {
        let share = weight / total;
        output.iter_mut().zip(value).for_each(|(sum, value)| *sum += share * value);
    }
}

/// Several sums side by side let the compiler use vectors.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left, left_rest) = left.as_chunks::<8>();
    let (right, right_rest) = right.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        (0..8).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    left_rest.iter().zip(right_rest).map(|(left, right)| left * right).chain(sums).sum()
}
