//! A job's shards: indexed once, then read a block at a time.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coord_job::{
    BLOCK_RECORDS, BlockId, DataSpec, FeatureSummary, OrRefuse, RecordId, TokenFormat,
};
use rayon::prelude::*;

use crate::block_place::{BlockPlace, ShardPlace};
use crate::frame::{FRAME_BYTES, records_in};
use crate::held::Held;
use crate::index::ShardIndex;
use crate::manifest::Manifest;
use crate::reader::place;
use crate::storage::{Disk, Storage};
use crate::summary::{self, Features};
use crate::tokenizer::{TokenizerEntry, TokenizerInfo};
use crate::unpacked::Unpacked;

#[derive(Debug)]
pub struct Dataset {
    shards: Vec<Shard>,
    /// Reads the shards on this machine, and the unpacked copies.
    held: Held,
    features: Features,
    tokenizer: Option<TokenizerInfo>,
}

#[derive(Debug)]
struct Shard {
    storage: Arc<dyn Storage>,
    path: PathBuf,
    unpacked: Unpacked,
    index: ShardIndex,
    tokenizer: Option<TokenizerEntry>,
    tokens: Option<TokenFormat>,
    dupe_factor: Option<u64>,
}

impl Shard {
    /// The file on this machine that its blocks are read from.
    fn local_file(&self) -> Option<&Path> {
        self.unpacked.path().or((!self.storage.is_distant()).then_some(&self.path))
    }
}

impl Dataset {
    /// Takes shards from the manifests beside them, and reads and checks all others in full.
    /// Every error is a `Refusal`.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Self::open_in(Arc::new(Disk), paths, &std::env::temp_dir())
    }

    /// Likewise, of shards that may lie anywhere. Compressed ones stay unpacked in `scratch` while
    /// this lives.
    pub fn open_in(storage: Arc<dyn Storage>, paths: &[PathBuf], scratch: &Path) -> Result<Self> {
        let shards = open_each(&storage, paths, scratch).and_then(Result::from_iter);
        shards.and_then(Self::of_shards).or_refuse()
    }

    /// Of each shard that can be read, whether or not they fit together.
    pub fn fingerprints(
        storage: &Arc<dyn Storage>,
        paths: &[PathBuf],
        scratch: &Path,
    ) -> Result<Vec<Option<u64>>> {
        let shards = open_each(storage, paths, scratch)?.into_iter();
        Ok(shards.map(|shard| Some(shard.ok()?.index.summary().fingerprint)).collect())
    }

    /// The shards of one after those of another. They must all be of the same kind.
    pub fn chain(all: impl IntoIterator<Item = Self>) -> Result<Self> {
        match <[Self; 1]>::try_from(Vec::from_iter(all)) {
            Ok([only]) => Ok(only),
            Err(all) => {
                Self::of_shards(all.into_iter().flat_map(|it| it.shards).collect()).or_refuse()
            }
        }
    }

    fn of_shards(shards: Vec<Shard>) -> Result<Self> {
        ensure!(!shards.is_empty(), "no shards were given");
        let features =
            summary::of_files(shards.iter().map(|shard| (&*shard.path, shard.index.features())))?;
        check_one_format(&shards)?;
        let tokenizer = shared_tokenizer(&shards)?;
        Ok(Self { shards, held: Held::default(), features, tokenizer })
    }

    /// For a job that runs long: its shards are still found after a folder above them is renamed.
    pub fn hold_open(&mut self) {
        let paths: Vec<_> = self.shards.iter().filter_map(Shard::local_file).collect();
        self.held = Held::open(&paths);
    }

    pub fn spec(&self) -> DataSpec {
        let shards = self.shards.iter().map(|shard| shard.index.summary()).collect();
        DataSpec { shards, features: self.features.clone() }
    }

    pub fn paths(&self) -> Vec<&Path> {
        self.shards.iter().map(|shard| shard.path.as_path()).collect()
    }

    pub fn shard_features(&self, shard: usize) -> &BTreeMap<String, FeatureSummary> {
        self.shards[shard].index.features()
    }

    pub fn tokenizer(&self) -> Option<&TokenizerInfo> {
        self.tokenizer.as_ref()
    }

    /// How the records are arranged, if these are token shards.
    pub fn token_format(&self) -> Option<TokenFormat> {
        self.shards[0].tokens
    }

    /// How many records one pass over the text takes. BERT's shards hold their text several times.
    pub fn epoch_records(&self) -> f64 {
        let once =
            |it: &Shard| it.index.records() as f64 / it.dupe_factor.unwrap_or(1).max(1) as f64;
        self.shards.iter().map(once).sum()
    }

    /// The block's framed records, checked against their own checksums and against the index.
    pub fn read_block(&self, id: BlockId) -> Result<Vec<u8>> {
        let shard = (self.shards.get(id.shard as usize))
            .with_context(|| format!("there is no shard {}", id.shard))?;
        let block = id.block as usize;
        match shard.local_file() {
            Some(file) => shard.index.read_block(file, block, |part| self.held.read(file, part)),
            None => {
                let read = |part| shard.storage.read(&shard.path, part);
                shard.index.read_block(&shard.path, block, read)
            }
        }
    }

    /// For another host to read the block itself.
    pub fn place_of(&self, id: BlockId) -> Result<(ShardPlace, BlockPlace)> {
        let shard = &self.shards[id.shard as usize];
        let place = match shard.local_file() {
            Some(file) => ShardPlace::File(self.held.now(file)),
            None => shard.storage.place(&shard.path)?,
        };
        Ok((place, shard.index.place_of(&shard.path, id.block as usize)?))
    }

    /// The folder, here or in a bucket, that a shard's blocks are read from.
    pub fn folder_of(&self, shard: u32) -> &Path {
        let shard = &self.shards[shard as usize];
        coord_os::files::parent_of(shard.local_file().unwrap_or(&shard.path))
    }

    /// The file and byte offset of a record, for a message.
    pub fn locate(&self, id: RecordId) -> Result<String> {
        let distant = self.shards.get(id.shard as usize).filter(|it| it.storage.is_distant());
        if let Some(Shard { path, .. }) = distant {
            return Ok(format!("{}: record {}", path.display(), id.record + 1));
        }
        let block = self.read_block(id.block())?;
        let before = records_in(&block).take((id.record % BLOCK_RECORDS) as usize).flatten();
        let skipped: usize = before.map(|payload| payload.len() + FRAME_BYTES).sum();
        let Shard { path, index, .. } = &self.shards[id.shard as usize];
        Ok(place(path, index.block_start(id.block().block as usize) + skipped as u64))
    }
}

