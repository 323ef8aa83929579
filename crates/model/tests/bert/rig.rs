//! A very small BERT on the reference backend.

use std::ops::Range;

use coord_compute::Buffer;
use coord_compute::reference::Reference;
use coord_job::{FeatureKind, FeatureSummary, ModelSpec, Refusal};
use coord_model::{
    Assembly, Backward, Catalogue, Features, Network, Parameter, Profiler, Registry, Weights,
    scores,
};
use coord_records::example::Builder;
use serde_json::{Value, json};

pub fn from_json(text: &str) -> anyhow::Result<ModelSpec> {
    Catalogue(&Registry::builtin()).parse(text)
}

pub fn task_with(changes: Value) -> Assembly {
    let mut config = json!({
        "vocab_size": 11, "hidden_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2,
        "intermediate_size": 10, "max_position_embeddings": 7, "type_vocab_size": 2,
        "initializer_range": 0.5,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Registry::builtin().assemble(&from_json(&config.to_string()).unwrap()).unwrap()
}

/// Of records with 6 tokens and 3 predictions.
pub fn features() -> Features {
    let feature = |name: &str, length, max_value| {
        let kind = if max_value == 0 { FeatureKind::Float } else { FeatureKind::Int64 };
        let min_length = length;
        let max_length = length;
        (name.into(), FeatureSummary { kind, min_length, max_length, min_value: 0, max_value })
    };
    Features::from([
        feature("input_ids", 6, 10),
        feature("input_mask", 6, 1),
        feature("segment_ids", 6, 1),
        feature("masked_lm_positions", 3, 5),
        feature("masked_lm_ids", 3, 10),
        feature("masked_lm_weights", 3, 0),
        feature("next_sentence_labels", 1, 1),
    ])
}

#[derive(Clone)]
pub struct Example {
    pub ids: Vec<i64>,
    pub mask: Vec<i64>,
    pub segments: Vec<i64>,
    pub positions: Vec<i64>,
    pub labels: Vec<i64>,
    pub weights: Vec<f32>,
    pub next_sentence: Vec<i64>,
}

impl Default for Example {
    fn default() -> Self {
        Self {
            ids: vec![1, 5, 3, 5, 2, 0],
            mask: vec![1, 1, 1, 1, 1, 0],
            segments: vec![0, 0, 0, 1, 1, 0],
            positions: vec![2, 3, 0],
            labels: vec![7, 10, 0],
            weights: vec![1.0, 1.0, 0.0],
            next_sentence: vec![1],
        }
    }
}

impl Example {
    pub fn encode(&self) -> Vec<u8> {
        Builder::new()
            .int64s("input_ids", &self.ids)
            .int64s("input_mask", &self.mask)
            .int64s("segment_ids", &self.segments)
            .int64s("masked_lm_positions", &self.positions)
            .int64s("masked_lm_ids", &self.labels)
            .floats("masked_lm_weights", &self.weights)
            .int64s("next_sentence_labels", &self.next_sentence)
            .finish()
    }
}

pub struct Rig {
    pub task: Assembly,
    pub weights: Weights,
    model: Network,
    arena: coord_model::Arena,
    counts: Vec<u64>,
}

impl Rig {
    pub fn new(task: Assembly, examples: &[Example]) -> Self {
        let backend = &mut Reference::default();
        let weights = Weights::allocate(backend, &task.layout).unwrap();
        coord_model::InitialWeights::open(&task, 3, None).unwrap().fill(backend, &weights).unwrap();
        let mut model = task.network(&features(), examples.len(), false).unwrap();
        let mut counts = vec![0; scores::COUNTS];
        for (example, slot) in examples.iter().zip(0..) {
            model.push(slot, &example.encode(), &mut counts).unwrap();
        }
        Self {
            arena: coord_model::Arena::allocate(backend, &model.arena).unwrap(),
            task,
            weights,
            model,
            counts,
        }
    }

    /// Adds to the gradients, and returns the share of the loss.
    pub fn train(&mut self, records: Range<usize>) -> f64 {
        self.train_watched(records, |_, _| {})
    }

    pub fn train_watched(
        &mut self,
        records: Range<usize>,
        mut on_finished: impl FnMut(&Weights, Parameter),
    ) -> f64 {
        let backend = &mut Reference::default();
        let weights = &self.weights;
        let finished = &mut |parameter| {
            on_finished(weights, parameter);
            Ok(())
        };
        let backward = Backward {
            z_loss: 0.0,
            dropout_key: 9,
            loss_scale: 1.0,
            profiler: &mut Profiler::default(),
            counts: &self.counts,
            finished,
        };
        self.model
            .compute(backend, &mut &self.weights, &self.arena, records, Some(backward))
            .unwrap();
        let totals = weights.take_totals(backend).unwrap();
        self.task.scores.loss(&totals, &self.counts)
    }
}

pub fn floats(buffer: &Buffer) -> Vec<f32> {
    buffer.host_read::<f32>().unwrap().to_vec()
}

#[track_caller]
pub fn assert_refused<T>(result: anyhow::Result<T>, words: &[&str]) {
    let error = result.err().expect("it was accepted");
    assert!(error.is::<Refusal>(), "not a refusal: {error:#}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}
