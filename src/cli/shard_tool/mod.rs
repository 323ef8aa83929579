//! The command line of `shard-tool`.

mod create;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, ValueEnum};
use coord_config::flags::TextFlags;
use coord_data::{find_tokenizer, write_shards};
use coord_job::{OrRefuse, refuse};
use coord_shard_tool::{self as tool, Format, VocabularyKind, expand_inputs, training_inputs};

use super::{exit, flags};
use create::Create;

/// Makes, splits and checks the shards that `coord` trains on
#[derive(Parser)]
#[command(name = "shard-tool", version)]
enum Command {
    /// Trains a WordPiece vocabulary or a byte-level BPE on text
    Vocab(Vocab),
    /// Makes training records from text with one sentence a line and blank lines between
    /// documents
    Create(Create),
    /// Cuts text between documents, or TFRecord files between records, into balanced pieces
    Split(Split),
    /// Shows records, and their text with its masks
    Inspect(Inspect),
    /// Shows counts, a histogram of lengths, and the shares of padding and [UNK]
    Stats(Stats),
    /// Checks every record, and names the file and byte offset of any damage
    Verify(Verify),
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// A vocab.txt, as BERT has
    Wordpiece,
    /// A tokenizer.json that loses nothing of the text, as GPT-2 has
    Bpe,
}

#[derive(Args)]
struct Vocab {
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
}

#[derive(Args)]
struct Split {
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
}

#[derive(Args)]
struct Inspect {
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
}

#[derive(Args)]
struct Stats {
    /// TFRecord files, globs or folders
    #[arg(required = true)]
    files: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The tokenizer that made the shards [default: the one beside them]
    #[arg(long, visible_alias = "tokenizer")]
    vocab_file: Option<PathBuf>,
}

#[derive(Args)]
struct Verify {
    /// TFRecord files, globs or folders
    #[arg(required = true)]
    files: Vec<String>,
}

pub fn definition() -> clap::Command {
    <Command as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let command = flags::parse(std::env::args_os());
    exit::run(|| match command {
        Command::Vocab(command) => command.run(),
        Command::Create(command) => command.run(),
        Command::Split(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Stats(command) => command.run(),
        Command::Verify(command) => command.run(),
    })
}

fn fetched(tokenizer: Option<PathBuf>) -> Result<Option<PathBuf>> {
    tokenizer.as_deref().map(find_tokenizer).transpose().or_refuse()
}

fn print(result: String) -> Result<()> {
    Ok(writeln!(coord_telemetry::output::Stdout, "{result}")?)
}

impl Vocab {
    fn run(self) -> Result<()> {
        let Self { files, kind, size, output_file, do_lower_case, overwrite, text } = self;
        let kind = match (kind, do_lower_case) {
            (Kind::Wordpiece, wish) => {
                VocabularyKind::WordPiece { lower_case: wish.unwrap_or(true) }
            }
            (Kind::Bpe, Some(true)) => refuse!("--kind bpe keeps case; leave out --do_lower_case"),
            (Kind::Bpe, _) => VocabularyKind::ByteLevelBpe,
        };
        let inputs = text.texts(training_inputs(&files, &[&output_file])?);
        let tokens = tool::vocab(&inputs, size, kind, &output_file, overwrite)?;
        print(format!("wrote {tokens} tokens to {}", output_file.display()))
    }
}

impl Split {
    fn run(self) -> Result<()> {
        let inputs = self.text.texts(training_inputs(&self.files, &[&self.output_dir])?);
        write_shards(&self.output_dir, self.overwrite, |folder, overwrite| {
            tool::split(&inputs, self.shards, folder, overwrite)
        })?;
        print(format!("wrote {} shards to {}", self.shards, self.output_dir.display()))
    }
}

impl Inspect {
    fn run(self) -> Result<()> {
        let (format, limit) = if self.json { (Format::Json, u64::MAX) } else { (Format::Text, 3) };
        let output = BufWriter::new(io::stdout().lock());
        let (paths, limit) = (expand_inputs(&self.files)?, self.limit.unwrap_or(limit));
        tool::inspect(&paths, format, limit, fetched(self.vocab_file)?.as_deref(), output)
    }
}

impl Stats {
    fn run(self) -> Result<()> {
        let stats =
            tool::stats(&expand_inputs(&self.files)?, fetched(self.vocab_file)?.as_deref())?;
        print(if self.json { stats.to_json().to_string() } else { stats.to_string() })
    }
}

impl Verify {
    fn run(self) -> Result<()> {
        let (shards, records) = tool::verify(&self.files)?;
        print(format!("ok: {records} records in {shards} shards"))
    }
}
