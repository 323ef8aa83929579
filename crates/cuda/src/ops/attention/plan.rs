//! What all the kernels of one attention are given.

use std::ffi::CStr;

use anyhow::Result;
use coord_compute::ops::{Attention, PositionBias};
use coord_nvidia::{Argument, Block, MOST_ARGUMENTS, Span};

use crate::CudaBackend;
use crate::launch::word_pair;

/// Further than any sequence is long, and yet an `int` holds its sum with a row.
const UNBOUNDED: usize = 1 << 30;

/// What the rows are that a block owns.
#[derive(Clone, Copy)]
pub enum Rows {
    Queries,
    Keys,
}

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub gpu: &'a CudaBackend,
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
    /// `struct Sequences` of sequences.cu.
    sequences: Argument,
    masks: Argument,
    /// `struct PositionBias` of sequences.cu.
    bias: Argument,
}

impl<'a> Plan<'a> {
    pub fn new(gpu: &'a CudaBackend, op: &Attention<'_>) -> Result<Self> {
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

    pub fn grid(&self, rows: Rows) -> [usize; 3] {
        match rows {
            Rows::Queries => [self.tiles, self.heads, 1],
            Rows::Keys => [self.tiles, self.key_value_heads, 1],
        }
    }

    /// Launches a kernel that takes `ATTENTION_PARAMETERS`, and then `last`.
    pub fn launch(
        &self,
        kernel: &'static CStr,
        grid: [usize; 3],
        block: Block,
        last: &[Argument],
    ) -> Result<()> {
        let first = [self.qkv.into(), self.sequences, self.shape(), self.masks, self.bias];
        let mut arguments = [Argument::default(); MOST_ARGUMENTS];
        arguments.iter_mut().zip(first.iter().chain(last)).for_each(|(to, from)| *to = *from);
        self.gpu.launch(kernel, grid, block, &arguments[..first.len() + last.len()])
    }
}
