//! The sizes that `--arch` names.

use coord_job::SpecialIds;
use serde_json::{Value, json};

use super::{Bert, Builtin, Gpt2, Roberta, UniCoreBert};

/// Name, model, layers, hidden size and heads.
const PRESETS: [(&str, &str, usize, usize, usize); 24] = [
    ("bert_tiny", Bert::NAME, 2, 128, 2),
    ("bert_mini", Bert::NAME, 4, 256, 4),
    ("bert_small", Bert::NAME, 4, 512, 8),
    ("bert_medium", Bert::NAME, 8, 512, 8),
    ("bert_base", Bert::NAME, 12, 768, 12),
    ("bert_large", Bert::NAME, 24, 1024, 16),
    ("roberta_tiny", Roberta::NAME, 2, 128, 2),
    ("roberta_mini", Roberta::NAME, 4, 256, 4),
    ("roberta_small", Roberta::NAME, 4, 512, 8),
    ("roberta_medium", Roberta::NAME, 8, 512, 8),
    ("roberta_base", Roberta::NAME, 12, 768, 12),
    ("roberta_large", Roberta::NAME, 24, 1024, 16),
    ("gpt2_tiny", Gpt2::NAME, 2, 128, 2),
    ("gpt2_mini", Gpt2::NAME, 4, 256, 4),
    ("gpt2", Gpt2::NAME, 12, 768, 12),
    ("gpt2_small", Gpt2::NAME, 12, 768, 12),
    ("gpt2_medium", Gpt2::NAME, 24, 1024, 16),
    ("gpt2_large", Gpt2::NAME, 36, 1280, 20),
    ("gpt2_xl", Gpt2::NAME, 48, 1600, 25),
    ("unicore_bert_tiny", UniCoreBert::NAME, 2, 128, 2),
    ("unicore_bert", UniCoreBert::NAME, 12, 768, 12),
    ("unicore_bert_base", UniCoreBert::NAME, 12, 768, 12),
    ("unicore_bert_large", UniCoreBert::NAME, 24, 1024, 16),
    ("unicore_xlm", UniCoreBert::NAME, 16, 1280, 16),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    PRESETS.into_iter().map(|(name, ..)| name)
}

/// Without `specials`, padding is token 0, as in Google's records.
pub fn config(arch: &str, vocab_size: usize, specials: Option<SpecialIds>) -> Option<Value> {
    let (_, model, layers, hidden, heads) = PRESETS.into_iter().find(|(name, ..)| *name == arch)?;
    let mut config = json!({
        "model_type": model,
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
        "bos_token_id": specials.map(|ids| ids.start),
        "eos_token_id": specials.map(|ids| ids.end),
    });
    if model == Bert::NAME {
        config["hidden_act"] = "gelu_new".into();
    } else if model == Roberta::NAME {
        let pad = specials.and_then(|ids| ids.pad).unwrap_or(0);
        config["pad_token_id"] = pad.into();
        config["max_position_embeddings"] = (512 + u64::from(pad) + 1).into();
        config["type_vocab_size"] = 1.into();
        config["layer_norm_eps"] = 1e-5.into();
    }
    Some(config)
}
