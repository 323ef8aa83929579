//! A model's parameters and their gradients, on a device.

use std::sync::Arc;

use anyhow::Result;
use coord_compute::{Backend, Buffer, Element};

use crate::scores::TOTALS;
use crate::{Layout, Parameter};

/// Where a pass finds the parameters. Matrices need to be there only during the
/// [visits](crate::Visit) that use them.
pub trait Parameters {
    /// In the compute type, as tables, weight matrices and linear biases are used.
    fn value(&self, parameter: Parameter) -> Buffer;

    /// In `f32`, as the gains and biases of a LayerNorm are used.
    fn master(&self, parameter: Parameter) -> Buffer;

    /// In `f32`.
    fn grad(&self, parameter: Parameter) -> Buffer;

    fn totals(&self) -> Buffer;

    /// Comes before each visit. Returns whether it has waited for other ranks.
    fn enter(&mut self, _backend: &mut dyn Backend) -> Result<bool> {
        Ok(false)
    }

    /// Comes after each visit.
    fn leave(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Parameters for &Weights {
    fn value(&self, parameter: Parameter) -> Buffer {
        self.working().unwrap_or(&self.values).slice(self.layout.range(parameter))
    }

    fn master(&self, parameter: Parameter) -> Buffer {
        self.values.slice(self.layout.range(parameter))
    }

    fn grad(&self, parameter: Parameter) -> Buffer {
        self.sums.slice(self.layout.range(parameter))
    }

    fn totals(&self) -> Buffer {
        Weights::totals(self)
    }
}

pub struct Weights {
    layout: Arc<Layout>,
    values: Buffer,
    working: Option<Buffer>,
    sums: Buffer,
}

impl Weights {
    /// All zero.
    pub fn allocate(backend: &mut dyn Backend, layout: &Arc<Layout>) -> Result<Self> {
        let len = layout.buffer_len();
        let mut whole: Vec<_> = layout.parameters().map(|it| layout.range(it)).collect();
        let values = backend.allocate_matrices(Element::Word, len, &whole)?;
        let working = match backend.compute_type() {
            Element::Word => None,
            narrow => Some(backend.allocate_matrices(narrow, len, &whole)?),
        };
        whole.push(len..len + TOTALS);
        let sums = backend.allocate_matrices(Element::Word, len + TOTALS, &whole)?;
        Ok(Self { layout: layout.clone(), values, working, sums })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The master weights, in `f32`. Whoever writes them calls [`Weights::refresh_working`].
    pub fn values(&self) -> &Buffer {
        &self.values
    }

    /// Their rounded copy, if the backend computes in 16 bits.
    pub fn working(&self) -> Option<&Buffer> {
        self.working.as_ref()
    }

    pub fn refresh_working(&self, backend: &mut dyn Backend) -> Result<()> {
        self.working().map_or(Ok(()), |working| backend.narrow(&self.values, working))
    }

    /// Everything that is summed over a batch: the gradients, then the loss's totals.
    pub fn sums(&self) -> &Buffer {
        &self.sums
    }

    pub fn grads(&self) -> Buffer {
        self.sums.prefix(self.values.len())
    }

    pub fn totals(&self) -> Buffer {
        self.sums.slice(self.values.len()..self.sums.len())
    }

    /// Returns the loss's totals and sets them back to zero.
    pub fn take_totals(&self, backend: &mut dyn Backend) -> Result<Vec<f64>> {
        let totals = self.totals();
        let mut values = vec![0.0_f32; totals.len()];
        backend.download(&totals, bytemuck::cast_slice_mut(&mut values))?;
        backend.zero(&totals)?;
        Ok(values.into_iter().map(f64::from).collect())
    }
}
