//! A linear layer of any size, checked without computing it a second time. Every element is 1 or
//! -1, so `f32` sums them exactly in any order, and one lost term among millions shows. The rows of
//! each matrix repeat, so the host needs only a few sums.

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use coord_job::random::derive;
use half::f16;

use crate::case::formats::{decode, encode, rounding_error};
use crate::ops::linear::Dense;
use crate::ops::{GatherRows, Linear, LinearBackward, LinearShape, Store};
use crate::{Backend, Buffer, Element};

/// Rows repeat after so many. It is odd, so that no tile or split is a multiple of it.
const PERIOD: usize = 7;
/// The rows of each result that are compared, from its first to its last.
const ROWS_COMPARED: usize = 12;
/// A weight of up to this many elements fits, with its gradient, in what a plan leaves free.
const SMALL_WEIGHT: usize = 1 << 24;

pub fn linear(backend: &mut dyn Backend, layer: Dense) -> Result<()> {
    let shape = layer.shape;
    // Batches have any count of tokens, and one past a multiple of 64 is the easiest to lose.
    let ragged = (shape.rows > 64).then(|| (shape.rows - 2) / 64 * 64 + 1);
    ragged.into_iter().chain([shape.rows]).filter(|&rows| rows > 0).try_for_each(|rows| {
        let shape = LinearShape { rows, ..shape };
        both_passes(backend, Dense { shape, ..layer }).with_context(|| format!("linear {shape}"))
    })
}

/// The check has a weight and a gradient of its own, which a job that fills its device may have no
/// room for. Then it takes fewer outputs.
pub fn within_memory(backend: &mut dyn Backend, mut shape: LinearShape) -> LinearShape {
    let size = backend.compute_type().bytes();
    let words = |LinearShape { rows, inputs, outputs }| {
        outputs * inputs + (outputs * inputs + 2 * rows * (inputs + outputs)) * size / 4
    };
    while shape.outputs > 64
        && shape.outputs * shape.inputs > SMALL_WEIGHT
        && backend.allocate(words(shape)).is_err()
    {
        shape.outputs = (shape.outputs / 2).next_multiple_of(16);
    }
    shape
}

fn both_passes(backend: &mut dyn Backend, layer: Dense) -> Result<()> {
    let LinearShape { rows, inputs, outputs } = layer.shape;
    let [x, w] = [(1, inputs), (2, inputs)].map(Signs::new);
    let factors = [&x.repeated(backend, rows)?, &w.repeated(backend, outputs)?];
    forward(backend, layer, [&x, &w], factors)?;
    backward(backend, layer, [&x, &w], factors)
}

/// A 16-bit result may be rounded before something is added to it, and again after.
fn rounding(backend: &dyn Backend) -> f64 {
    2.0 * rounding_error(backend.precision())
}

fn forward(
    backend: &mut dyn Backend,
    layer: Dense,
    [x, w]: [&Signs; 2],
    [input, weight]: [&Buffer; 2],
) -> Result<()> {
    let Dense { shape, biased, activation, gated, .. } = layer;
    let LinearShape { rows, inputs, outputs } = shape;
    let element = backend.compute_type();
    let width = layer.output_width();
    let b = Signs::new((3, outputs));
    let bias = &b.repeated(backend, 1)?;
    let output = &backend.allocate_as(element, rows * width)?;
    let argument = activation.map(|_| backend.allocate_as(element, rows * outputs)).transpose()?;
    backend.linear(Linear {
        shape,
        input,
        weight,
        bias: biased.then_some(bias),
        activation: activation.zip(argument.as_ref()),
        gated,
        output,
    })?;
    let products = table(|row, column| (0..inputs).map(|k| x.at(row, k) * w.at(column, k)).sum());
    let sum = |row: usize, column: usize| {
        products[row % PERIOD][column % PERIOD] + f64::from(biased) * b.at(0, column)
    };
    let rounding = rounding(backend);
    compare(backend, "the product", argument.as_ref().unwrap_or(output), outputs, rounding, sum)?;
    let Some(activation) = activation else { return Ok(()) };
    let activated = |row, column| {
        let value = if gated { sum(row, width + column) } else { 1.0 };
        activation.reference(sum(row, column)).0 * value
    };
    // A gate multiplies two rounded numbers, and rounds the result.
    let rounding = if gated { 2.5 * rounding } else { rounding };
    compare(backend, "output", output, width, rounding + 1e-3, activated)
}

