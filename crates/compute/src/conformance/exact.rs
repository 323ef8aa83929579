//! A linear layer of any size, checked without computing it a second time. Every element is 1 or
//! -1, so `f32` sums them exactly in any order, and one lost term among millions shows. The rows of
//! each matrix repeat, so the host needs only a few sums.

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use coord_job::random::derive;

use crate::case::formats::{decode, encode, rounding_error};
use crate::ops::{Activation, GatherRows, Linear, LinearBackward, LinearShape, Store};
use crate::{Backend, Buffer};

/// Rows repeat after so many. It is odd, so that no tile or split is a multiple of it.
const PERIOD: usize = 7;
/// The rows of each result that are compared, from its first to its last.
const ROWS_COMPARED: usize = 12;

pub fn linear(
    backend: &mut dyn Backend,
    shape: LinearShape,
    activation: Option<Activation>,
) -> Result<()> {
    // Batches have any count of tokens, and one past a multiple of 64 is the easiest to lose.
    let ragged = (shape.rows > 64).then(|| (shape.rows - 2) / 64 * 64 + 1);
    ragged.into_iter().chain([shape.rows]).filter(|&rows| rows > 0).try_for_each(|rows| {
        let shape = LinearShape { rows, ..shape };
        both_passes(backend, shape, activation).with_context(|| format!("linear {shape}"))
    })
}

fn both_passes(
    backend: &mut dyn Backend,
    shape: LinearShape,
    activation: Option<Activation>,
) -> Result<()> {
    let LinearShape { rows, inputs, outputs } = shape;
    let [x, w, b, dy] = [(1, inputs), (2, inputs), (3, outputs), (4, outputs)].map(Signs::new);
    let input = &x.repeated(backend, rows)?;
    let weight = &w.repeated(backend, outputs)?;
    let element = backend.compute_type();
    // A 16-bit result may be rounded before its bias is added, and again after.
    let rounding = 2.0 * rounding_error(backend.precision());
    {
        let bias = &b.repeated(backend, 1)?;
        let output = &backend.allocate_as(element, rows * outputs)?;
        let argument =
            activation.map(|_| backend.allocate_as(element, rows * outputs)).transpose()?;
        let activation = activation.zip(argument.as_ref());
        backend.linear(Linear {
            shape,
            input,
            weight,
            bias: Some(bias),
            activation,
            gated: false,
            output,
        })?;
        let dot = |row, column| (0..inputs).map(|k| x.at(row, k) * w.at(column, k)).sum::<f64>();
        let products = table(dot);
        let sum =
            |row: usize, column: usize| products[row % PERIOD][column % PERIOD] + b.at(0, column);
        let product = argument.as_ref().unwrap_or(output);
        compare(backend, "the product", product, outputs, rounding, sum)?;
        if let Some((activation, _)) = activation {
            let activated = |row, column| activation.reference(sum(row, column)).0;
            compare(backend, "output", output, outputs, rounding + 1e-3, activated)?;
        }
    }
    let bias_grad = &backend.allocate(outputs)?;
    let op = LinearBackward {
        shape,
        input,
        weight,
        activation: None,
        gated: false,
        output_grad: &dy.repeated(backend, rows)?,
        input_grad: &backend.allocate_as(element, rows * inputs)?,
        input_grad_store: Store::Overwrite,
        weight_grad: &backend.allocate(outputs * inputs)?,
        bias_grad: Some(bias_grad),
    };
    backend.linear_backward(op)?;
    let folded = table(|row, first| (first..outputs).step_by(PERIOD).map(|k| dy.at(row, k)).sum());
    let of_input = |row: usize, column| over_period(|k| folded[row % PERIOD][k] * w.at(k, column));
    compare(backend, "input_grad", op.input_grad, inputs, rounding, of_input)?;
    let copies = |row: usize| rows.saturating_sub(row).div_ceil(PERIOD) as f64;
    let of_weight = |row, column| over_period(|k| copies(k) * dy.at(k, row) * x.at(k, column));
    compare(backend, "weight_grad", op.weight_grad, inputs, 0.0, of_weight)?;
    let of_bias = |_, column| over_period(|k| copies(k) * dy.at(k, column));
    compare(backend, "bias_grad", bias_grad, outputs, 0.0, of_bias)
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
            ensure!(is_close, "{name}[{row}, {column}] is {found}, not {expected}");
        }
    }
    Ok(())
}
