//! The files that hold a tokenizer: reading each kind, and writing them for shards and models.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_records::{TokenizerEntry, TokenizerInfo, TokenizerKind, VOCAB_FILE};
use serde_json::{Value, json};

use super::vocabulary::MAX_TOKENS;
use super::words::Rules;
use super::{Model, Tokenizer, json};
use crate::text::{read_whole, strip};

const CONFIG_FILE: &str = "tokenizer_config.json";
const JSON_FILE: &str = TokenizerKind::ByteLevelBpe.file_name();
const IDS_FILE: &str = "vocab.json";
const MERGES_FILE: &str = "merges.txt";
const DICTIONARY_FILE: &str = "dict.txt";
const MAX_FILE_BYTES: usize = 64 << 20;

impl Tokenizer {
    /// The files that may hold the tokens of a model's folder, in order of preference.
    pub const FILE_NAMES: [&str; 4] = [VOCAB_FILE, JSON_FILE, IDS_FILE, DICTIONARY_FILE];

    /// Reads `vocab.txt`, Uni-Core's `dict.txt`, `tokenizer.json`, `vocab.json` with `merges.txt`
    /// beside it, or a folder that holds one of them. `lower_case` overrules what the files say.
    pub fn load(path: &Path, lower_case: Option<bool>) -> Result<Self> {
        if !path.is_dir() {
            return Self::load_file(path, lower_case);
        }
        let file = Self::file_in(path).with_context(|| {
            format!("{} holds no {VOCAB_FILE}, {JSON_FILE} or {IDS_FILE}", path.display())
        })?;
        let config = path.join(CONFIG_FILE);
        let config = if config.is_file() { read_json(&config)? } else { Value::Null };
        let mut tokenizer = Self::load_file(&file, lower_case)?;
        if let Model::WordPiece(model) = &mut tokenizer.model
            && let Some(lower_case) = lower_case.or(config["do_lower_case"].as_bool())
        {
            model.rules.lower_case = lower_case;
            model.rules.strip_accents = config["strip_accents"].as_bool().unwrap_or(lower_case);
        }
        Ok(tokenizer)
    }

    fn file_in(folder: &Path) -> Option<PathBuf> {
        Self::FILE_NAMES.iter().map(|name| folder.join(name)).find(|path| path.is_file())
    }

    /// The tokenizer that lies beside shards.
    pub fn of_shards(info: &TokenizerInfo) -> Result<Self> {
        let mut tokenizer = Self::load_file(&info.vocab_file, Some(info.lower_case))?;
        if let Model::WordPiece(model) = &mut tokenizer.model {
            model.rules.strip_accents = info.strip_accents.unwrap_or(info.lower_case);
        }
        Ok(tokenizer)
    }

    fn load_file(path: &Path, lower_case: Option<bool>) -> Result<Self> {
        let text = read_whole(path, MAX_FILE_BYTES)?;
        let tokenizer = Self::parse(&text, path, lower_case);
        let tokenizer = tokenizer.with_context(|| path.display().to_string())?;
        ensure!(
            !(tokenizer.is_byte_level() && lower_case == Some(true)),
            "{} is a byte-level BPE, which keeps case; leave out --do_lower_case",
            path.display()
        );
        Ok(tokenizer)
    }

    /// Reads `text` as the contents of a file at `path`.
    pub fn parse(text: &str, path: &Path, lower_case: Option<bool>) -> Result<Self> {
        // A vocabulary may start with a line that holds only a brace.
        let is_json = path.extension().is_some_and(|extension| extension == "json")
            || text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        if is_json {
            let file = serde_json::from_str(text).context("the file is not JSON")?;
            return json::parse(&with_merges(file, path)?, lower_case);
        }
        let (mut tokens, lower_case) = (token_lines(text, path)?, lower_case.unwrap_or(true));
        if !path.to_string_lossy().ends_with(DICTIONARY_FILE) {
            return Self::from_tokens(tokens, lower_case);
        }
        tokens.iter_mut().for_each(drop_count);
        if !tokens.iter().any(|token| token == "[MASK]") {
            tokens.push("[MASK]".into());
        }
        Self::word_piece(tokens, Rules::hugging_face(lower_case))
    }

    /// The contents of the file that lies beside shards, and its entry in their manifest.
    pub fn stored(&self) -> (String, TokenizerEntry) {
        let (text, kind) = match &self.model {
            Model::WordPiece(_) => (self.tokens().join("\n") + "\n", TokenizerKind::WordPiece),
            Model::Bpe(model) => {
                (format!("{}\n", json::write(self, model)), TokenizerKind::ByteLevelBpe)
            }
        };
        let mut entry = TokenizerEntry::of_text(&text, self.lower_case());
        (entry.kind, entry.strip_accents) = (kind, self.unusual_accent_rule());
        (text, entry)
    }

