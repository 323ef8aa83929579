//! Attention.

use std::ops::Range;

use super::position_bias::{Bias, PositionBias};
use super::scalar::{add_scaled, dot, log_sum_exp, mask, read, write};
use super::*;

/// Sequences that lie one after another, without padding. None is empty.
#[derive(Clone, Copy)]
pub struct Sequences<'a> {
    /// The first row of each sequence, then the row count.
    pub starts: &'a [u32],
    /// `u32`: the same numbers, on the device.
    pub device_starts: &'a Buffer,
}

impl Sequences<'_> {
    pub fn rows(self) -> usize {
        self.starts[self.starts.len() - 1] as usize
    }

    pub fn lengths(self) -> impl Iterator<Item = usize> {
        self.starts.windows(2).map(|bounds| (bounds[1] - bounds[0]) as usize)
    }
}

/// `output = dropout(softmax(query · keyᵀ / √head_size + position_bias)) · value`, for each
/// sequence and head. `log_sum_exp` is `f32`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    pub head_size: usize,
    pub sequences: Sequences<'a>,
    /// Whether a query is kept from the keys after it.
    pub causal: bool,
    pub position_bias: Option<PositionBias<'a>>,
    /// `[rows, 3, heads, head_size]`: query, key and value.
    pub qkv: &'a Buffer,
    /// A query's row and its head choose the mask.
    pub dropout: Option<Dropout<'a>>,
    /// `[heads, rows]`, receives the log-sum-exp of each query's scaled and biased scores.
    pub log_sum_exp: &'a Buffer,
    /// `[rows, heads, head_size]`
    pub output: &'a Buffer,
}

impl Operation for Attention<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("attention");
        let starts = self.sequences.starts;
        let Self { heads, head_size, .. } = *self;
        ensure!(heads > 0 && head_size > 0, "attention: {heads} heads of size {head_size}");
        ensure!(
            starts.first() == Some(&0) && starts.is_sorted_by(|start, next| start < next),
            "attention: the starts of the sequences do not rise from 0: {starts:?}"
        );
        let rows = self.sequences.rows();
        check.shape("device_starts", self.sequences.device_starts, &[starts.len()])?;
        if let Some(bias) = self.position_bias {
            bias.check(&check, heads)?;
        }
        check.shape("qkv", self.qkv, &[rows, 3, heads, head_size])?;
        check.dropout(self.dropout, rows)?;
        check.shape("log_sum_exp", self.log_sum_exp, &[heads, rows])?;
        check.shape("output", self.output, &[rows, heads, head_size])
    }

    fn reference(self) -> Result<()> {
        let rows = self.sequences.rows();
        let qkv = read(self.qkv)?;
        let bias = self.position_bias.map(Bias::read).transpose()?;
        let mut totals = vec![0.0; self.heads * rows];
        let mut output = vec![0.0; self.output.len()];
        for query in queries(self) {
            let scores = query.scores(&qkv, bias.as_ref());
            let mask = query.mask()?;
            let total = log_sum_exp(&scores);
            totals[query.head * rows + query.row] = total;
            for (i, row) in query.sequence.clone().enumerate() {
                let weight = (scores[i] - total).exp() * mask[i];
                add_scaled(&mut output[query.output()], weight, &qkv[query.part(row, VALUE)]);
            }
        }
        write(self.log_sum_exp, Store::Overwrite, &totals)?;
        write(self.output, Store::Overwrite, &output)
    }
}

/// The probabilities are computed again, not stored.
#[derive(Clone, Copy)]
pub struct AttentionBackward<'a> {
    /// The forward pass's arguments; its outputs are read here.
    pub forward: Attention<'a>,
    pub output_grad: &'a Buffer,
    pub qkv_grad: &'a Buffer,
    /// `f32 [buckets, heads]`, given exactly when there is a position bias.
    pub position_bias_grad: Option<&'a Buffer>,
}

impl Operation for AttentionBackward<'_> {
    fn check(&self, compute_type: Element) -> Result<()> {
        self.forward.check(compute_type)?;
        let check = Check("attention_backward");
        let rows = self.forward.sequences.rows();
        let Attention { heads, head_size, .. } = self.forward;
        check.shape("output_grad", self.output_grad, &[rows, heads, head_size])?;
        let table = self.forward.position_bias.map(|bias| bias.table);
        check.grad_of("position_bias_grad", table, self.position_bias_grad)?;
        check.shape("qkv_grad", self.qkv_grad, &[rows, 3, heads, head_size])
    }

    fn reference(self) -> Result<()> {
        let rows = self.forward.sequences.rows();
        let qkv = read(self.forward.qkv)?;
        let output_grad = read(self.output_grad)?;
        let totals = read(self.forward.log_sum_exp)?;
        let output = read(self.forward.output)?;
        let mut grad = vec![0.0; qkv.len()];
        let bias = self.forward.position_bias.map(Bias::read).transpose()?;
        let mut bias_grad = vec![0.0; bias.as_ref().map_or(0, |bias| bias.table.len())];
        for query in queries(self.forward) {
            let scores = query.scores(&qkv, bias.as_ref());
            let mask = query.mask()?;
            let output_grad = &output_grad[query.output()];
            // Equal to the mean of the probabilities' gradients, weighted by the probabilities.
            let mean_grad = dot(output_grad, &output[query.output()]);
            for (i, row) in query.sequence.clone().enumerate() {
                let own = query.part(query.row, QUERY);
                let key = query.part(row, KEY);
                let value = query.part(row, VALUE);
                let probability = (scores[i] - totals[query.head * rows + query.row]).exp();
                let probability_grad = mask[i] * dot(output_grad, &qkv[value.clone()]);
                let score_grad = probability * (probability_grad - mean_grad);
                if let Some(bias) = &bias {
                    bias_grad[query.bias_index(bias, row)] += score_grad;
                }
                let product_grad = score_grad * query.scale();
                add_scaled(&mut grad[value], probability * mask[i], output_grad);
                add_scaled(&mut grad[own.clone()], product_grad, &qkv[key.clone()]);
                add_scaled(&mut grad[key], product_grad, &qkv[own]);
            }
        }
        if let Some(table_grad) = self.position_bias_grad {
            write(table_grad, Store::Add, &bias_grad)?;
        }
        write(self.qkv_grad, Store::Overwrite, &grad)
    }
}

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

