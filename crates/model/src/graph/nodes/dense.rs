//! A linear layer and the bias, activation or gate that may follow its product.

use anyhow::Result;
use coord_compute::ops::{self, LinearBackward, LinearShape};
use coord_compute::{Buffer, LayerShape};

use crate::graph::{Backward, Epilogue, Graph, Node, Operand, Pass, Planner, Value};
use crate::{Declaration, Init, Parameter};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    Gelu,
    /// GELU's approximation by tanh, as in Google's BERT and GPT-2.
    GeluTanh,
    Relu,
    Tanh,
    /// `x · sigmoid(x)`, which is also called swish.
    Silu,
}

impl Activation {
    fn of_backend(self) -> ops::Activation {
        match self {
            Self::Gelu => ops::Activation::GeluErf,
            Self::GeluTanh => ops::Activation::GeluTanh,
            Self::Relu => ops::Activation::Relu,
            Self::Tanh => ops::Activation::Tanh,
            Self::Silu => ops::Activation::Silu,
        }
    }
}

/// The options of [`Graph::linear`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Linear {
    /// The name and the outputs of each layer.
    layers: Vec<(String, usize)>,
    bias: bool,
    activation: Option<Activation>,
    gated: bool,
    init: Option<Init>,
}

impl Linear {
    /// With a bias, and no activation.
    pub fn new(name: impl Into<String>, outputs: usize) -> Self {
        let layers = vec![(name.into(), outputs)];
        Self { layers, bias: true, activation: None, gated: false, init: None }
    }

    /// Adds a layer over the same input, whose outputs follow the others in each row. All are
    /// computed as one product, and each is stored under its own name.
    pub fn and(mut self, name: impl Into<String>, outputs: usize) -> Self {
        self.layers.push((name.into(), outputs));
        self
    }

    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), gated: false, ..self }
    }

    /// Multiplies the activation of the first half of the outputs by the second half, so the
    /// result is half as wide. With [`Activation::Silu`] it is SwiGLU.
    pub fn gate(self, activation: Activation) -> Self {
        Self { activation: Some(activation), gated: true, ..self }
    }

    /// In place of that of [`Graph::set_init`].
    pub fn init(self, init: Init) -> Self {
        Self { init: Some(init), ..self }
    }
}

impl Graph {
    /// `activation(input · weightᵀ + bias)`.
    pub fn dense(
        &mut self,
        name: &str,
        input: &Value,
        outputs: usize,
        activation: Option<Activation>,
    ) -> Value {
        self.linear(input, Linear { activation, ..Linear::new(name, outputs) })
    }

    /// [`Graph::dense`], with more options.
    pub fn linear(&mut self, input: &Value, options: Linear) -> Value {
        let Linear { mut layers, bias: biased, gated, .. } = options;
        let input = self.read(input);
        for (name, outputs) in &mut layers {
            self.require(*outputs > 0, || format!("{name} has no outputs"));
            *outputs = (*outputs).max(1);
        }
        let name = &layers[0].0;
        let outputs: usize = layers.iter().map(|(_, outputs)| outputs).sum();
        self.require(!gated || outputs.is_multiple_of(2), || {
            format!("the gate of {name} cannot cut {outputs} outputs in half")
        });
        let tensors = |suffix: &str, columns: &[usize]| {
            let tensor = |(name, rows): &(String, usize)| {
                (format!("{name}.{suffix}"), [&[*rows], columns].concat())
            };
            layers.iter().map(tensor).collect()
        };
        let weight = self.declare(Declaration {
            tensors: tensors("weight", &[input.width()]),
            init: options.init.unwrap_or(self.init),
            transposed: self.stores_transposed,
            is_hidden_matrix: true,
        });
        let bias = biased.then(|| {
            let init = Init::Constant(0.0);
            self.declare(Declaration {
                tensors: tensors("bias", &[]),
                init,
                transposed: false,
                is_hidden_matrix: false,
            })
        });

        let activation = options.activation.map(Activation::of_backend);
        let rows = self.capacity.of(input.rows());
        let shape = LinearShape { rows, inputs: input.width(), outputs };
        let layer = ops::linear::Dense { shape, biased, activation, gated, after: None };
        self.flops.add_product(input.rows(), shape);
        self.limits.width = self.limits.width.max(outputs);
        let activation = activation.map(|kind| (kind, self.arena.matrix(rows, outputs)));
        let output = self.output(name, input.rows(), layer.output_width().max(1));
        let epilogue = Epilogue { bias, activation };
        self.tensors[output.tensor].epilogue = Some(epilogue).filter(|_| !gated);
        self.push(Dense {
            input,
            output,
            layer,
            weight,
            epilogue,
            is_taken_over: false,
            before: None,
        });
        Value(output)
    }
}

