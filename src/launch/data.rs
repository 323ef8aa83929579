//! The job's shards and vocabulary, and whether they fit its ranks, flags and model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::{ModelSpec, TokenLayout, counted};
use coord_model::Assembly;
use coord_records::Dataset;
use coord_store::Url;

use super::Ranks;
use super::inputs::Inputs;
use super::lmdb;
use super::model::{ModelSource, default_length, dimension};
use super::own_shards::Places;
use super::raw_text;
use super::tokenizer::Tokenizer;
use crate::cli::dialects::notice;
use crate::cli::launch_flags::LaunchFlags;
use crate::objects::ShardList;

impl Inputs {
    fn into_shards(
        self,
        flags: &LaunchFlags,
        tokenizer: &Tokenizer,
        model: &ModelSource,
        layout: Option<TokenLayout>,
        places: &Places,
    ) -> Result<ShardList> {
        let spec = &model.spec(None, None)?;
        let made = match self {
            Self::Shards(shards) => return Ok(shards),
            Self::Text(texts) => raw_text::shards(texts, flags, tokenizer, spec, layout, places),
            Self::Lmdb(files) => lmdb::shards(&files, flags, tokenizer, spec, places),
        };
        made.map(ShardList::from)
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
        ranks: &Ranks,
    ) -> Result<Self> {
        let (tokenizer, unread) = match Tokenizer::named(flags, model) {
            // A job that has trained needs only the one beside its shards.
            Err(error) if places.are_settled() && !matches!(inputs, Inputs::Lmdb(_)) => {
                (Tokenizer::default(), Some(error))
            }
            named if places.are_settled() => (named?, None),
            named => (Tokenizer::of_job(named, places)?, None),
        };
        let weights_lack_vocabulary =
            flags.init_checkpoint.is_some() && tokenizer.loaded().is_none() && unread.is_none();
        let are_shards = matches!(inputs, Inputs::Shards(_));
        let shards = match inputs {
            Inputs::Shards(_) | Inputs::Lmdb(_) if flags.dupe_factor.is_some() => bail!(
                "--dupe_factor applies to raw text, and --input_file names shards. Leave it out"
            ),
            Inputs::Text(_) if weights_lack_vocabulary => bail!(
                "--init_checkpoint holds no vocabulary, and its weights would mean nothing under a new one. Give the one that it was trained with as --vocab_file"
            ),
            inputs => inputs.into_shards(flags, &tokenizer, model, model.text_layout()?, places)?,
        };
        if flags.trains() || flags.eval_file.is_empty() {
            check_shard_count(&shards.paths, ranks, &places.folder.path())?;
        }
        let dataset = shards.open(&places.folder.scratch())?;
        match unread {
            Some(error) if dataset.tokenizer().is_none() => return Err(error),
            Some(error) => {
                tracing::warn!("the job goes on with the tokenizer of its shards: {error:#}")
            }
            None => {}
        }
        check_record_flags(&dataset, flags)?;
        if are_shards && flags.trains() && flags.max_seq_length.is_none() && !places.are_settled() {
            warn_of_short_records(&dataset, model)?;
        }
        if flags.do_whole_word_mask && are_shards && dataset.token_format().is_none() {
            notice("--do_whole_word_mask", "the shards hold their masks already");
        }
        if weights_lack_vocabulary {
            tracing::warn!(
                "--init_checkpoint holds no vocabulary, so nothing shows that the shards were made with its own"
            );
        }
        Ok(Self { tokenizer: tokenizer.reconcile(&dataset, places.are_settled())?, dataset })
    }

