//! The command line of `shard-tool`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};
use coord_job::refuse;
use coord_shard_tool::{self as tool, Creation, Destination, Format, Settings, expand_inputs};

use super::{exit, flags};

/// Makes, splits and checks the shards that `coord` trains on
#[derive(Parser)]
#[command(name = "shard-tool", version)]
enum Command {
    /// Trains a WordPiece vocabulary on text
    Vocab(Vocab),
    /// Makes BERT's training records from text with one sentence a line and blank lines between
    /// documents
    Create(Create),
    /// Cuts text between documents, or TFRecord files between records, into balanced pieces
    Split(Split),
    /// Shows records
    Inspect(Inspect),
    /// Checks every record, and names the file and byte offset of any damage
    Verify(Verify),
}

#[derive(Args)]
struct Vocab {
    /// Text files, globs or folders
    #[arg(required = true)]
    files: Vec<String>,
    /// The number of tokens
    #[arg(long, default_value_t = 30_522)]
    size: usize,
    /// Where to write the vocabulary
    #[arg(long)]
    output_file: PathBuf,
    /// Lower-case the text and remove its accents
    #[arg(long, default_value_t = true)]
    do_lower_case: bool,
    /// Replace existing output
    #[arg(long)]
    overwrite: bool,
}

#[derive(Args)]
struct Create {
    /// Text files, globs or folders, separated by commas or spaces
    #[arg(long, required = true, num_args = 1..)]
    input_file: Vec<String>,
    /// A WordPiece vocabulary, one token a line
    #[arg(long)]
    vocab_file: PathBuf,
    /// Files, separated by commas, for the exact records of Google's script
    #[arg(long)]
    output_file: Option<String>,
    /// A folder for shards, made on all cores in bounded memory
    #[arg(long)]
    output_dir: Option<PathBuf>,
    /// The number of shards in --output_dir [default: 64]
    #[arg(long)]
    shards: Option<usize>,
    /// Lower-case the text and remove its accents
    #[arg(long, default_value_t = true)]
    do_lower_case: bool,
    /// Mask all the pieces of a word together
    #[arg(long)]
    do_whole_word_mask: bool,
    /// Tokens in a record
    #[arg(long, default_value_t = Settings::default().max_seq_length)]
    max_seq_length: usize,
    /// The most masked tokens in a record
    #[arg(long, default_value_t = Settings::default().max_predictions_per_seq)]
    max_predictions_per_seq: usize,
    /// The seed of every random choice
    #[arg(long, default_value_t = Settings::default().random_seed as i64)]
    random_seed: i64,
    /// Passes over the text, each with other pairs and masks
    #[arg(long, default_value_t = Settings::default().dupe_factor)]
    dupe_factor: usize,
    /// The share of tokens to mask
    #[arg(long, default_value_t = Settings::default().masked_lm_prob)]
    masked_lm_prob: f64,
    /// The share of documents that are cut into shorter records
    #[arg(long, default_value_t = Settings::default().short_seq_prob)]
    short_seq_prob: f64,
    /// Replace existing output
    #[arg(long)]
    overwrite: bool,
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
}

#[derive(Args)]
struct Verify {
    /// TFRecord files, globs or folders
    #[arg(required = true)]
    files: Vec<String>,
}

pub fn main() -> ExitCode {
    let command = flags::parse(std::env::args_os());
    exit::run(|| match command {
        Command::Vocab(command) => command.run(),
        Command::Create(command) => command.run(),
        Command::Split(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Verify(command) => command.run(),
    })
}

fn print(result: String) -> Result<()> {
    Ok(writeln!(io::stdout(), "{result}")?)
}

impl Vocab {
    fn run(self) -> Result<()> {
        let Self { files, size, output_file, do_lower_case, overwrite } = self;
        let inputs = expand_inputs(&files)?;
        let tokens = tool::vocab(&inputs, size, do_lower_case, &output_file, overwrite)?;
        print(format!("wrote {tokens} tokens to {}", output_file.display()))
    }
}

impl Create {
    fn run(self) -> Result<()> {
        let records = tool::create(Creation {
            destination: self.destination()?,
            inputs: expand_inputs(&self.input_file)?,
            vocab_file: self.vocab_file,
            lower_case: self.do_lower_case,
            overwrite: self.overwrite,
            settings: Settings {
                max_seq_length: self.max_seq_length,
                max_predictions_per_seq: self.max_predictions_per_seq,
                masked_lm_prob: self.masked_lm_prob,
                short_seq_prob: self.short_seq_prob,
                do_whole_word_mask: self.do_whole_word_mask,
                dupe_factor: self.dupe_factor,
                // Python ignores a seed's sign.
                random_seed: self.random_seed.unsigned_abs(),
            },
        })?;
        print(format!("wrote {records} records"))
    }

    fn destination(&self) -> Result<Destination> {
        Ok(match (&self.output_file, &self.output_dir, self.shards) {
            (Some(list), None, None) => {
                let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
                Destination::Files(names.map(PathBuf::from).collect())
            }
            (None, Some(path), shards) => {
                Destination::Folder { path: path.clone(), shards: shards.unwrap_or(64) }
            }
            _ => refuse!("give either --output_file A[,B...], or --output_dir D with --shards N"),
        })
    }
}

impl Split {
    fn run(self) -> Result<()> {
        tool::split(&expand_inputs(&self.files)?, self.shards, &self.output_dir, self.overwrite)?;
        print(format!("wrote {} shards to {}", self.shards, self.output_dir.display()))
    }
}

impl Inspect {
    fn run(self) -> Result<()> {
        let (format, limit) = if self.json { (Format::Json, u64::MAX) } else { (Format::Text, 3) };
        let output = BufWriter::new(io::stdout().lock());
        tool::inspect(&expand_inputs(&self.files)?, format, self.limit.unwrap_or(limit), output)
    }
}

impl Verify {
    fn run(self) -> Result<()> {
        let (shards, records) = tool::verify(&self.files)?;
        print(format!("ok: {records} records in {shards} shards"))
    }
}
