//! The flags that say how text is read, wherever text is taken.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use coord_shard_tool::{InputFormat, TextOptions, Texts};
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Auto,
    Text,
    Jsonl,
    Parquet,
    Wikiextractor,
}

#[derive(Args, Clone, Debug, Default, Serialize)]
pub struct TextFlags {
    /// auto tells each file's format from its start
    #[arg(long, help_heading = "Raw text", value_enum, default_value_t)]
    input_format: Format,
    /// The field of JSON Lines or Parquet that holds the text; dots lead inwards [default: text]
    #[arg(long, help_heading = "Raw text", value_name = "NAME")]
    text_field: Option<String>,
    /// That of text which is not UTF-8 or UTF-16, such as gb18030, big5 or windows-1252
    #[arg(long, help_heading = "Raw text", value_name = "NAME")]
    encoding: Option<String>,
    /// Cut running text into sentences
    #[arg(long, help_heading = "Raw text")]
    split_sentences: bool,
}

impl TextFlags {
    /// The flags that do not have their defaults.
    pub fn given(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("--input_format", !matches!(self.input_format, Format::Auto)),
            ("--text_field", self.text_field.is_some()),
            ("--encoding", self.encoding.is_some()),
            ("--split_sentences", self.split_sentences),
        ];
        flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub fn texts(&self, paths: Vec<PathBuf>) -> Texts {
        let format = match self.input_format {
            Format::Auto => None,
            Format::Text => Some(InputFormat::Text),
            Format::Jsonl => Some(InputFormat::JsonLines),
            Format::Parquet => Some(InputFormat::Parquet),
            Format::Wikiextractor => Some(InputFormat::WikiExtractor),
        };
        let (encoding, field) = (self.encoding.clone(), self.text_field.clone());
        let split_sentences = self.split_sentences;
        Texts { paths, options: TextOptions { format, encoding, field, split_sentences } }
    }
}
