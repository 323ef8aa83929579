//! A checkpoint that several ranks write. Each puts its pieces at their final places in its host's
//! copy of the two tensor files, and then a receipt beside them. The rest of those files is holes.
//! Receipts that cover every piece give the manifest, with no reading of the tensors.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use coord_job::{Algorithms, PieceSet};
use coord_os::files::{self, Durability, cannot_read, cannot_write};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::file::{FileSum, Summing, write_file, write_json};
use crate::manifest::{Counters, FORMAT_VERSION, Manifest, Progress};
use crate::write::{Tensor, Values, header, write_tensor};
use crate::{CONFIG_FILE, MANIFEST_FILE, OPTIMIZER_FILE, WEIGHTS_FILE};

/// The files that ranks write parts of.
pub const TENSOR_FILES: [&str; 2] = [WEIGHTS_FILE, OPTIMIZER_FILE];
const RECEIPT_VERSION: u32 = 1;
const RECEIPT_PREFIX: &str = "receipt-";

/// What one rank writes of a tensor file.
pub struct FilePart<'a, V> {
    /// The names and shapes of all the file's tensors, in their order.
    pub tensors: Vec<(&'a str, &'a [usize])>,
    /// Whole tensors or ranges of their rows, each with the element at which it starts.
    pub slices: Vec<(usize, Tensor<'a, V>)>,
}

pub struct Part<'a, V = &'a [f32]> {
    pub progress: Progress,
    pub counters: Option<Counters>,
    pub algorithms: Algorithms,
    pub config: &'a serde_json::Value,
    pub pieces: PieceSet,
    /// Of the [`TENSOR_FILES`].
    pub files: [FilePart<'a, V>; 2],
}

/// A stretch of a tensor file that has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub bytes: u64,
    pub crc32c: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Written {
    /// The size of the whole file.
    pub bytes: u64,
    /// By their offsets. Those of two receipts are the same, or do not overlap.
    pub extents: BTreeMap<u64, Extent>,
}

/// What one rank, or several, have written of a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    format_version: u32,
    progress: Progress,
    optimizer: Option<Counters>,
    algorithms: Algorithms,
    config: serde_json::Value,
    pub pieces: PieceSet,
    /// Of the [`TENSOR_FILES`].
    pub files: [Written; 2],
}

impl<V: Values> Part<'_, V> {
    /// Writes into `dir`, which is made if need be, beside other ranks. Without its receipt, which
    /// comes last, a write counts for nothing.
    pub fn write(&self, dir: &Path, durability: Durability) -> Result<()> {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let paths = TENSOR_FILES.map(|name| dir.join(name));
        let write = |at: usize| {
            self.files[at].write(&paths[at], durability).with_context(|| cannot_write(&paths[at]))
        };
        let [(weights, first), (optimizer, second)] = [write(0)?, write(1)?];
        // Another rank may have made the folder anew, after it was removed during this write.
        for (file, path) in [first, second].iter().zip(&paths) {
            let is_same = || {
                let is_same = files::leads_to(path, file)?;
                is_same.then_some(()).ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))
            };
            is_same().with_context(|| cannot_write(path))?;
        }
        let receipt = Receipt {
            format_version: RECEIPT_VERSION,
            progress: self.progress,
            optimizer: self.counters,
            algorithms: self.algorithms.clone(),
            config: self.config.clone(),
            pieces: self.pieces.clone(),
            files: [weights, optimizer],
        };
        let text = serde_json::to_vec(&receipt)?;
        let path = dir.join(format!("{RECEIPT_PREFIX}{:08x}.json", crc32c::crc32c(&text)));
        // Two holders of the same pieces have the same receipt, and must not share its draft.
        static DRAFTS: AtomicU64 = AtomicU64::new(0);
        let writer = format!("{}-{}", std::process::id(), DRAFTS.fetch_add(1, Ordering::Relaxed));
        files::replace_through(&path.with_added_extension(writer), &path, &text[..], durability)
            .map(drop)
            .with_context(|| cannot_write(&path))
    }
}

