//! `shard-tool create`: text to training records.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_corpus::{
    Corpus, Settings, Spill, Statistics, Tokenizer, in_googles_order, in_streamed_order,
};
use coord_job::{OrRefuse, refuse};
use coord_records::{Manifest, TokenizerEntry};
use serde_json::json;

use crate::dealer::Dealer;
use crate::inputs::{require_text, without_vocabulary};
use crate::output::{Kind, NewFile, NewFolder, cannot_write, check_shard_count};
use crate::progress::{total_bytes, with_bar};
use crate::vocab::train;

/// Text times `dupe_factor` beyond which Google's order takes several gigabytes of memory.
const LARGE_FOR_MEMORY: u64 = 2 << 30;

pub struct Creation {
    pub inputs: Vec<PathBuf>,
    pub vocab_file: PathBuf,
    pub lower_case: bool,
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
    let Creation { inputs, vocab_file, lower_case, settings, destination, overwrite } = creation;
    settings.check().or_refuse()?;
    let inputs = without_vocabulary(inputs, Some(&vocab_file));
    require_text(&inputs)?;
    let tokenizer = Tokenizer::load(&vocab_file, Some(lower_case)).or_refuse()?;
    let source = Source { inputs: &inputs, tokenizer, settings };
    match destination {
        Destination::Files(paths) => {
            let inputs = [&inputs[..], &[vocab_file]].concat();
            source.write_files(begin_files(&paths, overwrite, &inputs)?)
        }
        Destination::Folder { path, shards } => {
            check_shard_count(shards).or_refuse()?;
            let folder = NewFolder::begin(&path, Kind::Records, overwrite, &inputs)?;
            let records = source.write_shards(&folder, shards)?;
            check_enough(records, shards)?;
            folder.publish().map(|()| records)
        }
    }
}

/// Raw text to all that a job needs.
#[derive(Clone, Debug)]
pub struct Preparation {
    pub inputs: Vec<PathBuf>,
    pub output_dir: PathBuf,
    /// Without it, a vocabulary of at most `vocab_size` tokens is trained.
    pub vocab_file: Option<PathBuf>,
    pub vocab_size: usize,
    pub lower_case: bool,
    pub max_seq_length: usize,
    pub max_predictions_per_seq: usize,
    pub dupe_factor: usize,
    pub seed: u64,
    /// There are fewer if the text gives fewer records.
    pub shards: usize,
}

/// Writes a vocabulary, shards and their manifest. A new `output_dir` appears atomically.
pub fn prepare(preparation: Preparation) -> Result<()> {
    let Preparation { inputs, output_dir, vocab_size, lower_case, shards, .. } = &preparation;
    let settings = Settings {
        max_seq_length: preparation.max_seq_length,
        max_predictions_per_seq: preparation.max_predictions_per_seq,
        dupe_factor: preparation.dupe_factor,
        random_seed: preparation.seed,
        ..Settings::default()
    };
    settings.check().and_then(|()| check_shard_count(*shards)).or_refuse()?;
    require_text(inputs)?;
    let folder = NewFolder::begin(output_dir, Kind::Records, false, inputs)?;
    let tokenizer = match &preparation.vocab_file {
        Some(path) => Tokenizer::load(path, Some(*lower_case)).or_refuse()?,
        None => train(inputs, *vocab_size, *lower_case)?,
    };
    Source { inputs, tokenizer, settings }.write_shards(&folder, *shards)?;
    folder.publish()
}

fn begin_files(paths: &[PathBuf], overwrite: bool, inputs: &[PathBuf]) -> Result<Vec<NewFile>> {
    let mut seen = BTreeSet::new();
    if let Some(repeated) = paths.iter().find(|&path| !seen.insert(std::path::absolute(path).ok()))
    {
        refuse!("--output_file names {} twice", repeated.display());
    }
    if paths.is_empty() {
        refuse!("--output_file names no file");
    }
    paths.iter().map(|path| NewFile::begin(path, overwrite, inputs)).collect()
}

