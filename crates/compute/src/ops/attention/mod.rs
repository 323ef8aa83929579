//! Attention.

mod cases;
mod reference;

use std::ops::Range;

pub use self::cases::Heads;
pub(super) use self::cases::cases;
use super::*;

/// Sequences that lie one after another, without padding. None is empty.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    /// The first row of each sequence, then the row count.
    pub starts: &'a [u32],
    /// `u32 [tiles, 3]`: the [`Sequences::tiles`] of these starts, on the device.
    pub device_tiles: &'a Buffer,
}

impl Sequences<'_> {
    /// The most rows in a tile.
    pub const TILE: usize = 64;

    /// Cuts each sequence into tiles, so that a device's work follows the rows that there are. A tile
    /// is its sequence's first row and length, and its own first row within that sequence.
    pub fn tiles(starts: &[u32]) -> impl Iterator<Item = [u32; 3]> {
        starts.windows(2).flat_map(|bounds| {
            let length = bounds[1] - bounds[0];
            (0..length).step_by(Self::TILE).map(move |first| [bounds[0], length, first])
        })
    }

    pub fn most_tiles(rows: usize, sequences: usize) -> usize {
        rows.min(rows / Self::TILE + sequences)
    }

    pub fn rows(self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    pub fn lengths(self) -> impl Iterator<Item = usize> {
        self.starts.windows(2).map(|bounds| (bounds[1] - bounds[0]) as usize)
    }
}

/// `output = dropout(softmax(query · keyᵀ / √head_size + position_bias)) · value`, for each
/// sequence and head. Queries and keys first go through `qk_norm`, and then through `rotary`.
/// `log_sum_exp` is `f32`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// Of the queries.
    pub heads: usize,
    /// Each serves `heads / key_value_heads` neighbouring heads of the queries.
    pub key_value_heads: usize,
    pub head_size: usize,
    pub sequences: Sequences<'a>,
    /// Whether a query is kept from the keys after it.
    pub causal: bool,
    /// A query sees only the keys that are less than this far from it.
    pub window: Option<usize>,
    pub position_bias: Option<PositionBias<'a>>,
    pub qk_norm: Option<QkNorm<'a>>,
    /// `f32 [rows, 2, head_size / 2]`, as [`RotaryTable`] writes it.
    pub rotary: Option<&'a Buffer>,
    /// `[rows, heads + 2 · key_value_heads, head_size]`: queries, keys and values. With `qk_norm`
    /// or `rotary`, the queries and keys are overwritten with what those make of them.
    pub qkv: &'a Buffer,
    /// A query's row and its head choose the mask.
    pub dropout: Option<Dropout<'a>>,
    /// `[heads, rows]`, receives the log-sum-exp of each query's scaled and biased scores.
    pub log_sum_exp: &'a Buffer,
    /// `[rows, heads, head_size]`
    pub output: &'a Buffer,
}

impl Attention<'_> {
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.key_value_heads) * self.head_size
    }

    /// The keys that a query sees. All are counted from the start of their sequence.
    pub fn visible(&self, query: usize, length: usize) -> Range<usize> {
        let reach = self.window.map_or(length, |window| length.min(window - 1));
        let ahead = if self.causal { 0 } else { reach };
        query.saturating_sub(reach)..length.min(query + ahead + 1)
    }
}

impl Operation for Attention<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("attention");
        let starts = self.sequences.starts;
        let Self { heads, key_value_heads, head_size, .. } = *self;
        ensure!(heads > 0 && head_size > 0, "attention: {heads} heads of size {head_size}");
        ensure!(
            heads.is_multiple_of(key_value_heads),
            "attention: {heads} heads cannot share {key_value_heads} of keys and values"
        );
        ensure!(self.window != Some(0), "attention: the window is empty");
        ensure!(
            starts.first() == Some(&0) && starts.is_sorted_by(|start, next| start < next),
            "attention: the starts of the sequences do not rise from 0: {starts:?}"
        );
        let rows = self.sequences.rows();
        let tiles = self.sequences.lengths().map(|length| length.div_ceil(Sequences::TILE)).sum();
        check.shape("device_tiles", self.sequences.device_tiles, &[tiles, 3])?;
        if let Some(bias) = self.position_bias {
            bias.check(&check, heads)?;
        }
        if let Some(norm) = self.qk_norm {
            norm.check(&check, [rows, heads + key_value_heads, head_size])?;
        }
        let has_pairs = self.rotary.is_none() || head_size.is_multiple_of(2);
        ensure!(has_pairs, "attention: a head of size {head_size} cannot be rotated");
        check.optional("rotary", self.rotary, &[rows, head_size])?;
        check.shape("qkv", self.qkv, &[rows, self.qkv_width()])?;
        check.dropout(self.dropout, rows)?;
        check.shape("log_sum_exp", self.log_sum_exp, &[heads, rows])?;
        check.shape("output", self.output, &[rows, heads, head_size])
    }

    fn reference(self) -> Result<()> {
        reference::forward(self)
    }
}

/// The probabilities are computed again, not stored.
#[derive(Clone, Copy)]
pub struct AttentionBackward<'a> {
    /// The forward pass's arguments; its outputs are read here.
    pub forward: Attention<'a>,
    pub output_grad: &'a Buffer,
    /// Of `qkv` as the forward pass was given it.
    pub qkv_grad: &'a Buffer,
    /// `f32 [buckets, heads]`, given exactly when there is a position bias.
    pub position_bias_grad: Option<&'a Buffer>,
    /// `f32 [2, head_size]`, given exactly when there is a `qk_norm`.
    pub qk_gains_grad: Option<&'a Buffer>,
    /// `f32`, the gradient of the bias of the layer that made `qkv`. Each row of `qkv_grad` is
    /// added to it.
    pub qkv_bias_grad: Option<&'a Buffer>,
}

impl Operation for AttentionBackward<'_> {
    fn check(&self, compute_type: Element) -> Result<()> {
        self.forward.check(compute_type)?;
        let check = Check("attention_backward");
        let rows = self.forward.sequences.rows();
        let Attention { heads, head_size, .. } = self.forward;
        check.shape("output_grad", self.output_grad, &[rows, heads, head_size])?;
        let table = self.forward.position_bias.map(|bias| bias.table);
        check.grad_of("position_bias_grad", table, self.position_bias_grad)?;
        let gains = self.forward.qk_norm.map(|norm| norm.gains);
        check.grad_of("qk_gains_grad", gains, self.qk_gains_grad)?;
        check.optional("qkv_bias_grad", self.qkv_bias_grad, &[self.forward.qkv_width()])?;
        check.shape("qkv_grad", self.qkv_grad, &[rows, self.forward.qkv_width()])
    }

    fn reference(self) -> Result<()> {
        reference::backward(self)
    }
}
