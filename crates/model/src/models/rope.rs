//! The settings of rotary position embeddings, in both of Hugging Face's spellings, and the
//! frequencies that follow from them.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::api::Settings;

/// It is stored as `transformers` 4 spells it, which version 5 reads too.
#[derive(Clone, Copy, Serialize)]
pub struct Rope {
    pub rope_theta: f64,
    pub rope_scaling: Option<Scaling>,
}

/// How a model is stretched to longer texts than it first saw.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub enum Scaling {
    Linear { factor: f64 },
    Llama3(Llama3),
    Yarn(Yarn),
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Yarn {
    factor: f64,
    original_max_position_embeddings: usize,
    beta_fast: f64,
    beta_slow: f64,
    /// Left out where it follows from `factor`, so that a new factor brings its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    attention_factor: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    truncate: Option<bool>,
}

/// The keys of `rope_parameters`, or of `rope_scaling`, with that name for messages.
pub struct Parameters(&'static str, Map<String, Value>);

impl Parameters {
    /// `None` if the key is missing, null or empty.
    pub fn at(settings: &Settings<'_>, key: &'static str) -> Result<Option<Self>> {
        let Some(value) = settings.given(key) else { return Ok(None) };
        let keys =
            value.as_object().with_context(|| format!("{key} is {value}; make it an object"))?;
        Ok((!keys.is_empty()).then(|| Self(key, keys.clone())))
    }

    pub fn settings(&self) -> Settings<'_> {
        Settings::of(&self.1)
    }

    /// Refuses a setting beside those of the layer types, where nothing would read it.
    pub fn check_only_for(&self, layer_types: [&str; 2]) -> Result<()> {
        let says_nothing = |value: &Value| value.is_null() || value == "default";
        let stray = self
            .1
            .iter()
            .find(|(key, value)| !layer_types.contains(&key.as_str()) && !says_nothing(value));
        let Some((key, _)) = stray else { return Ok(()) };
        bail!(
            "{} holds {key} beside its layer types; put it under {}",
            self.0,
            layer_types.join(" and ")
        )
    }

    /// Adds the keys of `other`, which win.
    pub fn overridden(mut self, other: &Self) -> Self {
        self.1.extend(other.1.clone());
        Self(other.0, self.1)
    }
}

impl Default for Parameters {
    fn default() -> Self {
        Self("rope_parameters", Map::new())
    }
}

impl Rope {
    /// Of a model that has one kind for all its layers.
    pub fn read(settings: &Settings<'_>, positions: usize) -> Result<Self> {
        let scaling = Parameters::at(settings, "rope_scaling")?;
        let parameters =
            scaling.or(Parameters::at(settings, "rope_parameters")?).unwrap_or_default();
        Self::new(settings, &parameters, theta(settings, "rope_theta", 1e4)?, positions)
    }

    /// `default_theta` serves unless the `parameters` hold their own.
    pub fn new(
        settings: &Settings<'_>,
        parameters: &Parameters,
        default_theta: f64,
        positions: usize,
    ) -> Result<Self> {
        settings.only_number("partial_rotary_factor", 1.0)?;
        let keys = &parameters.settings();
        let read = || {
            keys.only_number("partial_rotary_factor", 1.0)?;
            if let Some((key, _)) = parameters.1.iter().find(|(_, value)| value.is_object()) {
                bail!("{key} has settings of its own, which coord cannot train in this model");
            }
            let rope_scaling = Scaling::read(settings, keys, positions)?;
            Ok(Self { rope_theta: theta(keys, "rope_theta", default_theta)?, rope_scaling })
        };
        read().context(parameters.0)
    }

    /// What [`Graph::rotary`](crate::api::Graph::rotary) takes. Far into a text the last bit of a
    /// frequency shows, so the plain ones are rounded as `transformers` rounds them.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / head_size as f32;
            let plain = 1.0 / libm::pow(self.rope_theta, exponent.into()) as f32;
            let (factor, kept) = match self.rope_scaling {
                None => return plain,
                Some(Scaling::Linear { factor }) => (factor, 0.0),
                Some(Scaling::Llama3(llama3)) => (llama3.factor, llama3.kept(plain.into())),
                Some(Scaling::Yarn(yarn)) => {
                    (yarn.factor, yarn.kept(pair, head_size, self.rope_theta))
                }
            };
            let kept = kept.clamp(0.0, 1.0);
            (f64::from(plain) * (kept + (1.0 - kept) / factor)) as f32
        };
        (0..head_size / 2).map(frequency).collect()
    }

    pub fn scale(&self) -> f32 {
        let Some(Scaling::Yarn(yarn)) = self.rope_scaling else { return 1.0 };
        yarn.attention_factor.unwrap_or_else(|| magnitude(yarn.factor, 1.0)) as f32
    }
}

