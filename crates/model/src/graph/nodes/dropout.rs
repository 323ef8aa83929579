//! Dropout that is not fused into another operation. It works in place.

use anyhow::Result;
use coord_compute::Buffer;

use crate::graph::{Backward, DropoutSite, Graph, Node, Operand, Pass, Planner, Value};

impl Graph {
    /// Drops this share of the elements in training.
    pub fn dropout(&mut self, input: Value, rate: f32) -> Value {
        let site = self.dropout_site(rate);
        let value = self.overwritable(input);
        self.tensors[value.tensor].epilogue = None;
        self.push(Dropout { value, site });
        Value(value)
    }
}

struct Dropout {
    value: Operand,
    site: DropoutSite,
}

impl Dropout {
    fn apply(&self, values: &Buffer, pass: &mut Pass<'_>) -> Result<()> {
        let dropout = pass.inputs.dropout(self.site, self.value.rows());
        dropout.map_or(Ok(()), |dropout| pass.backend.dropout(values, self.value.width(), dropout))
    }
}

impl Node for Dropout {
    fn phases(&self) -> [&'static str; 2] {
        ["dropout_and_rows"; 2]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        self.apply(&pass.value(self.value), pass)
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        let input = self.value;
        planner.pass_on(&mut self.value, input)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        self.apply(&pass.grad(self.value), pass)
    }
}
