//! What sets Llama, Mistral, Qwen2 and Qwen3 apart: biases, windows and defaults.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::Llama;
use crate::api::Settings;
use crate::models::config::{LayerType, layer_types};

#[derive(Serialize)]
#[serde(tag = "model_type", rename_all = "lowercase")]
pub enum Family {
    Llama {
        attention_bias: bool,
        mlp_bias: bool,
    },
    Mistral {
        sliding_window: Option<usize>,
    },
    Qwen2(QwenWindows),
    Qwen3 {
        attention_bias: bool,
        #[serde(flatten)]
        windows: QwenWindows,
    },
}

/// Those of Hugging Face's configuration class. `None` follows from the other sizes.
pub struct Defaults {
    pub vocab_size: usize,
    pub intermediate_size: usize,
    pub key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub positions: usize,
    pub start_and_end: Option<[u32; 2]>,
}

impl Family {
    pub fn read(settings: &Settings<'_>, layers: usize) -> Result<Self> {
        let attention_bias = settings.flag("attention_bias", false);
        Ok(match settings.text("model_type")? {
            Some("mistral") => {
                if settings.given("layer_types").is_some() {
                    bail!("layer_types makes this a Ministral model, which coord cannot train");
                }
                Self::Mistral { sliding_window: sliding_window(settings)? }
            }
            Some("qwen2") => Self::Qwen2(QwenWindows::read(settings, layers)?),
            Some("qwen3") => Self::Qwen3 {
                attention_bias: attention_bias?,
                windows: QwenWindows::read(settings, layers)?,
            },
            _ => Self::Llama {
                attention_bias: attention_bias?,
                mlp_bias: settings.flag("mlp_bias", false)?,
            },
        })
    }

    pub fn defaults(&self) -> Defaults {
        let llama = Defaults {
            vocab_size: 32_000,
            intermediate_size: 11_008,
            key_value_heads: None,
            head_dim: None,
            positions: 2048,
            start_and_end: Some([1, 2]),
        };
        let qwen = Defaults {
            vocab_size: 151_936,
            intermediate_size: 22_016,
            key_value_heads: Some(32),
            head_dim: None,
            positions: 32_768,
            start_and_end: None,
        };
        match self {
            Self::Llama { .. } => llama,
            Self::Mistral { .. } => Defaults {
                intermediate_size: 14_336,
                key_value_heads: Some(8),
                positions: 131_072,
                ..llama
            },
            Self::Qwen2(_) => qwen,
            Self::Qwen3 { .. } => Defaults { head_dim: Some(128), ..qwen },
        }
    }

    pub fn class(&self) -> &'static str {
        match self {
            Self::Llama { .. } => "LlamaForCausalLM",
            Self::Mistral { .. } => "MistralForCausalLM",
            Self::Qwen2(_) => "Qwen2ForCausalLM",
            Self::Qwen3 { .. } => "Qwen3ForCausalLM",
        }
    }
}

impl Llama {
    pub fn has_qkv_bias(&self) -> bool {
        self.has_output_bias() || matches!(self.family, Family::Qwen2(_))
    }

    pub fn has_output_bias(&self) -> bool {
        matches!(
            self.family,
            Family::Llama { attention_bias: true, .. } | Family::Qwen3 { attention_bias: true, .. }
        )
    }

    pub fn has_mlp_bias(&self) -> bool {
        matches!(self.family, Family::Llama { mlp_bias: true, .. })
    }

    pub fn has_qk_norm(&self) -> bool {
        matches!(self.family, Family::Qwen3 { .. })
    }

    pub fn window(&self, layer: usize) -> Option<usize> {
        match &self.family {
            Family::Llama { .. } => None,
            Family::Mistral { sliding_window } => *sliding_window,
            Family::Qwen2(windows) | Family::Qwen3 { windows, .. } => windows
                .sliding_window
                .filter(|_| windows.layer_type(layer) == LayerType::SlidingAttention),
        }
    }
}

#[derive(Serialize)]
pub struct QwenWindows {
    use_sliding_window: bool,
    sliding_window: Option<usize>,
    /// Despite its name, the layers from this one on have the window.
    max_window_layers: usize,
    /// `None` where the keys above say the same, so that a change of one of them takes effect.
    layer_types: Option<Vec<LayerType>>,
}

impl QwenWindows {
    fn read(settings: &Settings<'_>, layers: usize) -> Result<Self> {
        let mut windows = Self {
            use_sliding_window: settings.flag("use_sliding_window", false)?,
            sliding_window: sliding_window(settings)?,
            max_window_layers: match settings.get("max_window_layers") {
                Some(first) if first == 0 => 0,
                _ => settings.size("max_window_layers", 28)?,
            },
            layer_types: None,
        };
        windows.layer_types = layer_types(settings, layers, |layer| windows.layer_type(layer))?;
        ensure!(
            windows.is_on() || windows.layer_types.is_none(),
            "layer_types holds sliding_attention; set use_sliding_window to true, and sliding_window to its size"
        );
        Ok(windows)
    }

    fn is_on(&self) -> bool {
        self.use_sliding_window && self.sliding_window.is_some()
    }

    fn layer_type(&self, layer: usize) -> LayerType {
        match &self.layer_types {
            Some(types) => types[layer],
            None if self.is_on() && layer >= self.max_window_layers => LayerType::SlidingAttention,
            None => LayerType::FullAttention,
        }
    }
}

fn sliding_window(settings: &Settings<'_>) -> Result<Option<usize>> {
    let is_off = settings.get("sliding_window").is_some_and(serde_json::Value::is_null);
    (!is_off).then(|| settings.length("sliding_window", 4096)).transpose()
}
