//! What a trained model predicts for one text.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use coord_compute::Backend;
use coord_job::{ModelSpec, OrRefuse, refuse};

use crate::api::{Example, Loss, Record, Settings, Task};
use crate::assembly::{Assembly, Parts};
use crate::import::initialize_checked;
use crate::scores::COUNTS;
use crate::{Arena, Registry, Weights, features_of_length};

/// A text, and the indices of the tokens at which to predict.
#[derive(Clone)]
pub struct Query {
    pub tokens: Vec<u32>,
    pub indices: Vec<usize>,
}

impl Task for Query {
    fn example(&self, _: &mut Record<'_>, example: &mut Example) -> Result<()> {
        self.tokens.iter().for_each(|&id| example.push(id));
        self.indices.iter().for_each(|&index| example.predict(index, 0));
        Ok(())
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

impl Query {
    /// The logits at each index, of the model whose weights are in `folder`.
    pub fn logits(
        &self,
        backend: &mut dyn Backend,
        registry: &Registry,
        spec: &ModelSpec,
        folder: &Path,
    ) -> Result<Vec<Vec<f32>>> {
        let settings = &Settings::new(&spec.config)?;
        let logits = Arc::new(Logits::default());
        let model = (registry.model(settings)?.1.make)(settings).or_refuse()?;
        let loss = Some(logits.clone() as Arc<dyn Loss>);
        let parts = Parts { task: Arc::new(self.clone()), model, loss, reads_pairs: false };
        let assembly = Assembly::new(parts, &spec.config).or_refuse()?;
        let length = self.tokens.len();
        let positions = assembly.bounds.positions;
        if length > positions {
            refuse!("the text is {length} tokens long, and the model has {positions} positions");
        }
        let mut network = assembly.network(&features_of_length(length, 0), 1, false)?;
        network.push(0, &[], &mut [0; COUNTS]).or_refuse()?;

        backend.reserve(&network.limits)?;
        let weights = Weights::allocate(backend, &assembly.layout)?;
        let missing = initialize_checked(backend, &assembly, &weights, folder)?.missing;
        let is_for_pairs =
            |name: &&String| name.contains(".pooler.") || name.contains(".seq_relationship.");
        if let Some(name) = missing.iter().find(|name| !is_for_pairs(name)) {
            refuse!("its weights lack the tensor {name}, which predicting tokens needs");
        }
        let arena = Arena::allocate(backend, network.arena)?;
        network.compute(backend, &weights, &arena, 0..1, None)?;
        let logits = std::mem::take(&mut *logits.0.lock().unwrap_or_else(PoisonError::into_inner));
        if logits.iter().flatten().any(|logit| !logit.is_finite()) {
            refuse!("its predictions are not finite. Name weights from before their job diverged");
        }
        Ok(logits)
    }
}
