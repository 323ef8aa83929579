//! Reading and writing the keys that several of Hugging Face's configurations have.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use crate::api::{Activation, DOCUMENTS_KEY, Settings};
use crate::registry::Presets;

/// Hugging Face's names. An activation is written under the first that it has.
const ACTIVATIONS: [(&str, Activation); 8] = [
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("tanh", Activation::Tanh),
    ("silu", Activation::Silu),
];

/// The dimensions of BERT and its kin, under the names of Hugging Face's BERT.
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
        let is_set = |key| settings.given(key).is_some();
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
    // Under an older version or none, `transformers` takes a large tokenizer for a faulty one of
    // Mistral's, and advises a repair that would change the ids.
    config["transformers_version"] = "5.0.0".into();
    if let Some(keys) = config.as_object_mut() {
        keys.entry("tie_word_embeddings").or_insert(true.into());
        keys.remove(DOCUMENTS_KEY);
        // A null would be kept in place of the list that `transformers` derives.
        keys.retain(|key, value| key != "layer_types" || !value.is_null());
    }
    config
}

pub fn with_sizes<const N: usize>(mut keys: Value, names: [&str; N], sizes: [usize; N]) -> Value {
    names.into_iter().zip(sizes).for_each(|(name, size)| keys[name] = size.into());
    keys
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
}

/// The key `layer_types`, unless it says no more than the model's `usual` rule.
pub fn layer_types(
    settings: &Settings<'_>,
    layers: usize,
    usual: impl Fn(usize) -> LayerType,
) -> Result<Option<Vec<LayerType>>> {
    let Some(value) = settings.given("layer_types") else { return Ok(None) };
    let Some(types) = Vec::<LayerType>::deserialize(value).ok().filter(|it| it.len() == layers)
    else {
        bail!(
            "layer_types is {value}; give each of the {layers} layers full_attention or sliding_attention"
        );
    };
    Ok((0..layers).any(|layer| types[layer] != usual(layer)).then_some(types))
}

/// `pad_token_id`, which names a row of the embeddings. A `default` beyond them is none.
pub fn padding_id(
    settings: &Settings<'_>,
    default: Option<u32>,
    vocab_size: usize,
) -> Result<Option<u32>> {
    let has_row = |id: &u32| (*id as usize) < vocab_size;
    let id = token_id(settings, "pad_token_id", default.filter(has_row))?;
    if let Some(id) = id.filter(|id| !has_row(id)) {
        bail!(
            "pad_token_id is {id}, and vocab_size is {vocab_size}; make it the id of a token, or null"
        );
    }
    Ok(id)
}

/// `eos_token_id`, where a chat model lists several.
pub fn end_ids(settings: &Settings<'_>, default: Option<u32>) -> Result<Value> {
    match settings.get("eos_token_id") {
        Some(list) if Vec::<u32>::deserialize(list).is_ok() => Ok(list.clone()),
        _ => Ok(token_id(settings, "eos_token_id", default)?.into()),
    }
}

/// The id of a special token, unless the key is `null`.
pub fn token_id(settings: &Settings<'_>, key: &str, default: Option<u32>) -> Result<Option<u32>> {
    match settings.get(key) {
        None => Ok(default),
        Some(Value::Null) => Ok(None),
        Some(value) => match value.as_u64().and_then(|id| u32::try_from(id).ok()) {
            None => bail!("{key} is {value}; make it the id of a token"),
            id => Ok(id),
        },
    }
}

pub fn activation_name<S: Serializer>(activation: &Activation, out: S) -> Result<S::Ok, S::Error> {
    ACTIVATIONS.iter().find(|(_, kind)| kind == activation).map(|(name, _)| name).serialize(out)
}

pub fn activation(settings: &Settings<'_>, key: &str, default: Activation) -> Result<Activation> {
    let Some(value) = settings.get(key) else { return Ok(default) };
    let Some(&(_, activation)) = ACTIVATIONS.iter().find(|(name, _)| value == *name) else {
        let names = ACTIVATIONS.map(|(name, _)| name).join(", ");
        bail!("{key} is {value}; choose one of {names}");
    };
    Ok(activation)
}

/// Keys that any of Hugging Face's models may have, and that would make it compute something else.
pub fn refuse_unsupported(settings: &Settings<'_>) -> Result<()> {
    ensure!(
        settings.given("quantization_config").is_none(),
        "quantization_config says that the weights are quantized, which coord cannot train; name the model that they were made from"
    );
    let is_empty = |value: &Value| value.as_object().is_some_and(|keys| keys.is_empty());
    ensure!(
        settings.given("per_layer_config").is_none_or(is_empty),
        "per_layer_config gives layers settings of their own, which coord cannot train"
    );
    settings.only("add_cross_attention", false.into())?;
    settings.only("pruned_heads", json!({}))
}

fn refuse_other_architectures(settings: &Settings<'_>, model_type: &str) -> Result<()> {
    settings.only("model_type", model_type.into())?;
    settings.only("position_embedding_type", "absolute".into())?;
    settings.only("tie_word_embeddings", true.into())?;
    settings.only("is_decoder", false.into())?;
    refuse_unsupported(settings)
}
