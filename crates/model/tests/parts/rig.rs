//! Very small models on the reference backend, reading token shards.

use coord_compute::Backend;
use coord_compute::reference::Reference;
use coord_job::Precision::F32;
use coord_job::random::derive;
use coord_job::{
    FeatureKind, FeatureSummary, MaskingSettings, SpecialIds, TokenFormat, TokenLayout,
};
use coord_model::{
    Arena, Assembly, Backward, Catalogue, Choices, Features, Network, Profiler, Registry, Weights,
};
use coord_records::example::Builder;
use serde_json::{Value, json};

pub const SPECIALS: SpecialIds =
    SpecialIds { start: 0, pad: Some(1), end: 2, unknown: Some(3), mask: Some(4) };

pub fn format(vocab_size: usize, probability: f64) -> TokenFormat {
    let masking = Some(MaskingSettings { probability, max_predictions: 20, whole_word: false });
    let layout = TokenLayout::Sentences;
    TokenFormat { layout, max_seq_length: 128, vocab_size, specials: SPECIALS, masking }
}

/// Of 11 words and a width of 6, unless `changes` say otherwise.
pub fn task(registry: &Registry, changes: Value, choices: Choices) -> anyhow::Result<Assembly> {
    let mut config = json!({
        "vocab_size": 11, "hidden_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2,
        "intermediate_size": 10, "max_position_embeddings": 9, "initializer_range": 0.5,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let catalogue = Catalogue(registry);
    let choices = Choices { tokens: choices.tokens.or(Some(format(11, 0.4))), ..choices };
    registry.assemble(&catalogue.choose(&catalogue.parse(&config.to_string())?, &choices)?)
}

pub fn features(length: u64) -> Features {
    let kind = FeatureKind::Int64;
    let min_length = 1;
    let ids = FeatureSummary { kind, min_length, max_length: length, min_value: 0, max_value: 10 };
    [("input_ids".into(), ids)].into()
}

pub fn record(ids: &[i64]) -> Vec<u8> {
    Builder::new().int64s("input_ids", ids).finish()
}

pub struct Rig {
    pub task: Assembly,
    pub weights: Weights,
    model: Network,
    arena: Arena,
    counts: Vec<u64>,
}

impl Rig {
    /// With three records of unequal length.
    pub fn new(task: Assembly) -> Self {
        let model = task.network(&features(7), 3, false).unwrap();
        Self::with_model(task, model)
    }

    fn with_model(task: Assembly, mut model: Network) -> Self {
        let backend = &mut Reference::default();
        let weights = Weights::allocate(backend, &task.layout).unwrap();
        coord_model::InitialWeights::open(&task, 3, None).unwrap().fill(backend, &weights).unwrap();
        // Gains of 1 and biases of 0 would hide mistakes.
        for (value, index) in weights.values().host_write::<f32>().unwrap().iter_mut().zip(0..) {
            *value += (derive(1, index) % 400) as f32 / 1000.0 - 0.2;
        }
        let mut counts = vec![0; 2];
        backend.reserve(&model.limits).unwrap();
        model.begin_batch(Some(5));
        let texts: [&[i64]; 3] = [&[0, 5, 9, 5, 7, 10, 2], &[0, 6, 8, 2], &[0, 7, 7, 3, 9]];
        for (ids, slot) in texts.into_iter().zip(0..) {
            model.push(slot, &record(ids), &mut counts).unwrap();
        }
        let arena = Arena::allocate(backend, &model.arena).unwrap();
        Self { task, weights, model, arena, counts }
    }

    /// Adds to the gradients, in two micro-batches, and returns the loss.
    pub fn train(&mut self) -> f64 {
        let backend = &mut Reference::default();
        for records in [0..2, 2..3] {
            let backward = Backward {
                z_loss: 0.0,
                dropout_key: 9,
                loss_scale: 1.0,
                profiler: &mut Profiler::default(),
                counts: &self.counts,
                finished: &mut |_| Ok(()),
            };
            self.model
                .compute(backend, &mut &self.weights, &self.arena, records, Some(backward))
                .unwrap();
        }
        let totals = self.weights.take_totals(backend).unwrap();
        self.task.scores.loss(&totals, &self.counts)
    }

    pub fn grads(&self) -> Vec<f32> {
        self.weights.grads().host_read().unwrap().to_vec()
    }

    #[track_caller]
    pub fn assert_recomputes_alike(mut self) {
        let loss = self.train();
        let grads = self.grads();
        let model = self.task.network(&features(7), 3, true).unwrap();
        assert!(model.arena.bytes(F32) < self.model.arena.bytes(F32));
        let mut recomputing = Self::with_model(self.task, model);
        assert_eq!((recomputing.train(), recomputing.grads()), (loss, grads));
    }

    /// Holds every gradient to central differences, with dropout on.
    #[track_caller]
    pub fn assert_gradients(mut self) {
        const NUDGE: f32 = 2e-3;
        self.train();
        let values = self.weights.values().clone();
        let grads = self.grads();
        for tensor in self.task.layout.tensors().to_vec() {
            let mut error = 0.0;
            let mut size = 0.0;
            for index in tensor.range.clone() {
                let value = values.host_read::<f32>().unwrap()[index];
                let [above, below] = [NUDGE, -NUDGE].map(|nudge| {
                    values.host_write::<f32>().unwrap()[index] = value + nudge;
                    self.train()
                });
                values.host_write::<f32>().unwrap()[index] = value;
                let slope = (above - below) / f64::from(2.0 * NUDGE);
                error += (slope - f64::from(grads[index])).powi(2);
                size += slope.powi(2);
            }
            // The loss is rounded to f32, which leaves this much noise in the slopes.
            let noise = 1.5e-4 * (tensor.range.len() as f64).sqrt();
            let name = tensor.name;
            let error = f64::sqrt(error);
            let size = f64::sqrt(size);
            assert!(error < 2e-3 * size + noise, "{name}: off by {error} of {size}");
            // Softmax cancels the keys' bias; every other gradient must stand clear of the noise.
            assert!(size > 5.0 * noise || name.ends_with("key.bias"), "{name} has only {size}");
        }
    }
}

#[track_caller]
pub fn assert_refused<T>(result: anyhow::Result<T>, words: &[&str]) {
    let error = result.err().expect("it was accepted");
    assert!(error.is::<coord_job::Refusal>(), "not a refusal: {error:#}");
    assert!(words.iter().all(|word| format!("{error:#}").contains(word)), "{error:#}");
}