/// One head of one row, and the rows that it attends to. The reference takes one at a time.
struct Query<'a> {
    op: Attention<'a>,
    row: usize,
    head: usize,
    sequence: Range<usize>,
}

fn queries(op: Attention<'_>) -> Vec<Query<'_>> {
    let mut queries = Vec::new();
    for bounds in op.sequences.starts.windows(2) {
        let sequence = bounds[0] as usize..bounds[1] as usize;
        for row in sequence.clone() {
            let end = if op.causal { row + 1 } else { sequence.end };
            let query = |head| Query { op, row, head, sequence: sequence.start..end };
            queries.extend((0..op.heads).map(query));
        }
    }
    queries
}

impl Query<'_> {
    /// Where this head's query, key or value of `row` lies in `qkv`.
    fn part(&self, row: usize, part: usize) -> Range<usize> {
        let start = ((row * 3 + part) * self.op.heads + self.head) * self.op.head_size;
        start..start + self.op.head_size
    }

    fn output(&self) -> Range<usize> {
        let start = (self.row * self.op.heads + self.head) * self.op.head_size;
        start..start + self.op.head_size
    }

    fn scale(&self) -> f64 {
        1.0 / (self.op.head_size as f64).sqrt()
    }

    fn scores(&self, qkv: &[f64], bias: Option<&Bias>) -> Vec<f64> {
        let query = &qkv[self.part(self.row, QUERY)];
        let bias = |row| bias.map_or(0.0, |bias| bias.table[self.bias_index(bias, row)]);
        let score = |row| dot(query, &qkv[self.part(row, KEY)]) * self.scale() + bias(row);
        self.sequence.clone().map(score).collect()
    }

    fn bias_index(&self, bias: &Bias, key_row: usize) -> usize {
        bias.bucket(self.row, key_row) * self.op.heads + self.head
    }

    fn mask(&self) -> Result<Vec<f64>> {
        mask(self.op.dropout, self.row, self.head, self.sequence.len())
    }
}

pub(super) fn cases(depth: Depth, precision: Precision) -> Vec<Case> {
    use Data::{Large, Plain};
    match depth {
        Depth::Quick => {
            let mut all = vec![
                Heads::new(2, 6).undropped().attend(&[5, 1, 3], Plain),
                Heads::new(2, 6).attend(&[5, 1, 3], Plain),
                Heads::new(1, 6).causal().biased(3, 2).attend(&[5], Plain),
            ];
            if precision != Precision::F32 {
                all.extend([
                    Heads::new(1, 64).attend(&[67], Plain),
                    Heads::new(1, 64).undropped().causal().attend(&[1, 19], Plain),
                    Heads::new(1, 64).biased(32, 9).attend(&[35], Plain),
                    Heads::new(1, 32).causal().attend(&[67], Plain),
                    Heads::new(1, 32).undropped().attend(&[19, 1], Plain),
                ]);
            }
            all
        }
        Depth::Full => vec![
            Heads::new(2, 8).attend(&[], Plain),
            Heads::new(2, 64).attend(&[], Plain),
            Heads::new(1, 8).undropped().attend(&[1], Plain),
            Heads::new(3, 8).attend(&[1, 1, 2, 1, 17], Plain),
            Heads::new(2, 64).attend(&[1, 1, 2, 1, 17], Plain),
            Heads::new(2, 26).attend(&[33, 7], Plain),
            Heads::new(2, 32).undropped().attend(&[32, 16, 64], Plain),
            Heads::new(2, 64).attend(&[3, 65], Plain),
            Heads::new(1, 64).attend(&[131], Plain),
            Heads::new(1, 32).attend(&[2, 261], Plain),
            Heads::new(1, 128).undropped().attend(&[19], Plain),
            Heads::new(1, 16).undropped().attend(&[70, 9], Large),
            Heads::new(1, 32).undropped().attend(&[70, 9], Large),
            Heads::new(2, 64).causal().attend(&[1, 131], Plain),
            Heads::new(1, 32).undropped().causal().attend(&[128], Plain),
            Heads::new(1, 8).causal().attend(&[2, 261], Plain),
            Heads::new(2, 6).undropped().biased(3, 2).attend(&[5, 1, 3], Plain),
            Heads::new(2, 64).biased(32, 127).attend(&[70, 9], Plain),
            Heads::new(1, 64).causal().biased(64, 100).attend(&[1, 150], Plain),
            Heads::new(1, 72).biased(64, 40).attend(&[19], Plain),
            Heads::new(2, 8).biased(32, 40).attend(&[150], Plain),
            Heads::new(1, 8).causal().biased(5, 9).attend(&[140], Plain),
        ],
        Depth::Production => vec![
            Heads::new(12, 64).attend(&lengths(64, 128), Plain),
            Heads::new(16, 64).attend(&lengths(10, 512), Plain),
            Heads::new(12, 32).undropped().attend(&lengths(8, 512), Plain),
            Heads::new(12, 64).causal().attend(&lengths(4, 1024), Plain),
            Heads::new(12, 64).biased(32, 128).attend(&lengths(8, 512), Plain),
        ],
    }
}

