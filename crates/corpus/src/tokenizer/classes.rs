//! The tokenizer classes of `transformers` 5. Each takes only the tokens and merges from a model's
//! files, and builds the other steps from its own code and `tokenizer_config.json`.

use anyhow::{Result, bail};
use coord_records::TokenizerKind;
use serde_json::{Map, Value, json};

use super::files::{CONFIG, Files};
use super::steps::{Steps, byte_level, qwens_steps};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Takes `tokenizer.json` as it is.
    Generic,
    Bert,
    Gpt2,
    Roberta,
    XlmRoberta,
    Llama,
    Qwen2,
}

/// A class is written under the first name that it has.
const NAMES: [(&str, Class); 15] = [
    ("PreTrainedTokenizerFast", Class::Generic),
    ("TokenizersBackend", Class::Generic),
    ("BertTokenizer", Class::Bert),
    ("ConvBertTokenizer", Class::Bert),
    ("DistilBertTokenizer", Class::Bert),
    ("ElectraTokenizer", Class::Bert),
    ("MobileBertTokenizer", Class::Bert),
    ("SqueezeBertTokenizer", Class::Bert),
    ("GPT2Tokenizer", Class::Gpt2),
    ("RobertaTokenizer", Class::Roberta),
    ("BartTokenizer", Class::Roberta),
    ("LongformerTokenizer", Class::Roberta),
    ("XLMRobertaTokenizer", Class::XlmRoberta),
    ("LlamaTokenizer", Class::Llama),
    ("Qwen2Tokenizer", Class::Qwen2),
];

/// These cut words in Python, so even a `tokenizer.json` beside them is not the whole of them.
const WITH_OWN_CODE: [&str; 4] = ["BertJapanese", "RoFormer", "Cpm", "Bertweet"];

/// `transformers` 5 cuts a qwen2 model's text in Qwen's way, whatever class its tokenizer names, unless
/// the tokenizer also has an `auto_map`. This one names a class that adds nothing to the generic one.
pub fn plain_auto_map() -> Value {
    json!({"AutoTokenizer": [null, "tokenization_plain.PlainTokenizer"]})
}

/// Only `trust_remote_code=True` has it loaded.
pub const PLAIN_CODE: &str = "from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    \"\"\"Follows tokenizer.json, which transformers would overrule for this type of model.\"\"\"
";

impl Class {
    /// The class that `AutoTokenizer` chooses, if it is one of those known here.
    pub fn of(files: &Files, config: &Map<String, Value>) -> Result<Option<Self>> {
        if config.get("auto_map") == Some(&plain_auto_map()) {
            return Ok(Some(Self::Generic));
        }
        let declared = [config, &files.model_config]
            .into_iter()
            .find_map(|keys| keys.get("tokenizer_class")?.as_str());
        let known = declared.and_then(|name| {
            let plain = |name: &'static str| name.trim_end_matches("Fast");
            NAMES.into_iter().find(|(known, _)| plain(known) == name.trim_end_matches("Fast"))
        });
        let remote = config.get("auto_map").map(|map| map.get("AutoTokenizer").unwrap_or(map));
        let lacks_json = files.kind() != Some(TokenizerKind::Json);
        let needs_code = |name: &str| {
            lacks_json && known.is_none() || WITH_OWN_CODE.iter().any(|it| name.starts_with(it))
        };
        if remote.is_some_and(Value::is_array) || declared.is_some_and(needs_code) {
            bail!(
                "{}: the tokenizer {} needs Python code, without which its ids would be wrong. \
                 Tokenize the text with transformers, or choose another model",
                files.shown(CONFIG),
                declared.unwrap_or("that `auto_map` names"),
            );
        }
        Ok(match files.model_config.get("model_type").and_then(Value::as_str) {
            Some("qwen2") => Some(Self::Qwen2),
            Some("mistral" | "modernbert") => Some(Self::Generic),
            _ if declared.is_some() => known.map(|(_, class)| class),
            // With no options to go by, a class would undo the file's own, such as its casing.
            _ if !lacks_json && !files.contents.contains_key(CONFIG) => None,
            Some("bert" | "distilbert" | "electra") => Some(Self::Bert),
            Some("gpt2") => Some(Self::Gpt2),
            Some("roberta" | "bart") => Some(Self::Roberta),
            Some("xlm-roberta") => Some(Self::XlmRoberta),
            Some("qwen3") => Some(Self::Qwen2),
            _ => None,
        })
    }

