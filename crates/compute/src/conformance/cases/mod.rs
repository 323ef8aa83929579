//! For each operation, how a case of a given shape and variant is set up and called.

mod attention;
mod classify;
mod linear;
mod norm;
mod optimizer;
mod rows;

use anyhow::Result;

use super::trial::{Expect, Trial};
use crate::ops::{LinearShape, Store};
use crate::{Buffer, Dropout};
pub use attention::Heads;
pub use classify::Classifier;
pub use linear::*;
pub use norm::Norm;
pub use optimizer::*;
pub use rows::*;

/// Well above the rounding of `f32`; below that of TF32, and the gap between the two GELUs.
const TOLERANCE: f64 = 3e-5;
/// `exp` turns the absolute error of a logit in the hundreds into a relative one.
const LARGE_LOGIT_TOLERANCE: f64 = 1e-3;

/// For a result that is computed in `f32` and rounded when it is stored.
const ROUNDED_ONCE: Expect = Expect::Rounded(1);

type Body = dyn Fn(&mut Trial<'_>) -> Result<()>;

pub struct Case {
    pub name: String,
    pub tolerance: f64,
    pub body: Box<Body>,
}

/// What is unusual about a case's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Plain,
    /// Far from zero, where a careless exponential overflows or a careless variance cancels.
    Large,
    /// Logits that are equal, or rows without variance.
    Ties,
}

fn case(name: String, body: impl Fn(&mut Trial<'_>) -> Result<()> + 'static) -> Case {
    Case { name, tolerance: TOLERANCE, body: Box::new(body) }
}

impl Case {
    fn with(self, data: Data) -> Self {
        let tolerance = if data == Data::Large { LARGE_LOGIT_TOLERANCE } else { TOLERANCE };
        Self { name: format!("{} data={data:?}", self.name), tolerance, ..self }
    }
}

fn describe(shape: LinearShape) -> String {
    format!("rows={} inputs={} outputs={}", shape.rows, shape.inputs, shape.outputs)
}

fn origins(trial: &mut Trial<'_>, rows: usize) -> Result<Buffer> {
    let origins = trial.indices(2 * rows, 70_000);
    trial.buffer("origins", Expect::Exact, &origins)
}

fn dropout_at(origins: &Buffer) -> Dropout<'_> {
    Dropout { rate: 0.3, key: 0xfedc_ba98_7654_3210, origins }
}

/// A real buffer that an operation overwrites or adds to.
fn stored(
    trial: &mut Trial<'_>,
    name: &'static str,
    expect: Expect,
    len: usize,
    store: Store,
) -> Result<Buffer> {
    match store {
        Store::Overwrite => trial.real_output(name, expect, len),
        Store::Add => trial.real_random(name, expect, len, 1.0),
    }
}
