//! `checkpoint.json`, which makes a folder a whole checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::Algorithms;
use serde::{Deserialize, Serialize};

use crate::file::{FileSum, write_file, write_json};
use crate::{CONFIG_FILE, MANIFEST_FILE, OPTIMIZER_FILE, WEIGHTS_FILE};

/// Version 3 names the job and its algorithms, and lists the tokenizer's files too.
pub const FORMAT_VERSION: u32 = 3;

/// A real manifest has a few kilobytes.
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

/// How far a job had come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Completed steps.
    pub step: u64,
    /// The version of the data order that those steps followed.
    pub order_version: u32,
}

/// The optimizer's state besides its tensors. Version 1 has none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// Steps that were not skipped.
    pub updates: u64,
    /// Only in `fp16`.
    pub loss_scale: Option<f64>,
    /// Updates since the loss scale last changed.
    pub loss_scale_age: u64,
    /// That of the last step. Version 2 has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub learning_rate: Option<f64>,
}

/// A checkpoint that a later release wrote. It is not damaged, and must not be deleted.
#[derive(Debug, thiserror::Error)]
#[error(
    "{} has format version {version}, and this coord reads up to version {FORMAT_VERSION}; \
     upgrade coord",
    path.display()
)]
pub struct NewerFormat {
    pub path: PathBuf,
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format_version: u32,
    /// `None` until the checkpoint is sealed, and before version 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    #[serde(flatten)]
    pub progress: Progress,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimizer: Option<Counters>,
    /// Those that GPUs have chosen so far. A checkpoint without them has them chosen anew.
    #[serde(default, skip_serializing_if = "Algorithms::is_empty")]
    pub algorithms: Algorithms,
    pub files: BTreeMap<String, FileSum>,
}

/// The one key that every version keeps.
#[derive(Deserialize)]
struct Versioned {
    format_version: u64,
}

impl Manifest {
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(MANIFEST_FILE);
        let mut text = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_MANIFEST_BYTES).read_to_end(&mut text))
            .with_context(|| format!("cannot read {}", path.display()))?;
        let damaged = || format!("{} is damaged", path.display());
        let version =
            serde_json::from_slice::<Versioned>(&text).with_context(damaged)?.format_version;
        if version > FORMAT_VERSION.into() {
            return Err(NewerFormat { path, version }.into());
        }
        let manifest: Self = serde_json::from_slice(&text).with_context(damaged)?;
        manifest.check_names().with_context(damaged)?;
        let updates = manifest.optimizer.map_or(0, |counters| counters.updates);
        ensure!(updates <= manifest.progress.step, "{}: it has more updates than steps", damaged());
        Ok(manifest)
    }

    fn check_names(&self) -> Result<()> {
        for name in [CONFIG_FILE, WEIGHTS_FILE, OPTIMIZER_FILE] {
            ensure!(self.files.contains_key(name), "it does not list {name}");
        }
        for name in self.files.keys() {
            let is_plain = Path::new(name).file_name().is_some_and(|plain| plain == name.as_str());
            ensure!(is_plain, "it lists {name:?}, which is not a file in its folder");
        }
        Ok(())
    }
}

/// What the manifest in `dir` says. The other files are not read.
pub fn progress(dir: &Path) -> Result<Progress> {
    Ok(Manifest::read(dir)?.progress)
}

/// Likewise.
pub fn counters(dir: &Path) -> Result<Option<Counters>> {
    Ok(Manifest::read(dir)?.optimizer)
}

/// Likewise.
pub fn algorithms(dir: &Path) -> Result<Algorithms> {
    Ok(Manifest::read(dir)?.algorithms)
}

/// The paths of the checkpoint's files, with the manifest last.
pub fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let names = Manifest::read(dir)?.files.into_keys().chain([MANIFEST_FILE.into()]);
    Ok(names.map(|name| dir.join(name)).collect())
}

/// Makes a rank's checkpoint that of `job`, and adds files by name and contents. Syncing is the
/// caller's.
pub fn seal(dir: &Path, job: &str, companions: &[(String, Vec<u8>)]) -> Result<()> {
    let mut manifest =
        Manifest { format_version: FORMAT_VERSION, job: Some(job.into()), ..Manifest::read(dir)? };
    for (name, contents) in companions {
        manifest.files.extend([write_file(dir, name, |file| Ok(file.write_all(contents)?))?]);
    }
    write_file(dir, MANIFEST_FILE, |file| write_json(file, &manifest)).map(drop)
}

/// Checks every file that the manifest lists, and returns the step. Other files are ignored.
/// A later release's checkpoint gives a [`NewerFormat`].
pub fn verify(dir: &Path) -> Result<u64> {
    let manifest = Manifest::read(dir)?;
    for (name, saved) in &manifest.files {
        let path = dir.join(name);
        let shown = path.display();
        let found = FileSum::of(&path).with_context(|| format!("cannot read {shown}"))?;
        ensure!(
            found.bytes == saved.bytes,
            "{shown} is damaged: it has {} bytes, and {} were saved",
            found.bytes,
            saved.bytes
        );
        ensure!(found == *saved, "{shown} is damaged: its checksum is not the one that was saved");
    }
    Ok(manifest.progress.step)
}
