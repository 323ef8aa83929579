//! Linear layers.

use coord_compute::Buffer;
use coord_compute::ops::{Activation, Linear, LinearBackward, LinearShape, Store};
use coord_job::Precision;
use coord_nvidia::{Epilogue, Matrix, Product, Span};

use super::*;
use crate::launch::{WIDE, in_packs, warp_columns, warp_per_row};
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

const FORWARD: &str = "matmul_forward";
const INPUT_GRAD: &str = "matmul_input_grad";
const WEIGHT_GRAD: &str = "matmul_weight_grad";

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
    pub fn values(gpu: &Gpu, shape: LinearShape, [input, weight]: [&Buffer; 2]) -> Result<Self> {
        Self::new(shape, gpu.tensor(input)?, gpu.tensor(weight)?)
    }

    pub fn grads(gpu: &Gpu, shape: LinearShape, [input, weight]: [&Buffer; 2]) -> Result<Self> {
        Self::new(shape, gpu.tensor(input)?, gpu.words(weight)?)
    }

    fn new(shape: LinearShape, input: Span, weight: Span) -> Result<Self> {
        Ok(Self {
            input: Matrix::new(input, shape.rows, shape.inputs)?,
            weight: Matrix::new(weight, shape.outputs, shape.inputs)?,
        })
    }

    fn product(self, output: Matrix) -> Product {
        Product::new(self.input, self.weight.transpose(), output)
    }

    pub fn apply(self, gpu: &Gpu, output: Matrix) -> Result<()> {
        gpu.multiply(FORWARD, self.product(output))
    }

    fn to_input(self, output_grad: Matrix, grads: Self, store: Store) -> Product {
        Product { add: store == Store::Add, ..Product::new(output_grad, self.weight, grads.input) }
    }

    fn to_weight(self, output_grad: Matrix, grads: Self) -> Product {
        Product { add: true, ..Product::new(output_grad.transpose(), self.input, grads.weight) }
    }

    pub fn propagate(
        self,
        gpu: &Gpu,
        output_grad: Matrix,
        grads: Self,
        input_store: Store,
    ) -> Result<()> {
        gpu.multiply(INPUT_GRAD, self.to_input(output_grad, grads, input_store))?;
        gpu.multiply(WEIGHT_GRAD, self.to_weight(output_grad, grads))
    }
}

/// Says whether it was done. cuBLASLt's epilogues are only asked for what tensor cores take.
fn multiply_with(
    gpu: &Gpu,
    name: &'static str,
    product: Product,
    epilogue: Epilogue,
) -> Result<bool> {
    let Product { left, right, output, .. } = product;
    let aligned = [left, right, output].iter().all(|it| in_packs(it.stride(), &[Some(it.span())]))
        && in_packs(WIDE, &[epilogue.bias(), epilogue.argument()]);
    let product = Product { epilogue: Some(epilogue), ..product };
    Ok(gpu.paths.has(Path::Epilogues) && aligned && gpu.queue.multiply(name, &product)?)
}

/// cuBLASLt's GELU is the tanh form, to an accuracy that it does not state.
fn has_its_gelu(gpu: &Gpu, path: Path, activation: Activation) -> bool {
    gpu.paths.has(path) && activation == Activation::GeluTanh && gpu.precision != Precision::F32
}

impl Kernel for Linear<'_> {
    const SOURCE: &'static str = source!("linear.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let LinearShape { rows, outputs, .. } = self.shape;
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let width = if self.gated { outputs / 2 } else { outputs };
        let output = gpu.matrix(self.output, [rows, width])?;
        let (activation, argument) = self.activation.unzip();
        let product = argument.map_or(Ok(output), |it| gpu.matrix(it, [rows, outputs]))?;
        let bias = gpu.optional_tensor(self.bias)?;
        let is_gelu = activation.is_some_and(|it| has_its_gelu(gpu, Path::Gelu, it)) && !self.gated;
        if let Some(bias) = bias.filter(|_| is_gelu) {
            let epilogue = Epilogue::Gelu { bias, argument: product.span() };
            if multiply_with(gpu, FORWARD, layer.product(output), epilogue)? {
                return Ok(());
            }
        }
        let biased = match bias {
            Some(bias) => {
                multiply_with(gpu, FORWARD, layer.product(product), Epilogue::Bias(bias))?
            }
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
        let values = if bias.is_some() { updated(product.span()) } else { product.span().into() };
        launch!(gpu, kernel, warp_per_row(rows);
            values, bias, activated, rows, width, activation.map_or(0, activation_code),
            packs(gpu.wide(width, &[Some(product.span()), bias, activated])))
    }
}

