//! The command line of `shard-tool`.

mod create;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use coord_config::flags::TextFlags;
use coord_data::{find_tokenizer, write_shards};
use coord_job::{OrRefuse, refuse};
use coord_shard_tool::{self as tool, VocabularyKind, expand_inputs, training_inputs};

use super::{exit, flags};
use create::Create;

/// Makes, splits and checks the shards that `coord` trains on
#[derive(Parser)]
#[command(name = "shard-tool", version)]
enum Command {
    /// Trains a WordPiece vocabulary or a byte-level BPE on text
    Vocab {
        /// Text files, globs or folders; - is standard input
        #[arg(required = true)]
        files: Vec<String>,
        /// The kind of tokenizer
        #[arg(long, value_enum, default_value_t = Kind::Wordpiece)]
        kind: Kind,
        /// The number of tokens
        #[arg(long, default_value_t = 30_522)]
        size: usize,
        /// Where to write the vocabulary
        #[arg(long)]
        output_file: PathBuf,
        /// Lower-case the text and remove its accents [default: True for wordpiece]
        #[arg(long)]
        do_lower_case: Option<bool>,
        /// Replace existing output
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        text: TextFlags,
    },
    /// Makes training records from text with one sentence a line and blank lines between
    /// documents
    Create(Create),
    /// Cuts text between documents, or TFRecord files between records, into balanced pieces
    Split {
        /// Text or TFRecord files, globs or folders
        #[arg(required = true)]
        files: Vec<String>,
        /// The number of pieces
        #[arg(long)]
        shards: usize,
        /// The folder for the pieces
        #[arg(long)]
        output_dir: PathBuf,
        /// Replace existing output
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        text: TextFlags,
    },
    /// Shows records, and their text with its masks
    Inspect {
        /// TFRecord files, globs or folders
        #[arg(required = true)]
        files: Vec<String>,
        /// Print one JSON object for each record
        #[arg(long)]
        json: bool,
        /// Records to show from each file [default: 3, or all with --json]
        #[arg(long)]
        limit: Option<u64>,
        /// The tokenizer to decode with [default: the one beside the shards]
        #[arg(long, visible_alias = "tokenizer")]
        vocab_file: Option<PathBuf>,
    },
    /// Shows counts, a histogram of lengths, and the shares of padding and [UNK]
    Stats {
        /// TFRecord files, globs or folders
        #[arg(required = true)]
        files: Vec<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        /// The tokenizer that made the shards [default: the one beside them]
        #[arg(long, visible_alias = "tokenizer")]
        vocab_file: Option<PathBuf>,
    },
    /// Checks every record, and names the file and byte offset of any damage
    Verify {
        /// TFRecord files, globs or folders
        #[arg(required = true)]
        files: Vec<String>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// A vocab.txt, as BERT has
    Wordpiece,
    /// A tokenizer.json that loses nothing of the text, as GPT-2 has
    Bpe,
    /// Such a tokenizer.json that cuts text as Qwen's does, which suits a qwen2 model
    Qwen,
}

pub fn definition() -> clap::Command {
    <Command as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let command = flags::parse(std::env::args_os());
    exit::run(|| run(command))
}

fn run(command: Command) -> Result<()> {
    let summary = match command {
        Command::Vocab { files, kind, size, output_file, do_lower_case, overwrite, text } => {
            let kind = match (kind, do_lower_case) {
                (Kind::Wordpiece, given) => {
                    VocabularyKind::WordPiece { lower_case: given.unwrap_or(true) }
                }
                (Kind::Bpe, Some(true)) => {
                    refuse!("--kind bpe keeps case; leave out --do_lower_case")
                }
                (Kind::Qwen, Some(true)) => {
                    refuse!("--kind qwen keeps case; leave out --do_lower_case")
                }
                (Kind::Bpe, _) => VocabularyKind::ByteLevelBpe,
                (Kind::Qwen, _) => VocabularyKind::QwenBpe,
            };
            let inputs = text.texts(training_inputs(&files, &[&output_file])?);
            let tokens = tool::vocab(&inputs, size, kind, &output_file, overwrite)?;
            format!("wrote {tokens} tokens to {}", output_file.display())
        }
        Command::Create(create) => format!("wrote {} records", create.run()?),
        Command::Split { files, shards, output_dir, overwrite, text } => {
            let inputs = text.texts(training_inputs(&files, &[&output_dir])?);
            write_shards(&output_dir, overwrite, |folder, overwrite| {
                tool::split(&inputs, shards, folder, overwrite)
            })?;
            format!("wrote {shards} shards to {}", output_dir.display())
        }
        Command::Inspect { files, json, limit, vocab_file } => {
            let paths = expand_inputs(&files)?;
            let limit = limit.unwrap_or(if json { u64::MAX } else { 3 });
            let output = BufWriter::new(io::stdout().lock());
            return tool::inspect(&paths, json, limit, fetched(vocab_file)?.as_deref(), output);
        }
        Command::Stats { files, json, vocab_file } => {
            let stats = tool::stats(&expand_inputs(&files)?, fetched(vocab_file)?.as_deref())?;
            if json { stats.to_json().to_string() } else { stats.to_string() }
        }
        Command::Verify { files } => {
            let (shards, records) = tool::verify(&files)?;
            format!("ok: {records} records in {shards} shards")
        }
    };
    Ok(writeln!(coord_telemetry::output::Stdout, "{summary}")?)
}

fn fetched(tokenizer: Option<PathBuf>) -> Result<Option<PathBuf>> {
    tokenizer.as_deref().map(find_tokenizer).transpose().or_refuse()
}
