//! A table of learned rows.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{GatherRows, ScatterAddRows, Store};

use crate::{Blueprint, Context, Init, Parameter};

pub struct Embedding {
    width: usize,
    table: Parameter,
}

impl Embedding {
    pub fn new(
        blueprint: &mut Blueprint,
        name: &str,
        entries: usize,
        width: usize,
        init: Init,
    ) -> Self {
        let table = blueprint.parameter(vec![format!("{name}.weight")], &[entries, width], init);
        Self { width, table }
    }

    pub fn table(&self) -> Parameter {
        self.table
    }

    /// The caller has checked `indices` against the table's size: a device does not.
    pub fn forward(
        &self,
        context: &mut Context<'_>,
        indices: &Buffer,
        output: &Buffer,
        store: Store,
    ) -> Result<()> {
        let table = &context.weights.value(self.table);
        context.backend.gather_rows(GatherRows { width: self.width, table, indices, output, store })
    }

    pub fn backward(
        &self,
        context: &mut Context<'_>,
        indices: &Buffer,
        output_grad: &Buffer,
    ) -> Result<()> {
        context.backend.scatter_add_rows(ScatterAddRows {
            width: self.width,
            input: output_grad,
            indices,
            table: &context.weights.grad(self.table),
        })
    }
}
