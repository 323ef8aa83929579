//! The steps from text to ids, as `tokenizer.json` describes them.

use anyhow::{Context, Result, ensure};
use coord_records::TokenizerKind;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::files::{Files, IDS, JSON, LINES, MERGES, token_lines};
use super::vocabulary::MAX_TOKENS;

#[derive(Default)]
pub struct Steps {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    /// It always has a `type`. That of a `vocab.txt` has no `vocab`.
    pub model: Value,
    pub post_processor: Value,
    pub decoder: Value,
    pub added_tokens: Vec<Value>,
}

impl Steps {
    /// With the model's tokens by id.
    pub fn read(files: &Files, kind: TokenizerKind) -> Result<(Self, Vec<String>)> {
        let steps = match kind {
            TokenizerKind::Json => Self::of_json(files)?,
            TokenizerKind::IdsAndMerges => Self::of_ids_and_merges(files)?,
            TokenizerKind::WordPiece => {
                let tokens = token_lines(files.text(LINES).unwrap_or_default());
                let decoder = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
                let steps =
                    Self { model: json!({"type": "WordPiece"}), decoder, ..Self::default() };
                return Ok((steps, tokens.with_context(|| files.shown(LINES))?));
            }
        };
        let tokens = steps.tokens().with_context(|| files.shown(kind.file_name()))?;
        Ok((steps, tokens))
    }

    fn of_json(files: &Files) -> Result<Self> {
        let mut file = files.object(JSON)?;
        let mut take = |key| file.remove(key).unwrap_or_default();
        let mut model = take("model");
        ensure!(
            model.is_object(),
            "{} is not a tokenizer.json: it has no `model`",
            files.shown(JSON)
        );
        // Older files do not name their model.
        if model["type"].is_null() {
            model["type"] = match () {
                () if model["merges"].is_array() => "BPE",
                () if model["vocab"].is_array() => "Unigram",
                () if model["continuing_subword_prefix"].is_string() => "WordPiece",
                () => "WordLevel",
            }
            .into();
        }
        Ok(Self {
            model,
            normalizer: take("normalizer"),
            pre_tokenizer: take("pre_tokenizer"),
            post_processor: take("post_processor"),
            decoder: take("decoder"),
            added_tokens: serde_json::from_value(take("added_tokens")).unwrap_or_default(),
        })
    }

    fn of_ids_and_merges(files: &Files) -> Result<Self> {
        let merges = files.text(MERGES);
        let merges = merges.with_context(|| format!("{} needs {MERGES}", files.shown(IDS)))?;
        let is_merge = |line: &&str| !line.is_empty() && !line.starts_with("#version");
        let merges: Vec<_> = merges.lines().map(str::trim_ascii).filter(is_merge).collect();
        let ids = files.object(IDS)?;
        // All tokens but the bytes and the special ones are made by merges.
        ensure!(
            2 * merges.len() + 512 >= ids.len(),
            "{} has {} merges, too few for {} tokens; copy or download it again",
            files.shown(MERGES),
            merges.len(),
            ids.len()
        );
        let mut model = json!({"type": "BPE", "merges": merges});
        model["vocab"] = ids.into();
        let bytes = byte_level(false, true);
        Ok(Self { model, pre_tokenizer: bytes.clone(), decoder: bytes, ..Self::default() })
    }

    /// An id that no token has is spelled as nothing.
    fn tokens(&self) -> Result<Vec<String>> {
        if let Some(scored) = self.model["vocab"].as_array() {
            ensure!(scored.len() <= MAX_TOKENS, "there are over {MAX_TOKENS} tokens");
            let token = |entry: &Value| Some(entry[0].as_str()?.to_owned());
            return scored.iter().map(token).collect::<Option<_>>().context("`vocab` is damaged");
        }
        let mut tokens = Vec::new();
        for (token, id) in self.model["vocab"].as_object().context("the model has no `vocab`")? {
            let id = id.as_u64().filter(|&id| id < MAX_TOKENS as u64).with_context(|| {
                format!("the id of {token:?} is {id}, and must be below {MAX_TOKENS}")
            })? as usize;
            tokens.resize(tokens.len().max(id + 1), String::new());
            ensure!(tokens[id].is_empty(), "{:?} and {token:?} both have the id {id}", tokens[id]);
            tokens[id].clone_from(token);
        }
        Ok(tokens)
    }

    pub fn merges(&self) -> Result<Vec<(&str, &str)>> {
        let merges = self.model["merges"].as_array().into_iter().flatten();
        let pairs = merges.map(|merge| {
            let listed = || merge[0].as_str().zip(merge[1].as_str());
            (merge.as_str().and_then(|both| both.split_once(' ')).or_else(listed))
                .with_context(|| format!("the merge {merge} is not a pair of tokens"))
        });
        pairs.collect()
    }

    /// Fills in defaults and respells old settings, so that equal steps are equal JSON.
    pub fn tidy(&mut self) -> Result<()> {
        // Training decodes nothing, but an export with a damaged decoder would not load.
        respell::<DecoderWrapper>(&mut self.decoder.clone(), "decoders")
            .context("cannot read its `decoder`")?;
        respell::<NormalizerWrapper>(&mut self.normalizer, "normalizers")
            .context("cannot read its `normalizer`")?;
        respell::<PreTokenizerWrapper>(&mut self.pre_tokenizer, "pretokenizers")
            .context("cannot read its `pre_tokenizer`")
    }

    pub fn is_byte_level(&self) -> bool {
        has_step(&self.pre_tokenizer, &|step| step["type"] == "ByteLevel")
    }

    pub fn lower_cases(&self) -> bool {
        has_step(&self.normalizer, &|step| step["type"] == "Lowercase" || step["lowercase"] == true)
    }

    pub fn strips_accents(&self) -> bool {
        self.normalizer["strip_accents"].as_bool().unwrap_or(self.lower_cases())
    }
}

/// The normalizer and the pre-tokenizer.
pub fn qwens_steps(add_prefix_space: bool) -> [Value; 2] {
    let split = json!({
        "type": "Split", "pattern": {"Regex": super::patterns::QWEN}, "behavior": "Isolated", "invert": false,
    });
    let both = [split, byte_level(add_prefix_space, false)];
    [json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": both})]
}

pub fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    json!({
        "type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true,
        "use_regex": use_regex,
    })
}

fn has_step(step: &Value, is_wanted: &dyn Fn(&Value) -> bool) -> bool {
    let inner = ["normalizers", "pretokenizers"].into_iter().filter_map(|it| step[it].as_array());
    is_wanted(step) || inner.flatten().any(|step| has_step(step, is_wanted))
}

/// `list` is the key under which a sequence holds its steps.
fn respell<T: DeserializeOwned + Serialize>(step: &mut Value, list: &str) -> Result<()> {
    if let Some(inner) = step.get_mut(list).and_then(Value::as_array_mut) {
        inner.iter_mut().try_for_each(|step| respell::<T>(step, list))?;
        if inner.len() < 2 {
            *step = inner.pop().unwrap_or_default();
        }
    } else if step["type"] == "ByteLevel" {
        *step = byte_level(step["add_prefix_space"] == true, step["use_regex"] != false);
    } else if !step.is_null() && step["type"] != "Precompiled" {
        // The crate borrows some strings, which it can do only from text.
        *step = serde_json::to_value(serde_json::from_str::<T>(&step.to_string())?)?;
    }
    Ok(())
}
