//! Dropout, for one row or a few at a time.

use std::ops::Range;

use anyhow::Result;
use coord_compute::{Dropout, HostRead, RowMask};

use crate::matmul::MOST_COLUMNS;

/// An operation's dropout, if it has one, with the origins of its rows at hand.
pub struct Masks<'a> {
    dropout: Option<Dropout<'a>>,
    origins: &'a [u32],
}

pub fn read_origins(dropout: Option<Dropout<'_>>) -> Result<Option<HostRead<'_, u32>>> {
    dropout.map(|dropout| dropout.origins.host_read()).transpose()
}

impl<'a> Masks<'a> {
    pub fn new(dropout: Option<Dropout<'a>>, origins: Option<&'a [u32]>) -> Self {
        Self { dropout, origins: origins.unwrap_or_default() }
    }

    #[inline(always)]
    pub fn row(&self, row: usize, head: usize) -> Mask {
        Mask(self.dropout.map(|dropout| Active {
            random: dropout.row(self.origins[2 * row], self.origins[2 * row + 1], head as u32),
            threshold: dropout.threshold(),
            scale: dropout.scale(),
        }))
    }

    /// The masks of up to [`MOST_COLUMNS`] rows.
    #[inline(always)]
    pub fn panel(&self, rows: Range<usize>, head: usize) -> Option<PanelMask> {
        let dropout = self.dropout?;
        let mut mask = PanelMask {
            low: [0; MOST_COLUMNS],
            high: [0; MOST_COLUMNS],
            threshold: dropout.threshold(),
            scale: dropout.scale(),
        };
        for (lane, row) in rows.enumerate() {
            let random = dropout.row(self.origins[2 * row], self.origins[2 * row + 1], head as u32);
            mask.low[lane] = random.low;
            mask.high[lane] = random.high;
        }
        Some(mask)
    }
}

/// The masks of some rows, laid out so that a loop over those rows vectorises.
pub struct PanelMask {
    low: [u32; MOST_COLUMNS],
    high: [u32; MOST_COLUMNS],
    threshold: u32,
    scale: f32,
}

impl PanelMask {
    #[inline(always)]
    pub fn factor(&self, lane: usize, column: usize) -> f32 {
        let random = RowMask { low: self.low[lane], high: self.high[lane] };
        if random.bits(column as u32) >= self.threshold { self.scale } else { 0.0 }
    }
}

#[derive(Clone, Copy)]
struct Active {
    random: RowMask,
    threshold: u32,
    scale: f32,
}

#[derive(Clone, Copy)]
pub struct Mask(Option<Active>);

impl Mask {
    /// What a column is multiplied by. The compiler moves the test for dropout out of a loop.
    #[inline(always)]
    pub fn factor(self, column: usize) -> f32 {
        match self.0 {
            None => 1.0,
            Some(mask) if mask.random.bits(column as u32) >= mask.threshold => mask.scale,
            Some(_) => 0.0,
        }
    }

    /// Applies the mask and multiplies by `scale`.
    #[inline(always)]
    pub fn apply(self, row: &mut [f32], scale: f32) {
        for (column, value) in row.iter_mut().enumerate() {
            *value *= self.factor(column) * scale;
        }
    }
}
