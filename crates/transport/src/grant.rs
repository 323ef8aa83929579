//! A worker uses no path on the network's word. The coordinator writes the paths into a *grant*, a
//! file in the job's folder. A worker that finds it there, with its attachment's secret and its own
//! user as the owner, knows that it shares that folder with this coordinator.

use std::fs::{File, Metadata};
use std::io::Write;
use std::path::{Path, PathBuf, absolute};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use coord_os::{files, sharing};
use coord_proto::wire::{Grant, SharedFile};
use tempfile::TempPath;

/// No file that a worker stores for the network may begin with a dot.
const PREFIX: &str = ".coord-grant-";

pub fn to_wire(path: &Path) -> Result<Vec<u8>> {
    Ok(absolute(path)?.into_os_string().into_encoded_bytes())
}

pub fn from_wire(path: &[u8]) -> PathBuf {
    files::name_from(path).into()
}

/// It holds until the result is dropped.
pub fn write(grant: &Grant, folder: &Path) -> Result<TempPath> {
    let mut file = files::temporary(0o600).prefix(PREFIX).rand_bytes(16).tempfile_in(folder)?;
    file.write_all(&coord_proto::frame(grant))?;
    Ok(file.into_temp_path())
}

pub fn read(path: &Path, attachment: &str) -> Result<Grant> {
    let name = path.file_name().and_then(|name| name.to_str());
    ensure!(name.is_some_and(|name| name.starts_with(PREFIX)), "it is no grant");
    ensure!(path.symlink_metadata()?.is_file(), "it is no grant");
    let mut file = File::open(path)?;
    let folder = files::parent_of(path).metadata()?;
    ensure!(
        sharing::is_own_alone(&file.metadata()?) && sharing::is_own(&folder),
        "the job's folder is another user's"
    );
    let grant: Grant = coord_proto::read_frame(&mut file)?;
    ensure!(grant.attachment == attachment, "the grant is not for this worker");
    Ok(grant)
}

/// Describes a file closely enough to tell it from another host's file of the same path.
pub fn describe(path: &Path, file: &Metadata) -> Result<SharedFile> {
    ensure!(file.is_file(), "{} is not a file", path.display());
    Ok(SharedFile {
        path: to_wire(path)?,
        bytes: file.len(),
        // Each host has its own number for the device.
        inode: files::identity(path, file)?.1,
        modified_nanoseconds: file.modified()?.duration_since(UNIX_EPOCH)?.as_nanos() as u64,
    })
}

/// Fails unless this host has the very file.
pub fn open(shared: &SharedFile) -> Result<(PathBuf, File)> {
    let path = from_wire(&shared.path);
    let file = File::open(&path).with_context(|| files::cannot_read(&path))?;
    let is_same = describe(&path, &file.metadata()?)? == *shared;
    ensure!(is_same, "{} is another file on this host", path.display());
    Ok((path, file))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_private_grant_with_the_secret_counts() {
        let folder = tempfile::tempdir().unwrap();
        let grant = Grant { attachment: "secret".into(), draft: b"/a".into(), files: vec![] };
        let path = write(&grant, folder.path()).unwrap();
        let refusal = |path: &Path, secret| read(path, secret).unwrap_err().to_string();
        assert_eq!(read(&path, "secret").unwrap(), grant);
        assert!(refusal(&path, "other").contains("not for this worker"));
        let [sent, linked] = ["sent", ".coord-grant-link"].map(|name| folder.path().join(name));
        fs::copy(&path, &sent).unwrap();
        assert!(refusal(&sent, "secret").contains("no grant"));
        if cfg!(unix) {
            files::link(&path, &linked).unwrap();
            assert!(refusal(&linked, "secret").contains("no grant"));
            files::set_mode(&File::open(&path).unwrap(), 0o620).unwrap();
            assert!(refusal(&path, "secret").contains("another user's"));
        }
    }

    #[test]
    fn a_namesake_is_not_taken_for_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        fs::write(&path, "ours").unwrap();
        let shared = describe(&path, &path.metadata().unwrap()).unwrap();
        assert_eq!(open(&shared).unwrap().0, path);
        files::replace(&path, &b"mine"[..], files::Durability::Cached).unwrap();
        assert!(open(&shared).unwrap_err().to_string().contains("another file"));
    }
}
