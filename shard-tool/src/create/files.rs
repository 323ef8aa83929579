//! `--output_file`: the records of Google's script, in its order.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_corpus::{GooglesOrder, Source};
use coord_job::refuse;
use coord_os::files::cannot_write;
use coord_records::Batch;

use super::{check_enough, inputs_of};
use crate::dealer::Dealer;
use crate::inputs::total_bytes;
use crate::output::NewFile;
use crate::progress::with_bar;

const MEMORY_WORTH_A_WARNING: u64 = 2 << 30;

/// Returns the number of records.
pub fn write(source: Source<'_>, paths: &[PathBuf], overwrite: bool) -> Result<usize> {
    let Source { texts, settings, .. } = source;
    if settings.layout.is_some() {
        refuse!("token shards need a manifest; give --output_dir in place of --output_file");
    }
    let files = begin(paths, overwrite, &inputs_of(source))?;
    let bytes = total_bytes(&texts.paths);
    let passes = settings.dupe_factor as u64;
    let memory = bytes + bytes * passes * 2 / 3;
    if memory > MEMORY_WORTH_A_WARNING {
        tracing::warn!(
            "--output_file holds all records in memory, about {} GB for this text; \
             --output_dir with --shards does not",
            memory >> 30
        );
    }
    let order = with_bar("tokenizing", bytes, |bar| GooglesOrder::read(source, bar))?;
    order.statistics.report(settings);
    let total = order.statistics.documents * passes;
    let make = |write: &mut (dyn FnMut(&[Batch]) -> Result<()> + Send)| {
        with_bar("making records", total, |bar| order.make(bar, write))
    };
    let records = if let [file] = &files[..] {
        let failure = || cannot_write(&paths[0]);
        let mut output = File::options().write(true).open(file.path()).with_context(failure)?;
        let mut write = |batch: &Batch| output.write_all(batch.bytes()).with_context(failure);
        make(&mut |batches| batches.iter().try_for_each(&mut write))?
    } else {
        let mut dealer =
            Dealer::create(&files.iter().map(|file| file.path().into()).collect::<Vec<_>>())?;
        let records = make(&mut |batches| dealer.deal_batches(batches))?;
        dealer.finish().map(|_| records)?
    };
    check_enough(records, files.len())?;
    files.into_iter().try_for_each(NewFile::publish).map(|()| records)
}

fn begin(paths: &[PathBuf], overwrite: bool, inputs: &[PathBuf]) -> Result<Vec<NewFile>> {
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
