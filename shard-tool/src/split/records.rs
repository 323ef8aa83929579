//! Cuts TFRecord files between records.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use coord_corpus::Tokenizer;
use coord_job::{OrRefuse, refuse};
use coord_records::{Dataset, Disk, Manifest, Outline, ShardIndex, ShardWriter};
use rayon::prelude::*;

use crate::inputs::folder_of;
use crate::output::{Kind, NewFolder};
use crate::progress::with_bar;

pub fn split(inputs: &[PathBuf], shards: usize, folder: &NewFolder) -> Result<()> {
    let mut manifest = inherit_manifest(inputs, folder)?;
    let outlines = Outline::of_all(inputs, folder.path()).or_refuse()?;
    let total: u64 = outlines.iter().map(Outline::records).sum();
    if total < shards as u64 {
        refuse!("the input holds {total} records, too few for {shards} shards; ask for fewer");
    }
    let bound = |piece: usize| total * piece as u64 / shards as u64;
    let pieces: Vec<Result<_>> = with_bar("splitting", total, |bar| {
        let write_piece = |piece| {
            let name = Kind::Records.shard_name(piece);
            let output = ShardWriter::create(&folder.path().join(&name))?;
            let index = copy(&outlines, bound(piece)..bound(piece + 1), output)?;
            bar(index.records());
            Ok((name, index))
        };
        (0..shards).into_par_iter().map(write_piece).collect()
    });
    manifest.shards = pieces.into_iter().collect::<Result<_>>()?;
    manifest.save(folder.path())
}

/// What the inputs' own manifests say of how they were made.
fn inherit_manifest(inputs: &[PathBuf], folder: &NewFolder) -> Result<Manifest> {
    let mut folders: Vec<_> = inputs.iter().map(|path| folder_of(path)).collect();
    folders.dedup();
    for source in folders {
        if let Some(Manifest { tokenizer: Some(_), settings, .. }) =
            Manifest::load(source).or_refuse()?
        {
            let dataset = Dataset::open_in(Arc::new(Disk), inputs, folder.path())?;
            let Some(tokenizer) = dataset.tokenizer() else { break };
            let tokenizer = Some(folder.add_tokenizer(&Tokenizer::of_shards(tokenizer)?)?);
            let tokens = dataset.token_format();
            return Ok(Manifest { tokenizer, tokens, settings, ..Manifest::default() });
        }
    }
    Ok(Manifest::default())
}

/// Copies the records `wanted`, which are numbered across all inputs.
fn copy(inputs: &[Outline], wanted: Range<u64>, mut output: ShardWriter) -> Result<ShardIndex> {
    let mut first = 0;
    for input in inputs {
        let end = wanted.end.saturating_sub(first).min(input.records());
        let own = wanted.start.saturating_sub(first)..end;
        if !own.is_empty() {
            input.copy(own, &mut output)?;
        }
        first += input.records();
    }
    output.finish()
}