fn open_each(
    storage: &Arc<dyn Storage>,
    paths: &[PathBuf],
    scratch: &Path,
) -> Result<Vec<Result<Shard>>> {
    let mut manifests = BTreeMap::new();
    for folder in paths.iter().map(|path| storage.companions(path)) {
        if let Entry::Vacant(place) = manifests.entry(folder) {
            let manifest = Manifest::load(place.key())?;
            place.insert(manifest);
        }
    }
    let manifest = |path| manifests[&storage.companions(path)].as_ref();
    Ok(paths.par_iter().map(|path| open_shard(storage, path, manifest(path), scratch)).collect())
}

fn open_shard(
    storage: &Arc<dyn Storage>,
    path: &Path,
    manifest: Option<&Manifest>,
    scratch: &Path,
) -> Result<Shard> {
    let bytes = storage.bytes(path)?;
    let listed = manifest.and_then(|manifest| manifest.index_of(path));
    let mut unpacked = Unpacked::default();
    let index = match listed {
        Some(index) if index.bytes() == bytes => index.clone(),
        _ => {
            let reader = storage.open(path)?;
            unpacked = Unpacked::begin(&reader, scratch)?;
            ShardIndex::scan_copying(reader, &mut unpacked)?
        }
    };
    if let Some(listed) = listed.filter(|&listed| *listed != index) {
        tracing::warn!(
            "{} has changed since its manifest was written: it holds {} records, and held {}",
            path.display(),
            index.records(),
            listed.records()
        );
    }
    let manifest = manifest.filter(|_| listed == Some(&index));
    let tokenizer = manifest.and_then(|manifest| manifest.tokenizer.clone());
    let tokens = manifest.and_then(|manifest| manifest.tokens);
    let dupe_factor = manifest.and_then(|manifest| manifest.settings.get("dupe_factor")?.as_u64());
    Ok(Shard {
        storage: storage.clone(),
        path: path.to_owned(),
        unpacked,
        index,
        tokenizer,
        tokens,
        dupe_factor,
    })
}

fn shared_tokenizer(shards: &[Shard]) -> Result<Option<TokenizerInfo>> {
    let mut known = shards.iter().filter_map(|shard| Some((shard, shard.tokenizer.as_ref()?)));
    let Some((first, entry)) = known.next() else { return Ok(None) };
    for (other, other_entry) in known {
        ensure!(
            other_entry.agrees_with(entry),
            "{} and {} were made with different vocabularies or casing; create both with the same",
            first.path.display(),
            other.path.display()
        );
    }
    if let Some(Shard { path, .. }) = shards.iter().find(|shard| shard.tokenizer.is_none()) {
        tracing::warn!(
            "nothing shows that {} has the vocabulary of {}",
            path.display(),
            first.path.display()
        );
        return Ok(None);
    }
    entry.find_in(&first.storage.companions(&first.path)).map(Some)
}

fn check_one_format(shards: &[Shard]) -> Result<()> {
    let first = &shards[0];
    if let Some(other) = shards.iter().find(|shard| shard.tokens != first.tokens) {
        bail!(
            "{} and {} differ in their layout, length or masking, or one is not in its manifest; create both with the same flags",
            first.path.display(),
            other.path.display()
        );
    }
    Ok(())
}
