//! The flags of `shard-tool create`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use coord_config::flags::TextFlags;
use coord_data::{find_tokenizer, write_shards};
use coord_job::{OrRefuse, TokenLayout, refuse};
use coord_shard_tool::{Creation, Settings, training_inputs};

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    /// Google's records: sentence pairs, masked and padded
    Masked,
    /// Token shards of BERT's sentence pairs, masked afresh in training
    Pairs,
    /// Token shards of RoBERTa's full sentences, masked afresh in training
    Sentences,
    /// Token shards of GPT-2's documents, packed end to end
    Packed,
}

#[derive(Args)]
pub struct Create {
    /// Text files, globs or folders, separated by commas or spaces; - is standard input
    #[arg(long, required = true, num_args = 1..)]
    input_file: Vec<String>,
    /// A vocab.txt, dict.txt, tokenizer.json or vocab.json, or a model's folder or hub name
    #[arg(long, visible_alias = "tokenizer")]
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
    /// What the records hold
    #[arg(long, value_enum, default_value_t = Layout::Masked)]
    layout: Layout,
    /// Lower-case the text and remove its accents [default: as the tokenizer says, or True]
    #[arg(long)]
    do_lower_case: Option<bool>,
    /// Mask all the pieces of a word together, and all the characters of a Chinese one
    #[arg(long)]
    do_whole_word_mask: bool,
    /// Tokens in a record
    #[arg(long, default_value_t = Settings::default().max_seq_length)]
    max_seq_length: usize,
    /// The most masked tokens in a record [default: 20; for token shards, what the rate needs]
    #[arg(long)]
    max_predictions_per_seq: Option<usize>,
    /// The seed of every random choice
    #[arg(long, default_value_t = Settings::default().random_seed as i64)]
    random_seed: i64,
    /// Passes over the text, each with other pairs and masks [default: 10; 1 for token shards]
    #[arg(long)]
    dupe_factor: Option<usize>,
    /// The share of tokens to mask
    #[arg(long, default_value_t = Settings::default().masked_lm_prob)]
    masked_lm_prob: f64,
    /// The share of documents that are cut into shorter pairs
    #[arg(long, default_value_t = Settings::default().short_seq_prob)]
    short_seq_prob: f64,
    /// Replace existing output
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    text: TextFlags,
}

impl Create {
    /// Returns the number of records written.
    pub fn run(self) -> Result<usize> {
        let outputs = self.output_file.iter().flat_map(|list| list.split(',')).map(Path::new);
        let own: Vec<_> =
            outputs.chain(self.output_dir.as_deref()).chain([&*self.vocab_file]).collect();
        let creation = Creation {
            texts: self.text.texts(training_inputs(&self.input_file, &own)?),
            vocab_file: find_tokenizer(&self.vocab_file).or_refuse()?,
            lower_case: self.do_lower_case,
            settings: self.settings(),
        };
        match (&self.output_file, &self.output_dir, self.shards) {
            (Some(list), None, None) if list.contains("://") => {
                refuse!("--output_file names files of this machine. For S3, give --output_dir")
            }
            (Some(list), None, None) => {
                let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
                creation.into_files(&Vec::from_iter(names.map(PathBuf::from)), self.overwrite)
            }
            (None, Some(path), shards) => {
                write_shards(path, self.overwrite, |folder, overwrite| {
                    creation.into_folder(folder, shards.unwrap_or(64), overwrite)
                })
            }
            _ => refuse!("give either --output_file A[,B...], or --output_dir D with --shards N"),
        }
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings {
            layout: match self.layout {
                Layout::Masked => None,
                Layout::Pairs => Some(TokenLayout::Pairs),
                Layout::Sentences => Some(TokenLayout::Sentences),
                Layout::Packed => Some(TokenLayout::Packed),
            },
            max_seq_length: self.max_seq_length,
            masked_lm_prob: self.masked_lm_prob,
            short_seq_prob: self.short_seq_prob,
            do_whole_word_mask: self.do_whole_word_mask,
            // Python ignores a seed's sign.
            random_seed: self.random_seed.unsigned_abs(),
            ..Settings::default()
        };
        let (predictions, passes) = match settings.layout {
            Some(_) => (settings.ample_predictions().min(settings.max_seq_length), 1),
            None => (settings.max_predictions_per_seq, settings.dupe_factor),
        };
        settings.max_predictions_per_seq = self.max_predictions_per_seq.unwrap_or(predictions);
        settings.dupe_factor = self.dupe_factor.unwrap_or(passes);
        settings
    }
}
