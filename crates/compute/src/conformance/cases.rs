//! For each operation, how a case of a given shape and variant is set up and called.

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};

use super::trial::{Expect, Trial};
use crate::ops::{
    Activation, AdamUpdate, AddNorm, AddNormBackward, Attention, AttentionBackward, Classify,
    ClassifyGrads, GatherRows, Linear, LinearBackward, LinearShape, PositionBias, ScatterAddRows,
    Sequences, Store,
};
use crate::{Buffer, Dropout};

/// Well above the rounding of `f32`; below that of TF32, and the gap between the two GELUs.
const TOLERANCE: f64 = 3e-5;
/// `exp` turns the absolute error of a logit in the hundreds into a relative one.
const LARGE_LOGIT_TOLERANCE: f64 = 1e-3;

type Body = dyn Fn(&mut Trial<'_>) -> Result<()>;

pub struct Case {
    pub name: String,
    pub tolerance: f64,
    pub body: Box<Body>,
}

/// What is unusual about a case's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Plain,
    /// Far from zero, where a careless exponential overflows or a careless variance cancels.
    Large,
    /// Logits that are equal, or rows without variance.
    Ties,
}

/// Which keys a query sees, and what is added to its scores.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scores {
    pub causal: bool,
    /// The buckets and the reach of a position bias.
    pub bias: Option<(usize, usize)>,
}

fn case(name: String, body: impl Fn(&mut Trial<'_>) -> Result<()> + 'static) -> Case {
    Case { name, tolerance: TOLERANCE, body: Box::new(body) }
}

impl Case {
    fn with(self, data: Data) -> Self {
        let tolerance = if data == Data::Large { LARGE_LOGIT_TOLERANCE } else { TOLERANCE };
        Self { name: format!("{} data={data:?}", self.name), tolerance, ..self }
    }
}

fn describe(shape: LinearShape) -> String {
    format!("rows={} inputs={} outputs={}", shape.rows, shape.inputs, shape.outputs)
}

fn origins(trial: &mut Trial<'_>, rows: usize) -> Result<Buffer> {
    let origins = trial.indices(2 * rows, 70_000);
    trial.buffer("origins", Expect::Exact, &origins)
}

fn dropout_at(origins: &Buffer) -> Dropout<'_> {
    Dropout { rate: 0.3, key: 0xfedc_ba98_7654_3210, origins }
}

fn stored(trial: &mut Trial<'_>, name: &'static str, len: usize, store: Store) -> Result<Buffer> {
    match store {
        Store::Overwrite => trial.output(name, len),
        Store::Add => trial.updated(name, len, 1.0),
    }
}

pub fn memory(len: usize) -> Case {
    case(format!("memory len={len}"), move |trial| {
        let (fresh, mut values) = (trial.backend.allocate(len)?, vec![1.0f32; len]);
        trial.backend.download(&fresh, cast_slice_mut(&mut values))?;
        trial.buffer("allocated", Expect::Exact, &values)?;
        let zeroed = trial.output("zeroed", len)?;
        trial.backend.zero(&zeroed)?;
        let (uploaded, sent) = (trial.output("uploaded", len)?, trial.values(len, 1.0));
        trial.backend.upload(cast_slice(&sent), &uploaded)?;
        trial.backend.download(&uploaded, cast_slice_mut(&mut values))?;
        trial.buffer("downloaded", Expect::Exact, &values).map(drop)
    })
}

pub fn wrong_length() -> Case {
    case("gather_rows with a short output".into(), |trial| {
        let table = &trial.input("table", 6, 1.0)?;
        let indices = &trial.buffer("indices", Expect::Exact, &[0u32, 1])?;
        let output = &trial.output("output", 5)?;
        let op = GatherRows { width: 3, table, indices, output, store: Store::Overwrite };
        ensure!(trial.backend.gather_rows(op).is_err(), "it was not refused");
        Ok(())
    })
}

pub fn gather_rows(rows: usize, width: usize, entries: usize, store: Store) -> Case {
    let name = format!("gather_rows rows={rows} width={width} entries={entries} store={store:?}");
    case(name, move |trial| {
        let table = &trial.input("table", entries * width, 1.0)?;
        let indices = trial.indices(rows, entries);
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let output = &stored(trial, "output", rows * width, store)?;
        trial.backend.gather_rows(GatherRows { width, table, indices, output, store })
    })
}

