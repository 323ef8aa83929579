//! Finds and reads the files that make up a tokenizer.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::{TOKENIZER_CODE_FILE, TOKENIZER_FILES};
use coord_os::files::cannot_read;
use coord_records::TokenizerKind;
use serde_json::{Map, Value};

use super::vocabulary::MAX_TOKENS;
use crate::text::{read_whole, strip};

pub const JSON: &str = TokenizerKind::Json.file_name();
pub const LINES: &str = TokenizerKind::WordPiece.file_name();
pub const IDS: &str = TokenizerKind::IdsAndMerges.file_name();
pub const MERGES: &str = "merges.txt";
pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const DICTIONARY: &str = "dict.txt";
const MODEL_CONFIG: &str = "config.json";
/// The keys of a model's configuration that bear on its tokenizer.
const MODEL_KEYS: [&str; 3] = ["model_type", "tokenizer_class", "eos_token_id"];
const MAX_FILE_BYTES: usize = 128 << 20;

#[derive(Clone, Default)]
pub struct Files {
    /// Under the names that Hugging Face gives them. Text is in UTF-8.
    pub contents: BTreeMap<&'static str, Vec<u8>>,
    pub model_config: Map<String, Value>,
    /// Where they were read, for messages and so that no output replaces them.
    pub paths: BTreeMap<&'static str, PathBuf>,
}

impl Files {
    /// In Hugging Face's order of preference.
    pub const KINDS: [TokenizerKind; 3] =
        [TokenizerKind::Json, TokenizerKind::WordPiece, TokenizerKind::IdsAndMerges];

    pub fn of_text(name: &'static str, text: String) -> Self {
        Self { contents: [(name, text.into())].into(), ..Self::default() }
    }

    pub fn of_tokens(tokens: &[String]) -> Self {
        Self::of_text(LINES, tokens.join("\n") + "\n")
    }

