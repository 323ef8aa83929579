//! What an operation's conformance cases are written with.

pub(crate) mod formats;
mod trial;

use anyhow::Result;

pub use trial::{Expect, Observed, Placement, Trial};

/// Well above the rounding of `f32`; below that of TF32, and the gap between the two GELUs.
const TOLERANCE: f64 = 3e-5;
/// `exp` turns the absolute error of a logit in the hundreds into a relative one.
const LARGE_LOGIT_TOLERANCE: f64 = 1e-3;

/// For a result that is computed in `f32` and rounded when it is stored.
pub(crate) const ROUNDED_ONCE: Expect = Expect::Rounded(1);

/// Rows and columns for [`Depth::Full`]: none, one, few and wide, many and narrow.
pub(crate) const EDGE_SHAPES: [(usize, usize); 6] =
    [(0, 8), (1, 1), (3, 1100), (33, 64), (2, 264), (270, 26)];
/// Likewise, for the operations that see a buffer as one run of elements.
pub(crate) const EDGE_LENGTHS: [usize; 4] = [0, 1, 1024, 40_003];
/// Rows for [`Depth::Production`]. They are no round numbers, as a batch's count of tokens is none.
pub(crate) const ROWS: usize = 4099;
pub(crate) const TOKENS: usize = 16_381;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every operation and variant once, on tiny shapes: the check before a job's first step. A GPU
    /// takes its fast paths where widths are multiples of 8, so each operation has both kinds.
    Quick,
    /// Also edge cases, larger shapes, unaligned buffers and a second run for the same bits.
    Full,
    /// The shapes of published models, from BERT to Llama 3 8B, for real GPUs: grids that fill a card
    /// several times over, and the products for which cuBLASLt picks the algorithms that a job gets.
    Production,
}

type Body = dyn Fn(&mut Trial<'_>) -> Result<()>;

pub struct Case {
    /// The operation, then its shape and variant.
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

pub(crate) fn case(name: String, body: impl Fn(&mut Trial<'_>) -> Result<()> + 'static) -> Case {
    Case { name, tolerance: TOLERANCE, body: Box::new(body) }
}

impl Case {
    pub(crate) fn with(self, data: Data) -> Self {
        let tolerance = if data == Data::Large { LARGE_LOGIT_TOLERANCE } else { TOLERANCE };
        Self { name: format!("{} data={data:?}", self.name), tolerance, ..self }
    }
}
