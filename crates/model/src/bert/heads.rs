//! The two pre-training heads. Each runs its backward pass right after its forward pass.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Activation, Store};

use super::Config;
use super::loss::{MASKED_LM_TOTALS, NEXT_SENTENCE_TOTALS};
use super::network::Gradients;
use crate::layers::{Classifier, Dense, DenseSpec, Labels, LayerNorm};
use crate::{Blueprint, Context, Parameter};

/// What a head needs to train.
pub(super) struct HeadBackward<'a> {
    pub scale: f32,
    pub input_grad: Buffer,
    pub grads: &'a Gradients,
}

pub(super) struct MaskedLmHead {
    transform: Dense,
    norm: LayerNorm,
    decoder: Classifier,
}

impl MaskedLmHead {
    pub fn new(
        blueprint: &mut Blueprint,
        config: &Config,
        word_table: Parameter,
        capacity: usize,
    ) -> Self {
        let spec = DenseSpec { activation: Some(config.hidden_act), ..config.dense(capacity) };
        let shape = [config.vocab_size, config.hidden_size];
        Self {
            transform: Dense::new(blueprint, "cls.predictions.transform.dense", spec),
            norm: config.norm(blueprint, "cls.predictions.transform", capacity),
            decoder: Classifier::new(blueprint, word_table, "cls.predictions.bias", shape),
        }
    }

    pub fn compute(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        labels: &Labels,
        backward: Option<HeadBackward<'_>>,
    ) -> Result<()> {
        let totals = context.weights.totals().slice(MASKED_LM_TOTALS);
        let transformed = self.transform.forward(context, input)?;
        let normalised = self.norm.forward(context, &transformed, None, None)?;
        let Some(HeadBackward { scale, input_grad, grads }) = backward else {
            return self.decoder.compute(context, &normalised, labels, &totals, None);
        };
        let [grad, transformed_grad] =
            [grads.attended, grads.branch].map(|matrix| context.rows(matrix, labels.classes.len()));
        self.decoder.compute(context, &normalised, labels, &totals, Some((scale, &grad)))?;
        self.norm.backward(context, &transformed, None, &grad, &transformed_grad)?;
        self.transform.backward(context, input, &transformed_grad, &input_grad, Store::Overwrite)
    }
}

pub(super) struct NextSentenceHead {
    pooler: Dense,
    classifier: Classifier,
}

impl NextSentenceHead {
    pub fn new(blueprint: &mut Blueprint, config: &Config, capacity: usize) -> Self {
        let spec = DenseSpec { activation: Some(Activation::Tanh), ..config.dense(capacity) };
        let pooler = Dense::new(blueprint, "bert.pooler.dense", spec);
        let shape = [2, config.hidden_size];
        let names = vec!["cls.seq_relationship.weight".into()];
        let weight = blueprint.parameter(names, &shape, config.init());
        let classifier = Classifier::new(blueprint, weight, "cls.seq_relationship.bias", shape);
        Self { pooler, classifier }
    }

    pub fn compute(
        &self,
        context: &mut Context<'_>,
        input: &Buffer,
        labels: &Labels,
        backward: Option<HeadBackward<'_>>,
    ) -> Result<()> {
        let totals = context.weights.totals().slice(NEXT_SENTENCE_TOTALS);
        let pooled = self.pooler.forward(context, input)?;
        let Some(HeadBackward { scale, input_grad, grads }) = backward else {
            return self.classifier.compute(context, &pooled, labels, &totals, None);
        };
        let grad = context.rows(grads.branch, labels.classes.len());
        self.classifier.compute(context, &pooled, labels, &totals, Some((scale, &grad)))?;
        self.pooler.backward(context, input, &grad, &input_grad, Store::Overwrite)
    }
}
