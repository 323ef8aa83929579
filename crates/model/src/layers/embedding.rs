//! A table of learned rows.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{GatherRows, ScatterAddRows, Store};

use crate::{Blueprint, Context, Init, Parameter};

#[derive(Clone, Copy)]
pub struct Embedding {
    entries: usize,
    /// The row that index 0 picks.
    first: usize,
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
        Self { entries, first: 0, width, table }
    }

    /// The same table, whose index 0 picks row `rows`.
    pub fn skipping(self, rows: usize) -> Self {
        Self { first: rows.min(self.entries), ..self }
    }

    /// The rows that an index can pick, and their width.
    pub fn shape(&self) -> [usize; 2] {
        [self.entries - self.first, self.width]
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
        let table = &self.reachable(context.weights.value(self.table));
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
            table: &self.reachable(context.weights.grad(self.table)),
        })
    }

    fn reachable(&self, table: Buffer) -> Buffer {
        table.slice(self.first * self.width..table.len())
    }
}
