//! Attention's learned bias for the distance between a query and a key.

use anyhow::Result;
use coord_compute::ops::{Attention, PositionBias};
use coord_compute::{Buffer, HostRead};

pub struct Biases<'a> {
    heads: usize,
    table: HostRead<'a, f32>,
    buckets: HostRead<'a, u32>,
}

impl<'a> Biases<'a> {
    pub fn of(op: Attention<'a>) -> Result<Option<Self>> {
        let Some(bias) = op.position_bias else { return Ok(None) };
        let table = bias.table.host_read()?;
        Ok(Some(Self { heads: op.heads, table, buckets: bias.buckets.host_read()? }))
    }

    pub fn borrow(&self) -> Bias<'_> {
        Bias { heads: self.heads, table: &self.table, buckets: &self.buckets }
    }
}

#[derive(Clone, Copy)]
pub struct Bias<'a> {
    heads: usize,
    table: &'a [f32],
    buckets: &'a [u32],
}

impl Bias<'_> {
    pub fn bucket_count(self) -> usize {
        self.table.len() / self.heads
    }

    /// The buckets of one key with each query from `first` on.
    #[inline(always)]
    fn buckets(&self, first: usize, key: usize) -> impl Iterator<Item = usize> {
        let reach = self.buckets.len() / 2;
        (first..).map(move |query| self.buckets[PositionBias::entry(reach, query, key)] as usize)
    }

    /// The one bucket of a key that is out of the reach of `count` queries, as most keys are.
    #[inline(always)]
    fn far_bucket(self, first: usize, count: usize, key: usize) -> Option<usize> {
        let entry = |query| PositionBias::entry(self.buckets.len() / 2, query, key);
        (entry(first) == entry(first + count - 1)).then(|| self.buckets[entry(first)] as usize)
    }

    /// Adds `factor` times the bias to a key's scores with the queries from `first` on.
    #[inline(always)]
    pub fn apply(self, head: usize, first: usize, key: usize, factor: f32, scores: &mut [f32]) {
        let term = |bucket: usize| factor * self.table[bucket * self.heads + head];
        if let Some(term) = self.far_bucket(first, scores.len(), key).map(term) {
            scores.iter_mut().for_each(|score| *score += term);
            return;
        }
        for (score, bucket) in scores.iter_mut().zip(self.buckets(first, key)) {
            *score += term(bucket);
        }
    }

    /// The backward pass of [`Self::apply`], into one sum for each bucket.
    #[inline(always)]
    pub fn collect(self, first: usize, key: usize, grads: &[f32], sums: &mut [f32]) {
        if let Some(bucket) = self.far_bucket(first, grads.len(), key) {
            sums[bucket] += grads.iter().sum::<f32>();
            return;
        }
        for (grad, bucket) in grads.iter().zip(self.buckets(first, key)) {
            sums[bucket] += grad;
        }
    }

    /// `sums` is `[any, heads, buckets]`.
    pub fn add_sums(self, sums: &[f32], table_grad: &Buffer) -> Result<()> {
        let mut table_grad = table_grad.host_write::<f32>()?;
        for (task, sums) in sums.chunks(self.bucket_count()).enumerate() {
            let column = table_grad[task % self.heads..].iter_mut().step_by(self.heads);
            column.zip(sums).for_each(|(grad, sum)| *grad += sum);
        }
        Ok(())
    }
}
