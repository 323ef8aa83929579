//! The conformance cases of attention.

use crate::ops::*;

pub fn cases(depth: Depth, precision: Precision) -> Vec<Case> {
    use Data::{Large, Plain};
    match depth {
        Depth::Quick => {
            let mut all = vec![
                Heads::new(2, 6).undropped().attend(&[5, 1, 3], Plain),
                Heads::new(2, 6).attend(&[5, 1, 3], Plain),
                Heads::new(1, 6).causal().biased(3, 2).attend(&[5], Plain),
                Heads::llama(2, 1, 6).normed().window(3).attend(&[5, 1, 3], Plain),
                Heads::new(2, 6).rotated().window(2).attend(&[5, 3], Plain),
                Heads::llama(1, 1, 16).normed().attend(&[3], Plain),
            ];
            if precision != Precision::F32 {
                all.extend([
                    Heads::new(1, 64).attend(&[67], Plain),
                    Heads::new(1, 64).undropped().causal().attend(&[1, 19], Plain),
                    Heads::new(1, 64).biased(32, 9).attend(&[35], Plain),
                    Heads::new(1, 32).causal().attend(&[67], Plain),
                    Heads::new(1, 32).undropped().attend(&[19, 1], Plain),
                    Heads::llama(2, 1, 128).normed().window(5).attend(&[13], Plain),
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
            Heads::llama(2, 1, 8).normed().attend(&[], Plain),
            Heads::llama(3, 1, 64).attend(&[1, 131, 2], Plain),
            Heads { qkv_bias: true, ..Heads::llama(2, 1, 64) }.attend(&[33, 70], Plain),
            Heads::llama(2, 1, 128).normed().attend(&[70, 1], Plain),
            Heads::llama(2, 2, 64).window(70).attend(&[261], Plain),
            Heads::llama(3, 1, 26).window(1).attend(&[33, 7], Plain),
            Heads { dropout: true, ..Heads::llama(2, 1, 10) }.window(40).attend(&[2, 261], Plain),
            Heads::new(1, 64).rotated().window(65).attend(&[261], Plain),
            Heads::new(2, 8).undropped().rotated().window(9).attend(&[200, 9], Plain),
            Heads::new(2, 8).grouped(1).normed().window(50).biased(32, 40).attend(&[150], Plain),
            Heads::new(2, 64).grouped(1).window(20).biased(32, 40).attend(&[150], Plain),
            Heads::new(1, 128).rotated().window(30).attend(&[2, 140], Plain),
            Heads::llama(4, 2, 32).window(1).attend(&[70], Plain),
            Heads::llama(4, 2, 32).normed().window(17).attend(&[1, 100], Plain),
            Heads::new(4, 7).grouped(2).normed().attend(&[9, 2], Plain),
            Heads::llama(1, 1, 80).normed().attend(&[9], Plain),
        ],
        Depth::Production => vec![
            Heads::new(12, 64).attend(&lengths(64, 128), Plain),
            Heads::new(16, 64).attend(&lengths(10, 512), Plain),
            Heads::new(12, 32).undropped().attend(&lengths(8, 512), Plain),
            Heads::new(12, 64).causal().attend(&lengths(4, 1024), Plain),
            Heads::new(12, 64).biased(32, 128).attend(&lengths(8, 512), Plain),
            // SmolLM2-135M, with many short documents.
            Heads::llama(9, 3, 64).attend(&[&[2048], &lengths(60, 64)[..]].concat(), Plain),
            // Qwen3-0.6B, Llama 3.2 1B and Llama 3 8B.
            Heads::llama(16, 8, 128).normed().attend(&[1500, 1, 548], Plain),
            Heads::llama(32, 8, 64).attend(&[77, 2048], Plain),
            Heads::llama(32, 8, 128).attend(&[1100, 300], Plain),
            // One group of Mistral's heads, beyond its window, and ModernBERT's local layers.
            Heads::llama(4, 1, 128).window(4096).attend(&[5000], Plain),
            Heads::new(12, 64).undropped().rotated().window(65).attend(&[3000, 100], Plain),
        ],
    }
}

/// `count` lengths between a quarter of `longest` and all of it.
fn lengths(count: u32, longest: u32) -> Vec<u32> {
    (0..count).map(|index| longest - index * 37 % (longest * 3 / 4)).collect()
}

/// Tensor cores take the probabilities rounded.
const OF_OUTPUT: u32 = 8;
/// The gradients of the scores are differences from a mean that comes of the rounded output.
const OF_GRADS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub count: usize,
    pub key_value_heads: usize,
    pub size: usize,
    pub dropout: bool,
    pub causal: bool,
    pub window: Option<usize>,
    pub qk_norm: bool,
    pub rotary: bool,
    /// The buckets and the reach of a position bias.
    pub bias: Option<(usize, usize)>,
    /// Whether the backward pass sums the gradient of the bias of the layer before.
    pub qkv_bias: bool,
}

impl Heads {
    /// As BERT's are in training.
    pub fn new(count: usize, size: usize) -> Self {
        Self {
            count,
            key_value_heads: count,
            size,
            dropout: true,
            causal: false,
            window: None,
            qk_norm: false,
            rotary: false,
            bias: None,
            qkv_bias: true,
        }
    }

    pub fn llama(count: usize, key_value_heads: usize, size: usize) -> Self {
        let heads = Self { qkv_bias: false, ..Self::new(count, size) };
        heads.grouped(key_value_heads).undropped().causal().rotated()
    }

    pub fn grouped(self, key_value_heads: usize) -> Self {
        Self { key_value_heads, ..self }
    }

    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    pub fn normed(self) -> Self {
        Self { qk_norm: true, ..self }
    }

    pub fn rotated(self) -> Self {
        Self { rotary: true, ..self }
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
        let prepared_heads = self.count + self.key_value_heads;
        let qkv_width = (prepared_heads + self.key_value_heads) * self.size;
        let tiles: Vec<u32> = Sequences::tiles(starts).flatten().collect();
        let device_tiles = &trial.buffer("device_tiles", Expect::Exact, &tiles)?;
        let origins = trial.origins(rows)?;
        let bias = self.bias.map(|shape| position_bias(trial, shape, self.count)).transpose()?;
        let mut qkv = trial.values(rows * qkv_width, 2.0);
        let queries_and_keys =
            qkv.chunks_mut(qkv_width).flat_map(|row| &mut row[..prepared_heads * self.size]);
        queries_and_keys.for_each(|value| *value *= sharpness);
        let norm =
            self.qk_norm.then(|| qk_norm(trial, rows * prepared_heads, self.size)).transpose()?;
        let rotary = self.rotary.then(|| rotary_table(trial, rows, self.size / 2)).transpose()?;
        let is_prepared = self.qk_norm || self.rotary;
        let of_qkv = if is_prepared { Expect::Rounded(1) } else { Expect::Exact };
        // A query and a key that were normalised or rotated are each rounded before they meet.
        let of_totals = if is_prepared { Expect::Rounded(2) } else { Expect::Close };
        // That moves each weight, which shows most in the large rows of queries that see few keys.
        let rounded = |times, width| match is_prepared {
            true => Expect::RoundedByRow { times, width },
            false => Expect::Rounded(times),
        };
        let forward = Attention {
            heads: self.count,
            key_value_heads: self.key_value_heads,
            head_size: self.size,
            sequences: Sequences { starts, device_tiles },
            causal: self.causal,
            window: self.window,
            position_bias: bias.as_ref().map(|[table, buckets, _]| PositionBias { table, buckets }),
            qk_norm: norm.as_ref().map(|[gains, normalised, inverse_deviation, _]| QkNorm {
                epsilon: 1e-2,
                gains,
                normalised,
                inverse_deviation,
            }),
            rotary: rotary.as_ref(),
            qkv: &trial.tensor("qkv", of_qkv, &qkv)?,
            dropout: self.dropout.then(|| Trial::dropout(&origins)),
            log_sum_exp: &trial.buffer(
                "log_sum_exp",
                of_totals,
                &vec![f32::NAN; self.count * rows],
            )?,
            output: &trial.output("output", rounded(OF_OUTPUT, width), rows * width)?,
        };
        trial.backend.attention(forward)?;
        let op = AttentionBackward {
            forward,
            output_grad: &trial.input("output_grad", rows * width, 1.0)?,
            qkv_grad: &trial.output("qkv_grad", rounded(OF_GRADS, qkv_width), rows * qkv_width)?,
            position_bias_grad: bias.as_ref().map(|[.., grad]| grad),
            qk_gains_grad: norm.as_ref().map(|[.., grad]| grad),
            qkv_bias_grad: None,
        };
        let sums = &trial.f32_random("qkv_bias_grad", Expect::Rounded(OF_GRADS), qkv_width, 1.0)?;
        let qkv_bias_grad = self.qkv_bias.then_some(sums);
        trial.backend.attention_backward(AttentionBackward { qkv_bias_grad, ..op })
    }
}

/// The gains, the two outputs and the gains' gradient, for `heads` heads in all.
fn qk_norm(trial: &mut Trial<'_>, heads: usize, size: usize) -> Result<[Buffer; 4]> {
    Ok([
        trial.f32_input("gains", 2 * size, 2.0)?,
        trial.output("normalised", Expect::Rounded(1), heads * size)?,
        trial.f32_output("inverse_deviation", heads)?,
        trial.f32_random("qk_gains_grad", Expect::Rounded(OF_GRADS), 2 * size, 1.0)?,
    ])
}

/// Any numbers serve, and ones that are no rotation also tell its transpose from its inverse.
fn rotary_table(trial: &mut Trial<'_>, rows: usize, pairs: usize) -> Result<Buffer> {
    trial.f32_input("rotary", rows * 2 * pairs, 1.0)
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
        trial.f32_random("position_bias_grad", Expect::Rounded(OF_GRADS), count * heads, 1.0)?,
    ])
}
