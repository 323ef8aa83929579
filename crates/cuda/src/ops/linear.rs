//! Linear layers.

use coord_compute::Buffer;
use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};
use coord_job::Precision;
use coord_nvidia::{Epilogue, Matrix, Product, Span};

use super::*;
use crate::launch::{WIDE, in_packs, warp_columns, warp_per_row};
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

/// `enum Activation` of linear.cu.
fn activation_code(activation: Activation) -> usize {
    match activation {
        Activation::GeluErf => 0,
        Activation::GeluTanh => 1,
        Activation::Relu => 2,
        Activation::Tanh => 3,
        Activation::Silu => 4,
    }
}

/// A layer's input and weight, or their gradients.
#[derive(Clone, Copy)]
pub struct Layer {
    pub input: Matrix,
    pub weight: Matrix,
}

impl Layer {
    pub fn values(
        gpu: &CudaBackend,
        shape: LinearShape,
        [input, weight]: [&Buffer; 2],
    ) -> Result<Self> {
        Self::new(shape, gpu.tensor(input)?, gpu.tensor(weight)?)
    }

    pub fn grads(
        gpu: &CudaBackend,
        shape: LinearShape,
        [input, weight]: [&Buffer; 2],
    ) -> Result<Self> {
        Self::new(shape, gpu.tensor(input)?, gpu.words(weight)?)
    }

    fn new(shape: LinearShape, input: Span, weight: Span) -> Result<Self> {
        Ok(Self {
            input: Matrix::new(input, shape.rows, shape.inputs)?,
            weight: Matrix::new(weight, shape.outputs, shape.inputs)?,
        })
    }

    fn product(self, output: Matrix) -> Product {
        Product { left: self.input, right: self.weight.transpose(), output, add: false }
    }

    pub fn apply(self, gpu: &CudaBackend, output: Matrix) -> Result<()> {
        gpu.timed("matmul_forward", || gpu.blas.multiply(&self.product(output)))
    }

    /// Says whether it was done. cuBLASLt's epilogues are only asked for what tensor cores take.
    fn apply_with(self, gpu: &CudaBackend, output: Matrix, epilogue: Epilogue) -> Result<bool> {
        let [input, weight, stored] = [self.input, self.weight, output].map(Matrix::span);
        let spans = [input, weight, stored, epilogue.bias].map(Some);
        let aligned = self.input.stride().is_multiple_of(WIDE)
            && in_packs(output.stride(), &spans)
            && in_packs(output.stride(), &[epilogue.gelu_argument]);
        if !(gpu.paths.epilogues && aligned) {
            return Ok(false);
        }
        let multiply = || gpu.blas.multiply_with(&self.product(output), epilogue);
        let done = gpu.timed("matmul_forward", multiply)?;
        gpu.lacks_an_epilogue.update(|lacked| lacked || !done);
        Ok(done)
    }

    pub fn propagate(
        self,
        gpu: &CudaBackend,
        output_grad: Matrix,
        grads: Self,
        input_store: Store,
    ) -> Result<()> {
        let add = input_store == Store::Add;
        let product = Product { left: output_grad, right: self.weight, output: grads.input, add };
        gpu.timed("matmul_input_grad", || gpu.blas.multiply(&product))?;
        let left = output_grad.transpose();
        let product = Product { left, right: self.input, output: grads.weight, add: true };
        gpu.timed("matmul_weight_grad", || gpu.blas.multiply(&product))
    }
}

impl Kernel for Linear<'_> {
    const SOURCE: &'static str = source!("linear.cu");

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let LinearShape { rows, outputs, .. } = self.shape;
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let width = if self.gated { outputs / 2 } else { outputs };
        let output = gpu.matrix(self.output, [rows, width])?;
        let (activation, argument) = self.activation.unzip();
        let product = argument.map_or(Ok(output), |it| gpu.matrix(it, [rows, outputs]))?;
        let bias = gpu.optional_tensor(self.bias)?;
        // cuBLASLt's GELU is the tanh form, to an accuracy that it does not state.
        let has_its_gelu = activation == Some(Activation::GeluTanh) && !self.gated;
        if let Some(bias) = bias.filter(|_| has_its_gelu && gpu.precision != Precision::F32) {
            let epilogue = Epilogue { bias, gelu_argument: Some(product.span()) };
            if layer.apply_with(gpu, output, epilogue)? {
                return Ok(());
            }
        }
        let biased = match bias {
            Some(bias) => layer.apply_with(gpu, product, Epilogue { bias, gelu_argument: None })?,
            None => false,
        };
        if !biased {
            layer.apply(gpu, product)?;
        }
        let bias = bias.filter(|_| !biased);
        if bias.is_none() && activation.is_none() {
            return Ok(());
        }
        let kernel = if self.gated { c"bias_gate" } else { c"bias_activation" };
        let activated = activation.map(|_| output.span());
        launch!(gpu, kernel, warp_per_row(rows);
            product.span(), bias, activated, rows, width, activation.map_or(0, activation_code),
            gpu.wide(width, &[Some(product.span()), bias, activated]))
    }
}

impl Kernel for LinearBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        Words::of_sums(FirstStage::most_words(sizing.multiprocessors, sizing.limits.width))
    }

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        if self.shape.rows == 0 {
            return Ok(());
        }
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let grads = Layer::grads(gpu, self.shape, [self.input_grad, self.weight_grad])?;
        layer.propagate(gpu, product_grad(gpu, &self)?, grads, self.input_grad_store)
    }
}

/// Carries the output's gradient back through the activation, and adds to the bias's.
fn product_grad(gpu: &CudaBackend, op: &LinearBackward<'_>) -> Result<Matrix> {
    let LinearShape { rows, outputs, .. } = op.shape;
    let width = if op.gated { outputs / 2 } else { outputs };
    let grad = gpu.matrix(op.output_grad, [rows, width])?;
    let bias_grad = gpu.optional_words(op.bias_grad)?;
    let Some((activation, argument)) = op.activation else {
        bias_grad.map_or(Ok(()), |sums| add_column_sums(gpu, grad, None, sums))?;
        return Ok(grad);
    };
    let argument = gpu.matrix(argument, [rows, outputs])?;
    let wide = gpu.wide(width, &[Some(grad.span()), Some(argument.span())]);
    // Without a bias nothing is summed, and only the grid is of use.
    let summed = if bias_grad.is_some() { outputs } else { width };
    let FirstStage { grid: [_, parts, _], partial } = FirstStage::new(gpu, [rows, summed], wide)?;
    let kernel = if op.gated { c"gate_backward" } else { c"activation_backward" };
    launch!(gpu, kernel, [width.div_ceil(warp_columns(wide)), parts, 1];
        grad.span(), argument.span(), bias_grad.map(|_| partial.span()), rows, width,
        activation_code(activation), wide)?;
    bias_grad.map_or(Ok(()), |sums| add_partial_sums(gpu, partial, sums))?;
    Ok(if op.gated { argument } else { grad })
}
