//! A user's [`Layer`], which runs on the host between copies from and to the device.

use anyhow::Result;

use crate::api::Layer;
use crate::graph::host::{download, upload};
use crate::graph::{Backward, Graph, Node, Operand, Pass, Planner, Value};
use crate::{Init, Parameter};

impl Graph {
    /// A layer of one's own, whose parameters are stored as `name.weight`.
    pub fn layer(&mut self, name: &str, input: &Value, layer: impl Layer) -> Value {
        let input = self.read(input);
        let outputs = layer.output_width(input.width());
        self.require(outputs > 0, || format!("{name} has no outputs"));
        let output = self.output(name, input.rows(), outputs.max(1));
        let count = layer.parameter_count(input.width());
        let init = Init::Constant(layer.initial_value());
        let weight = (count > 0).then(|| self.parameter(format!("{name}.weight"), &[count], init));
        self.push(HostLayer { input, output, weight, layer: Box::new(layer) });
        Value(output)
    }
}

struct HostLayer {
    input: Operand,
    output: Operand,
    weight: Option<Parameter>,
    layer: Box<dyn Layer>,
}

impl HostLayer {
    /// The values of the parameters and of the input.
    fn arguments(&self, pass: &mut Pass<'_>) -> Result<(Vec<f32>, Vec<f32>)> {
        let input = &pass.value(self.input);
        let parameters = self.weight.map(|it| download(pass.backend, &pass.weights.master(it)));
        Ok((parameters.transpose()?.unwrap_or_default(), download(pass.backend, input)?))
    }
}

impl Node for HostLayer {
    fn phases(&self) -> [&'static str; 2] {
        ["own_layers"; 2]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        let (parameters, input) = self.arguments(pass)?;
        let target = &pass.value(self.output);
        let mut output = vec![0.0; target.len()];
        let rows = input.chunks(self.input.width()).zip(output.chunks_mut(self.output.width()));
        rows.for_each(|(input, output)| self.layer.forward(&parameters, input, output));
        upload(pass.backend, &output, target)
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.overwrite(&mut self.input);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        let (parameters, input) = self.arguments(pass)?;
        let [source, target] = &[self.output, self.input].map(|operand| pass.grad(operand));
        let output_grad = download(pass.backend, source)?;
        let stored = self.weight.map(|weight| pass.weights.grad(weight));
        let mut sums = stored.as_ref().map_or(Ok(vec![]), |sums| download(pass.backend, sums))?;
        let mut input_grad = vec![0.0; input.len()];
        let rows = input.chunks(self.input.width()).zip(input_grad.chunks_mut(self.input.width()));
        for ((input, input_grad), output_grad) in rows.zip(output_grad.chunks(self.output.width()))
        {
            self.layer.backward(&parameters, input, output_grad, input_grad, &mut sums);
        }
        stored.map_or(Ok(()), |stored| upload(pass.backend, &sums, &stored))?;
        upload(pass.backend, &input_grad, target)
    }
}
