//! `shard-tool verify`: reads every record, trusting no manifest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use coord_job::OrRefuse;
use coord_records::{Manifest, ShardIndex};
use rayon::prelude::*;

use crate::inputs::{Pattern, expand_inputs, folder_of, open_records, total_bytes};
use crate::progress::with_bar;

/// Returns the numbers of shards and of records. An error lists every fault, one a line.
pub fn verify(patterns: &[String]) -> Result<(usize, u64)> {
    let paths = expand_inputs(patterns)?;
    let mut faults = Vec::new();
    let mut manifests = BTreeMap::new();
    for folder in paths.iter().map(|path| folder_of(path)) {
        manifests.entry(folder).or_insert_with(|| {
            Manifest::load(folder).map_err(|fault| faults.push(fault)).ok().flatten()
        });
    }
    for folder in Pattern::all(patterns).or_refuse()?.into_iter().flat_map(|it| it.matches) {
        if let Some(Some(manifest)) = manifests.get(folder.as_path()) {
            faults.extend(manifest.missing_from(&folder).map(|path| {
                anyhow!("{} is in the manifest but is missing; restore it", path.display())
            }));
            faults
                .extend(manifest.tokenizer.as_ref().and_then(|entry| entry.find_in(&folder).err()));
        }
    }
    let outcomes: Vec<_> = with_bar("verifying", total_bytes(&paths), |bar| {
        let check = |path: &PathBuf| {
            let outcome = check_shard(path, manifests[folder_of(path)].as_ref());
            bar(total_bytes([path]));
            outcome
        };
        paths.par_iter().map(check).collect()
    });
    let counts = outcomes.into_iter().filter_map(|count| count.map_err(|f| faults.push(f)).ok());
    let records = counts.sum();
    let faults: Vec<_> = faults.iter().map(|fault| format!("{fault:#}")).collect();
    ensure!(faults.is_empty(), faults.join("\n"));
    Ok((paths.len(), records))
}

fn check_shard(path: &Path, manifest: Option<&Manifest>) -> Result<u64> {
    let index = ShardIndex::scan(open_records(path)?)?;
    if let Some(listed) = manifest.and_then(|manifest| manifest.index_of(path))
        && let Some(offset) = index.first_difference(listed)
    {
        bail!(
            "{}: byte offset {offset}: the file differs from its manifest from here on \
             ({} records, {} listed); restore it",
            path.display(),
            index.records(),
            listed.records()
        );
    }
    Ok(index.records())
}
