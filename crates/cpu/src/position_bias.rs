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

    /// Of a query's `keys` keys: the first that is within reach, and the buckets from there on.
    /// The keys before and after those share the first and the last bucket.
    #[inline(always)]
    fn within_reach(&self, query: usize, keys: usize) -> (usize, &[u32]) {
        let reach = self.buckets.len() / 2;
        let first = query.saturating_sub(reach);
        let buckets = &self.buckets[PositionBias::entry(reach, query, first)..];
        (first, &buckets[..buckets.len().min(keys - first)])
    }

    #[inline(always)]
    fn ends(self) -> [usize; 2] {
        [self.buckets[0] as usize, self.buckets[self.buckets.len() - 1] as usize]
    }

    /// Adds `factor` times the bias to a query's scores.
    #[inline(always)]
    pub fn apply(self, head: usize, query: usize, factor: f32, scores: &mut [f32]) {
        let term = |bucket: usize| factor * self.table[bucket * self.heads + head];
        let (first, buckets) = self.within_reach(query, scores.len());
        let (before, rest) = scores.split_at_mut(first);
        let (near, after) = rest.split_at_mut(buckets.len());
        for (score, &bucket) in near.iter_mut().zip(buckets) {
            *score += term(bucket as usize);
        }
        for (far, term) in [before, after].into_iter().zip(self.ends().map(term)) {
            far.iter_mut().for_each(|score| *score += term);
        }
    }

    /// The backward pass of [`Self::apply`], into one sum for each bucket.
    #[inline(always)]
    pub fn collect(self, query: usize, factor: f32, grads: &[f32], sums: &mut [f32]) {
        let (first, buckets) = self.within_reach(query, grads.len());
        let (near, after) = grads[first..].split_at(buckets.len());
        for (grad, &bucket) in near.iter().zip(buckets) {
            sums[bucket as usize] += factor * grad;
        }
        for (far, bucket) in [&grads[..first], after].into_iter().zip(self.ends()) {
            sums[bucket] += factor * far.iter().sum::<f32>();
        }
    }

    /// `sums` is `[sequences, heads, buckets]`.
    pub fn add_sums(self, sums: &[f32], table_grad: &Buffer) -> Result<()> {
        let mut table_grad = table_grad.host_write::<f32>()?;
        for (task, sums) in sums.chunks(self.bucket_count()).enumerate() {
            let column = table_grad[task % self.heads..].iter_mut().step_by(self.heads);
            column.zip(sums).for_each(|(grad, sum)| *grad += sum);
        }
        Ok(())
    }
}
