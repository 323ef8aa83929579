//! A model's parameters and their gradients, on a device.

use std::sync::Arc;

use anyhow::Result;
use coord_compute::{Backend, Buffer};

use crate::{Layout, Parameter, Task};

pub struct Weights {
    layout: Arc<Layout>,
    values: Buffer,
    sums: Buffer,
}

impl Weights {
    /// All zero.
    pub fn allocate(backend: &mut dyn Backend, task: &dyn Task) -> Result<Self> {
        let layout = Arc::new(task.layout().clone());
        let values = backend.allocate(layout.buffer_len())?;
        let sums = backend.allocate(layout.buffer_len() + task.loss().total_len())?;
        Ok(Self { layout, values, sums })
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    pub fn values(&self) -> &Buffer {
        &self.values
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

    pub fn value(&self, parameter: Parameter) -> Buffer {
        self.values.slice(self.layout.range(parameter))
    }

    pub fn grad(&self, parameter: Parameter) -> Buffer {
        self.sums.slice(self.layout.range(parameter))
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
