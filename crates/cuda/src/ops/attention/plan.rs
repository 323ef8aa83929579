//! What all the kernels of one attention are given.

use std::ffi::CStr;

use anyhow::Result;
use coord_compute::ops::{Attention, PositionBias, Sequences};
use coord_nvidia::{Argument, Block, MOST_ARGUMENTS, Span};

use crate::gpu::Gpu;
use crate::launch::{Launch, Operand, Work, word_pair};

/// Further than any sequence is long, and yet an `int` holds its sum with a row.
const UNBOUNDED: usize = 1 << 30;

/// Attention's three kernels. A block owns keys in the last, and queries in the others.
#[derive(Clone, Copy)]
pub enum Pass {
    Forward,
    QueryGrad,
    KeyValueGrad,
}

impl Pass {
    /// The products that it makes of each pair of tiles. Both gradients compute the scores again.
    fn products(self) -> usize {
        match self {
            Self::Forward => 2,
            Self::QueryGrad => 3,
            Self::KeyValueGrad => 4,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub gpu: &'a Gpu<'a>,
    pub rows: usize,
    pub tiles: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
    pub has_position_bias: bool,
    pub qkv: Span,
    pub rotary: Option<Span>,
    pub log_sum_exp: Span,
    pub output: Span,
    pub has_dropout: bool,
    starts: &'a [u32],
    /// How many keys a query sees before itself, and after.
    reach: [usize; 2],
    /// `struct Sequences` of sequences.cu.
    sequences: Argument,
    masks: Argument,
    /// `struct PositionBias` of sequences.cu.
    bias: Argument,
}

impl<'a> Plan<'a> {
    pub fn new(gpu: &'a Gpu<'a>, op: &Attention<'a>) -> Result<Self> {
        let rows = op.sequences.rows();
        let tiles = gpu.words(op.sequences.device_tiles)?;
        let behind = op.window.map_or(UNBOUNDED, |window| UNBOUNDED.min(window - 1));
        let ahead = if op.causal { 0 } else { behind };
        let bias = match op.position_bias {
            Some(PositionBias { table, buckets }) => {
                let sizes = word_pair(buckets.len() / 2, table.len() / op.heads);
                Argument([gpu.words(table)?.address(), gpu.words(buckets)?.address(), sizes])
            }
            None => Argument::default(),
        };
        Ok(Self {
            gpu,
            rows,
            tiles: tiles.len() / 3,
            heads: op.heads,
            key_value_heads: op.key_value_heads,
            head_size: op.head_size,
            has_position_bias: op.position_bias.is_some(),
            qkv: gpu.tensor(op.qkv)?,
            rotary: gpu.optional_words(op.rotary)?,
            log_sum_exp: gpu.words(op.log_sum_exp)?,
            output: gpu.tensor(op.output)?,
            has_dropout: op.dropout.is_some(),
            starts: op.sequences.starts,
            reach: [behind, ahead],
            sequences: Argument([tiles.address(), word_pair(rows, behind), word_pair(ahead, 0)]),
            masks: gpu.masks(op.dropout)?,
            bias,
        })
    }

    /// `struct Heads` of sequences.cu.
    pub fn shape(&self) -> Argument {
        let scale = 1.0 / (self.head_size as f32).sqrt();
        Argument([
            self.rotary.unwrap_or_default().address(),
            word_pair(self.heads, self.key_value_heads),
            word_pair(self.head_size, scale.to_bits() as usize),
        ])
    }

    pub fn grid(&self, pass: Pass) -> [usize; 3] {
        match pass {
            Pass::Forward | Pass::QueryGrad => [self.tiles, self.heads, 1],
            Pass::KeyValueGrad => [self.tiles, self.key_value_heads, 1],
        }
    }

    /// The part of `qkv_grad` that a pass writes.
    pub fn written(&self, pass: Pass, qkv_grad: Span) -> Operand {
        let of_queries = self.output.bytes();
        let bytes = match pass {
            Pass::KeyValueGrad => qkv_grad.bytes() - of_queries,
            _ => of_queries,
        };
        Operand { bytes, ..qkv_grad.into() }
    }

    /// The pairs of tiles that meet, in all heads, as `Share` of sequences.cu has them for queries.
    pub fn tile_pairs(&self) -> u64 {
        let [behind, ahead] = self.reach;
        let of_tile = |[_, length, row]: [usize; 3]| {
            let keys = row.saturating_sub(behind)..length.min(row + Sequences::TILE + ahead);
            keys.len().div_ceil(Sequences::TILE)
        };
        let tiles = Sequences::tiles(self.starts).map(|tile| tile.map(|word| word as usize));
        (tiles.map(of_tile).sum::<usize>() * self.heads) as u64
    }

    pub fn flops(&self, pass: Pass) -> u64 {
        self.tile_pairs() * (pass.products() * 2 * Sequences::TILE.pow(2) * self.head_size) as u64
    }

    /// Launches a kernel that takes `ATTENTION_PARAMETERS`, and then `last`.
    pub fn launch(
        &self,
        kernel: &'static CStr,
        grid: [usize; 3],
        block: Block,
        last: &[Operand],
        work: &dyn Fn() -> Work,
    ) -> Result<()> {
        let settings = [self.sequences, self.shape(), self.masks, self.bias].map(Operand::from);
        let given = [self.qkv.into()].into_iter().chain(settings).chain(last.iter().copied());
        let mut operands = [Operand::default(); MOST_ARGUMENTS];
        let count = operands.iter_mut().zip(given).map(|(to, from)| *to = from).count();
        self.gpu.queue.launch(Launch { kernel, grid, block, operands: &operands[..count], work })
    }
}