fn check_enough(records: usize, shards: usize) -> Result<()> {
    if records < shards {
        refuse!(
            "the text gives {records} records, too few for {shards} shards; \
             ask for fewer shards, add text, or raise --dupe_factor"
        );
    }
    Ok(())
}

struct Source<'a> {
    inputs: &'a [PathBuf],
    tokenizer: Tokenizer,
    settings: Settings,
}

impl Source<'_> {
    fn write_files(&self, files: Vec<NewFile>) -> Result<usize> {
        let Self { inputs, tokenizer, settings } = self;
        let (bytes, passes) = (total_bytes(inputs), settings.dupe_factor as u64);
        if bytes * passes > LARGE_FOR_MEMORY {
            tracing::warn!(
                "--output_file holds all records in memory, about {} GB for this text; \
                 --output_dir with --shards does not",
                (2 * bytes * passes) >> 30
            );
        }
        let (corpus, statistics) =
            with_bar("tokenizing", bytes, |bar| Corpus::read(inputs, tokenizer, bar))
                .or_refuse()?;
        self.report(&statistics);
        let mut dealer = Dealer::create(files.iter().map(NewFile::path))?;
        with_bar("making records", statistics.documents * passes, |bar| {
            in_googles_order(corpus, tokenizer, settings, bar, |batch| dealer.deal(batch))
        })?;
        let records = dealer.dealt();
        check_enough(records, files.len())?;
        dealer.finish()?;
        files.into_iter().try_for_each(NewFile::publish).map(|()| records)
    }

    /// Leaves out the shards that get no record, and returns the number of records.
    fn write_shards(&self, folder: &NewFolder, shards: usize) -> Result<usize> {
        let Self { tokenizer, settings, .. } = self;
        let mut manifest = self.begin_manifest(folder.add_tokenizer(tokenizer)?)?;
        let spill = self.spill(folder.path())?;
        let names: Vec<_> = (0..shards).map(|index| Kind::Records.shard_name(index)).collect();
        let mut dealer = Dealer::create(names.iter().map(|name| folder.path().join(name)))?;
        with_bar("making records", (spill.documents() * settings.dupe_factor) as u64, |bar| {
            in_streamed_order(&spill, tokenizer, settings, bar, |batch| dealer.deal(batch))
        })?;
        let records = dealer.dealt();
        for (name, index) in names.into_iter().zip(dealer.finish()?) {
            if index.records() == 0 {
                fs::remove_file(folder.path().join(name))?;
            } else {
                manifest.shards.insert(name, index);
            }
        }
        manifest.save(folder.path()).map(|()| records)
    }

    fn spill(&self, folder: &Path) -> Result<Spill> {
        let scratch = tempfile::tempfile_in(folder).with_context(|| cannot_write(folder))?;
        let (spill, statistics) = with_bar("tokenizing", total_bytes(self.inputs), |bar| {
            Spill::write(self.inputs, &self.tokenizer, &self.settings, scratch, bar)
        })
        .or_refuse()?;
        self.report(&statistics);
        Ok(spill)
    }

    fn begin_manifest(&self, entry: TokenizerEntry) -> Result<Manifest> {
        let settings = &self.settings;
        let settings = serde_json::from_value(json!({
            "max_seq_length": settings.max_seq_length,
            "max_predictions_per_seq": settings.max_predictions_per_seq,
            "masked_lm_prob": settings.masked_lm_prob,
            "short_seq_prob": settings.short_seq_prob,
            "do_whole_word_mask": settings.do_whole_word_mask,
            "dupe_factor": settings.dupe_factor,
            "random_seed": settings.random_seed,
        }))?;
        let tokenizer = Some(entry);
        Ok(Manifest { tokenizer, settings, ..Manifest::default() })
    }

    fn report(&self, statistics: &Statistics) {
        let Statistics { documents, sentences, tokens, .. } = statistics;
        tracing::info!("read {documents} documents, {sentences} sentences, {tokens} tokens");
        for warning in statistics.warnings(&self.settings) {
            tracing::warn!("{warning}");
        }
    }
}
