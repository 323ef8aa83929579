//! BERT's dimensions, from a preset or from Google's or Hugging Face's JSON.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use coord_compute::ops::Activation;
use coord_job::{ModelSpec, OrRefuse, refuse};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::TASK_NAME;
use crate::layers::{DenseSpec, LayerNorm};
use crate::{Blueprint, Init};

/// Name, layers and hidden size.
const PRESETS: [(&str, usize, usize); 6] = [
    ("bert_tiny", 2, 128),
    ("bert_mini", 4, 256),
    ("bert_small", 4, 512),
    ("bert_medium", 8, 512),
    ("bert_base", 12, 768),
    ("bert_large", 24, 1024),
];

/// Hugging Face's names. An activation is written under the first that it has.
const ACTIVATIONS: [(&str, Activation); 7] = [
    ("gelu", Activation::GeluErf),
    ("gelu_python", Activation::GeluErf),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("tanh", Activation::Tanh),
];

/// One of Google's published sizes, such as `bert_base`.
pub fn preset(arch: &str, vocab_size: usize) -> Result<ModelSpec> {
    let Some(&(_, layers, hidden)) = PRESETS.iter().find(|(name, ..)| *name == arch) else {
        let names = PRESETS.map(|(name, ..)| name).join(", ");
        refuse!("--arch {arch} is not known; choose one of {names}, or give --bert_config_file");
    };
    let config = json!({
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden / 64,
        "intermediate_size": 4 * hidden,
        "type_vocab_size": 2,
    });
    spec(&config).or_refuse()
}

/// Reads Google's `bert_config.json`, or Hugging Face's `config.json`, which is told apart by its
/// `model_type`. Each keeps its own defaults and its own meaning of `gelu`.
pub fn from_json(text: &str) -> Result<ModelSpec> {
    let parsed = serde_json::from_str(text.strip_prefix('\u{feff}').unwrap_or(text));
    parsed.context("the configuration is not JSON").and_then(|config| spec(&config)).or_refuse()
}

fn spec(config: &Value) -> Result<ModelSpec> {
    Ok(ModelSpec { task: TASK_NAME.into(), config: Config::parse(config)?.to_json() })
}

/// Serialises as Hugging Face's configuration.
#[derive(Clone, Serialize)]
pub(super) struct Config {
    model_type: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    #[serde(serialize_with = "activation_name")]
    pub hidden_act: Activation,
    pub hidden_dropout_prob: f64,
    pub attention_probs_dropout_prob: f64,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    initializer_range: f64,
    layer_norm_eps: f64,
}

impl Config {
    pub fn parse(config: &Value) -> Result<Self> {
        let keys = Keys(config.as_object().context("the configuration must be a JSON object")?);
        let hugging_face = keys.0.contains_key("model_type");
        keys.refuse_other_architectures()?;
        ensure!(
            hugging_face || keys.0.contains_key("vocab_size"),
            "vocab_size is missing; set it to the number of lines in the vocabulary"
        );
        let segments = if hugging_face { 2 } else { 16 };
        let config = Self {
            model_type: "bert",
            vocab_size: keys.size("vocab_size", 30522, 1 << 22)?,
            hidden_size: keys.size("hidden_size", 768, 1 << 14)?,
            num_hidden_layers: keys.size("num_hidden_layers", 12, 1 << 10)?,
            num_attention_heads: keys.size("num_attention_heads", 12, 1 << 10)?,
            intermediate_size: keys.size("intermediate_size", 3072, 1 << 16)?,
            hidden_act: keys.activation(hugging_face)?,
            hidden_dropout_prob: keys.number("hidden_dropout_prob", 0.1, 0.0..1.0)?,
            attention_probs_dropout_prob: keys.number(
                "attention_probs_dropout_prob",
                0.1,
                0.0..1.0,
            )?,
            max_position_embeddings: keys.size("max_position_embeddings", 512, 1 << 16)?,
            type_vocab_size: keys.size("type_vocab_size", segments, 1 << 16)?,
            initializer_range: keys.number("initializer_range", 0.02, 0.0..100.0)?,
            layer_norm_eps: keys.number("layer_norm_eps", 1e-12, 1e-30..1.0)?,
        };
        let (hidden, heads) = (config.hidden_size, config.num_attention_heads);
        ensure!(
            hidden.is_multiple_of(heads),
            "hidden_size {hidden} is not a multiple of num_attention_heads {heads}; change one"
        );
        keys.only("embedding_size", hidden.into())?;
        Ok(config)
    }

    pub fn to_json(&self) -> Value {
        json!(self)
    }

    pub fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    pub fn init(&self) -> Init {
        Init::TruncatedNormal(self.initializer_range as f32)
    }

    /// A layer of the hidden size on both sides, with no activation.
    pub fn dense(&self, capacity: usize) -> DenseSpec {
        let width = self.hidden_size;
        DenseSpec { inputs: width, outputs: width, activation: None, init: self.init(), capacity }
    }

    /// The LayerNorm of the module named `module`.
    pub fn norm(&self, blueprint: &mut Blueprint, module: &str, capacity: usize) -> LayerNorm {
        let (name, epsilon) = (format!("{module}.LayerNorm"), self.layer_norm_eps as f32);
        LayerNorm::new(blueprint, &name, self.hidden_size, epsilon, capacity)
    }
}

fn activation_name<S: Serializer>(activation: &Activation, out: S) -> Result<S::Ok, S::Error> {
    ACTIVATIONS.iter().find(|(_, kind)| kind == activation).map(|(name, _)| name).serialize(out)
}

/// Keys that are not asked for are ignored, as both of the formats' own readers do.
struct Keys<'a>(&'a Map<String, Value>);

impl Keys<'_> {
    fn size(&self, key: &str, default: usize, limit: u64) -> Result<usize> {
        let Some(value) = self.0.get(key) else { return Ok(default) };
        match value.as_u64() {
            Some(size) if (1..=limit).contains(&size) => Ok(size as usize),
            _ => bail!("{key} is {value}; make it a whole number from 1 to {limit}"),
        }
    }

    fn number(&self, key: &str, default: f64, range: Range<f64>) -> Result<f64> {
        let Some(value) = self.0.get(key) else { return Ok(default) };
        let Range { start, end } = range;
        // The layers compute in f32, where a rate just below 1 would round to 1.
        match value.as_f64() {
            Some(number) if number >= start && (number as f32) < end as f32 => Ok(number),
            _ => bail!("{key} is {value}; make it a number of at least {start:?}, below {end:?}"),
        }
    }

    fn activation(&self, hugging_face: bool) -> Result<Activation> {
        let value = self.0.get("hidden_act").cloned().unwrap_or_else(|| "gelu".into());
        if value == "gelu" && !hugging_face {
            return Ok(Activation::GeluTanh);
        }
        let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(name, _)| value == *name) else {
            let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
            bail!("hidden_act is {value}; choose one of {names}");
        };
        Ok(activation)
    }

    /// Ignoring one of these would train another model than the one asked for.
    fn refuse_other_architectures(&self) -> Result<()> {
        self.only("model_type", "bert".into())?;
        self.only("position_embedding_type", "absolute".into())?;
        self.only("tie_word_embeddings", true.into())?;
        self.only("is_decoder", false.into())?;
        self.only("add_cross_attention", false.into())?;
        self.only("pruned_heads", json!({}))
    }

    fn only(&self, key: &str, supported: Value) -> Result<()> {
        match self.0.get(key) {
            Some(value) if *value != supported => {
                bail!("{key} is {value}, which coord cannot train; it supports only {supported}")
            }
            _ => Ok(()),
        }
    }
}
