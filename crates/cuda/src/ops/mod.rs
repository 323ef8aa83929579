//! The operations on a GPU. The modules are those that [`coord_compute::operations`] lists, and
//! each launches the kernels of its namesake in `kernels/`.

use anyhow::Result;
use coord_compute::ops::{self, Op};

use crate::gpu::Gpu;
use crate::launch::{moving, packs, updated};
use crate::paths::Path;
use crate::scratch::{Sizing, Words, take};

/// An operation's implementation. Its arguments have been checked.
trait Kernel {
    /// Its files in `kernels/`, unless an earlier operation names them.
    const SOURCE: &'static str = "";

    /// The scratch memory that it needs.
    fn scratch(_: &Sizing) -> Words {
        Words::default()
    }

    fn run(self, gpu: &Gpu) -> Result<()>;
}

macro_rules! declare {
    ($($file:ident: $($op:ident $(as $method:ident)?),+;)*) => {
        $(pub mod $file;)*

        pub const SOURCES: &[&str] = &[$($(ops::$op::SOURCE,)+)*];

        pub fn scratch(sizing: &Sizing) -> Words {
            [$($(ops::$op::scratch(sizing),)+)*].into_iter().fold(Words::default(), Words::max)
        }

        pub(crate) fn run(op: Op<'_>, gpu: &Gpu) -> Result<()> {
            match op {
                $($(Op::$op(op) => op.run(gpu),)+)*
            }
        }
    };
}
coord_compute::operations!(declare);
