//! The files below a folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::entries;
use super::metadata::is_hidden;

/// Links can lead round in a circle.
const MAX_FOLDER_DEPTH: usize = 16;

/// At any depth, but for hidden ones and those in a folder that `is_skipped`.
pub fn files_below(folder: &Path, is_skipped: &dyn Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut folders = vec![(folder.to_owned(), 0)];
    while let Some((folder, depth)) = folders.pop() {
        check_depth(&folder, depth)?;
        for path in entries(&folder)?.into_iter().filter(|path| !is_hidden(path)) {
            match path.is_dir() {
                true => folders.extend((!is_skipped(&path)).then_some((path, depth + 1))),
                false => files.push(path),
            }
        }
    }
    files.sort();
    Ok(files)
}

pub fn check_depth(folder: &Path, depth: usize) -> Result<()> {
    let folder = folder.display();
    ensure!(depth <= MAX_FOLDER_DEPTH, "{folder} lies over {MAX_FOLDER_DEPTH} folders deep");
    Ok(())
}
