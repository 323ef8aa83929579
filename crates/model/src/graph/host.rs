//! Copies from and to the device for a user's own code, and runs a user's loss between them.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use coord_compute::ops::{Classify, Linear, LinearBackward, LinearShape, Store};
use coord_compute::{Backend, Buffer, Element};
use half::{bf16, f16};

use crate::api::Loss;
use crate::arena::{Arena, ArenaLayout, Matrix};

/// The most rows whose logits are held.
const BLOCK_ROWS: usize = 256;

pub(super) fn download(backend: &mut dyn Backend, from: &Buffer) -> Result<Vec<f32>> {
    let widen: fn(u16) -> f32 = match from.element() {
        Element::Word => return download_as(backend, from),
        Element::Bf16 => |bits| bf16::from_bits(bits).to_f32(),
        Element::F16 => |bits| f16::from_bits(bits).to_f32(),
    };
    Ok(download_as(backend, from)?.into_iter().map(widen).collect())
}

fn download_as<T: bytemuck::Pod>(backend: &mut dyn Backend, from: &Buffer) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); from.len()];
    backend.download(from, cast_slice_mut(&mut values))?;
    Ok(values)
}

pub(super) fn upload(backend: &mut dyn Backend, values: &[f32], to: &Buffer) -> Result<()> {
    let narrow: fn(&f32) -> u16 = match to.element() {
        Element::Word => return backend.upload(cast_slice(values), to),
        Element::Bf16 => |&value| bf16::from_f32(value).to_bits(),
        Element::F16 => |&value| f16::from_f32(value).to_bits(),
    };
    backend.upload(cast_slice(&values.iter().map(narrow).collect::<Vec<_>>()), to)
}

pub(super) struct HostLoss {
    loss: Arc<dyn Loss>,
    /// They are replaced by their gradients.
    logits: Matrix,
}

impl HostLoss {
    /// For a classifier of at most this shape.
    pub fn new(arena: &mut ArenaLayout, loss: Arc<dyn Loss>, shape: LinearShape) -> Self {
        Self { loss, logits: arena.matrix(shape.rows.min(BLOCK_ROWS), shape.outputs) }
    }

    /// Does what [`Backend::classify`] does, with this loss in place of cross-entropy.
    pub fn classify(
        &self,
        backend: &mut dyn Backend,
        arena: &Arena,
        operation: Classify<'_>,
    ) -> Result<()> {
        let Classify { shape, input, weight, bias, labels, row_weights, totals, grads } = operation;
        let labels = download_as::<u32>(backend, labels)?;
        let rows: Vec<_> = labels.into_iter().zip(download(backend, row_weights)?).collect();
        let mut sums = download(backend, totals)?;
        let factors = grads.as_ref().map_or([0.0; 2], |grads| [grads.scale, grads.z_loss]);
        for (rows, first) in rows.chunks(BLOCK_ROWS).zip((0..).step_by(BLOCK_ROWS)) {
            let shape = LinearShape { rows: rows.len(), ..shape };
            let block = first * shape.inputs..(first + rows.len()) * shape.inputs;
            let input = &input.slice(block.clone());
            let output = &arena.rows(self.logits, rows.len());
            backend.linear(Linear {
                shape,
                input,
                weight,
                bias,
                activation: None,
                gated: false,
                output,
            })?;
            let logit_grads = self.score(&download(backend, output)?, rows, factors, &mut sums);
            let Some(grads) = &grads else { continue };
            upload(backend, &logit_grads, output)?;
            backend.linear_backward(LinearBackward {
                shape,
                input,
                weight,
                activation: None,
                gated: false,
                output_grad: output,
                input_grad: &grads.input_grad.slice(block),
                input_grad_store: Store::Overwrite,
                weight_grad: grads.weight_grad,
                bias_grad: grads.bias_grad,
                input_activation: None,
                input_bias_grad: None,
            })?;
        }
        upload(backend, &sums, totals)
    }

    /// Adds the losses and the right guesses of `rows`, each a label and a weight, to `totals`, and
    /// returns the gradients of the logits.
    fn score(
        &self,
        logits: &[f32],
        rows: &[(u32, f32)],
        [scale, z_loss]: [f32; 2],
        totals: &mut [f32],
    ) -> Vec<f32> {
        let classes = self.logits.width;
        let mut grads = vec![0.0; logits.len()];
        let mut loss = 0.0;
        let mut correct = 0.0;
        for ((logits, grads), &(label, weight)) in
            logits.chunks(classes).zip(grads.chunks_mut(classes)).zip(rows)
        {
            let label = label as usize;
            loss += f64::from(weight * self.loss.compute(logits, label, grads));
            if z_loss > 0.0 {
                add_z_loss(logits, z_loss, grads);
            }
            grads.iter_mut().for_each(|grad| *grad *= scale * weight);
            let guess =
                (0..classes).fold(0, |best, it| if logits[it] > logits[best] { it } else { best });
            correct += if guess == label { weight } else { 0.0 };
        }
        totals[0] += loss as f32;
        totals[1] += correct;
        grads
    }
}

/// Adds the gradient of `weight · logsumexp(logits)²`.
fn add_z_loss(logits: &[f32], weight: f32, grads: &mut [f32]) {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total = largest + logits.iter().map(|logit| (logit - largest).exp()).sum::<f32>().ln();
    for (grad, logit) in grads.iter_mut().zip(logits) {
        *grad += 2.0 * weight * total * (logit - total).exp();
    }
}
