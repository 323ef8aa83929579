//! The operations on the CPU. The modules are those that [`coord_compute::operations`] lists.

use anyhow::Result;
use coord_compute::ops::{self, Op};
use coord_compute::{Buffer, Limits};

use crate::Threads;
use crate::scratch::Scratch;
use crate::simd::Simd;

/// An operation's implementation. Its arguments have been checked.
trait Kernel {
    /// The elements of `scratch` that it needs.
    fn scratch_len(_: &Limits) -> usize {
        0
    }

    fn run(self, simd: impl Simd, threads: &mut Threads, scratch: &mut Scratch) -> Result<()>;
}

macro_rules! declare {
    ($($file:ident: $($op:ident $(as $method:ident)?),+;)*) => {
        $(pub mod $file;)*

        pub fn scratch_len(limits: &Limits) -> usize {
            [$($(ops::$op::scratch_len(limits),)+)*].into_iter().fold(0, usize::max)
        }

        pub fn run(
            op: Op<'_>,
            simd: impl Simd,
            threads: &mut Threads,
            scratch: &mut Scratch,
        ) -> Result<()> {
            match op {
                $($(Op::$op(op) => op.run(simd, threads, scratch),)+)*
            }
        }
    };
}
coord_compute::operations!(declare);
