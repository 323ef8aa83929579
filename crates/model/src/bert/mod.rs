//! BERT with its masked-LM and next-sentence heads, under Hugging Face's tensor names.

mod batch;
mod config;
mod embeddings;
mod encoder;
mod features;
mod heads;
mod inputs;
mod loss;
mod network;

use anyhow::Result;
use serde_json::Value;

use self::config::Config;
pub use self::config::{from_json, preset};
use self::features::RecordShape;
use self::network::Bert;
use crate::{Features, Layout, Loss, Model, Task};

pub const TASK_NAME: &str = "bert";

pub(crate) fn task(config: &Value) -> Result<Box<dyn Task>> {
    let config = Config::parse(config)?;
    Ok(Box::new(Pretraining { layout: Bert::layout(&config), config }))
}

struct Pretraining {
    config: Config,
    layout: Layout,
}

impl Task for Pretraining {
    fn check_data(&self, features: &Features) -> Result<()> {
        features::check(&self.config, features)
    }

    fn record_tokens(&self, features: &Features) -> usize {
        RecordShape::of(features).tokens
    }

    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn exported_config(&self) -> Value {
        let mut config = self.config.to_json();
        config["architectures"] = ["BertForPreTraining"].into();
        config["tie_word_embeddings"] = true.into();
        config
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        let name = name
            .replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias");
        Some(match name.strip_prefix("bert.").unwrap_or(&name) {
            "embeddings.position_ids" | "embeddings.token_type_ids" => return None,
            "cls.predictions.decoder.weight" => "bert.embeddings.word_embeddings.weight".into(),
            "cls.predictions.decoder.bias" => "cls.predictions.bias".into(),
            head if head.starts_with("cls.") => head.into(),
            body => format!("bert.{body}"),
        })
    }

    fn loss(&self) -> &dyn Loss {
        &loss::PretrainingLoss
    }

    fn model(&self, features: &Features, capacity: usize) -> Box<dyn Model> {
        Box::new(Bert::new(&self.config, RecordShape::of(features), capacity))
    }
}
