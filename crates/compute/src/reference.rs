//! The standard that the other backends are held to. It runs each operation's plain scalar code,
//! which computes in `f64` and is far too slow to train with.

use anyhow::Result;

use crate::{Backend, Checked, Limits};

/// Unlike the other backends, it allocates as it goes.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Reference {}

impl Backend for Reference {
    fn description(&self) -> String {
        "scalar reference".into()
    }

    fn scratch_bytes(&self, _: &Limits) -> u64 {
        0
    }

    fn reserve(&mut self, _: &Limits) -> Result<()> {
        Ok(())
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        op.op().reference()
    }
}
