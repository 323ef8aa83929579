//! Tables of learned rows, and the sum of their rows for each token.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{GatherRows, ScatterAddRows, Store};

use crate::graph::inputs::Inputs;
use crate::graph::{Backward, Graph, Node, Operand, Pass, Planner, RowSet, Stage, Value};
use crate::{Init, Parameter};

/// A matrix of learned rows.
#[derive(Clone, Copy)]
pub struct Table {
    pub(super) parameter: Parameter,
    /// The rows that an index can pick, which are the last ones.
    pub(super) rows: usize,
    pub(super) width: usize,
    padding: Option<u32>,
}

impl Table {
    /// The same table, whose index 0 picks row `rows`. Any row for padding lies before that.
    pub(crate) fn skipping(self, rows: usize) -> Self {
        Self { rows: self.rows.saturating_sub(rows), padding: None, ..self }
    }

    fn reachable(&self, all: Buffer) -> Buffer {
        all.slice(all.len() - self.rows * self.width..all.len())
    }
}

/// What picks a token's row of a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Index {
    Token,
    Position,
    /// 1 in the second sentence of a pair, and otherwise 0.
    Segment,
}

impl Index {
    fn of<'a>(self, inputs: &'a Inputs<'_>) -> &'a Buffer {
        match self {
            Self::Token => &inputs.ids,
            Self::Position => &inputs.positions,
            Self::Segment => &inputs.segments,
        }
    }
}

impl Graph {
    /// Stored as `name.weight`.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Table {
        self.require(rows > 0 && width > 0, || format!("the table {name} is empty"));
        let shape @ [rows, width] = [rows.max(1), width.max(1)];
        let parameter = self.parameter(format!("{name}.weight"), &shape, self.init);
        Table { parameter, rows, width, padding: None }
    }

    /// Like PyTorch's `Embedding` with a `padding_idx`: that row gets no gradient from
    /// [`Graph::embed`], and under [`Init::Normal`] it starts as zeros.
    pub fn padded_table(
        &mut self,
        name: &str,
        rows: usize,
        width: usize,
        padding: Option<u32>,
    ) -> Table {
        let table = self.table(name, rows, width);
        if let (Some(row), Init::Normal(deviation)) = (padding, self.init) {
            let init = Init::NormalButRow { deviation, row: row as usize, width: table.width };
            self.parameters[table.parameter.0].init = init;
        }
        Table { padding, ..table }
    }

    /// The sum of one row of each table, for each token.
    pub fn embed(&mut self, terms: &[(Table, Index)]) -> Value {
        let width = terms.first().map_or(1, |(table, _)| table.width);
        let agree = !terms.is_empty() && terms.iter().all(|(table, _)| table.width == width);
        self.require(agree, || "embed needs tables of one width".into());
        for (table, index) in terms {
            let bound = match index {
                Index::Token => &mut self.bounds.ids,
                Index::Position => &mut self.bounds.positions,
                Index::Segment => &mut self.bounds.segments,
            };
            *bound = table.rows.min(*bound);
        }
        let output = self.output("embed", RowSet::Tokens, width);
        self.push(Embed { terms: terms.to_vec(), output });
        Value(output)
    }
}

struct Embed {
    terms: Vec<(Table, Index)>,
    output: Operand,
}

impl Node for Embed {
    fn phases(&self) -> [&'static str; 2] {
        ["embedding"; 2]
    }

    fn matrices(&self) -> Vec<Parameter> {
        self.terms.iter().map(|(table, _)| table.parameter).collect()
    }

    fn reads_matrices(&self, stage: Stage) -> bool {
        stage != Stage::Backward
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        self.terms.iter().enumerate().try_for_each(|(term, (table, index))| {
            pass.backend.gather_rows(GatherRows {
                width: table.width,
                table: &table.reachable(pass.weights.value(table.parameter)),
                indices: index.of(pass.inputs),
                output: &pass.value(self.output),
                store: if term == 0 { Store::Overwrite } else { Store::Add },
            })
        })
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        self.terms.iter().rev().try_for_each(|(table, index)| {
            pass.backend.scatter_add_rows(ScatterAddRows {
                width: table.width,
                input: &pass.grad(self.output),
                indices: index.of(pass.inputs),
                padding: table.padding,
                table: &table.reachable(pass.weights.grad(table.parameter)),
            })
        })
    }
}