impl<V: Values> FilePart<'_, V> {
    fn write(&self, path: &Path, durability: Durability) -> Result<(Written, File)> {
        let header = header(self.tensors.iter().copied(), Dtype::F32)?;
        let mut bytes = header.len() as u64;
        let mut starts = BTreeMap::new();
        for &(name, shape) in &self.tensors {
            starts.insert(name, bytes);
            bytes += (shape.iter().product::<usize>() * size_of::<f32>()) as u64;
        }
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.set_len(bytes)?;
        let mut extents = BTreeMap::new();
        let mut put = |offset: u64, fill: &dyn Fn(&mut dyn Write) -> Result<()>| {
            (&file).seek(SeekFrom::Start(offset))?;
            let mut summing = Summing { inner: &file, sum: FileSum::default() };
            fill(&mut summing)?;
            extents.insert(offset, Extent { bytes: summing.sum.bytes, crc32c: summing.sum.crc32c });
            anyhow::Ok(())
        };
        put(0, &|file| Ok(file.write_all(&header)?))?;
        for (first, tensor) in &self.slices {
            let start = starts.get(&*tensor.name).context("a slice is of no tensor")?;
            put(start + (first * size_of::<f32>()) as u64, &|file| write_tensor(file, tensor))?;
        }
        if durability == Durability::Synced {
            file.sync_all()?;
        }
        Ok((Written { bytes, extents }, file))
    }
}

impl Receipt {
    /// Whether a rank has finished a part there, even if that cannot be read now.
    pub fn is_in(dir: &Path) -> bool {
        Self::paths_in(dir).next().is_some()
    }

    fn paths_in(dir: &Path) -> impl Iterator<Item = PathBuf> {
        let is_receipt = |name: &str| name.starts_with(RECEIPT_PREFIX) && name.ends_with(".json");
        let entries =
            files::entries(dir).filter(move |it| it.file_name().to_str().is_some_and(is_receipt));
        entries.map(|entry| entry.path())
    }

    /// All the receipts in `dir`, as one.
    pub fn of_folder(dir: &Path) -> Result<Self> {
        let mut all: Option<Self> = None;
        for path in Self::paths_in(dir) {
            let read = || Self::from_json(&fs::read(&path)?);
            let receipt = match read() {
                // A power cut has torn it, which says nothing against the others.
                Err(error) if error.is::<serde_json::Error>() => continue,
                receipt => receipt.with_context(|| cannot_read(&path))?,
            };
            match &mut all {
                Some(all) => _ = all.merge(&receipt)?,
                None => all = Some(receipt),
            }
        }
        all.with_context(|| format!("{} holds no part of a checkpoint", dir.display()))
    }

    pub fn from_json(text: &[u8]) -> Result<Self> {
        let receipt: Self = serde_json::from_slice(text)?;
        ensure!(
            receipt.format_version <= RECEIPT_VERSION,
            "a later release wrote it; upgrade coord"
        );
        Ok(receipt)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("its keys are strings and numbers")
    }

    /// Adds another receipt of the same state. Returns, for each file, the extents that are new.
    pub fn merge(&mut self, other: &Self) -> Result<[Vec<(u64, Extent)>; 2]> {
        let whole =
            |it: &Self| (it.progress, it.pieces.count(), it.files.each_ref().map(|it| it.bytes));
        ensure!(whole(self) == whole(other), "its parts are of different checkpoints");
        self.pieces.add(&other.pieces);
        let mut new = [vec![], vec![]];
        for ((own, theirs), new) in self.files.iter_mut().zip(&other.files).zip(&mut new) {
            for (&offset, &extent) in &theirs.extents {
                match own.extents.insert(offset, extent) {
                    Some(known) => {
                        ensure!(known == extent, "two ranks' copies of its weights differ")
                    }
                    None => new.push((offset, extent)),
                }
            }
        }
        Ok(new)
    }

    /// Makes a checkpoint of `dir`, whose tensor files hold all these extents. It fails unless they
    /// leave no hole. [`verify`](crate::verify) then holds the files to what the ranks wrote.
    pub fn complete(&self, dir: &Path) -> Result<()> {
        let mut files = BTreeMap::new();
        for (name, written) in TENSOR_FILES.into_iter().zip(&self.files) {
            let mut sum = FileSum::default();
            for (&offset, extent) in &written.extents {
                if offset == sum.bytes {
                    sum.crc32c =
                        crc32c::crc32c_combine(sum.crc32c, extent.crc32c, extent.bytes as usize);
                    sum.bytes += extent.bytes;
                }
            }
            ensure!(sum.bytes == written.bytes, "no rank has written byte {} of {name}", sum.bytes);
            files.insert(name.into(), sum);
        }
        files.extend([write_file(dir, CONFIG_FILE, |file| write_json(file, &self.config))?]);
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            job: None,
            progress: self.progress,
            optimizer: self.optimizer,
            algorithms: self.algorithms.clone(),
            files,
        };
        write_file(dir, MANIFEST_FILE, |file| write_json(file, &manifest)).map(drop)
    }
}
