//! The RMSNorm that attention may apply within each head of the queries and the keys.

use anyhow::Result;

use super::check::Check;
use crate::Buffer;

/// Here the *heads* are those of the queries, then those of the keys.
#[derive(Clone, Copy)]
pub struct QkNorm<'a> {
    pub epsilon: f32,
    /// `f32 [2, head_size]`: that of all queries, and that of all keys.
    pub gains: &'a Buffer,
    /// `[rows, heads, head_size]`, receives the normalised heads, before their gains.
    pub normalised: &'a Buffer,
    /// `f32 [rows, heads]`, receives `1 / √(mean square + epsilon)`.
    pub inverse_deviation: &'a Buffer,
}

impl QkNorm<'_> {
    pub(super) fn check(self, check: &Check, [rows, heads, head_size]: [usize; 3]) -> Result<()> {
        check.shape("gains", self.gains, &[2, head_size])?;
        check.shape("normalised", self.normalised, &[rows, heads, head_size])?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows, heads])
    }
}
