//! A projection onto classes, with its loss: softmax cross-entropy on the device, or a user's.

use anyhow::Result;
use coord_compute::LayerShape;
use coord_compute::ops::{Classify, ClassifyGrads, LinearShape};

use super::embed::Table;
use crate::graph::host::HostLoss;
use crate::graph::{Backward, Graph, Node, Operand, Pass, Planner, RowSet, Stage, Value};
use crate::scores::Head;
use crate::{Init, Parameter};

impl Graph {
    /// Ends the model. Where the task asks for a prediction, the loss is given the logits
    /// `input · classesᵀ + name.bias`. The table may be the tokens' own.
    pub fn predict(&mut self, name: &str, input: &Value, classes: Table) {
        self.classify(Some(format!("{name}.bias")), input, classes);
    }

    /// [`Graph::predict`], for logits that have no bias.
    pub fn predict_without_bias(&mut self, input: &Value, classes: Table) {
        self.classify(None, input, classes);
    }

    /// On [`RowSet::Firsts`] it predicts the next-sentence label.
    fn classify(&mut self, bias: Option<String>, input: &Value, classes: Table) {
        if input.0.rows() == RowSet::Tokens {
            let selected = self.select(input, RowSet::Predictions);
            return self.classify(bias, &selected, classes);
        }
        let input = self.read(input);
        let rows = self.capacity.of(input.rows());
        let shape = LinearShape { rows, inputs: input.width(), outputs: classes.rows };
        self.require(shape.inputs == classes.width, || {
            format!(
                "predict is given rows of {} and a table of width {}",
                shape.inputs, classes.width
            )
        });
        self.limits.classes = self.limits.classes.max(classes.rows);
        self.flops.add_product(input.rows(), shape);
        self.layer_shapes.push(LayerShape::Classifier(shape));
        let bias = bias.map(|name| self.parameter(name, &[classes.rows], Init::Constant(0.0)));
        let mut node = Predict { input, classes, bias, head: Head::Tokens, host_loss: None };
        if input.rows() == RowSet::Firsts {
            self.bounds.has_pairs = true;
            node.head = Head::NextSentence;
        } else {
            self.require(self.bounds.labels.is_none(), || "it calls predict twice".into());
            self.bounds.labels = Some(classes.rows);
            if let Some(loss) = self.loss.clone() {
                self.limits.width = self.limits.width.max(classes.rows);
                node.host_loss = Some(HostLoss::new(&mut self.arena, loss, shape));
            }
        }
        self.push(node);
    }
}

/// Its forward and backward passes are one, so in training it waits for the backward pass.
struct Predict {
    input: Operand,
    classes: Table,
    bias: Option<Parameter>,
    head: Head,
    host_loss: Option<HostLoss>,
}

impl Predict {
    /// Adds the weighted loss and the weight of the right guesses to the totals.
    fn classify(&self, pass: &mut Pass<'_>, grads: Option<ClassifyGrads<'_>>) -> Result<()> {
        let labels = pass.inputs.labels(self.input.rows());
        let bias = self.bias.map(|bias| pass.weights.value(bias));
        let rows = labels.classes.len();
        let operation = Classify {
            shape: LinearShape { rows, inputs: self.classes.width, outputs: self.classes.rows },
            input: &pass.value(self.input),
            weight: &pass.weights.value(self.classes.parameter),
            bias: bias.as_ref(),
            labels: &labels.classes,
            row_weights: &labels.weights,
            totals: &pass.weights.totals().slice(self.head.totals()),
            grads,
        };
        match &self.host_loss {
            Some(loss) => loss.classify(pass.backend, pass.arena, operation),
            None => pass.backend.classify(operation),
        }
    }
}

impl Node for Predict {
    fn phases(&self) -> [&'static str; 2] {
        ["loss"; 2]
    }

    fn matrices(&self) -> Vec<Parameter> {
        vec![self.classes.parameter]
    }

    fn reads_matrices(&self, stage: Stage) -> bool {
        matches!(stage, Stage::Inference | Stage::Backward)
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        if pass.inputs.is_training() { Ok(()) } else { self.classify(pass, None) }
    }

    fn plan_backward(&mut self, planner: &mut Planner<'_>) -> Result<()> {
        planner.overwrite(&mut self.input);
        Ok(())
    }

    fn backward(&self, pass: &mut Pass<'_>, backward: &mut Backward<'_>) -> Result<()> {
        let bias_grad = self.bias.map(|bias| pass.weights.grad(bias));
        let grads = ClassifyGrads {
            scale: self.head.scale(backward.counts) as f32 * backward.loss_scale,
            z_loss: if self.head == Head::Tokens { backward.z_loss } else { 0.0 },
            input_grad: &pass.grad(self.input),
            weight_grad: &pass.weights.grad(self.classes.parameter),
            bias_grad: bias_grad.as_ref(),
        };
        self.classify(pass, Some(grads))
    }
}