impl Kernel for LinearBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        Words::of_sums(FirstStage::most_words(sizing.multiprocessors, sizing.limits.width))
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        if self.shape.rows == 0 {
            return Ok(());
        }
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let grads = Layer::grads(gpu, self.shape, [self.input_grad, self.weight_grad])?;
        let output_grad = product_grad(gpu, &self)?;
        let Some((activation, argument)) = self.input_activation else {
            return layer.propagate(gpu, output_grad, grads, self.input_grad_store);
        };
        let argument = gpu.matrix(argument, grads.input.shape())?;
        let bias_grad = gpu.optional_words(self.input_bias_grad)?;
        let to_input = layer.to_input(output_grad, grads, Store::Overwrite);
        let dgelu = Epilogue::Dgelu { argument: argument.span() };
        if has_its_gelu(gpu, Path::Dgelu, activation)
            && multiply_with(gpu, INPUT_GRAD, to_input, dgelu)?
        {
            // DGELU_BGRAD would round these sums to 16 bits.
            bias_grad.map_or(Ok(()), |sums| add_column_sums(gpu, grads.input, None, sums))?;
        } else {
            gpu.multiply(INPUT_GRAD, to_input)?;
            apply_slopes(gpu, activation, argument, grads.input, bias_grad)?;
        }
        gpu.multiply(WEIGHT_GRAD, layer.to_weight(output_grad, grads))
    }
}

/// Carries the output's gradient back through the activation, and adds to the bias's.
fn product_grad(gpu: &Gpu, op: &LinearBackward<'_>) -> Result<Matrix> {
    let LinearShape { rows, outputs, .. } = op.shape;
    let grad = gpu.matrix(op.output_grad, [rows, if op.gated { outputs / 2 } else { outputs }])?;
    let bias_grad = gpu.optional_words(op.bias_grad)?;
    let Some((activation, argument)) = op.activation else {
        bias_grad.map_or(Ok(()), |sums| add_column_sums(gpu, grad, None, sums))?;
        return Ok(grad);
    };
    apply_slopes(gpu, activation, gpu.matrix(argument, [rows, outputs])?, grad, bias_grad)
}

/// Returns the gradient of `argument`. That takes the place of `grad`, or else of a gate's
/// argument, which is twice as wide.
fn apply_slopes(
    gpu: &Gpu,
    activation: Activation,
    argument: Matrix,
    grad: Matrix,
    bias_grad: Option<Span>,
) -> Result<Matrix> {
    let [rows, width] = grad.shape();
    let wide = gpu.wide(width, &[Some(grad.span()), Some(argument.span())]);
    // Without a bias nothing is summed, and only the grid is of use.
    let summed = bias_grad.map_or(width, Span::len);
    let FirstStage { grid: [_, parts, _], partial } = FirstStage::new(gpu, [rows, summed], wide)?;
    let (kernel, operands, result) = match argument.shape() == grad.shape() {
        true => (c"activation_backward", [updated(grad.span()), argument.span().into()], grad),
        false => (c"gate_backward", [grad.span().into(), updated(argument.span())], argument),
    };
    launch!(gpu, kernel, [width.div_ceil(warp_columns(wide)), parts, 1];
        operands[0], operands[1], bias_grad.map(|_| partial.span()), rows, width,
        activation_code(activation), packs(wide))?;
    bias_grad.map_or(Ok(()), |sums| add_partial_sums(gpu, partial, &[sums]))?;
    Ok(result)
}
