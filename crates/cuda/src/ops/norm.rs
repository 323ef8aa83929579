//! LayerNorm and RMSNorm.

use coord_compute::ops::{AddNorm, AddNormBackward, NormKind};
use coord_job::Precision;
use coord_nvidia::Matrix;

use super::*;
use crate::launch::{MOST_WARPS, Operand, THREADS, WARP, WARPS, warp_per_row};
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

/// The columns that a warp holds in registers: `HELD · WARP · WIDE` of numbers.cu.
const HELD_COLUMNS: usize = 1024;
/// In the backward pass, the warps that hold such a row fill a multiprocessor.
pub const MOST_FUSED_COLUMNS: usize = MOST_WARPS * HELD_COLUMNS;

/// As in norm.cu: the blocks with short rows that do.
fn resident_blocks(precision: Precision) -> usize {
    if precision == Precision::F32 { 2 } else { 3 }
}

/// What holds a row while it is worked on.
#[derive(Clone, Copy)]
enum Holder {
    /// It is read again for each stage.
    Memory,
    Warp,
    Block {
        warps: usize,
    },
}

impl Holder {
    fn of(gpu: &Gpu, width: usize, wide: bool) -> Self {
        match width.div_ceil(HELD_COLUMNS) {
            _ if !(gpu.paths.has(Path::FusedNorm) && wide && width <= MOST_FUSED_COLUMNS) => {
                Self::Memory
            }
            1 => Self::Warp,
            warps => Self::Block { warps },
        }
    }
}

impl Kernel for AddNorm<'_> {
    const SOURCE: &'static str = source!("norm.cu");

    fn run(self, gpu: &Gpu) -> Result<()> {
        let rows = self.inverse_deviation.len();
        let width = self.width;
        let input = gpu.tensor(self.input)?;
        let output = gpu.tensor(self.output)?;
        let residual = gpu.optional_tensor(self.residual)?;
        let sum = gpu.optional_tensor(self.sum)?;
        let gain = gpu.words(self.gain)?;
        let bias = gpu.optional_words(self.bias)?;
        let wide = gpu.wide(width, &[Some(input), Some(output), residual, sum, Some(gain), bias]);
        let (kernel, grid, threads) = match Holder::of(gpu, width, wide) {
            Holder::Memory => (c"add_norm", warp_per_row(rows), THREADS),
            Holder::Warp => (c"fused_add_norm", warp_per_row(rows), THREADS),
            Holder::Block { warps } => (c"fused_long_add_norm", [rows, 1, 1], warps * WARP),
        };
        // The fused kernels have no last parameter.
        launch!(gpu, kernel, grid, threads;
            updated(input), residual, sum, gain, bias, gpu.words(self.inverse_deviation)?, output,
            rows, width, self.epsilon, gpu.masks(self.dropout)?, self.kind == NormKind::Layer, wide)
    }
}

impl Kernel for AddNormBackward<'_> {
    fn scratch(sizing: &Sizing) -> Words {
        let Sizing { precision, multiprocessors, limits } = *sizing;
        let columns = match limits.width {
            ..=HELD_COLUMNS => resident_blocks(precision) * limits.width,
            _ => MOST_FUSED_COLUMNS,
        };
        // Each block leaves three rows of sums, and has two rows to work on or more.
        let of_few_rows = limits.rows.div_ceil(2) * limits.width.min(MOST_FUSED_COLUMNS);
        let fused = 3 * of_few_rows.min(multiprocessors * columns);
        Words::of_sums(fused.max(FirstStage::most_words(multiprocessors, limits.width)))
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let rows = self.inverse_deviation.len();
        let width = self.width;
        let grad = gpu.matrix(self.grad, [rows, width])?;
        let input_grad = gpu.tensor(self.input_grad)?;
        let normalised = gpu.matrix(self.normalised, [rows, width])?;
        let gain = gpu.words(self.gain)?;
        let gain_grad = gpu.words(self.gain_grad)?;
        let bias_grad = gpu.optional_words(self.bias_grad)?;
        let inverse_deviation = gpu.words(self.inverse_deviation)?;
        let sum_grad = gpu.optional_tensor(self.sum_grad)?;
        let masks = gpu.masks(self.dropout)?;
        let launch = |kernel, grid, threads, last: [Operand; 3]| {
            launch!(gpu, kernel, grid, threads;
                normalised.span(), inverse_deviation, gain, updated(grad.span()), sum_grad,
                input_grad, rows, width, masks, self.kind == NormKind::Layer, last[0], last[1],
                last[2])
        };

        let input_bias_grad = gpu.optional_words(self.input_bias_grad)?;
        let sum_input_apart = || {
            let input_grad = Matrix::new(input_grad, rows, width)?;
            input_bias_grad.map_or(Ok(()), |sums| add_column_sums(gpu, input_grad, None, sums))
        };

        let spans = [grad.span(), input_grad, normalised.span(), gain].map(Some);
        let wide = gpu.wide(width, &spans) && gpu.wide(width, &[sum_grad]);
        let multiprocessors = gpu.hardware.multiprocessors;
        let (kernel, blocks, threads) = match Holder::of(gpu, width, wide) {
            Holder::Warp => {
                let blocks =
                    rows.div_ceil(2 * WARPS).min(resident_blocks(gpu.precision) * multiprocessors);
                (c"fused_add_norm_backward", blocks, THREADS)
            }
            Holder::Block { warps } => {
                let blocks = rows.div_ceil(2).min(MOST_WARPS / warps * multiprocessors);
                (c"fused_long_add_norm_backward", blocks, warps * WARP)
            }
            Holder::Memory => {
                add_column_sums(gpu, grad, Some(normalised), gain_grad)?;
                bias_grad.map_or(Ok(()), |sums| add_column_sums(gpu, grad, None, sums))?;
                let last = [wide.into(), Operand::default(), Operand::default()];
                launch(c"add_norm_backward", warp_per_row(rows), THREADS, last)?;
                return sum_input_apart();
            }
        };
        let of_input = input_bias_grad.filter(|_| gpu.paths.has(Path::BiasSums));
        let mut sums = [gain_grad; 3];
        let mut parts = 1;
        for sum in [bias_grad, of_input].into_iter().flatten() {
            sums[parts] = sum;
            parts += 1;
        }
        let partial = take(gpu.scratch()?.partial_sums, blocks * parts * width)?;
        let last = [partial.into(), bias_grad.is_some().into(), of_input.is_some().into()];
        launch(kernel, [blocks, 1, 1], threads, last)?;
        add_partial_sums(gpu, Matrix::new(partial, blocks, parts * width)?, &sums[..parts])?;
        if of_input.is_some() { Ok(()) } else { sum_input_apart() }
    }
}