/// `count` lengths between a quarter of `longest` and all of it.
fn lengths(count: u32, longest: u32) -> Vec<u32> {
    (0..count).map(|index| longest - index * 37 % (longest * 3 / 4)).collect()
}

/// Tensor cores take the probabilities rounded.
const OF_OUTPUT: Expect = Expect::Rounded(8);
/// The gradients of the scores are differences from a mean that comes of the rounded output.
const OF_GRADS: Expect = Expect::Rounded(32);

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
    pub dropout: bool,
    pub causal: bool,
    /// The buckets and the reach of a position bias.
    pub bias: Option<(usize, usize)>,
}

impl Heads {
    /// As BERT's are in training.
    pub fn new(count: usize, size: usize) -> Self {
        Self { count, size, dropout: true, causal: false, bias: None }
    }

    pub fn undropped(self) -> Self {
        Self { dropout: false, ..self }
    }

    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    pub fn biased(self, buckets: usize, reach: usize) -> Self {
        Self { bias: Some((buckets, reach)), ..self }
    }

    /// The forward pass, then the backward pass on what it left.
    pub fn attend(self, lengths: &[u32], data: Data) -> Case {
        let starts: Vec<u32> = (0..=lengths.len()).map(|n| lengths[..n].iter().sum()).collect();
        let name = match lengths.len() {
            0..=8 => format!("attention lengths={lengths:?} {self:?}"),
            count => format!("attention sequences={count} rows={} {self:?}", starts[count]),
        };
        let sharpness = if data == Data::Large { 6.0 } else { 1.0 };
        case(name, move |trial| self.run(trial, &starts, sharpness)).with(data)
    }

    fn run(self, trial: &mut Trial<'_>, starts: &[u32], sharpness: f32) -> Result<()> {
        let rows = starts[starts.len() - 1] as usize;
        let width = self.count * self.size;
        let device_starts = &trial.buffer("device_starts", Expect::Exact, starts)?;
        let origins = trial.origins(rows)?;
        let bias = self.bias.map(|shape| position_bias(trial, shape, self.count)).transpose()?;
        let mut qkv = trial.values(rows * 3 * width, 2.0);
        let queries_and_keys = qkv.chunks_mut(3 * width).flat_map(|row| &mut row[..2 * width]);
        queries_and_keys.for_each(|value| *value *= sharpness);
        let forward = Attention {
            heads: self.count,
            head_size: self.size,
            sequences: Sequences { starts, device_starts },
            causal: self.causal,
            position_bias: bias.as_ref().map(|[table, buckets, _]| PositionBias { table, buckets }),
            qkv: &trial.tensor("qkv", Expect::Exact, &qkv)?,
            dropout: self.dropout.then(|| Trial::dropout(&origins)),
            log_sum_exp: &trial.f32_output("log_sum_exp", self.count * rows)?,
            output: &trial.output("output", OF_OUTPUT, rows * width)?,
        };
        trial.backend.attention(forward)?;
        let output_grad = &trial.input("output_grad", rows * width, 1.0)?;
        let qkv_grad = &trial.output("qkv_grad", OF_GRADS, rows * 3 * width)?;
        let position_bias_grad = bias.as_ref().map(|[.., grad]| grad);
        let op = AttentionBackward { forward, output_grad, qkv_grad, position_bias_grad };
        trial.backend.attention_backward(op)
    }
}

/// The table, the buckets and the table's gradient.
fn position_bias(
    trial: &mut Trial<'_>,
    (count, reach): (usize, usize),
    heads: usize,
) -> Result<[Buffer; 3]> {
    let buckets = trial.indices(2 * reach + 1, count);
    Ok([
        trial.f32_input("position_bias", count * heads, 2.0)?,
        trial.buffer("buckets", Expect::Exact, &buckets)?,
        trial.f32_random("position_bias_grad", OF_GRADS, count * heads, 1.0)?,
    ])
}
