//! The operations. Each file holds one, with its backward pass: the arguments, their checks, the
//! scalar reference and the conformance cases.
//!
//! Matrices are row-major, and every buffer has exactly the length of its stated shape. An output
//! overlaps nothing else. Gradients of parameters are added to, so that micro-batches accumulate;
//! other outputs are overwritten unless they say otherwise.
//!
//! A buffer holds the backend's [compute type](crate::Backend::compute_type) unless its operation
//! says otherwise. That is the type of activations, their gradients, and the working copy of
//! weight matrices and linear biases. Gradients of parameters, statistics and totals are `f32`,
//! and so are all sums within an operation.

mod activation;
pub mod adam;
pub mod attention;
mod check;
pub mod classify;
pub mod dropout;
pub mod gather;
pub mod lamb;
pub mod linear;
pub mod memory;
pub mod muon;
pub mod norm;
mod position_bias;
mod qk_norm;
pub mod rotary;
mod scalar;
pub mod scatter;
pub mod sum_of_squares;

use anyhow::{Result, ensure};
use coord_job::Precision;

pub use crate::buffer::Store;
use crate::case::{Case, Data, Depth, Expect, Trial, case};
use crate::{Buffer, Dropout, Element};
pub use activation::Activation;
pub use attention::Sequences;
use check::Check;
pub use classify::ClassifyGrads;
pub use linear::LinearShape;
pub use norm::NormKind;
pub use position_bias::PositionBias;
pub use qk_norm::QkNorm;
pub use sum_of_squares::Summary;

/// Hands the one list of operations to the macro `$consumer`. A line names a file, which this
/// crate and every backend have in `src/ops/`, and the operations in it. `as` gives an operation a
/// method of [`Backend`](crate::Backend).
#[macro_export]
macro_rules! operations {
    ($consumer:ident) => {
        $consumer! {
            memory: Zero, Narrow, CopyValues as copy_values;
            gather: GatherRows as gather_rows;
            scatter: ScatterAddRows as scatter_add_rows;
            dropout: ApplyDropout;
            linear: Linear as linear, LinearBackward as linear_backward;
            norm: AddNorm as add_norm, AddNormBackward as add_norm_backward;
            rotary: RotaryTable as rotary_table;
            attention: Attention as attention, AttentionBackward as attention_backward;
            classify: Classify as classify;
            sum_of_squares: SumOfSquares;
            adam: AdamUpdate as adam_update;
            lamb: LambUpdate as lamb_update;
            muon: MuonUpdate as muon_update;
        }
    };
}

trait Operation {
    /// Refuses arguments that do not fit together. It runs before any backend sees them.
    fn check(&self, compute_type: Element) -> Result<()>;

    /// What the operation means, in plain scalar code on host memory.
    fn reference(self) -> Result<()>;
}

macro_rules! declare {
    ($($file:ident: $($op:ident $(as $method:ident)?),+;)*) => {
        $(pub use $file::{$($op),+};)*

        /// Any operation, with its arguments.
        #[derive(Clone, Copy)]
        pub enum Op<'a> {
            $($($op($op<'a>),)+)*
        }

        impl Op<'_> {
            pub(crate) fn check(&self, compute_type: Element) -> Result<()> {
                match self {
                    $($(Self::$op(op) => op.check(compute_type),)+)*
                }
            }

            pub(crate) fn reference(self) -> Result<()> {
                match self {
                    $($(Self::$op(op) => op.reference(),)+)*
                }
            }
        }

        /// The cases that `depth` adds to the suite.
        pub(crate) fn cases(depth: Depth, precision: Precision) -> Vec<Case> {
            [$($file::cases(depth, precision)),*].into_iter().flatten().collect()
        }
    };
}
operations!(declare);
