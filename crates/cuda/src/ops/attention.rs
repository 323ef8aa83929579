//! Attention: on tensor cores where the card, the precision and the head size allow, else plain.

pub mod fused;
mod plan;
mod prepare;

use std::ffi::CStr;

use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, PositionBias, Sequences};
use coord_nvidia::{Block, Matrix};

use self::fused::{Fused, Grads, QUERY_WORDS};
use self::plan::{Pass, Plan};
use super::*;
use crate::launch::{Operand, WARPS, Work, warp_per_row};
use crate::sums::{add_column_sums, add_partial_sums};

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

    fn run(self, gpu: &Gpu) -> Result<()> {
        let plan = &Plan::new(gpu, &self)?;
        prepare::forward(plan, self.qk_norm)?;
        match Fused::chosen(plan, [None; 2]) {
            Some(fused) => fused.forward(plan),
            None => {
                let last = [plan.log_sum_exp, plan.output, gpu.fault].map(Into::into);
                launch_plain(plan, c"attention", Pass::Forward, &last)
            }
        }
    }
}

impl Kernel for AttentionBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        let limits = sizing.limits;
        let tiles = Sequences::most_tiles(limits.rows, limits.sequences);
        let buckets = if limits.position_bias { PositionBias::MAX_BUCKETS } else { 0 };
        let column_sums = most_summed_tiles(limits.rows) * 3 * limits.heads * limits.head_size;
        let attention = Words {
            partial_sums: column_sums + limits.heads * tiles * WARPS * buckets,
            values: limits.heads * limits.rows * QUERY_WORDS,
        };
        attention.max(prepare::scratch(sizing))
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let plan = &Plan::new(gpu, &self.forward)?;
        if plan.rows == 0 {
            return Ok(());
        }
        let output = gpu.tensor(self.output_grad)?;
        let qkv = gpu.tensor(self.qkv_grad)?;
        let fused = Fused::chosen(plan, [output, qkv].map(Some));
        // Each tile, or each of its warps, leaves a part of a position bias's gradient.
        let parts = plan.tiles * if fused.is_some() { WARPS } else { 1 };
        let entries = self.position_bias_grad.map_or(0, Buffer::len);
        let width = self.forward.qkv_width();
        // QK-norm changes the gradient after the fused kernels have stored it.
        let sums_tiles = self.qkv_bias_grad.is_some()
            && gpu.paths.has(Path::BiasSums)
            && fused.is_some()
            && self.forward.qk_norm.is_none()
            && plan.tiles <= most_summed_tiles(plan.rows);
        let sums_len = if sums_tiles { plan.tiles * width } else { 0 };
        let partial = take(gpu.scratch()?.partial_sums, sums_len + parts * entries)?;
        let grads = Grads {
            output,
            qkv,
            position_bias: partial.slice(sums_len..partial.len())?,
            column_sums: sums_tiles.then_some(partial.slice(0..sums_len)?),
        };
        match fused {
            Some(fused) => fused.backward(plan, grads)?,
            None => plain_backward(plan, grads)?,
        }
        if let Some(sums) = gpu.optional_words(self.position_bias_grad)? {
            add_partial_sums(gpu, Matrix::new(grads.position_bias, parts, entries)?, &[sums])?;
        }
        if let Some((norm, gains_grad)) = self.forward.qk_norm.zip(self.qk_gains_grad) {
            prepare::norm_backward(plan, norm, qkv, gpu.words(gains_grad)?)?;
        }
        let Some(sums) = gpu.optional_words(self.qkv_bias_grad)? else { return Ok(()) };
        match grads.column_sums {
            Some(partial) => {
                add_partial_sums(gpu, Matrix::new(partial, plan.tiles, width)?, &[sums])
            }
            None => add_column_sums(gpu, Matrix::new(qkv, plan.rows, width)?, None, sums),
        }
    }
}

/// The sums of many short documents' tiles would take more memory, and spare little reading.
fn most_summed_tiles(rows: usize) -> usize {
    2 * rows / Sequences::TILE + 8
}

/// A plain kernel's block writes one tile of a head's columns.
fn launch_plain(
    plan: &Plan<'_>,
    kernel: &'static CStr,
    pass: Pass,
    last: &[Operand],
) -> Result<()> {
    let [tiles, heads, _] = plan.grid(pass);
    let grid = [tiles, heads, plan.head_size.div_ceil(Sequences::TILE)];
    plan.launch(kernel, grid, PLAIN_BLOCK, last, &|| Work::without_tensor_cores(plan.flops(pass)))
}

fn plain_backward(plan: &Plan<'_>, grads: Grads) -> Result<()> {
    let Plan { gpu, rows, heads, head_size, log_sum_exp, .. } = *plan;
    let mean_grad = take(gpu.scratch()?.values, heads * rows)?;
    launch!(gpu, c"attention_mean_grad", [warp_per_row(rows)[0], heads, 1];
        plan.output, grads.output, rows, head_size, mean_grad)?;
    let [totals, means, output_grad, partial] =
        [log_sum_exp, mean_grad, grads.output, grads.position_bias].map(Operand::from);
    for (kernel, pass) in [
        (c"attention_query_grad", Pass::QueryGrad),
        (c"attention_key_value_grad", Pass::KeyValueGrad),
    ] {
        // The second has no last parameter.
        let last = [totals, means, output_grad, plan.written(pass, grads.qkv), partial];
        launch_plain(plan, kernel, pass, &last)?;
    }
    prepare::rotate_back(plan, grads.qkv)
}