    /// All of a model's.
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut files = Self::among(folder, |name| folder.join(name).is_file())?;
        if files.kind().is_none() && folder.join(DICTIONARY).is_file() {
            let dictionary = Self::alone(&folder.join(DICTIONARY))?;
            files.contents.extend(dictionary.contents);
            files.paths.extend(dictionary.paths);
        }
        let path = folder.join(MODEL_CONFIG);
        if path.is_file() {
            // Another program's file of this name says nothing of the tokenizer.
            let config = read_text(&path).ok().and_then(|text| serde_json::from_str(&text).ok());
            files.model_config = config.unwrap_or_default();
            files.model_config.retain(|key, _| MODEL_KEYS.contains(&key.as_str()));
        }
        Ok(files)
    }

    pub fn among(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let mut files = Self::default();
        for name in TOKENIZER_FILES
            .into_iter()
            .filter(|&name| name != TOKENIZER_CODE_FILE && is_wanted(name))
        {
            let path = folder.join(name);
            let contents = match name.ends_with(".model") {
                true => fs::read(&path).with_context(|| cannot_read(&path))?,
                false => read_text(&path)?.into(),
            };
            files.contents.insert(name, contents);
            files.paths.insert(name, path);
        }
        Ok(files)
    }

    /// Whether the file is one of a model's, whose other files lie beside it.
    pub fn has_companions(path: &Path) -> bool {
        TOKENIZER_FILES.iter().any(|name| path.ends_with(name))
            && [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS]
                .iter()
                .any(|name| path.with_file_name(name).is_file())
    }

    /// Leaves out the files that Hugging Face would take the tokens from in place of this kind's.
    pub fn prefer(&mut self, kind: TokenizerKind) {
        while let Some(first) = self.kind().filter(|first| *first != kind) {
            self.contents.remove(first.file_name());
        }
    }

    /// One file, whatever its name, with the `merges.txt` that a `vocab.json` needs.
    pub fn alone(path: &Path) -> Result<Self> {
        if path.extension().is_some_and(|it| it == "model" || it == "tiktoken") {
            bail!("{} {}", path.display(), NEEDS_CONVERTING);
        }
        let mut files = Self::parse(read_text(path)?, path)?;
        if files.contents.contains_key(IDS) {
            let merges = path.with_file_name(MERGES);
            files.contents.insert(MERGES, read_text(&merges)?.into());
            files.paths.insert(MERGES, merges);
        }
        Ok(files)
    }

    /// Takes `text` for the contents of a file at `path`.
    pub fn parse(text: String, path: &Path) -> Result<Self> {
        // A vocabulary may start with a line that holds only a brace.
        let is_json = path.extension().is_some_and(|extension| extension == "json")
            || text.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
        let mut files = if is_json {
            let is_ids = serde_json::from_str::<BTreeMap<String, u32>>(&text).is_ok();
            Self::of_text(if is_ids { IDS } else { JSON }, text)
        } else {
            let mut tokens = token_lines(&text).with_context(|| path.display().to_string())?;
            warn_of_blank_lines(&tokens, path);
            if path.to_string_lossy().ends_with(DICTIONARY) {
                tokens.iter_mut().for_each(drop_count);
                if !tokens.iter().any(|token| token == "[MASK]") {
                    tokens.push("[MASK]".into());
                }
            }
            Self::of_tokens(&tokens)
        };
        files.paths = files.contents.keys().map(|&name| (name, path.into())).collect();
        Ok(files)
    }

    /// Which file holds the tokens.
    pub fn kind(&self) -> Option<TokenizerKind> {
        Self::KINDS.into_iter().find(|kind| self.contents.contains_key(kind.file_name()))
    }

    /// What the user calls the file that has this part.
    pub fn shown(&self, name: &str) -> String {
        self.paths.get(name).map_or(name.into(), |path| path.display().to_string())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.contents.get(name)?).ok()
    }

    /// An empty object if there is no such file.
    pub fn object(&self, name: &str) -> Result<Map<String, Value>> {
        let parsed = self.text(name).map(serde_json::from_str).transpose();
        let parsed = parsed.with_context(|| format!("{} is not a JSON object", self.shown(name)));
        Ok(parsed?.unwrap_or_default())
    }
}

pub const NEEDS_CONVERTING: &str = "is SentencePiece's or tiktoken's, which needs code that coord lacks. \
    Have transformers write a tokenizer.json, with AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER), \
    and give that folder";

fn read_text(path: &Path) -> Result<String> {
    read_whole(path, MAX_FILE_BYTES)
}

/// One token a line, whose number from zero is its id.
pub fn token_lines(text: &str) -> Result<Vec<String>> {
    // Google's Chinese vocabulary has a line that holds only U+2028.
    let token = |line| if strip(line).is_empty() { line } else { strip(line) };
    let mut tokens: Vec<String> =
        text.lines().take(MAX_TOKENS + 1).map(|line| token(line).to_owned()).collect();
    ensure!(
        tokens.len() <= MAX_TOKENS,
        "there are over {MAX_TOKENS} lines, too many for a vocabulary"
    );
    while tokens.pop_if(|token| is_blank(token)).is_some() {}
    Ok(tokens)
}

fn is_blank(token: &str) -> bool {
    token.trim_ascii().is_empty()
}

fn warn_of_blank_lines(tokens: &[String], path: &Path) {
    if let Some(index) = tokens.iter().position(|token| is_blank(token))
        && tokens.iter().any(|token| token.starts_with("[UNK]"))
    {
        let path = path.display();
        let line = index + 1;
        tracing::warn!("{path}: line {line} is blank, and takes up an id as any line does");
    }
}

/// A line of `dict.txt` may end in how often its token was seen.
fn drop_count(line: &mut String) {
    if let Some((token, count)) = line.rsplit_once([' ', '\t'])
        && count.parse::<u64>().is_ok()
    {
        line.truncate(token.trim_ascii_end().len());
    }
}
