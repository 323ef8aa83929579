//! Folders of files that travel whole: their listings, and the names that may stand in them.

use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use coord_os::files::{cannot_read, cannot_write, identity, mode, temporary};
use coord_proto::wire::{FileChunk, Listing, TreeEntry};
use tokio_stream::Stream;

use crate::files;

/// Of one listing.
pub const MAX_FILES: usize = 200_000;
const MAX_DEPTH: usize = 64;
const MAX_PATH_BYTES: usize = 2048;
/// Of a file that is still arriving.
const DRAFT_PREFIX: &str = ".coord-part-";

/// Joins a path that came over the wire to `root`, if it stays within it.
pub fn locate(root: &Path, path: &str) -> Result<PathBuf> {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('\0');
    ensure!(
        path.len() <= MAX_PATH_BYTES && path.split('/').all(is_name),
        "{path:?} is not a path within its folder"
    );
    Ok(root.join(path))
}

/// A time as it travels.
pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

pub fn entry(path: String, file: &Metadata) -> TreeEntry {
    TreeEntry {
        path,
        size: file.len(),
        modified_nanos: file.modified().map_or(0, nanos),
        mode: mode(file) & 0o777 | 0o600,
        link: None,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    Follow,
    /// Those that lead within their own folder are listed as links, and the others left out.
    Keep,
}

/// All the files under `root`, less what `skip` rules out.
pub fn list(root: &Path, links: Links, skip: &dyn Fn(&Path) -> bool) -> Result<Vec<TreeEntry>> {
    match survey(root, links, MAX_FILES, skip)? {
        Listing { left_out: Some(why), .. } => bail!(why),
        whole => Ok(whole.entries),
    }
}

/// Up to `most` of those files, and only such as can travel. What vanishes while it is listed is
/// left out unsaid, since a running program may be at work there.
pub fn survey(
    root: &Path,
    links: Links,
    most: usize,
    skip: &dyn Fn(&Path) -> bool,
) -> Result<Listing> {
    let mut walk = Walk { root, links, most, skip, ancestors: vec![], found: Listing::default() };
    walk.visit(root)?;
    walk.found.entries.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(walk.found)
}

struct Walk<'a> {
    root: &'a Path,
    links: Links,
    most: usize,
    skip: &'a dyn Fn(&Path) -> bool,
    /// Devices and inodes, by which a link that leads round in a circle is known.
    ancestors: Vec<(u64, u64)>,
    found: Listing,
}

impl Walk<'_> {
    fn visit(&mut self, path: &Path) -> Result<()> {
        let follows = self.links == Links::Follow || path == self.root;
        let found = if follows { fs::metadata(path) } else { fs::symlink_metadata(path) };
        let Some(found) = unless_gone(found, path)? else { return Ok(()) };
        let root = self.root.display();
        let identity = identity(path, &found)?;
        let link = found.is_symlink().then(|| inward_target(path)).flatten();
        if found.is_file() || link.is_some() {
            match path.strip_prefix(self.root)?.to_str() {
                None => self
                    .leave_out(format!("the name of {} is not UTF-8. Rename it", path.display())),
                Some(name) if name.len() > MAX_PATH_BYTES => {
                    self.leave_out(format!("the path {} is too long. Rename it", path.display()));
                }
                Some(_) if self.found.entries.len() == self.most => {
                    self.found.has_more = true;
                    self.found.left_out = Some(format!("{root} holds over {} files", self.most));
                }
                Some(name) => {
                    self.found.entries.push(TreeEntry { link, ..entry(name.into(), &found) })
                }
            }
        } else if found.is_dir() && self.ancestors.len() == MAX_DEPTH {
            self.leave_out(format!("{root} is over {MAX_DEPTH} folders deep"));
        } else if found.is_dir() && !self.ancestors.contains(&identity) {
            self.ancestors.push(identity);
            for child in unless_gone(fs::read_dir(path), path)?.into_iter().flatten() {
                let Some(child) = unless_gone(child, path)? else { break };
                let is_draft = child.file_name().to_string_lossy().starts_with(DRAFT_PREFIX);
                if self.found.has_more {
                    break;
                } else if !is_draft && !(self.skip)(&child.path()) {
                    self.visit(&child.path())?;
                }
            }
            self.ancestors.pop();
        }
        Ok(())
    }

    fn leave_out(&mut self, why: String) {
        self.found.left_out.get_or_insert(why);
    }
}

