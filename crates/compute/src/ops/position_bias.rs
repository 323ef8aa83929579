//! Attention's learned bias for the distance between a query and a key.

use anyhow::{Result, ensure};

use super::check::Check;
use super::scalar::read;
use crate::Buffer;

/// A learned term of each score, chosen by the head and by how far the key is from the query.
#[derive(Clone, Copy)]
pub struct PositionBias<'a> {
    /// `f32 [buckets, heads]`, with at most [`Self::MAX_BUCKETS`] rows.
    pub table: &'a Buffer,
    /// `u32 [2 · reach + 1]`: the row of `table` for each `key − query` from `−reach` to `reach`.
    /// A greater distance takes the entry at its end.
    pub buckets: &'a Buffer,
}

impl PositionBias<'_> {
    pub const MAX_BUCKETS: usize = 64;

    /// Where `buckets` holds the entry for this query and key.
    #[inline]
    pub fn entry(reach: usize, query: usize, key: usize) -> usize {
        (key + reach).saturating_sub(query).min(2 * reach)
    }

    pub(super) fn check(self, check: &Check, heads: usize) -> Result<()> {
        let count = check.rows("the position bias", self.table, heads)?;
        let entries = self.buckets.len();
        ensure!(
            (1..=Self::MAX_BUCKETS).contains(&count) && entries % 2 == 1,
            "attention: a position bias of {count} buckets for {entries} distances"
        );
        check.indices("bucket", self.buckets, count)
    }
}

/// A position bias as the reference reads it.
pub struct Bias {
    pub table: Vec<f64>,
    buckets: Vec<u32>,
}

impl Bias {
    pub fn read(bias: PositionBias<'_>) -> Result<Self> {
        Ok(Self { table: read(bias.table)?, buckets: bias.buckets.host_read()?.to_vec() })
    }

    pub fn bucket(&self, query: usize, key: usize) -> usize {
        self.buckets[PositionBias::entry(self.buckets.len() / 2, query, key)] as usize
    }
}
