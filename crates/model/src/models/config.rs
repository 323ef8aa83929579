//! The dimensions that all built-in models have, under the names of Hugging Face's BERT.

use anyhow::{Result, bail, ensure};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::api::{Activation, Settings};
use crate::registry::Presets;

/// Hugging Face's names. An activation is written under the first that it has.
const ACTIVATIONS: [(&str, Activation); 7] = [
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("tanh", Activation::Tanh),
];

#[derive(Clone, Copy, Serialize)]
pub struct Config {
    pub model_type: &'static str,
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
    pub initializer_range: f64,
    pub layer_norm_eps: f64,
}

/// What a model's own format calls a key of [`Config`].
pub type Aliases = [(&'static str, &'static str)];

impl Config {
    /// Hugging Face's defaults for BERT.
    pub const fn base(model_type: &'static str) -> Self {
        Self {
            model_type,
            vocab_size: 30522,
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: Activation::Gelu,
            hidden_dropout_prob: 0.1,
            attention_probs_dropout_prob: 0.1,
            max_position_embeddings: 512,
            initializer_range: 0.02,
            layer_norm_eps: 1e-12,
        }
    }

    /// Reads `settings`, with `self` as the defaults.
    pub fn read(self, settings: &Settings<'_>, aliases: &Aliases) -> Result<Self> {
        refuse_other_architectures(settings, self.model_type)?;
        let is_set = |key| settings.get(key).is_some_and(|value| !value.is_null());
        let key = |ours: &'static str| {
            let alias = aliases.iter().find(|&&(name, alias)| name == ours && is_set(alias));
            alias.map_or(ours, |&(_, alias)| alias)
        };
        let size = |name, default, limit| settings.size_up_to(key(name), default, limit);
        let number = |name, default, range| settings.number_in(key(name), default, range);
        let rate = |name, default| settings.rate(key(name), default);
        let config = Self {
            model_type: self.model_type,
            vocab_size: size("vocab_size", self.vocab_size, 1 << 22)?,
            hidden_size: size("hidden_size", self.hidden_size, 1 << 14)?,
            num_hidden_layers: size("num_hidden_layers", self.num_hidden_layers, 1 << 10)?,
            num_attention_heads: size("num_attention_heads", self.num_attention_heads, 1 << 10)?,
            intermediate_size: size("intermediate_size", self.intermediate_size, 1 << 16)?,
            hidden_act: activation(settings, key("hidden_act"), self.hidden_act)?,
            hidden_dropout_prob: rate("hidden_dropout_prob", self.hidden_dropout_prob)?,
            attention_probs_dropout_prob: rate(
                "attention_probs_dropout_prob",
                self.attention_probs_dropout_prob,
            )?,
            max_position_embeddings: size(
                "max_position_embeddings",
                self.max_position_embeddings,
                1 << 16,
            )?,
            initializer_range: number("initializer_range", self.initializer_range, 0.0..100.0)?,
            layer_norm_eps: number("layer_norm_eps", self.layer_norm_eps, 1e-30..1.0)?,
        };
        let Self { hidden_size: hidden, num_attention_heads: heads, .. } = config;
        ensure!(
            hidden.is_multiple_of(heads),
            "{} {hidden} is not a multiple of {} {heads}; change one",
            key("hidden_size"),
            key("num_attention_heads")
        );
        settings.only("embedding_size", hidden.into())?;
        Ok(config)
    }
}

/// Presets from their names, layers, hidden sizes and heads, with the keys that all have in `common`.
pub fn presets(sizes: &[(&'static str, usize, usize, usize)], common: &Value) -> Presets {
    let preset = |&(name, layers, hidden, heads): &(_, usize, usize, usize)| {
        let mut keys = common.clone();
        keys["num_hidden_layers"] = layers.into();
        keys["hidden_size"] = hidden.into();
        keys["num_attention_heads"] = heads.into();
        keys["intermediate_size"] = (4 * hidden).into();
        (name, keys)
    };
    sizes.iter().map(preset).collect()
}

/// Adds what Hugging Face needs to choose a class.
pub fn for_hugging_face(mut config: Value, class: &str) -> Value {
    config["architectures"] = [class].into();
    config["tie_word_embeddings"] = true.into();
    config
}

/// The id of a special token, unless the key is `null`.
pub fn token_id(settings: &Settings<'_>, key: &str, default: u32) -> Result<Option<u32>> {
    match settings.get(key) {
        None => Ok(Some(default)),
        Some(Value::Null) => Ok(None),
        Some(value) => match value.as_u64().and_then(|id| u32::try_from(id).ok()) {
            None => bail!("{key} is {value}; make it the id of a token"),
            id => Ok(id),
        },
    }
}

fn activation_name<S: Serializer>(activation: &Activation, out: S) -> Result<S::Ok, S::Error> {
    ACTIVATIONS.iter().find(|(_, kind)| kind == activation).map(|(name, _)| name).serialize(out)
}

fn activation(settings: &Settings<'_>, key: &str, default: Activation) -> Result<Activation> {
    let Some(value) = settings.get(key) else { return Ok(default) };
    let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(name, _)| value == *name) else {
        let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
        bail!("{key} is {value}; choose one of {names}");
    };
    Ok(activation)
}

fn refuse_other_architectures(settings: &Settings<'_>, model_type: &str) -> Result<()> {
    settings.only("model_type", model_type.into())?;
    settings.only("position_embedding_type", "absolute".into())?;
    settings.only("tie_word_embeddings", true.into())?;
    settings.only("is_decoder", false.into())?;
    settings.only("add_cross_attention", false.into())?;
    settings.only("pruned_heads", json!({}))
}
