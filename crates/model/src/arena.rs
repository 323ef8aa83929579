//! The memory in which a model keeps every [`Matrix`](crate::Matrix) of its blueprint.

use anyhow::Result;
use coord_compute::{Backend, Buffer, Element};
use coord_job::Precision;

use crate::blueprint::Region;

/// Elements in each part of an [`Arena`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ArenaLen {
    pub(crate) activations: usize,
    pub(crate) shared: usize,
    pub(crate) words: usize,
}

impl ArenaLen {
    pub fn bytes(self, precision: Precision) -> u64 {
        ((self.activations + self.shared) * Element::from(precision).bytes()
            + self.words * size_of::<u32>()) as u64
    }
}

pub struct Arena {
    activations: Buffer,
    shared: Buffer,
    words: Buffer,
}

impl Arena {
    pub fn allocate(backend: &mut dyn Backend, len: ArenaLen) -> Result<Self> {
        let end = len.activations + len.shared;
        let reals = backend.allocate_as(backend.compute_type(), end)?;
        let (activations, shared) =
            (reals.prefix(len.activations), reals.slice(len.activations..end));
        Ok(Self { activations, shared, words: backend.allocate(len.words)? })
    }

    pub(crate) fn region(&self, region: Region) -> &Buffer {
        match region {
            Region::Activations => &self.activations,
            Region::Shared => &self.shared,
            Region::Words => &self.words,
        }
    }
}