    pub fn name(self) -> &'static str {
        NAMES.into_iter().find(|(_, class)| *class == self).map_or("", |(name, _)| name)
    }

    /// Whether it can make anything of these tokens. Many Chinese models name one that cannot.
    pub fn suits(self, steps: &Steps) -> bool {
        match self {
            Self::Generic => true,
            Self::Bert => steps.model["type"] == "WordPiece",
            Self::XlmRoberta => steps.model["type"] == "Unigram",
            Self::Llama => steps.model["type"] == "BPE" && !steps.is_byte_level(),
            Self::Gpt2 | Self::Roberta | Self::Qwen2 => {
                steps.model["type"] == "BPE" && steps.is_byte_level()
            }
        }
    }

    /// The special token that it has under `key`, unless the configuration names another.
    pub fn default_token(self, key: &str) -> Option<&'static str> {
        let is_roberta = matches!(self, Self::Roberta | Self::XlmRoberta);
        let has_brackets = is_roberta || self == Self::Llama;
        Some(match (self, key.strip_suffix("_token")?) {
            (Self::Bert, "unk") => "[UNK]",
            (Self::Bert, "sep") => "[SEP]",
            (Self::Bert, "pad") => "[PAD]",
            (Self::Bert, "cls") => "[CLS]",
            (Self::Bert, "mask") => "[MASK]",
            (Self::Gpt2, "unk" | "bos" | "eos") | (Self::Qwen2, "unk" | "eos" | "pad") => {
                "<|endoftext|>"
            }
            (_, "bos") if has_brackets => "<s>",
            (_, "eos") if has_brackets => "</s>",
            (_, "unk") if has_brackets => "<unk>",
            (_, "cls") if is_roberta => "<s>",
            (_, "sep") if is_roberta => "</s>",
            (_, "pad") if is_roberta => "<pad>",
            (_, "mask") if is_roberta => "<mask>",
            _ => return None,
        })
    }

    /// Replaces the steps that come before and after the model, and the model's options.
    pub fn impose(self, steps: &mut Steps, config: &Map<String, Value>, unknown: Option<&str>) {
        let switch = |key: &str| config.get(key).and_then(Value::as_bool);
        let has_prefix = switch("add_prefix_space");
        let metaspace = |scheme: &str, split: bool| {
            let scheme = if has_prefix == Some(false) { "never" } else { scheme };
            json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split})
        };
        let has_prefix = has_prefix.unwrap_or(false);
        let (normalizer, pre_tokenizer, options) = match self {
            Self::Generic => return,
            Self::Bert => (
                json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": switch("tokenize_chinese_chars").unwrap_or(true),
                    "strip_accents": switch("strip_accents"),
                    "lowercase": switch("do_lower_case").unwrap_or(true),
                }),
                json!({"type": "BertPreTokenizer"}),
                json!({
                    "unk_token": unknown.unwrap_or("[UNK]"),
                    "continuing_subword_prefix": "##",
                    "max_input_chars_per_word": 100,
                }),
            ),
            Self::Gpt2 | Self::Roberta => (Value::Null, byte_level(has_prefix, true), json!({})),
            Self::Qwen2 => {
                let [normalizer, pre_tokenizer] = qwens_steps(has_prefix);
                (normalizer, pre_tokenizer, json!({}))
            }
            Self::XlmRoberta => {
                let listed = steps.normalizer["normalizers"].as_array().into_iter().flatten();
                let table =
                    listed.chain([&steps.normalizer]).find(|it| it["type"] == "Precompiled");
                let both = [json!({"type": "WhitespaceSplit"}), metaspace("always", true)];
                (
                    table.cloned().unwrap_or_default(),
                    json!({"type": "Sequence", "pretokenizers": both}),
                    json!({"unk_id": 3}),
                )
            }
            Self::Llama => (
                Value::Null,
                metaspace(if switch("legacy") == Some(true) { "always" } else { "first" }, false),
                json!({"fuse_unk": true, "byte_fallback": true}),
            ),
        };
        (steps.normalizer, steps.pre_tokenizer) = (normalizer, pre_tokenizer);
        let mut model = options;
        for key in ["type", "vocab", "merges"] {
            if let Some(value) = steps.model.get_mut(key) {
                model[key] = value.take();
            }
        }
        steps.model = model;
    }
}
