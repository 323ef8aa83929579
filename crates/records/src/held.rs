//! Shards on this machine that stay readable when their folder is renamed under a running job.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_os::files::FileExt;
use coord_os::folder::OpenFolder;

use crate::storage::{Disk, Storage};

/// Of files, and again of folders. A process may often have only 1,024 open.
const MAX_HELD: usize = 160;

/// A few files are held open themselves, and so outlast even their deletion. Of many, the folders are.
#[derive(Debug, Default)]
pub struct Held {
    files: HashMap<PathBuf, File>,
    folders: HashMap<PathBuf, OpenFolder>,
}

impl Held {
    /// What cannot be opened is left to fail under its name, when it is read.
    pub fn open(paths: &[&Path]) -> Self {
        let mut held = Self::default();
        for &path in paths {
            let folder = Disk.companions(path);
            if paths.len() <= MAX_HELD {
                held.files.extend(File::open(path).map(|file| (path.into(), file)));
            } else if held.folders.len() < MAX_HELD && !held.folders.contains_key(&folder) {
                held.folders.extend(OpenFolder::open(&folder).map(|open| (folder, open)));
            }
        }
        held
    }

    /// Its path, as far as a renamed folder is followed.
    pub fn now(&self, shard: &Path) -> PathBuf {
        let folder = self.folders.get(&Disk.companions(shard)).and_then(OpenFolder::path);
        folder.zip(shard.file_name()).map_or_else(|| shard.into(), |(now, name)| now.join(name))
    }

    /// As [`Storage::read`]. What is not held is read under its name.
    pub fn read(&self, shard: &Path, part: Range<u64>) -> Result<Vec<u8>> {
        let Some(file) = self.files.get(shard) else { return Disk.read(&self.now(shard), part) };
        let read = || {
            let end = part.end.min(file.metadata()?.len());
            let mut bytes = vec![0; end.saturating_sub(part.start) as usize];
            file.read_exact_at(&mut bytes, part.start).map(|()| bytes)
        };
        // On a network file system, a file that another machine has replaced goes stale.
        read().or_else(|_| Disk.read(shard, part.clone()))
    }
}