fn inward_target(link: &Path) -> Option<String> {
    let folder = link.parent()?;
    let whole: PathBuf = folder.join(fs::read_link(link).ok()?).components().collect();
    let within = whole.strip_prefix(folder).ok()?.to_str()?;
    locate(folder, within).is_ok().then(|| within.into())
}

/// Puts a link in its place under `root`.
pub fn store_link(root: &Path, path: &str, target: &str) -> Result<()> {
    let path = locate(root, path)?;
    let folder = path.parent().unwrap_or(root);
    locate(folder, target)?;
    let store = || -> std::io::Result<()> {
        fs::create_dir_all(folder)?;
        let link = |draft: &Path| coord_os::files::link(target.as_ref(), draft);
        let draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).make_in(folder, link)?;
        Ok(draft.persist(&path)?)
    };
    store().with_context(|| cannot_write(&path))
}

/// Renames a file, and makes the folders that its new path needs.
pub fn move_file(from: &Path, to: &Path) -> std::io::Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    fs::rename(from, to)
}

/// Removes a file under `root`, if it is there, and the folders that this empties.
pub fn remove(root: &Path, path: &str) -> Result<()> {
    let path = locate(root, path)?;
    if let Err(error) = fs::remove_file(&path) {
        ensure!(error.kind() == ErrorKind::NotFound, "cannot remove {}: {error}", path.display());
    }
    let _ = path.ancestors().skip(1).take_while(|it| *it != root).try_for_each(fs::remove_dir);
    Ok(())
}

fn unless_gone<T>(result: std::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some).with_context(|| cannot_read(path)),
    }
}

/// Puts a file in its place under `root` once it is whole, with the permissions of its original
/// less our umask. It is not yet synced.
pub async fn store(
    chunks: impl Stream<Item = tonic::Result<FileChunk>> + Unpin,
    root: &Path,
    entry: &TreeEntry,
) -> Result<tokio::fs::File> {
    let path = locate(root, &entry.path)?;
    let unwritable = || cannot_write(&path);
    let folder = path.parent().unwrap_or(root);
    fs::create_dir_all(folder).with_context(unwritable)?;
    let draft = temporary(entry.mode & 0o777 | 0o600).prefix(DRAFT_PREFIX).tempfile_in(folder);
    let draft = draft.with_context(unwritable)?;
    let file = files::receive(chunks, draft.path()).await?;
    copy_time(draft.as_file(), entry).with_context(unwritable)?;
    draft.persist(&path).with_context(unwritable)?;
    Ok(file)
}

/// Gives a copy the time of its original.
pub fn copy_time(file: &fs::File, entry: &TreeEntry) -> std::io::Result<()> {
    file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_nanos(entry.modified_nanos))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn paths_cannot_leave_their_folder() {
        let root = Path::new("/root");
        assert_eq!(locate(root, "a b/.c/模型").unwrap(), Path::new("/root/a b/.c/模型"));
        for path in ["", ".", "..", "../x", "a/../../x", "/etc/x", "a//b", "a/", "a\0"] {
            assert!(locate(root, path).is_err(), "{path:?}");
        }
    }

    #[test]
    fn a_listing_follows_links_but_not_in_circles_or_to_nowhere() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        fs::create_dir(root.join("a")).unwrap();
        for name in ["a/file", "skipped", ".coord-part-x"] {
            fs::write(root.join(name), "12345").unwrap();
        }
        for (link, target) in [("a/up", ".."), ("latest", "a/file"), ("broken", "nowhere")] {
            symlink(target, root.join(link)).unwrap();
        }
        let entries = list(root, Links::Follow, &|path| path.ends_with("skipped")).unwrap();
        let found: Vec<_> = entries.iter().map(|it| (it.path.as_str(), it.size)).collect();
        assert_eq!(found, [("a/file", 5), ("latest", 5)]);
        assert!(["..", "/etc", "a/../.."].iter().all(|to| store_link(root, "out", to).is_err()));
        let kept = list(root, Links::Keep, &|_| false).unwrap();
        let targets: Vec<_> = kept.iter().filter_map(|it| it.link.as_deref()).collect();
        assert_eq!(targets, ["nowhere", "a/file"]);
    }

    #[test]
    fn a_survey_of_too_many_files_gives_some_and_says_that_there_are_more() {
        let folder = tempfile::tempdir().unwrap();
        ["a", "b", "c"].iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        let found =
            [2, 3].map(|most| survey(folder.path(), Links::Keep, most, &|_| false).unwrap());
        assert_eq!(found.map(|it| (it.entries.len(), it.has_more)), [(2, true), (3, false)]);
    }
}
