//! What a trained model predicts: at some tokens of a text, or token after token.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use coord_compute::Backend;
use coord_job::{ModelSpec, OrRefuse, refuse};

use crate::api::{Example, Loss, Record, Settings, Task};
use crate::assembly::{Assembly, Parts};
use crate::import::initialize_checked;
use crate::{Arena, Features, Network, Registry, Weights, features_of_length};

/// The most tokens of a prompt that are computed at once, which bounds the activations.
const PROMPT_CHUNK: usize = 256;

/// Stands where a task would, and says only how many predictions a text may have.
struct Predictions(usize);

impl Task for Predictions {
    fn example(&self, _: &mut Record<'_>, _: &mut Example) -> Result<()> {
        anyhow::bail!("a model that only predicts reads no records")
    }

    fn most_predictions(&self, _: &Features, _: usize) -> usize {
        self.0
    }
}

/// Stands where the loss would, and keeps what it is given.
#[derive(Default)]
struct Logits(Mutex<Vec<Vec<f32>>>);

impl Loss for Logits {
    fn compute(&self, logits: &[f32], _: usize, _: &mut [f32]) -> f32 {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(logits.to_vec());
        0.0
    }
}

/// A model whose weights are in `folder`.
#[derive(Clone, Copy)]
pub struct Trained<'a> {
    pub registry: &'a Registry,
    pub spec: &'a ModelSpec,
    pub folder: &'a Path,
}

pub struct Predictor {
    backend: Box<dyn Backend>,
    network: Network,
    weights: Weights,
    arena: Arena,
    logits: Arc<Logits>,
}

impl Predictor {
    /// For up to `length` tokens at once, with up to `predictions` among them.
    pub fn load(
        mut backend: Box<dyn Backend>,
        Trained { registry, spec, folder }: Trained<'_>,
        length: usize,
        predictions: usize,
    ) -> Result<Self> {
        let settings = &Settings::new(&spec.config)?;
        let logits = Arc::new(Logits::default());
        let model = (registry.model(settings)?.1.make)(settings).or_refuse()?;
        let loss = Some(logits.clone() as Arc<dyn Loss>);
        let parts =
            Parts { task: Arc::new(Predictions(predictions)), model, loss, reads_pairs: false };
        let assembly = Assembly::new(parts, &spec.config).or_refuse()?;
        let network = assembly.network(&features_of_length(length, 0), 1, false)?;

        backend.reserve(&network.limits)?;
        let weights = Weights::allocate(&mut *backend, &assembly.layout)?;
        let missing = initialize_checked(&mut *backend, &assembly, &weights, folder)?.missing;
        let is_for_pairs =
            |name: &&String| name.contains(".pooler.") || name.contains(".seq_relationship.");
        if let Some(name) = missing.iter().find(|name| !is_for_pairs(name)) {
            refuse!("its weights lack the tensor {name}, which predicting tokens needs");
        }
        let arena = Arena::allocate(&mut *backend, &network.arena)?;
        Ok(Self { backend, network, weights, arena, logits })
    }

    /// The logits at each of the `indices` of `tokens`.
    pub fn logits(&mut self, tokens: &[u32], indices: &[usize]) -> Result<Vec<Vec<f32>>> {
        self.logits_from(0, tokens, indices)
    }

    fn logits_from(
        &mut self,
        position: usize,
        tokens: &[u32],
        indices: &[usize],
    ) -> Result<Vec<Vec<f32>>> {
        let mut example = Example {
            most_tokens: tokens.len(),
            most_predictions: indices.len(),
            ..Example::default()
        };
        example.tokens.extend(tokens, position);
        indices.iter().for_each(|&index| example.predict(index, 0));
        self.network.set_example(&example).or_refuse()?;
        self.network.compute(&mut *self.backend, &mut &self.weights, &self.arena, 0..1, None)?;
        let logits =
            std::mem::take(&mut *self.logits.0.lock().unwrap_or_else(PoisonError::into_inner));
        if logits.iter().flatten().any(|logit| !logit.is_finite()) {
            refuse!("its predictions are not finite. Name weights from before their job diverged");
        }
        Ok(logits)
    }
}

/// A causal model that reads one text, and keeps the keys and values of what it has read.
pub struct Generator {
    predictor: Predictor,
    tokens_read: usize,
}

impl Generator {
    pub fn load(backend: Box<dyn Backend>, model: Trained<'_>) -> Result<Self> {
        let mut predictor = Predictor::load(backend, model, PROMPT_CHUNK, 1)?;
        predictor.network.start_caching();
        Ok(Self { predictor, tokens_read: 0 })
    }

    /// Reads on, and returns the logits of the token that follows. `tokens` is not empty.
    pub fn read(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for chunk in tokens.chunks(PROMPT_CHUNK) {
            logits = self.predictor.logits_from(self.tokens_read, chunk, &[chunk.len() - 1])?;
            self.tokens_read += chunk.len();
        }
        Ok(logits.concat())
    }
}
