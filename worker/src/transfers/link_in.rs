//! Gives ranks the state to start from as links to the coordinator's files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use coord_os::folder::OpenFolder;
use coord_os::sharing::link_to_open;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Makes `folder`, whole or not at all. The files stay open until it is removed, so they may
/// meanwhile be renamed or deleted.
pub fn link_in(files: Vec<(PathBuf, File)>, folder: &Path) -> Result<()> {
    let link = || {
        fs::create_dir(folder)?;
        for (path, file) in &files {
            link_to_open(file, path, &folder.join(path.file_name().context("it has no name")?))?;
        }
        anyhow::Ok(OpenFolder::open(folder)?)
    };
    let folder = link().inspect_err(|_| _ = fs::remove_dir_all(folder))?;
    tokio::spawn(async move {
        while folder.path().is_some() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        // Closing a file that was deleted frees its space, which takes a while.
        tokio::task::spawn_blocking(|| drop(files));
    });
    Ok(())
}
