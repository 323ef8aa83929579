//! Dropout on its own, where no other operation applies it in passing.

use super::scalar::{dropped, read, write};
use super::*;
use crate::case::{EDGE_SHAPES, ROUNDED_ONCE, ROWS};

/// It works in place, and is its own backward pass.
#[derive(Clone, Copy)]
pub struct ApplyDropout<'a> {
    pub width: usize,
    /// `[rows, width]`
    pub values: &'a Buffer,
    pub dropout: Dropout<'a>,
}

impl Operation for ApplyDropout<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("dropout");
        check.dropout(Some(self.dropout), check.rows("values", self.values, self.width)?)
    }

    fn reference(self) -> Result<()> {
        let values = dropped(&read(self.values)?, self.width, Some(self.dropout))?;
        write(self.values, Store::Overwrite, &values)
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick => vec![dropout(7, 19), dropout(7, 24)],
        Depth::Full => {
            let edges = EDGE_SHAPES.map(|(rows, width)| dropout(rows, width));
            edges.into_iter().chain([at_the_threshold()]).collect()
        }
        Depth::Production => vec![dropout(ROWS, 768)],
    }
}

pub fn dropout(rows: usize, width: usize) -> Case {
    case(format!("dropout rows={rows} width={width}"), move |trial| {
        let values = trial.random("values", ROUNDED_ONCE, rows * width, 1.0)?;
        let origins = trial.origins(rows)?;
        trial.backend.dropout(&values, width, Trial::dropout(&origins))
    })
}

/// Thresholds at and just above an element's own random bits, where the last bit decides.
fn at_the_threshold() -> Case {
    const WIDTH: usize = 4096;
    case("dropout at the threshold".into(), |trial| {
        let origins = trial.buffer("origins", Expect::Exact, &[3u32, 5])?;
        let dropout = Trial::dropout(&origins);
        let mask = dropout.row(3, 5, 0);
        // A rate holds 24 bits, so only such thresholds can be asked for exactly.
        let exact =
            (0..WIDTH as u32).map(|column| mask.bits(column)).filter(|bits| bits >> 24 == 0);
        for threshold in exact.take(4).flat_map(|bits| [bits, bits + 1]) {
            let values = trial.tensor("values", ROUNDED_ONCE, &[1.0; WIDTH])?;
            let rate = threshold as f32 / 4_294_967_296.0;
            trial.backend.dropout(&values, WIDTH, Dropout { rate, ..dropout })?;
        }
        Ok(())
    })
}
