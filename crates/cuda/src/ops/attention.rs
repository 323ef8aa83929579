//! Attention: on tensor cores where the card, the precision and the head size allow, else plain.

pub mod fused;
mod plan;
mod prepare;

use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, PositionBias, Sequences};
use coord_nvidia::{Block, Matrix, Span};

use self::fused::{Fused, QUERY_WORDS};
use self::plan::{Plan, Rows};
use super::*;
use crate::launch::{WARPS, warp_per_row};
use crate::sums::add_partial_sums;

/// As in attention.cu.
const PLAIN_BLOCK: Block = Block { threads: 256, shared_bytes: 0 };

impl Kernel for Attention<'_> {
    const SOURCE: &'static str = source!(
        "sequences.cu",
        "prepare.cu",
        "attention.cu",
        "tensor_cores.cu",
        "fused_bias.cu",
        "fused_tiles.cu",
        "fused_attention.cu",
        "fused_gradients.cu"
    );

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let plan = &Plan::new(gpu, &self)?;
        prepare::forward(plan, self.qk_norm)?;
        match Fused::chosen(plan, [None; 2]) {
            Some(fused) => fused.forward(plan),
            None => {
                let last = [plan.log_sum_exp, plan.output, gpu.fault.span()].map(Into::into);
                plan.launch(c"attention", plain_grid(plan, Rows::Queries), PLAIN_BLOCK, &last)
            }
        }
    }
}

impl Kernel for AttentionBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        let limits = sizing.limits;
        let tiles = Sequences::most_tiles(limits.rows, limits.sequences);
        let buckets = if limits.position_bias { PositionBias::MAX_BUCKETS } else { 0 };
        let attention = Words {
            partial_sums: limits.heads * tiles * WARPS * buckets,
            values: limits.heads * limits.rows * QUERY_WORDS,
        };
        attention.max(prepare::scratch(sizing))
    }

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let plan = &Plan::new(gpu, &self.forward)?;
        if plan.rows == 0 {
            return Ok(());
        }
        let output_grad = gpu.tensor(self.output_grad)?;
        let qkv_grad = gpu.tensor(self.qkv_grad)?;
        let fused = Fused::chosen(plan, [output_grad, qkv_grad].map(Some));
        // Each tile, or each of its warps, leaves a part of a bias's gradient.
        let parts = plan.tiles * if fused.is_some() { WARPS } else { 1 };
        let entries = self.position_bias_grad.map_or(0, Buffer::len);
        let partial = take(&gpu.scratch()?.partial_sums, parts * entries)?;
        match fused {
            Some(fused) => fused.backward(plan, [output_grad, qkv_grad, partial])?,
            None => plain_backward(plan, [output_grad, qkv_grad, partial])?,
        }
        if let Some(bias_grad) = self.position_bias_grad {
            add_partial_sums(gpu, Matrix::new(partial, parts, entries)?, gpu.words(bias_grad)?)?;
        }
        let Some((norm, gains_grad)) = self.forward.qk_norm.zip(self.qk_gains_grad) else {
            return Ok(());
        };
        prepare::norm_backward(plan, norm, qkv_grad, gpu.words(gains_grad)?)
    }
}

/// A plain kernel's block writes one tile of a head's columns.
fn plain_grid(plan: &Plan<'_>, rows: Rows) -> [usize; 3] {
    let [tiles, heads, _] = plan.grid(rows);
    [tiles, heads, plan.head_size.div_ceil(Sequences::TILE)]
}

fn plain_backward(plan: &Plan<'_>, [output_grad, qkv_grad, partial]: [Span; 3]) -> Result<()> {
    let Plan { gpu, rows, heads, head_size, log_sum_exp, .. } = *plan;
    let mean_grad = take(&gpu.scratch()?.values, heads * rows)?;
    launch!(gpu, c"attention_mean_grad", [warp_per_row(rows)[0], heads, 1];
        plan.output, output_grad, rows, head_size, mean_grad)?;
    let last = [log_sum_exp, mean_grad, output_grad, qkv_grad, partial].map(Into::into);
    plan.launch(c"attention_query_grad", plain_grid(plan, Rows::Queries), PLAIN_BLOCK, &last)?;
    let by_keys = plain_grid(plan, Rows::Keys);
    plan.launch(c"attention_key_value_grad", by_keys, PLAIN_BLOCK, &last[..4])?;
    prepare::rotate_back(plan, qkv_grad)
}