struct Dense {
    input: Operand,
    output: Operand,
    /// At the largest micro-batch.
    layer: ops::linear::Dense,
    weight: Parameter,
    epilogue: Epilogue,
    /// Whether the reader of its output goes back through its `epilogue`.
    is_taken_over: bool,
    /// That of the layer before, if this one goes back through it.
    before: Option<Epilogue>,
}

impl Dense {
    fn shape(&self, pass: &Pass<'_>) -> LinearShape {
        LinearShape { rows: pass.row_count(self.input), ..self.layer.shape }
    }

    fn activation(
        &self,
        of: Option<Epilogue>,
        pass: &Pass<'_>,
    ) -> Option<(ops::Activation, Buffer)> {
        of?.activation.map(|(kind, argument)| (kind, pass.saved(argument, self.input)))
    }
}

fn borrowed(activation: &Option<(ops::Activation, Buffer)>) -> Option<(ops::Activation, &Buffer)> {
    activation.as_ref().map(|(kind, argument)| (*kind, argument))
}

impl Node for Dense {
    fn phases(&self) -> [&'static str; 2] {
        ["dense_forward", "dense_backward"]
    }

    fn matrices(&self) -> Vec<Parameter> {
        vec![self.weight]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        pass.backend.linear(ops::Linear {
            shape: self.shape(pass),
            input: &pass.value(self.input),
            weight: &pass.weights.value(self.weight),
            bias: self.epilogue.bias.map(|bias| pass.weights.value(bias)).as_ref(),
            activation: borrowed(&self.activation(Some(self.epilogue), pass)),
            gated: self.layer.gated,
            output: &pass.value(self.output),
        })
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        self.is_taken_over = planner.is_taken_over(self.output);
        self.before = planner.take_activation(self.input);
        let after = self.before.and_then(|it| it.activation).unzip().0;
        planner.layer_shapes.push(LayerShape::Linear(ops::linear::Dense { after, ..self.layer }));
        planner.accumulate(&mut self.input);
        planner.consume(&mut self.output)
    }

    fn backward(&self, pass: &mut Pass<'_>, backward: &mut Backward<'_>) -> Result<()> {
        let own = Some(self.epilogue).filter(|_| !self.is_taken_over);
        let bias_grad = |of: Option<Epilogue>| Some(pass.weights.grad(of?.bias?));
        pass.backend.linear_backward(LinearBackward {
            shape: self.shape(pass),
            input: &pass.value(self.input),
            weight: &pass.weights.value(self.weight),
            activation: borrowed(&self.activation(own, pass)),
            gated: self.layer.gated,
            output_grad: &pass.grad(self.output),
            input_grad: &pass.grad(self.input),
            input_grad_store: self.input.store,
            weight_grad: &pass.weights.grad(self.weight),
            bias_grad: bias_grad(own).as_ref(),
            input_activation: borrowed(&self.activation(self.before, pass)),
            input_bias_grad: bias_grad(self.before).as_ref(),
        })?;
        // Whatever was declared after this layer is used only after it.
        (backward.finished)(self.weight)
    }
}
