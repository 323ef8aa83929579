//! Rotary position embeddings (RoPE). Attention applies the table that is made here.

use super::scalar::{read, write};
use super::*;
use crate::case::TOKENS;

/// The cosine and the sine of `position · frequency`, each times `scale`. As in `transformers`, the
/// angle is rounded to `f32`. Every buffer but `positions` is `f32`.
#[derive(Clone, Copy)]
pub struct RotaryTable<'a> {
    /// `[pairs]`, where a head has twice as many elements.
    pub frequencies: &'a Buffer,
    pub scale: f32,
    /// `u32 [rows]`
    pub positions: &'a Buffer,
    /// `[rows, 2, pairs]`: a row's cosines, then its sines.
    pub table: &'a Buffer,
}

impl Operation for RotaryTable<'_> {
    fn check(&self, _: Element) -> Result<()> {
        ensure!(!self.frequencies.is_empty(), "rotary_table: there are no frequencies");
        let shape = [self.positions.len(), 2, self.frequencies.len()];
        Check("rotary_table").shape("table", self.table, &shape)
    }

    fn reference(self) -> Result<()> {
        let frequencies = read(self.frequencies)?;
        let mut table = Vec::new();
        for &position in self.positions.host_read::<u32>()?.iter() {
            for function in [f64::cos, f64::sin] {
                let angles = frequencies.iter().map(|&it| f64::from(position as f32 * it as f32));
                table.extend(angles.map(|angle| f64::from(self.scale) * function(angle)));
            }
        }
        write(self.table, Store::Overwrite, &table)
    }
}

/// Turns element `i` of a head with the one half a head further on, by one `row` of a table.
/// A `direction` of −1 gives the transpose, which carries a gradient back.
pub(super) fn rotate(head: &mut [f64], row: &[f64], direction: f64) {
    let pairs = head.len() / 2;
    for i in 0..pairs {
        let [first, second] = [head[i], head[i + pairs]];
        let cosine = row[i];
        let sine = direction * row[i + pairs];
        head[i] = first * cosine - second * sine;
        head[i + pairs] = second * cosine + first * sine;
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick => vec![rotary_table(7, 3)],
        Depth::Full => vec![rotary_table(0, 4), rotary_table(1, 1), rotary_table(270, 64)],
        Depth::Production => vec![rotary_table(TOKENS, 64)],
    }
}

/// Far positions show a sine that is good for small angles alone.
fn rotary_table(rows: usize, pairs: usize) -> Case {
    case(format!("rotary_table rows={rows} pairs={pairs}"), move |trial| {
        let frequency = |pair| 1e5_f32.powf(-(pair as f32) / pairs as f32);
        let frequencies: Vec<f32> = (0..pairs).map(frequency).collect();
        let positions = trial.indices(rows, 131_072);
        let op = RotaryTable {
            frequencies: &trial.buffer("frequencies", Expect::Exact, &frequencies)?,
            scale: 1.25,
            positions: &trial.buffer("positions", Expect::Exact, &positions)?,
            table: &trial.f32_output("table", rows * 2 * pairs)?,
        };
        trial.backend.rotary_table(op)
    })
}