pub fn scatter_add_rows(rows: usize, width: usize, entries: usize) -> Case {
    case(format!("scatter_add_rows rows={rows} width={width} entries={entries}"), move |trial| {
        let input = &trial.input("input", rows * width, 1.0)?;
        let indices = trial.indices(rows, entries);
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let table = &trial.updated("table", entries * width, 1.0)?;
        trial.backend.scatter_add_rows(ScatterAddRows { width, input, indices, table })
    })
}

pub fn dropout(rows: usize, width: usize) -> Case {
    case(format!("dropout rows={rows} width={width}"), move |trial| {
        let (values, origins) =
            (trial.updated("values", rows * width, 1.0)?, origins(trial, rows)?);
        trial.backend.dropout(&values, width, dropout_at(&origins))
    })
}

pub fn linear(shape: LinearShape, activation: Option<Activation>, data: Data) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    case(format!("linear {} activation={activation:?}", describe(shape)), move |trial| {
        let input = &trial.input("input", rows * inputs, 2.0)?;
        let weight = &trial.input("weight", outputs * inputs, 2.0 / (inputs as f32).sqrt())?;
        let bias = &trial.input("bias", outputs, if data == Data::Large { 200.0 } else { 1.0 })?;
        let argument = &trial.output("argument", rows * outputs)?;
        let output = &trial.output("output", rows * outputs)?;
        let activation = activation.map(|activation| (activation, argument));
        trial.backend.linear(Linear { shape, input, weight, bias, activation, output })
    })
    .with(data)
}

pub fn linear_backward(
    shape: LinearShape,
    activation: Option<Activation>,
    store: Store,
    data: Data,
) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    let variant = format!("activation={activation:?} store={store:?}");
    case(format!("linear_backward {} {variant}", describe(shape)), move |trial| {
        let spread = if data == Data::Large { 200.0 } else { 3.0 };
        let argument = &trial.input("argument", rows * outputs, spread)?;
        let afterwards = if activation.is_some() { Expect::Scratch } else { Expect::Exact };
        let op = LinearBackward {
            shape,
            input: &trial.input("input", rows * inputs, 1.0)?,
            weight: &trial.input("weight", outputs * inputs, 1.0)?,
            activation: activation.map(|activation| (activation, argument)),
            output_grad: &trial.random("output_grad", afterwards, rows * outputs, 1.0)?,
            input_grad: &stored(trial, "input_grad", rows * inputs, store)?,
            input_grad_store: store,
            weight_grad: &trial.updated("weight_grad", outputs * inputs, 1.0)?,
            bias_grad: &trial.updated("bias_grad", outputs, 1.0)?,
        };
        trial.backend.linear_backward(op)
    })
    .with(data)
}

pub fn add_norm(rows: usize, width: usize, dropout: bool, residual: bool, data: Data) -> Case {
    add_norm_keeping(false, [rows, width], dropout, residual, data)
}

/// With `sum`, as a pre-LayerNorm block calls it.
pub fn add_norm_keeping(
    sum: bool,
    [rows, width]: [usize; 2],
    dropout: bool,
    residual: bool,
    data: Data,
) -> Case {
    let variant = format!("dropout={dropout} residual={residual} sum={sum}");
    case(format!("add_norm rows={rows} width={width} {variant}"), move |trial| {
        let mut input = trial.values(rows * width, 1.0);
        match data {
            Data::Plain => {}
            Data::Large => input.iter_mut().for_each(|value| *value += 200.0),
            Data::Ties => input.fill(0.0),
        }
        let (origins, added) = (origins(trial, rows)?, trial.input("residual", rows * width, 1.0)?);
        let sum = sum.then(|| trial.output("sum", rows * width)).transpose()?;
        let op = AddNorm {
            width,
            epsilon: 1e-3,
            input: &trial.buffer("input", Expect::Close, &input)?,
            dropout: dropout.then(|| dropout_at(&origins)),
            residual: residual.then_some(&added),
            sum: sum.as_ref(),
            gain: &trial.input("gain", width, 2.0)?,
            bias: &trial.input("bias", width, 1.0)?,
            inverse_deviation: &trial.output("inverse_deviation", rows)?,
            output: &trial.output("output", rows * width)?,
        };
        trial.backend.add_norm(op)
    })
    .with(data)
}

