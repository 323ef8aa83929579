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
use crate::ops::{LinearShape, NormKind};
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

/// `backend` has reserved the `limits` of the layer's model. `oracle` is faster than the reference.
pub fn check(
    oracle: Oracle,
    backend: &mut dyn Backend,
    limits: &Limits,
    layer: LayerShape,
) -> Result<()> {
    let cases = match layer {
        LayerShape::Linear(layer) => return exact::linear(backend, layer.shape, layer.activation),
        LayerShape::Norm { kind, biased, width } => {
            let norm = Norm { kind, biased, ..Norm::new(FEW_ROWS.min(limits.rows), width) };
            vec![norm.forward(Plain), norm.backward()]
        }
        LayerShape::Attention { heads, length } => {
            // A short sequence first, so that the long one starts within a tile.
            let lengths = [length.min(3) as u32, length as u32];
            vec![heads.attend(&lengths[usize::from(limits.sequences < 2)..], Plain)]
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

/// How the names of the layer's cases start.
pub fn operation(layer: LayerShape) -> &'static str {
    match layer {
        LayerShape::Linear(..) => "linear ",
        LayerShape::Norm { .. } => "add_norm",
        LayerShape::Attention { .. } => "attention",
        LayerShape::Classifier(_) => "classify",
    }
}