/// Without the layer's own activation, whose slopes would make the products' terms inexact.
fn backward(
    backend: &mut dyn Backend,
    Dense { shape, biased, after, .. }: Dense,
    [x, w]: [&Signs; 2],
    [input, weight]: [&Buffer; 2],
) -> Result<()> {
    let LinearShape { rows, inputs, outputs } = shape;
    let rounding = rounding(backend);
    let dy = Signs::new((4, outputs));
    let bias_grad = &backend.allocate(outputs)?;
    let op = LinearBackward {
        shape,
        input,
        weight,
        activation: None,
        gated: false,
        output_grad: &dy.repeated(backend, rows)?,
        input_grad: &backend.allocate_as(input.element(), rows * inputs)?,
        input_grad_store: Store::Overwrite,
        weight_grad: &backend.allocate(outputs * inputs)?,
        bias_grad: biased.then_some(bias_grad),
        input_activation: after.map(|activation| (activation, input)),
        input_bias_grad: None,
    };
    backend.linear_backward(op)?;
    let folded = table(|row, first| (first..outputs).step_by(PERIOD).map(|k| dy.at(row, k)).sum());
    let of_input = |row: usize, column| {
        let slope = after.map_or(1.0, |activation| activation.reference(x.at(row, column)).1);
        slope * over_period(|k| folded[row % PERIOD][k] * w.at(k, column))
    };
    let rounding = if after.is_some() { rounding + 1e-3 } else { rounding };
    compare(backend, "input_grad", op.input_grad, inputs, rounding, of_input)?;
    let copies = |row: usize| rows.saturating_sub(row).div_ceil(PERIOD) as f64;
    let of_weight = |row, column| over_period(|k| copies(k) * dy.at(k, row) * x.at(k, column));
    compare(backend, "weight_grad", op.weight_grad, inputs, 0.0, of_weight)?;
    let of_bias = |_, column| over_period(|k| copies(k) * dy.at(k, column));
    op.bias_grad.map_or(Ok(()), |grad| compare(backend, "bias_grad", grad, outputs, 0.0, of_bias))
}

fn table(entry: impl Fn(usize, usize) -> f64) -> [[f64; PERIOD]; PERIOD] {
    std::array::from_fn(|row| std::array::from_fn(|column| entry(row, column)))
}

fn over_period(term: impl Fn(usize) -> f64) -> f64 {
    (0..PERIOD).map(term).sum()
}

/// One period of a matrix's rows.
struct Signs {
    values: Vec<f32>,
    width: usize,
}

impl Signs {
    fn new((seed, width): (u64, usize)) -> Self {
        let sign = |index| if derive(seed, index as u64) >> 63 == 0 { 1.0 } else { -1.0 };
        Self { values: (0..PERIOD * width).map(sign).collect(), width }
    }

    fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row % PERIOD * self.width + column].into()
    }

    /// The device makes the copies, which would take the host long to send.
    fn repeated(&self, backend: &mut dyn Backend, rows: usize) -> Result<Buffer> {
        let element = backend.compute_type();
        let width = self.width;
        let table = &backend.allocate_as(element, PERIOD * width)?;
        let indices = &backend.allocate(rows)?;
        backend.upload(&encode(element, &self.values), table)?;
        let sources: Vec<u32> = (0..PERIOD as u32).cycle().take(rows).collect();
        backend.upload(cast_slice(&sources), indices)?;
        let output = backend.allocate_as(element, rows * width)?;
        let store = Store::Overwrite;
        backend.gather_rows(GatherRows { width, table, indices, output: &output, store })?;
        Ok(output)
    }
}

/// Allows a quarter of a term, and the relative error `rounding`.
fn compare(
    backend: &mut dyn Backend,
    name: &str,
    matrix: &Buffer,
    width: usize,
    rounding: f64,
    expected: impl Fn(usize, usize) -> f64,
) -> Result<()> {
    let last = matrix.len() / width - 1;
    let mut rows: Vec<_> = (0..ROWS_COMPARED).map(|it| it * last / (ROWS_COMPARED - 1)).collect();
    rows.dedup();
    for row in rows {
        let part = matrix.slice(row * width..(row + 1) * width);
        let mut bytes = vec![0; part.bytes()];
        backend.download(&part, &mut bytes)?;
        for (column, found) in decode(part.element(), &bytes).into_iter().enumerate() {
            let expected = expected(row, column);
            let is_close = (f64::from(found) - expected).abs() <= 0.25 + rounding * expected.abs();
            // The product of a wide gate's two sums can be beyond fp16.
            let overflows = part.element() == Element::F16
                && found == expected.signum() as f32 * f32::INFINITY
                && (1.0 + rounding) * expected.abs() > f16::MAX.to_f64();
            ensure!(is_close || overflows, "{name}[{row}, {column}] is {found}, not {expected}");
        }
    }
    Ok(())
}
