//! A task, a model and a loss, joined into what a trainer takes.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::api::{self, Graph, Settings, TOKENS_KEY};
use crate::graph::{Bounds, Capacity, Network, Scores};
use crate::tasks::features::{self, IDS};
use crate::{Features, Layout, Loss, Model, Task};

pub(crate) struct Parts {
    pub task: Arc<dyn api::Task>,
    pub model: Box<dyn api::Model>,
    /// `None` for cross-entropy.
    pub loss: Option<Arc<dyn api::Loss>>,
    pub reads_pairs: bool,
}

impl Parts {
    fn network(&self, capacity: Capacity, recomputes: bool) -> Result<Network> {
        let mut graph = Graph::new(capacity, self.loss.clone());
        graph.recomputes = recomputes;
        self.model.build(&mut graph)?;
        Network::new(graph, self.task.clone())
    }
}

pub struct Assembly {
    parts: Parts,
    config: Value,
    layout: Layout,
    pub(crate) bounds: Bounds,
    scores: Scores,
}

impl Assembly {
    pub fn check_data(&self, features: &Features) -> Result<()> {
        Task::check_data(self, features)
    }

    pub fn parameter_count(&self) -> u64 {
        self.layout.parameter_count()
    }

    pub(crate) fn new(parts: Parts, config: &Value) -> Result<Self> {
        let Network { layout, bounds, .. } = parts
            .network(Capacity::default(), false)
            .with_context(|| format!("the model {} cannot be built", config["model_type"]))?;
        let scores =
            Scores { names: parts.task.score_names(), has_next_sentence_head: bounds.has_pairs };
        let specials = Settings::new(config)?.tokens()?.map(|format| format.specials);
        let mut config = parts.model.exported_config().unwrap_or_else(|| config.clone());
        if let Some(keys) = config.as_object_mut() {
            keys.remove(TOKENS_KEY);
            // Generation must stop at the token that ended the documents, whatever a file said.
            for (key, id) in specials
                .iter()
                .flat_map(|it| [("bos_token_id", it.start), ("eos_token_id", it.end)])
            {
                keys.entry(key).and_modify(|named| *named = id.into());
            }
        }
        Ok(Self { parts, config, layout, bounds, scores })
    }

    fn network(&self, features: &Features, records: usize, recomputes: bool) -> Network {
        let tokens = self.record_tokens(features);
        let predictions = self.parts.task.most_predictions(features, tokens);
        let network = self.parts.network(Capacity { records, tokens, predictions }, recomputes);
        network.expect("a model that was built once can be built again")
    }
}

impl Task for Assembly {
    fn check_data(&self, features: &Features) -> Result<()> {
        features::check_fit(features, self.bounds, self.parts.reads_pairs)?;
        self.parts.task.check_data(features)
    }

    fn record_tokens(&self, features: &Features) -> usize {
        features::longest(features, IDS)
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn exported_config(&self) -> Value {
        self.config.clone()
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        self.parts.model.imported_name(name)
    }

    fn is_head(&self, name: &str) -> bool {
        self.parts.model.is_head(name)
    }

    fn loss(&self) -> &dyn Loss {
        &self.scores
    }

    fn model(&self, features: &Features, records: usize) -> Box<dyn Model> {
        Box::new(self.network(features, records, false))
    }

    fn recomputing_model(&self, features: &Features, records: usize) -> Option<Box<dyn Model>> {
        let network = self.network(features, records, true);
        if network.recomputed.is_empty() { None } else { Some(Box::new(network)) }
    }
}
