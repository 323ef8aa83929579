//! Attention on tensor cores, and when a job cannot have it.

use std::ffi::CStr;
use std::fmt;

use anyhow::Result;
use coord_compute::Element;
use coord_compute::ops::Sequences;
use coord_job::Precision;
use coord_nvidia::{Argument, Block, Span};

use super::plan::{Plan, Rows};
use crate::CudaBackend;
use crate::launch::{THREADS, WIDE, in_packs};
use crate::scratch::take;

/// The size of `struct Query` in fused_gradients.cu.
pub const QUERY_WORDS: usize = 4;
/// Turing.
const FIRST_ARCHITECTURE: i32 = 75;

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

/// The kernels for one head size.
#[derive(Clone, Copy)]
pub struct Fused {
    forward: &'static CStr,
    query_grad: &'static CStr,
    key_value_grad: &'static CStr,
    block: Block,
    /// Whether the next tiles are copied during the work on the present ones.
    leads: bool,
}

impl Fused {
    pub fn new(gpu: &CudaBackend, head_size: usize, biased: bool) -> Result<Self, Obstacle> {
        let device = gpu.stream.device();
        if device.architecture() < FIRST_ARCHITECTURE {
            return Err(Obstacle::OldCard);
        }
        if gpu.precision == Precision::F32 {
            return Err(Obstacle::F32 { architecture: device.gpu().architecture });
        }
        let [forward, query_grad, key_value_grad] = match (head_size, biased) {
            (32, false) => {
                [c"fused_attention_32", c"fused_query_grad_32", c"fused_key_value_grad_32"]
            }
            (64, false) => {
                [c"fused_attention_64", c"fused_query_grad_64", c"fused_key_value_grad_64"]
            }
            (128, false) => {
                [c"fused_attention_128", c"fused_query_grad_128", c"fused_key_value_grad_128"]
            }
            (64, true) => [
                c"fused_attention_biased_64",
                c"fused_query_grad_biased_64",
                c"fused_key_value_grad_biased_64",
            ],
            (_, false) => return Err(Obstacle::HeadSize(head_size)),
            (_, true) => return Err(Obstacle::BiasedHeadSize(head_size)),
        };
        // The size of `struct TilePair` in fused_tiles.cu.
        let stage = 2 * Sequences::TILE * (head_size + WIDE) * Element::from(gpu.precision).bytes();
        // A second block on the multiprocessor hides more waiting than a second stage does.
        let leads = 2 * (2 * stage) <= device.most_shared_bytes();
        let block = Block { threads: THREADS, shared_bytes: if leads { 2 * stage } else { stage } };
        Ok(Self { forward, query_grad, key_value_grad, block, leads })
    }

    /// `None` if the plain kernels are to run. `grads` are the backward pass's further matrices.
    pub(super) fn chosen(plan: &Plan<'_>, grads: [Option<Span>; 2]) -> Option<Self> {
        let Plan { gpu, head_size, .. } = *plan;
        let spans = [Some(plan.qkv), Some(plan.output), plan.rotary, grads[0], grads[1]];
        let is_allowed = gpu.paths.fused_attention && in_packs(head_size, &spans);
        Self::new(gpu, head_size, plan.has_position_bias).ok().filter(|_| is_allowed)
    }

    fn lead(self) -> Argument {
        self.leads.into()
    }

    pub(super) fn forward(self, plan: &Plan<'_>) -> Result<()> {
        let fault = plan.gpu.fault.span();
        let last = [self.lead(), plan.log_sum_exp.into(), plan.output.into(), fault.into()];
        plan.launch(self.forward, plan.grid(Rows::Queries), self.block, &last)
    }

    /// It also carries the gradient back through the rotation.
    pub(super) fn backward(self, plan: &Plan<'_>, spans: [Span; 3]) -> Result<()> {
        let notes = take(&plan.gpu.scratch()?.values, QUERY_WORDS * plan.log_sum_exp.len())?;
        let [output_grad, qkv_grad, partial] = spans.map(Argument::from);
        let [totals, output, notes] = [plan.log_sum_exp, plan.output, notes].map(Argument::from);
        let last = [self.lead(), totals, output, notes, output_grad, qkv_grad, partial];
        plan.launch(self.query_grad, plan.grid(Rows::Queries), self.block, &last)?;
        let last = [self.lead(), notes, output_grad, qkv_grad];
        plan.launch(self.key_value_grad, plan.grid(Rows::Keys), self.block, &last)
    }
}
