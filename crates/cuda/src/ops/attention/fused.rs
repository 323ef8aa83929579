//! Attention on tensor cores, and when a job cannot have it.

use std::ffi::CStr;
use std::fmt;

use anyhow::Result;
use coord_compute::Element;
use coord_compute::ops::Sequences;
use coord_job::Precision;
use coord_nvidia::{Block, Span};

use super::plan::{Pass, Plan};
use crate::gpu::{Gpu, Hardware};
use crate::launch::{Operand, THREADS, WIDE, Work, in_packs, moving};
use crate::paths::Path;
use crate::scratch::take;

/// The size of `struct Query` in fused_gradients.cu.
pub const QUERY_WORDS: usize = 4;
/// Turing.
const FIRST_ARCHITECTURE: u32 = 75;

/// What keeps attention off the tensor cores.
pub enum Obstacle {
    OldCard,
    F32 { architecture: u32 },
    HeadSize(usize),
    BiasedHeadSize(usize),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OldCard => {
                write!(formatter, "the card is older than Turing (sm_{FIRST_ARCHITECTURE})")
            }
            Self::F32 { architecture } => write!(
                formatter,
                "the precision is f32; tensor cores take --precision {}",
                Precision::best_for(architecture)
            ),
            Self::HeadSize(size) => {
                write!(formatter, "the head size is {size}; tensor cores take 32, 64 or 128")
            }
            Self::BiasedHeadSize(size) => write!(
                formatter,
                "the head size is {size}; with a position bias, tensor cores take only 64"
            ),
        }
    }
}

/// A kernel, and the instructions that it issues for 16 rows that meet a whole tile, without
/// dropout. They are counted in the code for sm_90, and tests/peers/test_budgets.py holds them to it.
type Variant = (&'static CStr, u64);
/// What dropout's masks add to those.
const DROPOUT_INSTRUCTIONS: u64 = 335;

/// For each [`Pass`].
fn variants(head_size: usize, biased: bool, tall: bool) -> Result<[Variant; 3], Obstacle> {
    Ok(match (head_size, biased) {
        (32, false) => [
            (c"fused_attention_32", 348),
            (c"fused_query_grad_32", 375),
            (c"fused_key_value_grad_32", 486),
        ],
        (64, false) if tall => [
            (c"fused_attention_tall_64", 349),
            (c"fused_query_grad_tall_64", 384),
            (c"fused_key_value_grad_tall_64", 504),
        ],
        (64, false) => [
            (c"fused_attention_64", 419),
            (c"fused_query_grad_64", 458),
            (c"fused_key_value_grad_64", 671),
        ],
        (128, false) => [
            (c"fused_attention_128", 564),
            (c"fused_query_grad_128", 618),
            (c"fused_key_value_grad_128", 1008),
        ],
        (64, true) => [
            (c"fused_attention_biased_64", 513),
            (c"fused_query_grad_biased_64", 1002),
            (c"fused_key_value_grad_biased_64", 676),
        ],
        (_, false) => return Err(Obstacle::HeadSize(head_size)),
        (_, true) => return Err(Obstacle::BiasedHeadSize(head_size)),
    })
}

/// `HAS_TALL_WARPS` of fused_tiles.cu.
fn has_tall_warps(architecture: u32) -> bool {
    architecture == 80 || (90..110).contains(&architecture)
}

/// The kernels for one head size.
#[derive(Clone, Copy)]
pub struct Fused {
    variants: [Variant; 3],
    block: Block,
    /// Whether the next tiles are copied during the work on the present ones.
    leads: bool,
}

/// What the backward pass reads and writes beyond the forward pass's buffers.
#[derive(Clone, Copy)]
pub(super) struct Grads {
    pub output: Span,
    pub qkv: Span,
    /// The first stage of the sum for a position bias's gradient.
    pub position_bias: Span,
    /// Receives each tile's column sums of `qkv`.
    pub column_sums: Option<Span>,
}

impl Fused {
    pub fn new(gpu: &Gpu, head_size: usize, biased: bool) -> Result<Self, Obstacle> {
        let Hardware { architecture, most_shared_bytes, .. } = gpu.hardware;
        if architecture < FIRST_ARCHITECTURE {
            return Err(Obstacle::OldCard);
        }
        if gpu.precision == Precision::F32 {
            return Err(Obstacle::F32 { architecture });
        }
        // Larger heads, and a bias, leave no registers for 32 rows.
        let tall = gpu.paths.has(Path::TallWarps)
            && has_tall_warps(architecture)
            && head_size == 64
            && !biased;
        // The size of `struct TilePair` in fused_tiles.cu.
        let stage = 2 * Sequences::TILE * (head_size + WIDE) * Element::from(gpu.precision).bytes();
        // A second block on the multiprocessor hides more waiting than a second stage does.
        let leads = 2 * (2 * stage) <= most_shared_bytes;
        let block = Block {
            threads: if tall { THREADS / 2 } else { THREADS },
            shared_bytes: if leads { 2 * stage } else { stage },
        };
        Ok(Self { variants: variants(head_size, biased, tall)?, block, leads })
    }

    /// `None` if the plain kernels are to run. `grads` are the backward pass's further matrices.
    pub(super) fn chosen(plan: &Plan<'_>, grads: [Option<Span>; 2]) -> Option<Self> {
        let Plan { gpu, head_size, .. } = *plan;
        let spans = [Some(plan.qkv), Some(plan.output), plan.rotary, grads[0], grads[1]];
        let is_allowed = gpu.paths.has(Path::FusedAttention) && in_packs(head_size, &spans);
        Self::new(gpu, head_size, plan.has_position_bias).ok().filter(|_| is_allowed)
    }

    fn launch(self, plan: &Plan<'_>, pass: Pass, last: &[Operand]) -> Result<()> {
        let (kernel, instructions) = self.variants[pass as usize];
        let instructions = instructions + u64::from(plan.has_dropout) * DROPOUT_INSTRUCTIONS;
        plan.launch(kernel, plan.grid(pass), self.block, last, &|| Work {
            flops: plan.flops(pass),
            is_on_tensor_cores: true,
            instructions: plan.tile_pairs() * (Sequences::TILE / 16) as u64 * instructions,
            round_trips: 0,
        })
    }

    pub(super) fn forward(self, plan: &Plan<'_>) -> Result<()> {
        let [totals, output, fault] =
            [plan.log_sum_exp, plan.output, plan.gpu.fault].map(Into::into);
        self.launch(plan, Pass::Forward, &[self.leads.into(), totals, output, fault])
    }

    /// It also carries the gradient back through the rotation.
    pub(super) fn backward(self, plan: &Plan<'_>, grads: Grads) -> Result<()> {
        let notes = take(plan.gpu.scratch()?.values, QUERY_WORDS * plan.log_sum_exp.len())?;
        let [totals, output, notes, output_grad, partial] =
            [plan.log_sum_exp, plan.output, notes, grads.output, grads.position_bias]
                .map(Into::into);
        let lead = self.leads.into();
        let sums = moving(grads.column_sums.map_or(0, |it| it.bytes() / 2), grads.column_sums);
        let written = plan.written(Pass::QueryGrad, grads.qkv);
        let last = [lead, totals, output, notes, output_grad, written, sums, partial];
        self.launch(plan, Pass::QueryGrad, &last)?;
        let written = plan.written(Pass::KeyValueGrad, grads.qkv);
        self.launch(plan, Pass::KeyValueGrad, &[lead, notes, output_grad, written, sums])
    }
}
