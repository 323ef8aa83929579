//! The job's shards and vocabulary, and whether they fit its ranks and flags.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coord_config::flags::RecordFlags;
use coord_config::{Ranks, log_ignored};
use coord_job::{TokenLayout, counted};
use coord_records::Dataset;
use coord_store::Url;

use crate::inputs::Inputs;
use crate::objects::ShardList;
use crate::own_shards::OwnShards;
use crate::preprocessing::{Preprocessing, RecordDefaults};
use crate::tokenizer::Tokenizer;
use crate::{lmdb, raw_text};

pub struct Data {
    pub dataset: Dataset,
    pub tokenizer: Tokenizer,
}

impl Data {
    pub fn open(
        inputs: Inputs,
        how: &Preprocessing<'_>,
        own_shards: &OwnShards,
        ranks: &Ranks,
    ) -> Result<Self> {
        let (tokenizer, unread) = match Tokenizer::named(how) {
            // A job that has trained needs only the one beside its shards.
            Err(error) if own_shards.are_fixed() && !matches!(inputs, Inputs::Lmdb(_)) => {
                (Tokenizer::default(), Some(error))
            }
            named if own_shards.are_fixed() => (named?, None),
            named => (Tokenizer::of_job(named, own_shards)?, None),
        };
        let weights_lack_vocabulary =
            how.weights.is_some() && tokenizer.loaded().is_none() && unread.is_none();
        let are_shards = matches!(inputs, Inputs::Shards(_));
        let shards = match inputs {
            Inputs::Shards(_) | Inputs::Lmdb(_) if how.records.dupe_factor.is_some() => bail!(
                "--dupe_factor applies to raw text, and --input_file names shards. Leave it out"
            ),
            Inputs::Text(_) if weights_lack_vocabulary => bail!(
                "--init_checkpoint holds no vocabulary, and its weights would mean nothing under a new one. Give the one that it was trained with as --vocab_file"
            ),
            inputs => shards_of(inputs, how, &tokenizer, own_shards)?,
        };
        if own_shards.are_for_training() {
            check_shard_count(&shards.paths, ranks, &own_shards.folder.path())?;
        }
        let dataset = shards.open(&own_shards.folder.scratch())?;
        match unread {
            Some(error) if dataset.tokenizer().is_none() => return Err(error),
            Some(error) => {
                tracing::warn!("the job goes on with the tokenizer of its shards: {error:#}")
            }
            None => {}
        }
        check_record_flags(&dataset, how.records)?;
        let starts_training = how.settings.trains() && !own_shards.are_fixed();
        if are_shards && starts_training && how.records.max_seq_length.is_none() {
            warn_of_short_records(&dataset, how);
        }
        if are_shards && dataset.token_format().is_none() {
            let RecordFlags { do_whole_word_mask, masked_lm_prob, .. } = how.records;
            let flags = [
                ("--do_whole_word_mask", do_whole_word_mask),
                ("--masked_lm_prob", masked_lm_prob.is_some()),
            ];
            for (flag, _) in flags.into_iter().filter(|(_, is_given)| *is_given) {
                log_ignored(flag, "the shards hold their masks already");
            }
        }
        if weights_lack_vocabulary {
            tracing::warn!(
                "--init_checkpoint holds no vocabulary, so nothing shows that the shards were made with its own"
            );
        }
        Ok(Self { tokenizer: tokenizer.reconcile(&dataset, own_shards.are_fixed())?, dataset })
    }

    /// More data, under the same tokenizer.
    pub fn open_held_out(
        &self,
        inputs: Inputs,
        how: &Preprocessing<'_>,
        own_shards: &OwnShards,
    ) -> Result<Dataset> {
        ensure!(
            matches!(inputs, Inputs::Shards(_)) || self.tokenizer.loaded().is_some(),
            "it is text, and the training shards name no vocabulary. Give theirs as --vocab_file"
        );
        // Text is cut as the training data was.
        let features = self.dataset.spec().features;
        let length = |name| features.get(name).map(|feature| feature.max_length as usize);
        let format = self.dataset.token_format();
        let masking = format.and_then(|format| format.masking);
        let records = RecordFlags {
            masked_lm_prob: masking.map(|it| it.probability).or(how.records.masked_lm_prob),
            max_seq_length: format.map(|format| format.max_seq_length).or(length("input_ids")),
            max_predictions_per_seq: length("masked_lm_positions")
                .or(masking.map(|it| it.max_predictions))
                .or(how.records.max_predictions_per_seq),
            do_whole_word_mask: format.map_or(how.records.do_whole_word_mask, |format| {
                format.masking.is_some_and(|masking| masking.whole_word)
            }),
            ..how.records
        };
        let like_training = Preprocessing { records, layout: format.map(|it| it.layout), ..*how };
        let shards = shards_of(inputs, &like_training, &self.tokenizer, &own_shards.held_out())?;
        let dataset = shards.open(&own_shards.folder.scratch())?;
        check_record_flags(&dataset, how.records)?;
        Ok(dataset)
    }

    /// `dataset` is the training data, or the held-out data. `rows` is the model's `vocab_size`.
    pub fn check_vocabulary(&self, dataset: &Dataset, rows: usize) -> Result<()> {
        let Some(tokenizer) = self.tokenizer.loaded() else {
            tracing::warn!(
                "the shards name no vocabulary, so the model (vocab_size {rows}) is saved without a tokenizer. Give --vocab_file"
            );
            return Ok(());
        };
        let path = tokenizer.name();
        let size = tokenizer.size();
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

fn shards_of(
    inputs: Inputs,
    how: &Preprocessing<'_>,
    tokenizer: &Tokenizer,
    own_shards: &OwnShards,
) -> Result<ShardList> {
    Ok(match inputs {
        Inputs::Shards(shards) => shards,
        Inputs::Text(texts) => raw_text::shards(texts, how, tokenizer, own_shards)?.into(),
        Inputs::Lmdb(files) => lmdb::shards(&files, how, tokenizer, own_shards)?.into(),
    })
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

fn warn_of_short_records(dataset: &Dataset, how: &Preprocessing<'_>) {
    let Some(format) = dataset.token_format() else { return };
    let usual = RecordDefaults::new(how.family, how.positions, Some(format.layout)).max_seq_length;
    if (format.layout == TokenLayout::Packed || how.family.is_some())
        && format.max_seq_length < usual
    {
        tracing::warn!(
            "the shards' records have {} tokens, so the model learns no longer context. To use all of it, make them with --max_seq_length {usual}",
            format.max_seq_length
        );
    }
}

fn check_record_flags(dataset: &Dataset, flags: RecordFlags) -> Result<()> {
    let features = dataset.spec().features;
    let format = dataset.token_format();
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
    ensure!(
        flags.masked_lm_prob.is_none() || format.is_none_or(|format| format.masking.is_some()),
        "--masked_lm_prob does not apply to packed records, of which a masked model always hides 15%. Leave the flag out, or make shards with --layout sentences"
    );
    let probability = format.and_then(|format| format.masking).map(|it| it.probability);
    if let Some((given, stored)) = flags.masked_lm_prob.zip(probability) {
        ensure!(
            given == stored,
            "--masked_lm_prob is {given}, but the shards were made with {stored}. Leave the flag out, or make them again"
        );
    }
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
