//! The classifier, a block of rows at a time.

use std::ops::Range;

use coord_compute::Element;
use coord_compute::ops::{Classify, ClassifyGrads, LinearShape, Store};
use coord_job::Precision;
use coord_nvidia::Matrix;

use super::linear::Layer;
use super::*;
use crate::launch::WIDE;
use crate::sums::{FirstStage, add_column_sums, add_partial_sums};

/// The bytes of each class's logits that are held at once: 120 MiB for BERT. Every block reads
/// and writes the weight's whole gradient, so small blocks would be slow.
const BYTES_OF_A_CLASS: usize = 4096;

fn rows_at_once(precision: Precision) -> usize {
    BYTES_OF_A_CLASS / Element::from(precision).bytes()
}

/// Rows of logits start on a line of the cache.
fn stride(classes: usize) -> usize {
    classes.next_multiple_of(if classes > 64 { 64 } else { WIDE })
}

/// The words that the logits of `rows` rows take.
fn logits_words(precision: Precision, rows: usize, classes: usize) -> usize {
    rows * stride(classes) * Element::from(precision).bytes() / size_of::<f32>()
}

/// Tensor cores want a multiple of 8 classes, so the last few get products of their own.
fn class_ranges(classes: usize) -> impl Iterator<Item = Range<usize>> {
    let most = classes - classes % WIDE;
    [0..most, most..classes].into_iter().filter(|range| !range.is_empty())
}

/// Blocks of equal size leave no small last one.
fn block_size(precision: Precision, rows: usize) -> usize {
    let blocks = rows.div_ceil(rows_at_once(precision)).max(1);
    rows.div_ceil(blocks).next_multiple_of(128).max(1)
}

/// The shapes of the first block's products.
pub fn products(precision: Precision, shape: LinearShape) -> impl Iterator<Item = LinearShape> {
    let rows = block_size(precision, shape.rows).min(shape.rows);
    class_ranges(shape.outputs).map(move |range| LinearShape {
        rows,
        outputs: range.len(),
        ..shape
    })
}

fn part(layer: Layer, rows: &Range<usize>, classes: &Range<usize>) -> Result<Layer> {
    Ok(Layer {
        input: layer.input.rows(rows.clone())?,
        weight: layer.weight.rows(classes.clone())?,
    })
}

impl Kernel for Classify<'_> {
    const SOURCE: &'static str = source!("classify.cu");

    fn scratch(sizing: &Sizing) -> Words {
        let Sizing { precision, multiprocessors, limits } = *sizing;
        let rows = limits.classified_rows.min(rows_at_once(precision));
        Words {
            partial_sums: FirstStage::most_words(multiprocessors, limits.classes).max(2 * rows),
            values: logits_words(precision, rows, limits.classes),
        }
    }

    fn run(self, gpu: &Gpu) -> Result<()> {
        let LinearShape { rows, outputs: classes, .. } = self.shape;
        let layer = Layer::values(gpu, self.shape, [self.input, self.weight])?;
        let size = block_size(gpu.precision, rows);
        for first in (0..rows).step_by(size) {
            let block = first..rows.min(first + size);
            let span =
                take(gpu.scratch()?.values, logits_words(gpu.precision, block.len(), classes))?;
            let logits = Matrix::new(span.cast(gpu.precision), block.len(), stride(classes))?;
            for range in class_ranges(classes) {
                part(layer, &block, &range)?.apply(gpu, logits.columns(range)?)?;
            }
            let logits = logits.columns(0..classes)?;
            cross_entropy(gpu, &self, &block, logits)?;
            if let Some(grads) = self.grads {
                propagate(gpu, self.shape, layer, grads, &block, logits)?;
            }
        }
        Ok(())
    }
}

fn cross_entropy(gpu: &Gpu, op: &Classify<'_>, block: &Range<usize>, logits: Matrix) -> Result<()> {
    let [rows, classes] = logits.shape();
    let bias = gpu.optional_tensor(op.bias)?;
    let labels = gpu.words(op.labels)?.slice(block.clone())?;
    let row_weights = gpu.words(op.row_weights)?.slice(block.clone())?;
    let scores = Matrix::new(take(gpu.scratch()?.partial_sums, 2 * rows)?, rows, 2)?;
    let passes = if op.grads.is_some() { 3 } else { 1 };
    launch!(gpu, c"cross_entropy", [rows, 1, 1];
        moving(passes * logits.bytes(), logits.span()), logits.stride(), bias, labels, row_weights,
        scores.span(), classes,
        op.grads.is_some(), op.grads.map_or(0.0, |grads| grads.scale),
        op.grads.map_or(0.0, |grads| grads.z_loss),
        packs(gpu.wide(logits.stride(), &[bias])), gpu.fault)?;
    add_partial_sums(gpu, scores, &[gpu.words(op.totals)?])
}

fn propagate(
    gpu: &Gpu,
    shape: LinearShape,
    layer: Layer,
    grads: ClassifyGrads<'_>,
    block: &Range<usize>,
    logits_grad: Matrix,
) -> Result<()> {
    if let Some(bias_grad) = grads.bias_grad {
        add_column_sums(gpu, logits_grad, None, gpu.words(bias_grad)?)?;
    }
    let grads = Layer::grads(gpu, shape, [grads.input_grad, grads.weight_grad])?;
    for (range, store) in class_ranges(shape.outputs).zip([Store::Overwrite, Store::Add]) {
        let layer = part(layer, block, &range)?;
        let grads = part(grads, block, &range)?;
        layer.propagate(gpu, logits_grad.columns(range)?, grads, store)?;
    }
    Ok(())
}
