//! The operations on an adapter. The modules are those that [`coord_compute::operations`] lists.

use anyhow::Result;
use coord_compute::ops::Op;

use crate::gpu::Gpu;

/// An operation's implementation. Its arguments have been checked.
trait Run {
    fn run(self, gpu: &mut Gpu) -> Result<()>;
}

macro_rules! declare {
    ($($file:ident: $($op:ident $(as $method:ident)?),+;)*) => {
        $(pub mod $file;)*

        pub fn run(op: Op<'_>, gpu: &mut Gpu) -> Result<()> {
            match op {
                $($(Op::$op(op) => op.run(gpu),)+)*
            }
        }
    };
}
coord_compute::operations!(declare);
