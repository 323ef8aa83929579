//! Whether a job's shards and vocabulary fit its ranks and flags.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coord_config::flags::RecordFlags;
use coord_config::{Ranks, log_ignored};
use coord_job::{TokenLayout, counted};
use coord_os::spelling::System;
use coord_records::Dataset;
use coord_store::Url;

use crate::preprocessing::{Preprocessing, RecordDefaults};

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
    let quoted = |path: &Path| System::THIS.quote(&path.to_string_lossy());
    let files = shards.iter().map(|path| quoted(path)).collect::<Vec<_>>().join(" ");
    let mut target = output_dir.components().as_path().as_os_str().to_owned();
    target.push("-shards");
    let target = quoted(Path::new(&target));
    bail!(
        "Input Files must be sharded: {} for {ranks}, and each needs at least one. Split them, then launch with --input_file {target}:\n  \
         shard-tool split {files} --shards {} --output_dir {target}",
        counted(shards.len(), "shard"),
        ranks.count,
    )
}

pub(crate) fn warn_of_short_records(dataset: &Dataset, how: &Preprocessing<'_>) {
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

/// For shards that the user has made.
pub(crate) fn note_unused_masking(dataset: &Dataset, flags: RecordFlags) {
    let flags = [
        ("--do_whole_word_mask", flags.do_whole_word_mask),
        ("--masked_lm_prob", flags.masked_lm_prob.is_some()),
    ];
    for (flag, is_given) in flags {
        if is_given && dataset.token_format().is_none() {
            log_ignored(flag, "the shards hold their masks already");
        }
    }
}

pub(crate) fn check_record_flags(dataset: &Dataset, flags: RecordFlags) -> Result<()> {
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