pub fn add_norm_backward(rows: usize, width: usize, dropout: bool) -> Case {
    add_norm_backward_adding(false, [rows, width], dropout)
}

pub fn add_norm_backward_adding(sum: bool, [rows, width]: [usize; 2], dropout: bool) -> Case {
    let name = format!("add_norm_backward rows={rows} width={width} dropout={dropout} sum={sum}");
    case(name, move |trial| {
        let sum_grad = sum.then(|| trial.input("sum_grad", rows * width, 1.0)).transpose()?;
        let origins = origins(trial, rows)?;
        let op = AddNormBackward {
            width,
            normalised: &trial.input("normalised", rows * width, 1.7)?,
            inverse_deviation: &trial.input("inverse_deviation", rows, 2.0)?,
            dropout: dropout.then(|| dropout_at(&origins)),
            gain: &trial.input("gain", width, 2.0)?,
            grad: &trial.updated("grad", rows * width, 1.0)?,
            sum_grad: sum_grad.as_ref(),
            input_grad: &trial.output("input_grad", rows * width)?,
            gain_grad: &trial.updated("gain_grad", width, 1.0)?,
            bias_grad: &trial.updated("bias_grad", width, 1.0)?,
        };
        trial.backend.add_norm_backward(op)
    })
}

/// The forward pass, then the backward pass on what it left.
pub fn attention(
    lengths: &'static [u32],
    heads: usize,
    head_size: usize,
    dropout: bool,
    data: Data,
) -> Case {
    attention_with(Scores::default(), lengths, heads, head_size, dropout, data)
}

pub fn attention_with(
    scores: Scores,
    lengths: &'static [u32],
    heads: usize,
    head_size: usize,
    dropout: bool,
    data: Data,
) -> Case {
    let shape = format!("lengths={lengths:?} heads={heads} head_size={head_size}");
    case(format!("attention {shape} dropout={dropout} {scores:?}"), move |trial| {
        let starts: Vec<u32> = (0..=lengths.len()).map(|n| lengths[..n].iter().sum()).collect();
        let (rows, width) = (starts[lengths.len()] as usize, heads * head_size);
        let device_starts = &trial.buffer("device_starts", Expect::Exact, &starts)?;
        let origins = origins(trial, rows)?;
        let spread = if data == Data::Large { 12.0 } else { 2.0 };
        let bias = scores.bias.map(|shape| position_bias(trial, shape, heads)).transpose()?;
        let forward = Attention {
            heads,
            head_size,
            sequences: Sequences { starts: &starts, device_starts },
            causal: scores.causal,
            position_bias: bias.as_ref().map(|[table, buckets, _]| PositionBias { table, buckets }),
            qkv: &trial.input("qkv", rows * 3 * width, spread)?,
            dropout: dropout.then(|| dropout_at(&origins)),
            log_sum_exp: &trial.output("log_sum_exp", heads * rows)?,
            output: &trial.output("output", rows * width)?,
        };
        trial.backend.attention(forward)?;
        let output_grad = &trial.input("output_grad", rows * width, 1.0)?;
        let qkv_grad = &trial.output("qkv_grad", rows * 3 * width)?;
        let position_bias_grad = bias.as_ref().map(|[.., grad]| grad);
        let op = AttentionBackward { forward, output_grad, qkv_grad, position_bias_grad };
        trial.backend.attention_backward(op)
    })
    .with(data)
}

/// The table, the buckets and the table's gradient.
fn position_bias(
    trial: &mut Trial<'_>,
    (count, reach): (usize, usize),
    heads: usize,
) -> Result<[Buffer; 3]> {
    let buckets = trial.indices(2 * reach + 1, count);
    Ok([
        trial.input("position_bias", count * heads, 2.0)?,
        trial.buffer("buckets", Expect::Exact, &buckets)?,
        trial.updated("position_bias_grad", count * heads, 1.0)?,
    ])
}

