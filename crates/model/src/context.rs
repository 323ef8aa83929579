//! The device and the memory that layers compute with.

use coord_compute::{Backend, Buffer, Dropout};
use coord_job::random::derive;

use crate::{DropoutSite, Matrix, Weights};

pub struct Context<'a> {
    pub backend: &'a mut dyn Backend,
    pub weights: &'a Weights,
    /// Holds every [`Matrix`] of the model's blueprint.
    pub arena: &'a Buffer,
}

impl Context<'_> {
    /// The first `count` rows of `matrix`.
    ///
    /// # Panics
    /// If the blueprint gave it fewer.
    pub fn rows(&self, matrix: Matrix, count: usize) -> Buffer {
        assert!(count <= matrix.rows, "{count} rows do not fit a matrix of {}", matrix.rows);
        self.arena.slice(matrix.offset..matrix.offset + count * matrix.width)
    }
}

/// The tokens that a layer computes.
#[derive(Clone)]
pub struct Rows {
    /// `u32 [rows, 2]`: each row's slot in the global batch and position in its record.
    pub origins: Buffer,
    /// `None` turns dropout off.
    pub dropout_key: Option<u64>,
}

impl Rows {
    pub fn count(&self) -> usize {
        self.origins.len() / 2
    }

    pub fn dropout(&self, site: DropoutSite) -> Option<Dropout<'_>> {
        let key = derive(self.dropout_key?, site.place);
        (site.rate > 0.0).then_some(Dropout { rate: site.rate, key, origins: &self.origins })
    }
}
