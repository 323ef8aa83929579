//! Output that is written under a hidden name, and appears only once it is whole.
//!
//! What replaces earlier output is synced first, so that a power cut cannot take both. Beginning
//! an output narrows the process's umask, so that it is no more readable than its inputs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_corpus::Tokenizer;
use coord_job::{OrRefuse, refuse};
use coord_os::files::{self, cannot_write, parent_of};
use coord_os::{privacy, temporary};
use coord_records::{MANIFEST_FILE, TokenizerEntry};
use rayon::prelude::*;
use tempfile::NamedTempFile;

use crate::inputs::{entries, is_same_file, name_of};

const MAX_SHARDS: usize = 16_384;

pub fn check_shard_count(shards: usize) -> Result<()> {
    if !(1..=MAX_SHARDS).contains(&shards) {
        refuse!("--shards is {shards}; give 1 to {MAX_SHARDS}");
    }
    Ok(())
}

/// What a folder's shards hold. Writing one kind leaves the other kind's files alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Records,
    Text,
}

impl Kind {
    pub fn shard_name(self, index: usize) -> String {
        format!("shard-{index:05}.{}", if self == Self::Records { "tfrecord" } else { "txt" })
    }

    /// The kind of output that has a file of this name.
    pub fn of(name: &str) -> Option<Self> {
        if name == MANIFEST_FILE {
            return Some(Self::Records);
        }
        let index = name.get(6..11)?.parse().ok()?;
        [Self::Records, Self::Text].into_iter().find(|kind| name == kind.shard_name(index))
    }

    fn earlier_output(self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut files = entries(folder)?;
        files.retain(|file| Self::of(&name_of(file)) == Some(self));
        Ok(files)
    }
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents).with_context(|| cannot_write(path))
}

fn sync(path: &Path) -> Result<()> {
    files::sync(path).with_context(|| cannot_write(path))
}

fn check_free(path: &Path, overwrite: bool) -> Result<()> {
    if path.exists() {
        let name = path.display();
        ensure!(path.is_file(), "{name} exists and is not a regular file; choose another name");
        ensure!(overwrite, "{name} exists; choose another place, or add --overwrite");
    }
    Ok(())
}

pub struct NewFile {
    partial: NamedTempFile,
    target: PathBuf,
}

impl NewFile {
    /// Every error is a `Refusal`.
    pub fn begin(target: &Path, overwrite: bool, inputs: &[PathBuf]) -> Result<Self> {
        if inputs.iter().any(|input| is_same_file(input, target)) {
            refuse!("{} is also an input; choose another name", target.display());
        }
        if !target.to_string_lossy().ends_with(&name_of(target)) {
            refuse!("{} names a folder; add a file's name to it", target.display());
        }
        check_free(target, overwrite).or_refuse()?;
        privacy::inherit_from(inputs, target);
        let partial =
            fs::create_dir_all(parent_of(target)).and_then(|()| temporary::draft_of(target));
        let partial = partial.with_context(|| cannot_write(target)).or_refuse()?;
        Ok(Self { partial, target: target.to_owned() })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        self.partial.path()
    }

    pub fn publish(self) -> Result<()> {
        if self.target.exists() {
            sync(self.path())?;
        }
        let partial = self.partial.into_temp_path();
        temporary::publish(partial, &self.target).with_context(|| cannot_write(&self.target))
    }
}

/// A folder of shards. A new folder appears in one rename. One that exists may hold other files
/// or be a mount point, so the finished files are moved into it instead.
pub struct NewFolder {
    partial: PathBuf,
    target: PathBuf,
    target_existed: bool,
    kind: Kind,
    overwrite: bool,
    is_kept: bool,
    /// Tells a partial folder in use from one that a killed run left behind.
    _lock: File,
}

