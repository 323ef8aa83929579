//! Uni-Core's flags that change the model.

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::notices::Notices;
use crate::values::probability;

/// Each field has the name of the configuration's key.
#[derive(Args, Serialize)]
pub struct ModelChanges {
    #[arg(long = "encoder_layers", hide = true)]
    num_hidden_layers: Option<u32>,
    #[arg(long = "encoder_embed_dim", hide = true)]
    hidden_size: Option<u32>,
    #[arg(long = "encoder_ffn_embed_dim", hide = true)]
    intermediate_size: Option<u32>,
    #[arg(long = "encoder_attention_heads", hide = true)]
    num_attention_heads: Option<u32>,
    #[arg(long = "max_seq_len", hide = true)]
    max_position_embeddings: Option<u32>,
    #[arg(long = "activation_fn", hide = true)]
    hidden_act: Option<String>,
    #[arg(long = "dropout", hide = true, value_parser = probability)]
    hidden_dropout_prob: Option<f64>,
    #[arg(long = "attention_dropout", hide = true, value_parser = probability)]
    attention_probs_dropout_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    emb_dropout: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    activation_dropout: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    mask_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    leave_unmasked_prob: Option<f64>,
    #[arg(long, hide = true, value_parser = probability)]
    random_token_prob: Option<f64>,
    /// Python's `bool` of the text, so anything but nothing is true.
    #[arg(long, hide = true)]
    #[serde(skip)]
    post_ln: Option<String>,
}

impl ModelChanges {
    /// As `--model_changes` would say them.
    pub fn changes(&self, notices: &mut Notices) -> Result<Map<String, Value>> {
        let mut changes: Map<_, _> = serde_json::from_value(serde_json::to_value(self)?)?;
        changes.retain(|_, value| !value.is_null());
        if let Some(text) = &self.post_ln {
            if ["false", "0"].contains(&text.to_lowercase().as_str()) {
                notices.warn(format!(
                    "--post-ln {text} means true, as in Uni-Core. Give --post-ln '' for pre-LN"
                ));
            }
            changes.insert("post_ln".into(), (!text.is_empty()).into());
        }
        Ok(changes)
    }
}
