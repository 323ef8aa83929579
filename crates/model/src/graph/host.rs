//! Runs a user's layer or loss on the host, between copies from and to the device.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use coord_compute::ops::{Linear, LinearBackward, LinearShape, Store};
use coord_compute::{Backend, Buffer, Element};
use half::{bf16, f16};

use crate::api::{Layer, Loss};
use crate::layers::{Classifier, Labels};
use crate::{Blueprint, Context, Init, Matrix, Parameter};

/// The most rows whose logits are held.
const BLOCK_ROWS: usize = 256;

fn download(backend: &mut dyn Backend, from: &Buffer) -> Result<Vec<f32>> {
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

fn upload(backend: &mut dyn Backend, values: &[f32], to: &Buffer) -> Result<()> {
    let narrow: fn(&f32) -> u16 = match to.element() {
        Element::Word => return backend.upload(cast_slice(values), to),
        Element::Bf16 => |&value| bf16::from_f32(value).to_bits(),
        Element::F16 => |&value| f16::from_f32(value).to_bits(),
    };
    backend.upload(cast_slice(&values.iter().map(narrow).collect::<Vec<_>>()), to)
}

pub(super) struct HostLayer {
    layer: Box<dyn Layer>,
    inputs: usize,
    outputs: usize,
    parameter: Option<Parameter>,
}

impl HostLayer {
    pub fn new(
        blueprint: &mut Blueprint,
        name: &str,
        layer: Box<dyn Layer>,
        inputs: usize,
    ) -> Self {
        let (count, init) = (layer.parameter_count(inputs), Init::Constant(layer.initial_value()));
        let declare = || blueprint.parameter(vec![format!("{name}.weight")], &[count], init);
        let parameter = (count > 0).then(declare);
        Self { outputs: layer.output_width(inputs), layer, inputs, parameter }
    }

    pub fn forward(&self, context: &mut Context<'_>, input: &Buffer, to: &Buffer) -> Result<()> {
        let (parameters, input) = (self.parameters(context)?, download(context.backend, input)?);
        let mut output = vec![0.0; to.len()];
        for (input, output) in input.chunks(self.inputs).zip(output.chunks_mut(self.outputs)) {
            self.layer.forward(&parameters, input, output);
        }
        upload(context.backend, &output, to)
    }

    pub fn backward(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        output_grad: &Buffer,
        to: &Buffer,
    ) -> Result<()> {
        let (parameters, backend) = (self.parameters(context)?, &mut *context.backend);
        let (input, output_grad) = (download(backend, input)?, download(backend, output_grad)?);
        let stored_sums = self.parameter.map(|parameter| context.weights.grad(parameter));
        let mut sums = stored_sums.as_ref().map_or(Ok(vec![]), |sums| download(backend, sums))?;
        let mut input_grad = vec![0.0; input.len()];
        let rows = input.chunks(self.inputs).zip(input_grad.chunks_mut(self.inputs));
        for ((input, input_grad), output_grad) in rows.zip(output_grad.chunks(self.outputs)) {
            self.layer.backward(&parameters, input, output_grad, input_grad, &mut sums);
        }
        stored_sums.map_or(Ok(()), |stored| upload(backend, &sums, &stored))?;
        upload(backend, &input_grad, to)
    }

    fn parameters(&self, context: &mut Context<'_>) -> Result<Vec<f32>> {
        let Some(parameter) = self.parameter else { return Ok(Vec::new()) };
        download(context.backend, &context.weights.master(parameter))
    }
}

pub(super) struct HostLoss {
    loss: Arc<dyn Loss>,
    /// They are replaced by their gradients.
    logits: Matrix,
    /// For a classifier without a bias: one that stays zero, and room for its unused gradient.
    no_bias: [Matrix; 2],
}

impl HostLoss {
    pub fn new(
        blueprint: &mut Blueprint,
        loss: Arc<dyn Loss>,
        classes: usize,
        rows: usize,
    ) -> Self {
        let logits = blueprint.matrix(rows.min(BLOCK_ROWS), classes);
        Self { loss, logits, no_bias: [blueprint.matrix(1, classes), blueprint.words(1, classes)] }
    }

    /// As [`Classifier::compute`].
    pub fn compute(
        &self,
        context: &mut Context<'_>,
        classifier: &Classifier,
        input: &Buffer,
        labels: &Labels,
        totals: &Buffer,
        backward: Option<(f32, &Buffer)>,
    ) -> Result<()> {
        let (weights, &Classifier { inputs, classes, .. }) = (context.weights, classifier);
        let [weight, weight_grad] =
            &[weights.value(classifier.weight), weights.grad(classifier.weight)];
        let [bias, bias_grad] = &match classifier.bias {
            Some(bias) => [weights.value(bias), weights.grad(bias)],
            None => self.no_bias.map(|matrix| context.rows(matrix, 1)),
        };
        let answers = download_as::<u32>(context.backend, &labels.classes)?;
        let row_weights = download(context.backend, &labels.weights)?;
        let rows: Vec<_> = answers.into_iter().zip(row_weights).collect();
        let mut sums = download(context.backend, totals)?;
        let scale = backward.map_or(0.0, |(scale, _)| scale * context.loss_scale);
        for (rows, first) in rows.chunks(BLOCK_ROWS).zip((0..).step_by(BLOCK_ROWS)) {
            let shape = LinearShape { rows: rows.len(), inputs, outputs: classes };
            let block = first * inputs..(first + rows.len()) * inputs;
            let (input, output) =
                (&input.slice(block.clone()), &context.rows(self.logits, rows.len()));
            context.backend.linear(Linear {
                shape,
                input,
                weight,
                bias,
                activation: None,
                output,
            })?;
            let grads = self.judge(&download(context.backend, output)?, rows, scale, &mut sums);
            let Some((_, input_grad)) = backward else { continue };
            upload(context.backend, &grads, output)?;
            context.backend.linear_backward(LinearBackward {
                shape,
                input,
                weight,
                activation: None,
                output_grad: output,
                input_grad: &input_grad.slice(block),
                input_grad_store: Store::Overwrite,
                weight_grad,
                bias_grad,
            })?;
        }
        upload(context.backend, &sums, totals)
    }

    /// Adds the losses and the right guesses of `rows`, each a label and a weight, to `totals`, and
    /// returns the gradients of the logits.
    fn judge(
        &self,
        logits: &[f32],
        rows: &[(u32, f32)],
        scale: f32,
        totals: &mut [f32],
    ) -> Vec<f32> {
        let (classes, mut grads) = (self.logits.width, vec![0.0; logits.len()]);
        let (mut loss, mut correct) = (0.0, 0.0);
        for ((logits, grads), &(label, weight)) in
            logits.chunks(classes).zip(grads.chunks_mut(classes)).zip(rows)
        {
            let label = label as usize;
            loss += f64::from(weight * self.loss.compute(logits, label, grads));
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
