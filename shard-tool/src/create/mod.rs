//! `shard-tool create`: text to training records.

mod files;
mod folder;
mod journal;

use std::path::PathBuf;

use anyhow::Result;
use coord_corpus::text::Texts;
use coord_corpus::{Settings, Statistics, Tokenizer, VocabularyKind};
use coord_job::{OrRefuse, refuse};

use crate::inputs::{require_text, without_vocabulary};
use crate::output::{Kind, NewFolder, check_shard_count};
use crate::vocab::train;

pub struct Creation {
    pub texts: Texts,
    pub vocab_file: PathBuf,
    /// Without it, the tokenizer's files decide, and a bare `vocab.txt` lower-cases.
    pub lower_case: Option<bool>,
    pub settings: Settings,
    pub destination: Destination,
    pub overwrite: bool,
}

pub enum Destination {
    /// The records of Google's script, in its order.
    Files(Vec<PathBuf>),
    /// Shards with a manifest and the vocabulary, made in bounded memory.
    Folder { path: PathBuf, shards: usize },
}

/// Returns the number of records written.
pub fn create(creation: Creation) -> Result<usize> {
    let Creation { mut texts, vocab_file, lower_case, settings, destination, overwrite } = creation;
    settings.check().or_refuse()?;
    texts.paths = without_vocabulary(texts.paths, Some(&vocab_file));
    require_text(&texts)?;
    texts.check_flags().or_refuse()?;
    let mut tokenizer = Tokenizer::load(&vocab_file, lower_case).or_refuse()?;
    if matches!(destination, Destination::Files(_)) {
        tokenizer = tokenizer.by_googles_rules();
    }
    let inputs: Vec<_> =
        texts.paths.iter().cloned().chain(tokenizer.paths().map(PathBuf::from)).collect();
    let source = Source::new(&texts, &tokenizer, &settings)?;
    match destination {
        Destination::Files(paths) => files::write(source, &paths, overwrite, &inputs),
        Destination::Folder { path, shards } => {
            check_shard_count(shards).or_refuse()?;
            let mut folder = NewFolder::begin(&path, Kind::Records, overwrite, &inputs)?;
            let records = folder::write(source, &mut folder, shards)?;
            check_enough(records, shards)?;
            folder.publish().map(|()| records)
        }
    }
}

/// Raw text to all that a job needs.
pub struct Preparation<'a> {
    /// Files, since they are read more than once.
    pub texts: Texts,
    pub output_dir: PathBuf,
    /// Without it, a vocabulary of at most `vocab_size` tokens is trained: a byte-level BPE
    /// for packed documents, and else WordPiece, which lower-cases unless told otherwise.
    pub tokenizer: Option<&'a Tokenizer>,
    pub vocab_size: usize,
    pub lower_case: Option<bool>,
    pub settings: Settings,
    /// There are fewer if the text gives fewer records.
    pub shards: usize,
}

/// Writes a vocabulary, shards and their manifest. A new `output_dir` appears atomically.
pub fn prepare(preparation: Preparation<'_>) -> Result<()> {
    let Preparation { texts, output_dir, tokenizer, settings, shards, .. } = &preparation;
    settings.check().and_then(|()| check_shard_count(*shards)).or_refuse()?;
    require_text(texts)?;
    let mut folder = NewFolder::begin(output_dir, Kind::Records, false, &texts.paths)?;
    let trained;
    let tokenizer = match tokenizer {
        Some(given) => given,
        None => {
            let kind = match (settings.is_masked(), preparation.lower_case) {
                (true, wish) => VocabularyKind::WordPiece { lower_case: wish.unwrap_or(true) },
                (false, Some(true)) => refuse!(
                    "a causal model gets a byte-level BPE, which keeps case. Leave out --do_lower_case"
                ),
                (false, _) => VocabularyKind::ByteLevelBpe,
            };
            trained = train(texts, preparation.vocab_size, kind)?;
            &trained
        }
    };
    folder::write(Source::new(texts, tokenizer, settings)?, &mut folder, *shards)?;
    // A job's checkpoints will depend on these very shards.
    folder.sync()?;
    folder.publish()
}

fn check_enough(records: usize, shards: usize) -> Result<()> {
    if records < shards {
        refuse!(
            "the text gives {records} records, too few for {shards} shards; \
             ask for fewer shards, or add text"
        );
    }
    Ok(())
}

/// All that decides the records.
#[derive(Clone, Copy)]
struct Source<'a> {
    texts: &'a Texts,
    tokenizer: &'a Tokenizer,
    settings: &'a Settings,
}

impl<'a> Source<'a> {
    fn new(texts: &'a Texts, tokenizer: &'a Tokenizer, settings: &'a Settings) -> Result<Self> {
        settings.check_against(tokenizer).or_refuse()?;
        settings.warnings(tokenizer).iter().for_each(|warning| tracing::warn!("{warning}"));
        if texts.options.split_sentences && !settings.is_masked() {
            tracing::info!("notice: --split_sentences is ignored: packed documents stay whole");
        }
        Ok(Self { texts, tokenizer, settings })
    }

    fn report(&self, statistics: &Statistics) {
        let Statistics { documents, sentences, tokens, .. } = statistics;
        match (statistics.has_token_files, self.settings.is_masked()) {
            (true, _) => tracing::info!("read {tokens} tokens"),
            (_, true) => {
                tracing::info!("read {documents} documents, {sentences} sentences, {tokens} tokens")
            }
            (_, false) => tracing::info!("read {documents} documents, {tokens} tokens"),
        }
        statistics.warnings(self.settings).iter().for_each(|warning| tracing::warn!("{warning}"));
    }
}
