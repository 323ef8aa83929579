//! The check of a job's own layers. It must cost far less than the scalar reference would, so
//! products are [`exact`], and our own kernels, which treat every row and sequence alike, get few
//! of those but the job's widths, heads and length.

use anyhow::{Context, Result};

use super::suite::PRODUCTION_TOLERANCE;
use super::{Oracle, exact, reserved, run_case};
use crate::case::Data::Plain;
use crate::case::formats::rounding_error;
use crate::case::{Case, Depth, Expect};
use crate::ops::attention::Heads;
use crate::ops::classify::Classifier;
use crate::ops::linear::Dense;
use crate::ops::norm::Norm;
use crate::ops::{LinearShape, NormKind, Store};
use crate::{Backend, Limits};

/// One of a model's layers, at its largest micro-batch. An operation needs a variant only if a
/// backend chooses its code by the shape, in a way that the quick cases cannot cover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerShape {
    Linear(Dense),
    Norm { kind: NormKind, biased: bool, width: usize },
    Attention { heads: Heads, length: usize },
    Classifier(LinearShape),
}

const FEW_ROWS: usize = 5;
/// The longest sequence on which all of a job's heads are checked.
const LONGEST_WHOLE: usize = 1024;
/// The window within which a longer one is.
const NARROW_WINDOW: usize = 100;

/// `backend` has reserved the `limits` of the layer's model. `oracle` is faster than the reference.
pub fn check(
    oracle: Oracle,
    backend: &mut dyn Backend,
    limits: &Limits,
    layer: LayerShape,
) -> Result<()> {
    let cases = match layer {
        LayerShape::Linear(layer) => {
            let shape = exact::within_memory(backend, layer.shape);
            exact::linear(backend, Dense { shape, ..layer })?;
            if !layer.gated {
                return Ok(());
            }
            let LinearShape { rows, inputs, outputs } = layer.shape;
            let shape = LinearShape { rows: FEW_ROWS.min(rows), inputs: inputs.min(8), outputs };
            vec![Dense { shape, ..layer }.backward(Store::Overwrite, Plain)]
        }
        LayerShape::Norm { kind, biased, width } => {
            let norm = Norm::new(FEW_ROWS.min(limits.rows), width);
            let norm = Norm { kind, biased, sum: kind == NormKind::Rms, ..norm };
            vec![norm.forward(Plain), norm.backward()]
        }
        LayerShape::Attention { heads, length } => {
            let case = |(heads, length): (Heads, _)| heads.attend(&lengths(limits, length), Plain);
            affordable(heads, length).into_iter().map(case).collect()
        }
        LayerShape::Classifier(LinearShape { rows, inputs, outputs }) => {
            let classifier = Classifier::new(FEW_ROWS.min(rows), inputs.min(8), outputs);
            // At some sizes two logits nearly tie, and rounding decides whether a guess is right.
            vec![Classifier { totals: Expect::Scratch, ..classifier }.classify(Plain)]
        }
    };
    let rows = (2 * limits.sequence_length).max(FEW_ROWS);
    let limits = Limits { rows, sequences: 2, classified_rows: FEW_ROWS, ..*limits };
    let mut oracle = reserved(oracle, &limits)?;
    // Among this many elements some are unlucky, and a fault of indexing is far larger.
    let tolerance = PRODUCTION_TOLERANCE + 8.0 * rounding_error(backend.precision());
    cases.into_iter().try_for_each(|case| {
        let case = Case { tolerance, ..case };
        run_case(&mut *oracle, backend, &case, Depth::Quick).context(case.name)
    })
}

/// Heads and lengths that stand for a job's attention, whose own cost grows with its heads and with
/// the square of its length: all heads on a shorter sequence, and one head on the whole.
fn affordable(heads: Heads, length: usize) -> Vec<(Heads, usize)> {
    if length <= LONGEST_WHOLE {
        return vec![(heads, length)];
    }
    let window = heads.window.map(|window| window.min(LONGEST_WHOLE / 2));
    let narrow = heads.window.map_or(NARROW_WINDOW, |window| window.min(NARROW_WINDOW));
    let one = Heads { count: 1, ..heads }.grouped(1).window(narrow);
    vec![(Heads { window, ..heads }, LONGEST_WHOLE), (one, length)]
}

/// A short sequence first, if the limits allow two, so that the long one starts within a tile.
fn lengths(limits: &Limits, length: usize) -> Vec<u32> {
    let short = length.min(3);
    let long = length.min(limits.rows.saturating_sub(short));
    let lengths = if limits.sequences < 2 || long == 0 { vec![length] } else { vec![short, long] };
    lengths.into_iter().map(|length| length as u32).collect()
}

/// How the names of the layer's cases start.
pub fn operation(layer: LayerShape) -> &'static str {
    match layer {
        LayerShape::Linear(..) => "linear ",
        LayerShape::Norm { .. } => "add_norm",
        LayerShape::Attention { .. } => "attention",
        LayerShape::Classifier(_) => "classify",
    }
}
