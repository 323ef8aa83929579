//! Hugging Face's `tokenizer.json`. Whatever would change the ids and is not built here is refused.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::bpe::Bpe;
use super::vocabulary::{MAX_TOKENS, Vocabulary};
use super::words::Rules;
use super::{Model, Tokenizer};

const SUPPORTED: &str = "only BERT's WordPiece and the byte-level BPE of RoBERTa and GPT-2 are";

pub fn parse(file: &Value, lower_case: Option<bool>) -> Result<Tokenizer> {
    let model = &file["model"];
    ensure!(model.is_object(), "this is not a tokenizer.json: it has no `model`");
    // Older files do not name their model.
    let guess = match (model["merges"].is_array(), model["vocab"].is_array()) {
        (true, _) => "BPE",
        (_, true) => "Unigram",
        _ => "WordPiece",
    };
    match model["type"].as_str().unwrap_or(guess) {
        "WordPiece" => word_piece(file, lower_case),
        "BPE" => byte_level(file),
        other => bail!("the model `{other}` is not supported; {SUPPORTED}"),
    }
}

/// Refuses a setting, given by its JSON pointer, that is present and is none of `allowed`.
fn require(file: &Value, pointer: &str, allowed: &[Value]) -> Result<()> {
    let value = file.pointer(pointer).unwrap_or(&Value::Null);
    let name = pointer[1..].replace('/', ".");
    ensure!(
        value.is_null() || allowed.contains(value),
        "{name} is {value}, which is not supported; {SUPPORTED}"
    );
    Ok(())
}

fn word_piece(file: &Value, lower_case: Option<bool>) -> Result<Tokenizer> {
    require(file, "/normalizer/type", &[json!("BertNormalizer")])?;
    require(file, "/normalizer/clean_text", &[json!(true)])?;
    require(file, "/normalizer/handle_chinese_chars", &[json!(true)])?;
    require(file, "/pre_tokenizer/type", &[json!("BertPreTokenizer")])?;
    require(file, "/model/continuing_subword_prefix", &[json!("##")])?;
    require(file, "/model/unk_token", &[json!("[UNK]")])?;
    let normalizer = &file["normalizer"];
    let lower_case = lower_case.unwrap_or(normalizer["lowercase"] == true);
    let mut rules = Rules::hugging_face(lower_case);
    rules.strip_accents = normalizer["strip_accents"].as_bool().unwrap_or(lower_case);
    if let Some(limit) = file["model"]["max_input_chars_per_word"].as_u64() {
        rules.max_word_chars = limit.min(1 << 12) as usize;
    }
    Tokenizer::word_piece(tokens(file)?.0, rules)
}

fn byte_level(file: &Value) -> Result<Tokenizer> {
    let splitter = &file["pre_tokenizer"];
    ensure!(
        splitter["type"] == "ByteLevel",
        "BPE with the pre_tokenizer {} is not supported; {SUPPORTED}",
        splitter["type"]
    );
    require(file, "/normalizer/type", &[])?;
    require(file, "/pre_tokenizer/use_regex", &[json!(true)])?;
    require(file, "/model/dropout", &[json!(0), json!(0.0)])?;
    require(file, "/model/continuing_subword_prefix", &[json!("")])?;
    require(file, "/model/end_of_word_suffix", &[json!("")])?;
    require(file, "/model/ignore_merges", &[json!(false)])?;
    let merges = file["model"]["merges"].as_array().context("the model has no `merges`")?;
    let pairs = merges.iter().map(|merge| {
        let listed = || merge[0].as_str().zip(merge[1].as_str());
        (merge.as_str().and_then(|both| both.split_once(' ')).or_else(listed))
            .with_context(|| format!("the merge {merge} is not a pair of tokens"))
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let (tokens, added) = tokens(file)?;
    let vocabulary = Vocabulary::new(tokens);
    let (model, specials) =
        Bpe::new(&vocabulary, &pairs, added, splitter["add_prefix_space"] == true)?;
    Ok(Tokenizer {
        vocabulary,
        specials,
        model: Model::Bpe(Box::new(model)),
        caches: Default::default(),
    })
}

/// The tokens by id, and the ids of the added ones.
fn tokens(file: &Value) -> Result<(Vec<String>, Vec<u32>)> {
    let vocab = file["model"]["vocab"].as_object().context("the model has no `vocab`")?;
    let mut entries: Vec<_> = vocab.iter().map(|(token, id)| (id.as_u64(), &token[..])).collect();
    let mut added = Vec::new();
    for entry in file["added_tokens"].as_array().into_iter().flatten() {
        let (id, token) = (entry["id"].as_u64(), entry["content"].as_str().unwrap_or_default());
        ensure!(
            entry["special"] == true,
            "the added token `{token}` is not special, and such tokens are not supported"
        );
        entries.push((id, token));
        added.extend(id.map(|id| id as u32));
    }
    entries.sort_unstable();
    entries.dedup();
    ensure!(entries.len() <= MAX_TOKENS, "there are over {MAX_TOKENS} tokens");
    for (&(id, token), expected) in entries.iter().zip(0..) {
        ensure!(id == Some(expected), "the ids do not count up from 0: see {token:?}");
        ensure!(
            !token.is_empty() && !token.contains(['\n', '\r']) && token.trim_ascii() == token,
            "the token {token:?} is empty or holds white space"
        );
    }
    Ok((entries.into_iter().map(|(_, token)| token.to_owned()).collect(), added))
}

/// The contents of `vocab.json`.
pub fn ids(tokenizer: &Tokenizer) -> Value {
    let entries = tokenizer.tokens().iter().zip(0..).map(|(token, id)| (token.clone(), json!(id)));
    Value::Object(entries.collect::<Map<_, _>>())
}

/// Each merge as a line of `merges.txt`.
pub fn merges(tokenizer: &Tokenizer, model: &Bpe) -> Vec<String> {
    let spelled = |pair: &[u32; 2]| pair.map(|id| &tokenizer.tokens()[id as usize][..]).join(" ");
    model.merges.iter().map(spelled).collect()
}

/// The same file for the same tokenizer, whichever files it came from.
pub fn write(tokenizer: &Tokenizer, model: &Bpe) -> Value {
    let specials = tokenizer.specials;
    let added = model.added.iter().map(|&id| {
        json!({
            "id": id, "content": tokenizer.token(id), "special": true, "normalized": false,
            "single_word": false, "lstrip": Some(id) == specials.mask, "rstrip": false,
        })
    });
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": model.add_prefix_space, "trim_offsets": true,
    });
    let mut post_processor = bytes.clone();
    if specials.start != specials.end {
        post_processor["type"] = json!("RobertaProcessing");
        post_processor["cls"] = json!([tokenizer.token(specials.start), specials.start]);
        post_processor["sep"] = json!([tokenizer.token(specials.end), specials.end]);
    }
    json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": bytes,
        "post_processor": post_processor,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": ids(tokenizer), "merges": merges(tokenizer, model) },
    })
}
