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
    Json,
    Csv,
    Tsv,
    Parquet,
    Arrow,
    Wikiextractor,
    Megatron,
    Llmc,
    Uint16,
    Uint32,
}

#[derive(Args, Clone, Debug, Default, Serialize)]
pub struct TextFlags {
    /// auto tells each file's format from its start and its name
    #[arg(long, help_heading = "Raw text", value_enum, default_value_t)]
    input_format: Format,
    /// The field or column that holds the documents; dots lead inwards [default: text, or else input_ids]
    #[arg(long, help_heading = "Raw text", value_name = "NAME")]
    text_field: Option<String>,
    /// That of text which is not UTF-8 and has no byte-order mark, such as gb18030, big5 or windows-1252
    #[arg(long, help_heading = "Raw text", value_name = "NAME")]
    encoding: Option<String>,
    /// Cut running text into sentences
    #[arg(long, help_heading = "Raw text")]
    split_sentences: bool,
    /// Leave out lines and rows that cannot be read, and report them
    #[arg(long, help_heading = "Raw text")]
    skip_bad_lines: bool,
}

impl TextFlags {
    /// The flags that do not have their defaults.
    pub fn given(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("--input_format", !matches!(self.input_format, Format::Auto)),
            ("--text_field", self.text_field.is_some()),
            ("--encoding", self.encoding.is_some()),
            ("--split_sentences", self.split_sentences),
            ("--skip_bad_lines", self.skip_bad_lines),
        ];
        flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub fn texts(&self, paths: Vec<PathBuf>) -> Texts {
        let format = match self.input_format {
            Format::Auto => None,
            Format::Text => Some(InputFormat::Text),
            Format::Jsonl => Some(InputFormat::JsonLines),
            Format::Json => Some(InputFormat::Json),
            Format::Csv => Some(InputFormat::Csv),
            Format::Tsv => Some(InputFormat::Tsv),
            Format::Arrow => Some(InputFormat::Arrow),
            Format::Megatron => Some(InputFormat::Megatron),
            Format::Llmc => Some(InputFormat::Llmc),
            Format::Uint16 => Some(InputFormat::Uint16),
            Format::Uint32 => Some(InputFormat::Uint32),
            Format::Parquet => Some(InputFormat::Parquet),
            Format::Wikiextractor => Some(InputFormat::WikiExtractor),
        };
        let (encoding, field) = (self.encoding.clone(), self.text_field.clone());
        let Self { split_sentences, skip_bad_lines, .. } = *self;
        Texts {
            paths,
            options: TextOptions { format, encoding, field, split_sentences, skip_bad_lines },
        }
    }
}
