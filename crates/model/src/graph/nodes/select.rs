//! A copy of some of a tensor's rows, or of all.

use anyhow::Result;
use coord_compute::ops::{ScatterAddRows, Store};

use crate::graph::{Backward, Graph, Node, Operand, Pass, Place, Planner, RowSet, Tensor, Value};

impl Graph {
    /// Keeps only the rows of the tokens at which the task predicts. After a model's last attention,
    /// that spares the other layers the rest.
    pub fn predicted_rows(&mut self, input: &Value) -> Value {
        self.select(input, RowSet::Predictions)
    }

    /// Copies `rows` out of the rows of all tokens; or copies all of `input`, given its own rows.
    pub(crate) fn select(&mut self, input: &Value, rows: RowSet) -> Value {
        let input = self.read(input);
        self.needs_identity |= rows == input.rows();
        let output = self.output(&self.tensors[input.tensor].name.clone(), rows, input.width());
        self.push(Select { input, output });
        Value(output)
    }

    /// The two parts of [`RowSet::Selected`]. Each must be read by one dense layer and no other.
    pub(crate) fn split(&mut self, Value(whole): Value) -> [Value; 2] {
        [RowSet::Predictions, RowSet::Firsts].map(|rows| {
            let place = Place { rows, is_part: true, ..whole.place };
            let like = Tensor { epilogue: None, ..self.tensors[whole.tensor].clone() };
            Value(self.add_tensor(Tensor { place, whole: Some(whole.tensor), ..like }))
        })
    }

    /// An input that a node may overwrite. It is a copy if another node needs the value, or if the
    /// value would be overwritten twice or not at all when a stretch is computed again.
    pub(super) fn overwritable(&mut self, value: Value) -> Operand {
        let Tensor { is_kept, stretch, .. } = self.tensors[value.0.tensor];
        if is_kept || stretch != self.open_stretch {
            return self.select(&value, value.0.rows()).0;
        }
        value.0
    }
}

struct Select {
    input: Operand,
    output: Operand,
}

impl Node for Select {
    fn phases(&self) -> [&'static str; 2] {
        ["dropout_and_rows"; 2]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        pass.gather(self.input.place, self.output.place, Store::Overwrite)
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.accumulate(&mut self.input);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        let input_grad = &pass.grad(self.input);
        if self.input.store == Store::Overwrite {
            pass.backend.zero(input_grad)?;
        }
        pass.backend.scatter_add_rows(ScatterAddRows {
            width: self.input.width(),
            input: &pass.grad(self.output),
            indices: &pass.inputs.among(self.output.rows(), self.input.rows()),
            padding: None,
            table: input_grad,
        })
    }
}
