//! The job's shards and vocabulary, and whether they fit its ranks, flags and model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::ModelSpec;
use coord_model::Task;
use coord_records::Dataset;
use coord_shard_tool::{expand_inputs, is_shard, without_vocabulary};

use super::model::{ModelSource, dimension};
use super::raw_text::{self, Places};
use super::tokenizer::{Tokenizer, Vocabulary};
use super::{Ranks, counted};
use crate::cli::launch_flags::LaunchFlags;

pub enum Inputs {
    Shards(Vec<PathBuf>),
    Text(Vec<PathBuf>),
}

impl Inputs {
    pub fn find(flags: &LaunchFlags) -> Result<Self> {
        ensure!(
            !flags.input_file.is_empty(),
            "--input_file is missing. Name shards or raw text, there or in coord.toml"
        );
        let real = |path: &Path| path.canonicalize().ok();
        let output_dir = flags.output_dir.as_deref().and_then(real);
        ensure!(
            output_dir.is_none()
                || flags.input_file.iter().all(|input| real(Path::new(input)) != output_dir),
            "--input_file and --output_dir are the same folder, so the job's files would become input. Choose another --output_dir"
        );
        let (mut shards, mut texts) = (Vec::new(), Vec::new());
        for path in
            without_vocabulary(expand_inputs(&flags.input_file)?, flags.vocab_file.as_deref())
        {
            if is_shard(&path)? { &mut shards } else { &mut texts }.push(path);
        }
        match (shards.first(), texts.first()) {
            (Some(shard), Some(text)) => bail!(
                "--input_file: {} is a TFRecord file and {} is not. Name only shards, or only raw text",
                shard.display(),
                text.display()
            ),
            (Some(_), None) => Ok(Self::Shards(shards)),
            (None, _) => Ok(Self::Text(texts)),
        }
    }
}

pub struct Data {
    pub dataset: Dataset,
    pub tokenizer: Tokenizer,
}

impl Data {
    pub(super) fn open(
        inputs: Inputs,
        flags: &LaunchFlags,
        model: &ModelSource,
        places: &Places,
        ranks: Ranks,
    ) -> Result<Self> {
        let tokenizer = Tokenizer::named(flags, model)?;
        let weights_lack_vocabulary =
            flags.init_checkpoint.is_some() && tokenizer.vocabulary.is_none();
        let shards = match inputs {
            Inputs::Shards(_) if flags.dupe_factor.is_some() => bail!(
                "--dupe_factor applies to raw text, and --input_file names shards. Leave it out"
            ),
            Inputs::Shards(shards) => shards,
            Inputs::Text(_) if weights_lack_vocabulary => bail!(
                "--init_checkpoint holds no vocabulary, and its weights would mean nothing under a new one. Give the one that it was trained with as --vocab_file"
            ),
            Inputs::Text(texts) => {
                raw_text::shards(texts, flags, &tokenizer, &model.spec(None)?, places)?
            }
        };
        check_shard_count(&shards, ranks, &places.output_dir)?;
        let dataset = Dataset::open(&shards)?;
        check_length_flags(&dataset, flags)?;
        if weights_lack_vocabulary {
            tracing::warn!(
                "--init_checkpoint holds no vocabulary, so nothing shows that the shards were made with its own"
            );
        }
        Ok(Self { tokenizer: tokenizer.reconcile(&dataset)?, dataset })
    }

    pub fn vocabulary_size(&self) -> Option<usize> {
        self.tokenizer.vocabulary.as_ref().map(|vocabulary| vocabulary.tokens.len())
    }

    pub fn check_fits(&self, task: &dyn Task, spec: &ModelSpec) -> Result<()> {
        for (shard, path) in self.dataset.paths().into_iter().enumerate() {
            task.check_data(self.dataset.shard_features(shard))
                .with_context(|| path.display().to_string())?;
        }
        let rows = dimension(spec, "vocab_size")?;
        let Some(Vocabulary { path, tokens }) = &self.tokenizer.vocabulary else {
            tracing::warn!(
                "the shards name no vocabulary, so the model (vocab_size {rows}) is saved without a tokenizer. Give --vocab_file"
            );
            return Ok(());
        };
        let (path, size) = (path.display(), tokens.len());
        ensure!(
            size <= rows,
            "{path} has {size} tokens, more than the model's vocab_size of {rows}. Set vocab_size to {size}"
        );
        let largest_id =
            self.dataset.spec().features.get("input_ids").map_or(0, |ids| ids.max_value);
        ensure!(
            largest_id < size as i64,
            "the shards hold token id {largest_id}, but {path} has {size} tokens. Give the vocabulary that they were made with as --vocab_file"
        );
        Ok(())
    }
}

fn check_shard_count(shards: &[PathBuf], ranks: Ranks, output_dir: &Path) -> Result<()> {
    if shards.len() >= ranks.count {
        return Ok(());
    }
    let quoted = |path: &Path| Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
    let files = shards.iter().map(|path| quoted(path)).collect::<Result<Vec<_>>>()?.join(" ");
    let mut target = output_dir.components().as_path().as_os_str().to_owned();
    target.push("-shards");
    let target = quoted(Path::new(&target))?;
    bail!(
        "Input Files must be sharded: {} for {ranks}, and each needs at least one. Split them, then launch with --input_file {target}:\n  \
         shard-tool split {files} --shards {} --output_dir {target}",
        counted(shards.len(), "shard"),
        ranks.count,
    )
}

fn check_length_flags(dataset: &Dataset, flags: &LaunchFlags) -> Result<()> {
    let lengths = [
        ("--max_seq_length", flags.max_seq_length, "input_ids"),
        ("--max_predictions_per_seq", flags.max_predictions_per_seq, "masked_lm_positions"),
    ];
    let features = dataset.spec().features;
    for (flag, given, feature) in lengths {
        if let (Some(given), Some(stored)) = (given, features.get(feature)) {
            let stored = stored.max_length;
            ensure!(
                given as u64 == stored,
                "{flag} is {given}, but the shards were made with {stored}. Leave the flag out, or make them again"
            );
        }
    }
    Ok(())
}