impl NewFolder {
    /// Every error is a `Refusal`.
    pub fn begin(target: &Path, kind: Kind, overwrite: bool, inputs: &[PathBuf]) -> Result<Self> {
        Self::claim(target, kind, overwrite, inputs).or_refuse()
    }

    fn claim(target: &Path, kind: Kind, overwrite: bool, inputs: &[PathBuf]) -> Result<Self> {
        // The last rename, after all the work, would fail on `new/.` and on a link to nothing.
        let target = &target.components().collect::<PathBuf>();
        let target_existed = target.exists();
        ensure!(
            target_existed || !target.is_symlink(),
            "{} is a link to a folder that does not exist; create that folder first",
            target.display()
        );
        let partial = if target_existed {
            ensure!(target.is_dir(), "{} exists and is not a folder", target.display());
            let earlier = kind.earlier_output(target)?;
            let shards = earlier.iter().filter(|file| name_of(file) != MANIFEST_FILE);
            let (read, unread): (Vec<_>, Vec<_>) =
                shards.partition(|file| inputs.iter().any(|input| is_same_file(input, file)));
            ensure!(
                read.is_empty() || unread.is_empty(),
                "the new shards would replace all those in {}, of which {} are not input; choose another --output_dir",
                target.display(),
                unread.len()
            );
            earlier.iter().try_for_each(|file| check_free(file, overwrite))?;
            target.join(".shard-tool.partial")
        } else {
            parent_of(target).join(format!(".{}.partial", name_of(target)))
        };
        privacy::inherit_from(inputs, target);
        let lock = (fs::create_dir_all(&partial).and_then(|()| files::hold_folder(&partial)))
            .with_context(|| cannot_write(target))?;
        let Some(lock) = lock else {
            bail!("another process is writing {}; wait for it", target.display());
        };
        let target = target.to_owned();
        Ok(Self { partial, target, target_existed, kind, overwrite, is_kept: false, _lock: lock })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        &self.partial
    }

    /// Removes what an interrupted run left.
    pub fn clear(&self) -> Result<()> {
        (entries(&self.partial)?.iter().try_for_each(fs::remove_file))
            .with_context(|| cannot_write(&self.partial))
    }

    /// Leaves the unfinished folder for a later run to resume.
    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    pub fn sync(&self) -> Result<()> {
        entries(&self.partial)?.par_iter().try_for_each(|file| sync(file))?;
        sync(&self.partial)
    }

    /// Adds the tokenizer's files, refusing to replace different ones unasked.
    pub fn add_tokenizer(&self, tokenizer: &Tokenizer) -> Result<TokenizerEntry> {
        for (name, contents) in tokenizer.stored_files() {
            let existing = self.target.join(name);
            let is_source = tokenizer.paths().any(|path| is_same_file(path, &existing));
            if !is_source && !fs::read(&existing).is_ok_and(|known| known == contents) {
                check_free(&existing, self.overwrite).or_refuse()?;
            }
            write(&self.partial.join(name), contents)?;
        }
        Ok(tokenizer.entry())
    }

    pub fn publish(self) -> Result<()> {
        self.move_into_place().with_context(|| cannot_write(&self.target))
    }

    fn move_into_place(&self) -> Result<()> {
        if self.target_existed {
            let earlier = self.kind.earlier_output(&self.target)?;
            if !earlier.is_empty() {
                self.sync()?;
            }
            earlier.iter().try_for_each(fs::remove_file)?;
            // The manifest sorts before the shards, so `verify` notices a move that was cut short.
            for file in entries(&self.partial)? {
                files::rename(&file, self.target.join(name_of(&file)))?;
            }
        } else {
            files::reveal_folder(&self.partial);
            files::rename(&self.partial, &self.target)?;
        }
        Ok(())
    }
}

impl Drop for NewFolder {
    fn drop(&mut self) {
        // Whatever stays is cleared by the next run.
        if !self.is_kept {
            let _ = fs::remove_dir_all(&self.partial);
        }
    }
}