    /// More data, under the same tokenizer.
    pub fn open_held_out(
        &self,
        inputs: Inputs,
        flags: &LaunchFlags,
        model: &ModelSource,
        places: &Places,
    ) -> Result<Dataset> {
        ensure!(
            matches!(inputs, Inputs::Shards(_)) || self.tokenizer.loaded().is_some(),
            "it is text, and the training shards name no vocabulary. Give theirs as --vocab_file"
        );
        // Text is cut as the training data was.
        let features = self.dataset.spec().features;
        let length = |name| features.get(name).map(|feature| feature.max_length as usize);
        let format = self.dataset.token_format();
        let like_training = LaunchFlags {
            max_seq_length: format.map(|format| format.max_seq_length).or(length("input_ids")),
            max_predictions_per_seq: length("masked_lm_positions")
                .or(flags.max_predictions_per_seq),
            do_whole_word_mask: format.map_or(flags.do_whole_word_mask, |format| {
                format.masking.is_some_and(|masking| masking.whole_word)
            }),
            ..flags.clone()
        };
        let layout = format.map(|format| format.layout);
        let shards = inputs.into_shards(
            &like_training,
            &self.tokenizer,
            model,
            layout,
            &places.held_out(),
        )?;
        let dataset = shards.open(&places.folder.scratch())?;
        check_record_flags(&dataset, flags)?;
        Ok(dataset)
    }

    pub fn vocabulary_size(&self) -> Option<usize> {
        self.tokenizer.loaded().map(|tokenizer| tokenizer.size())
    }

    /// `dataset` is the training data, or the held-out data.
    pub fn check_fits(&self, dataset: &Dataset, task: &Assembly, spec: &ModelSpec) -> Result<()> {
        for (shard, path) in dataset.paths().into_iter().enumerate() {
            task.check_data(dataset.shard_features(shard))
                .with_context(|| path.display().to_string())?;
        }
        let rows = dimension(spec, "vocab_size")?;
        let Some(tokenizer) = self.tokenizer.loaded() else {
            tracing::warn!(
                "the shards name no vocabulary, so the model (vocab_size {rows}) is saved without a tokenizer. Give --vocab_file"
            );
            return Ok(());
        };
        let (path, size) = (tokenizer.name(), tokenizer.size());
        ensure!(
            size <= rows,
            "{path} has {size} tokens, more than the model's vocab_size of {rows}. Set vocab_size to {size}"
        );
        let largest_id = dataset.spec().features.get("input_ids").map_or(0, |ids| ids.max_value);
        ensure!(
            largest_id < size as i64,
            "the shards hold token id {largest_id}, but {path} has {size} tokens. Give the vocabulary that they were made with as --vocab_file"
        );
        Ok(())
    }
}

pub fn check_shard_count(shards: &[PathBuf], ranks: &Ranks, output_dir: &Path) -> Result<()> {
    if shards.len() >= ranks.count {
        return Ok(());
    }
    ensure!(
        !shards.iter().any(Url::is_one),
        "Input Files must be sharded: {} for {ranks}, and each needs at least one. Make them again with --shards {}",
        counted(shards.len(), "shard"),
        ranks.count
    );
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

fn warn_of_short_records(dataset: &Dataset, model: &ModelSource) -> Result<()> {
    let Some(format) = dataset.token_format() else { return Ok(()) };
    let usual = default_length(&model.spec(None, None)?, Some(format.layout))?;
    if format.layout == TokenLayout::Packed && format.max_seq_length < usual {
        tracing::warn!(
            "the shards' records have {} tokens, so the model learns no longer context. To use all of it, make them with --max_seq_length {usual}",
            format.max_seq_length
        );
    }
    Ok(())
}

fn check_record_flags(dataset: &Dataset, flags: &LaunchFlags) -> Result<()> {
    let (features, format) = (dataset.spec().features, dataset.token_format());
    let longest = |feature| features.get(feature).map(|feature| feature.max_length as usize);
    let (length, predictions) = match format {
        Some(format) => (Some(format.max_seq_length), format.masking.map(|m| m.max_predictions)),
        None => (longest("input_ids"), longest("masked_lm_positions")),
    };
    ensure!(
        !flags.do_whole_word_mask
            || format.is_none_or(|format| format.masking.is_some_and(|it| it.whole_word)),
        "the shards were made without --do_whole_word_mask. Leave the flag out, or make them again"
    );
    let lengths = [
        ("--max_seq_length", flags.max_seq_length, length),
        ("--max_predictions_per_seq", flags.max_predictions_per_seq, predictions),
    ];
    for (flag, given, stored) in lengths {
        if let (Some(given), Some(stored)) = (given, stored) {
            ensure!(
                given == stored,
                "{flag} is {given}, but the shards were made with {stored}. Leave the flag out, or make them again"
            );
        }
    }
    Ok(())
}
