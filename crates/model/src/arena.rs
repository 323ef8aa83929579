//! The memory in which a model keeps every [`Matrix`](crate::Matrix) of its blueprint.

use anyhow::Result;
use coord_compute::{Backend, Buffer, Element};
use coord_job::Precision;

/// Elements in each part of an [`Arena`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ArenaLen {
    pub(crate) activations: usize,
    pub(crate) words: usize,
}

impl ArenaLen {
    pub fn bytes(self, precision: Precision) -> u64 {
        (self.activations * Element::from(precision).bytes() + self.words * size_of::<u32>()) as u64
    }
}

pub struct Arena {
    pub(crate) activations: Buffer,
    pub(crate) words: Buffer,
}

impl Arena {
    pub fn allocate(backend: &mut dyn Backend, len: ArenaLen) -> Result<Self> {
        let activations = backend.allocate_as(backend.precision().into(), len.activations)?;
        Ok(Self { activations, words: backend.allocate(len.words)? })
    }
}
