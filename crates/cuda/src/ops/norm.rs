//! LayerNorm.

use coord_compute::ops::{AddNorm, AddNormBackward};
use coord_nvidia::{Argument, Matrix};

use super::*;
use crate::launch::{WARPS, warp_per_row};
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

/// The widest row that a warp holds in registers: `HELD · WARP · WIDE` of numbers.cu.
const HELD_COLUMNS: usize = 1024;
/// As in norm.cu: the blocks of the fused backward pass that share a multiprocessor.
const RESIDENT_BLOCKS: usize = 3;

fn is_fused(gpu: &CudaBackend, width: usize, wide: bool) -> bool {
    gpu.paths.fused_norm && wide && width <= HELD_COLUMNS
}

impl Kernel for AddNorm<'_> {
    const SOURCE: &'static str = source!("norm.cu");

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let rows = self.inverse_deviation.len();
        let width = self.width;
        let input = gpu.tensor(self.input)?;
        let output = gpu.tensor(self.output)?;
        let residual = gpu.optional_tensor(self.residual)?;
        let sum = gpu.optional_tensor(self.sum)?;
        let gain = gpu.words(self.gain)?;
        let bias = gpu.words(self.bias.expect("TODO"))?;
        let wide =
            gpu.wide(width, &[Some(input), Some(output), residual, sum, Some(gain), Some(bias)]);
        // The fused kernel has no last parameter.
        let kernel = if is_fused(gpu, width, wide) { c"fused_add_norm" } else { c"add_norm" };
        launch!(gpu, kernel, warp_per_row(rows);
            input, residual, sum, gain, bias, gpu.words(self.inverse_deviation)?, output, rows,
            width, self.epsilon, gpu.masks(self.dropout)?, wide)
    }
}

impl Kernel for AddNormBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        let width = sizing.limits.width;
        let fused = RESIDENT_BLOCKS * sizing.multiprocessors * 2 * width.min(HELD_COLUMNS);
        Words::of_sums(fused.max(FirstStage::most_words(sizing.multiprocessors, width)))
    }

    fn run(self, gpu: &CudaBackend) -> Result<()> {
        let rows = self.inverse_deviation.len();
        let width = self.width;
        let grad = gpu.matrix(self.grad, [rows, width])?;
        let input_grad = gpu.tensor(self.input_grad)?;
        let normalised = gpu.tensor(self.normalised)?;
        let gain = gpu.words(self.gain)?;
        let gain_grad = gpu.words(self.gain_grad)?;
        let bias_grad = gpu.words(self.bias_grad.expect("TODO"))?;
        let inverse_deviation = gpu.words(self.inverse_deviation)?;
        let sum_grad = gpu.optional_tensor(self.sum_grad)?;
        let masks = gpu.masks(self.dropout)?;
        let launch = |kernel, grid, last: Argument| {
            launch!(gpu, kernel, grid;
                normalised, inverse_deviation, gain, grad.span(), sum_grad, input_grad, rows, width,
                masks, last)
        };

        let spans = [Some(grad.span()), Some(input_grad), Some(normalised), Some(gain), sum_grad];
        let wide = gpu.wide(width, &spans);
        if !is_fused(gpu, width, wide) {
            add_column_sums(gpu, grad, Some(normalised), gain_grad)?;
            add_column_sums(gpu, grad, None, bias_grad)?;
            return launch(c"add_norm_backward", warp_per_row(rows), wide.into());
        }
        let resident = RESIDENT_BLOCKS * gpu.stream.device().multiprocessors();
        let blocks = rows.div_ceil(2 * WARPS).min(resident);
        let partial = take(&gpu.scratch()?.partial_sums, blocks * 2 * width)?;
        launch(c"fused_add_norm_backward", [blocks, 1, 1], partial.into())?;
        let partial = Matrix::new(partial, blocks, 2 * width)?;
        add_partial_sums(gpu, partial.columns(0..width)?, gain_grad)?;
        add_partial_sums(gpu, partial.columns(width..2 * width)?, bias_grad)
    }
}
