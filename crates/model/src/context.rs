//! The device and the memory that layers compute with.

use anyhow::Result;
use coord_compute::{Backend, Buffer, Dropout};
use coord_job::random::derive;

use crate::{Arena, DropoutSite, Matrix, Stopwatch, Weights, Work};

pub struct Context<'a> {
    pub backend: &'a mut dyn Backend,
    pub weights: &'a Weights,
    pub arena: &'a Arena,
    /// What a loss multiplies its gradients by, to keep them within the range of `fp16`.
    pub loss_scale: f32,
    pub stopwatch: Option<&'a mut Stopwatch>,
}

impl<'a> Context<'a> {
    pub fn new(backend: &'a mut dyn Backend, weights: &'a Weights, arena: &'a Arena) -> Self {
        Self { backend, weights, arena, loss_scale: 1.0, stopwatch: None }
    }

    /// The first `count` rows of `matrix`.
    ///
    /// # Panics
    /// If the blueprint gave it fewer.
    pub fn rows(&self, matrix: Matrix, count: usize) -> Buffer {
        assert!(count <= matrix.rows, "{count} rows do not fit a matrix of {}", matrix.rows);
        self.arena.region(matrix.region).slice(matrix.offset..matrix.offset + count * matrix.width)
    }

    /// In a profile, waits for the device and charges the time since the last lap to `work`.
    pub fn lap(&mut self, work: Work) -> Result<()> {
        let Some(stopwatch) = &mut self.stopwatch else { return Ok(()) };
        self.backend.wait().map(|()| stopwatch.lap(work))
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