pub fn theta(settings: &Settings<'_>, key: &str, default: f64) -> Result<f64> {
    settings.number_in(key, default, 1.001..1e15)
}

/// A number above 0, unless the key is missing or null.
fn positive(keys: &Settings<'_>, key: &str) -> Result<Option<f64>> {
    keys.given(key).map(|_| keys.number_in(key, 0.0, 1e-6..1e9)).transpose()
}

fn required(keys: &Settings<'_>, key: &str) -> Result<f64> {
    positive(keys, key)?.with_context(|| format!("{key} is missing; give it a number"))
}

impl Scaling {
    fn read(
        settings: &Settings<'_>,
        keys: &Settings<'_>,
        positions: usize,
    ) -> Result<Option<Self>> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original = || settings.length(ORIGINAL, keys.length(ORIGINAL, positions)?);
        let key = if keys.get("rope_type").is_some() { "rope_type" } else { "type" };
        Ok(Some(match keys.text(key)?.unwrap_or("default") {
            "default" if keys.get(key).is_none() && keys.given("factor").is_some() => {
                bail!("factor needs a rope_type; add linear, llama3 or yarn")
            }
            "default" => return Ok(None),
            "linear" => Self::Linear { factor: required(keys, "factor")? },
            "llama3" => Self::Llama3(Llama3::read(keys, original()?)?),
            "yarn" => Self::Yarn(Yarn::read(keys, original()?, positions)?),
            other => bail!(
                "{key} is {other:?}, which coord cannot train; it supports default, linear, llama3 and yarn"
            ),
        }))
    }
}

impl Llama3 {
    fn read(keys: &Settings<'_>, original: usize) -> Result<Self> {
        let low = required(keys, "low_freq_factor")?;
        let high = required(keys, "high_freq_factor")?;
        ensure!(low < high, "low_freq_factor is {low}; make it less than high_freq_factor, {high}");
        Ok(Self {
            factor: required(keys, "factor")?,
            low_freq_factor: low,
            high_freq_factor: high,
            original_max_position_embeddings: original,
        })
    }

    /// The share of a frequency that is not slowed, by how often it turns in the original length.
    fn kept(self, frequency: f64) -> f64 {
        let turns = self.original_max_position_embeddings as f64 * frequency / TAU;
        (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
    }
}

impl Yarn {
    fn read(keys: &Settings<'_>, original: usize, positions: usize) -> Result<Self> {
        let factor = positive(keys, "factor")?.unwrap_or(positions as f64 / original as f64);
        let weight = |key| keys.given(key).map_or(Ok(0.0), |_| keys.number_in(key, 0.0, 0.0..1e3));
        let [own, all] = [weight("mscale")?, weight("mscale_all_dim")?];
        let ratio = (own * all > 0.0).then(|| magnitude(factor, own) / magnitude(factor, all));
        Ok(Self {
            factor,
            original_max_position_embeddings: original,
            beta_fast: positive(keys, "beta_fast")?.unwrap_or(32.0),
            beta_slow: positive(keys, "beta_slow")?.unwrap_or(1.0),
            attention_factor: positive(keys, "attention_factor")?.or(ratio),
            truncate: (!keys.flag("truncate", true)?).then_some(false),
        })
    }

    /// The share of a pair's frequency that is not slowed. It falls from the pair that turns
    /// `beta_fast` times in the original length to the one that turns `beta_slow` times.
    fn kept(self, pair: usize, head_size: usize, theta: f64) -> f64 {
        let pair_that_turns = |turns: f64| {
            let period = self.original_max_position_embeddings as f64 / turns;
            head_size as f64 / 2.0 * libm::log(period / TAU) / libm::log(theta)
        };
        let [mut first, mut last] = [self.beta_fast, self.beta_slow].map(pair_that_turns);
        if self.truncate != Some(false) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.0);
        let span = last.min(head_size as f64 - 1.0) - first;
        1.0 - (pair as f64 - first) / if span == 0.0 { 1e-3 } else { span }
    }
}

/// By how much YaRN sharpens attention for a stretch of `factor`.
fn magnitude(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * libm::log(factor.max(1.0))
}