    /// Accents are usually stripped just when the text is lower-cased.
    fn unusual_accent_rule(&self) -> Option<bool> {
        let Model::WordPiece(model) = &self.model else { return None };
        Some(model.rules.strip_accents).filter(|&strips| strips != model.rules.lower_case)
    }

    /// What Hugging Face needs beside a model in order to load its tokenizer, by file name.
    pub fn export_files(&self, positions: usize) -> Vec<(String, Vec<u8>)> {
        let (text, entry) = self.stored();
        let mut files = vec![(entry.kind.file_name(), text)];
        let mut config = json!({ "model_max_length": positions });
        if let Model::Bpe(model) = &self.model {
            let merges = format!("#version: 0.2\n{}\n", json::merges(self, model).join("\n"));
            files.extend([(IDS_FILE, json::ids(self).to_string()), (MERGES_FILE, merges)]);
            self.describe_byte_level(&mut config);
            config["add_prefix_space"] = json!(model.add_prefix_space);
        } else {
            config["tokenizer_class"] = json!("BertTokenizer");
            config["do_lower_case"] = json!(entry.lower_case);
            if let Some(strips) = entry.strip_accents {
                config["strip_accents"] = json!(strips);
            }
        }
        files.push((CONFIG_FILE, format!("{config:#}")));
        files.into_iter().map(|(name, text)| (name.into(), text.into())).collect()
    }

    fn describe_byte_level(&self, config: &mut Value) {
        let specials = self.specials;
        let is_roberta = specials.start != specials.end;
        config["tokenizer_class"] =
            json!(if is_roberta { "RobertaTokenizer" } else { "GPT2Tokenizer" });
        for (key, id) in [
            ("bos_token", Some(specials.start)),
            ("eos_token", Some(specials.end)),
            ("unk_token", specials.unknown.or(Some(specials.end))),
            ("cls_token", is_roberta.then_some(specials.start)),
            ("sep_token", is_roberta.then_some(specials.end)),
            ("pad_token", specials.pad),
            ("mask_token", specials.mask),
        ] {
            if let Some(id) = id {
                config[key] = json!(self.token(id));
            }
        }
    }
}

fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_whole(path, MAX_FILE_BYTES)?)
        .with_context(|| format!("{} is not JSON", path.display()))
}

/// Makes a `tokenizer.json` of a `vocab.json` and the merges beside it.
fn with_merges(file: Value, path: &Path) -> Result<Value> {
    if !file.as_object().is_some_and(|ids| ids.values().all(Value::is_u64)) {
        return Ok(file);
    }
    let merges = read_whole(&path.with_file_name(MERGES_FILE), MAX_FILE_BYTES)?;
    let is_merge = |line: &&str| !line.is_empty() && !line.starts_with("#version");
    let merges: Vec<_> = merges.lines().map(str::trim_ascii).filter(is_merge).collect();
    Ok(json!({
        "pre_tokenizer": { "type": "ByteLevel" },
        "model": { "type": "BPE", "vocab": file, "merges": merges },
    }))
}

/// One token a line, whose number from zero is its id.
fn token_lines(text: &str, path: &Path) -> Result<Vec<String>> {
    // Google's Chinese vocabulary has a line that holds only U+2028.
    let token = |line| if strip(line).is_empty() { line } else { strip(line) };
    let mut tokens: Vec<String> =
        text.lines().take(MAX_TOKENS + 1).map(|line| token(line).to_owned()).collect();
    if tokens.len() > MAX_TOKENS {
        bail!("there are over {MAX_TOKENS} lines, too many for a vocabulary");
    }
    let is_blank = |token: &String| token.trim_ascii().is_empty();
    while tokens.pop_if(|token| is_blank(token)).is_some() {}
    if let Some(index) = tokens.iter().position(is_blank)
        && tokens.iter().any(|token| token.starts_with("[UNK]"))
    {
        let (path, line) = (path.display(), index + 1);
        tracing::warn!("{path}: line {line} is blank, and takes up an id as any line does");
    }
    Ok(tokens)
}

/// A line of `dict.txt` may end in how often its token was seen.
fn drop_count(line: &mut String) {
    if let Some((token, count)) = line.rsplit_once([' ', '\t'])
        && count.parse::<u64>().is_ok()
    {
        line.truncate(token.trim_ascii_end().len());
    }
}
