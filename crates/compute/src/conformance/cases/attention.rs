//! Attention.

use anyhow::Result;

use super::{Case, Data, case, dropout_at, origins};
use crate::Buffer;
use crate::conformance::trial::{Expect, Trial};
use crate::ops::{Attention, AttentionBackward, PositionBias, Sequences};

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
        let (rows, width) = (starts[starts.len() - 1] as usize, self.count * self.size);
        let device_starts = &trial.buffer("device_starts", Expect::Exact, starts)?;
        let origins = origins(trial, rows)?;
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
            qkv: &trial.real("qkv", Expect::Exact, &qkv)?,
            dropout: self.dropout.then(|| dropout_at(&origins)),
            log_sum_exp: &trial.output("log_sum_exp", self.count * rows)?,
            output: &trial.real_output("output", OF_OUTPUT, rows * width)?,
        };
        trial.backend.attention(forward)?;
        let output_grad = &trial.real_input("output_grad", rows * width, 1.0)?;
        let qkv_grad = &trial.real_output("qkv_grad", OF_GRADS, rows * 3 * width)?;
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
        trial.input("position_bias", count * heads, 2.0)?,
        trial.buffer("buckets", Expect::Exact, &buckets)?,
        trial.random("position_bias_grad", OF_GRADS, count * heads, 1.0)?,
    ])
}