/// Inputs, weights, biases and labels, of which a good share are predicted and a good share not.
fn classifier(trial: &mut Trial<'_>, shape: LinearShape, data: Data) -> Result<[Buffer; 4]> {
    let LinearShape { rows, inputs, outputs } = shape;
    let mut input = trial.values(rows * inputs, 1.0);
    let weight = trial.values(outputs * inputs, 1.0);
    let mut bias = trial.values(outputs, 0.5);
    let mut labels = trial.indices(rows, outputs);
    for (row, &label) in input.chunks_mut(inputs).zip(&labels).step_by(2) {
        row.copy_from_slice(&weight[label as usize * inputs..][..inputs]);
    }
    let factor = match data {
        Data::Plain => 12.0 / (inputs as f32).max(12.0),
        Data::Large => 600.0 / inputs as f32,
        Data::Ties => 0.0,
    };
    input.iter_mut().for_each(|value| *value *= factor);
    if data == Data::Ties {
        let tied = [outputs / 3, outputs / 3 + 1, outputs - 1];
        tied.iter().for_each(|&class| bias[class] = 1.0);
        labels = (0..rows).map(|row| tied[row % 3] as u32).collect();
    }
    Ok([
        trial.buffer("input", Expect::Exact, &input)?,
        trial.buffer("weight", Expect::Exact, &weight)?,
        trial.buffer("bias", Expect::Exact, &bias)?,
        trial.buffer("labels", Expect::Exact, &labels)?,
    ])
}

pub fn classify(shape: LinearShape, training: bool, data: Data) -> Case {
    classify_with(true, shape, training, data)
}

pub fn classify_with(biased: bool, shape: LinearShape, training: bool, data: Data) -> Case {
    let LinearShape { rows, inputs, outputs } = shape;
    case(format!("classify {} training={training} bias={biased}", describe(shape)), move |trial| {
        let [input, weight, bias, labels] = &classifier(trial, shape, data)?;
        let row_weights: Vec<f32> = (1..=rows).map(|row| (row % 5) as f32 / 4.0).collect();
        let row_weights = &trial.buffer("row_weights", Expect::Exact, &row_weights)?;
        let totals = &trial.buffer("totals", Expect::Close, &[1.5f32, 2.5])?;
        let bias_grad = &trial.updated("bias_grad", outputs, 0.1)?;
        let grads = ClassifyGrads {
            scale: 0.7,
            input_grad: &trial.output("input_grad", rows * inputs)?,
            weight_grad: &trial.updated("weight_grad", outputs * inputs, 0.1)?,
            bias_grad: biased.then_some(bias_grad),
        };
        let grads = training.then_some(grads);
        let op = Classify {
            shape,
            input,
            weight,
            bias: biased.then_some(bias),
            labels,
            row_weights,
            totals,
            grads,
        };
        trial.backend.classify(op)
    })
    .with(data)
}

pub fn sum_of_squares(len: usize, last: f32) -> Case {
    case(format!("sum_of_squares len={len} last={last}"), move |trial| {
        let mut values = trial.values(len, 1.0);
        values.last_mut().into_iter().for_each(|value| *value = last);
        let values = trial.buffer("values", Expect::Exact, &values)?;
        let sum = trial.backend.sum_of_squares(&values)?;
        trial.buffer("sum", Expect::Close, &[sum as f32]).map(drop)
    })
}

/// `spread` is the size of the gradients; small ones make the second moment subnormal.
pub fn adam_update(len: usize, weight_decay: f32, spread: f32) -> Case {
    let name = format!("adam_update len={len} weight_decay={weight_decay} grads={spread:?}");
    case(name, move |trial| {
        let squares: Vec<f32> = trial.values(len, spread).iter().map(|root| root * root).collect();
        let op = AdamUpdate {
            working: None,
            parameters: &trial.random("parameters", Expect::Exact, len, 0.1)?,
            grads: &trial.random("grads", Expect::Exact, len, spread)?,
            first_moment: &trial.random("first_moment", Expect::Exact, len, spread)?,
            second_moment: &trial.buffer("second_moment", Expect::Exact, &squares)?,
            grad_scale: 0.37,
            learning_rate: 0.03,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-6,
            weight_decay,
        };
        trial.backend.adam_update(op)
    })
}
