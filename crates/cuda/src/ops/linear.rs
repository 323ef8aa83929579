//! Linear layers.

use coord_compute::Buffer;
use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};
use coord_job::Precision;
use coord_nvidia::{Epilogue, Matrix, Product, Span};

use super::*;
use crate::launch::{WIDE, in_packs, warp_per_row};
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
        gpu.timed("matmul_forward", || gpu.blas.multiply_with(&self.product(output), epilogue))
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
        let bias = gpu.tensor(self.bias.expect("TODO"))?;
        let output = gpu.matrix(self.output, [rows, outputs])?;
        let (activation, argument) = self.activation.unzip();
        let product = argument.map_or(Ok(output), |it| gpu.matrix(it, [rows, outputs]))?;
        // cuBLASLt's GELU is the tanh form, to an accuracy that it does not state.
        if activation == Some(Activation::GeluTanh) && gpu.precision != Precision::F32 {
            let epilogue = Epilogue { bias, gelu_argument: Some(product.span()) };
            if layer.apply_with(gpu, output, epilogue)? {
                return Ok(());
            }
        }
        let biased = layer.apply_with(gpu, product, Epilogue { bias, gelu_argument: None })?;
        if !biased {
            layer.apply(gpu, product)?;
        } else if activation.is_none() {
            return Ok(());
        }
        let bias = (!biased).then_some(bias);
        let activated = activation.map(|_| output.span());
        launch!(gpu, c"bias_activation", warp_per_row(rows);
            product.span(), bias, activated, rows, outputs, activation.map_or(0, activation_code),
            gpu.wide(outputs, &[Some(product.span()), bias, activated]))
    }
}

impl Kernel for LinearBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        Words::of_sums(FirstStage::most_words(sizing.multiprocessors, sizing.limits.width))
    }

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let LinearShape { rows, outputs, .. } = self.shape;
        if rows == 0 {
            return Ok(());
        }
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let grads = Layer::grads(gpu, self.shape, [self.input_grad, self.weight_grad])?;
        let grad = gpu.matrix(self.output_grad, [rows, outputs])?;
        let bias_grad = gpu.words(self.bias_grad.expect("TODO"))?;
        if let Some((activation, argument)) = self.activation {
            let argument = gpu.tensor(argument)?;
            let wide = gpu.wide(outputs, &[Some(grad.span()), Some(argument)]);
            let FirstStage { grid, partial } = FirstStage::new(gpu, [rows, outputs], wide)?;
            launch!(gpu, c"activation_backward", grid;
                grad.span(), argument, partial.span(), rows, outputs,
                activation_code(activation), wide)?;
            add_partial_sums(gpu, partial, bias_grad)?;
        } else {
            add_column_sums(gpu, grad, None, bias_grad)?;
        }
        layer.propagate(gpu, grad, grads, self.input_grad_store)
    }
}
