//! Files: their identity, permissions and locks, and replacing one whole.

use std::fs::{self, DirEntry, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

pub use crate::system::files::*;

/// How long a rename waits for other programs to close their files.
const PATIENCE: Duration = Duration::from_secs(5);
/// For files that are written every so often, by a thread that has more to do.
const BRIEF_PATIENCE: Duration = Duration::from_millis(200);
const RENAME_POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// It survives a loss of power.
    Synced,
    /// It survives the end of this process.
    Cached,
}

/// Gives `target` new contents, so that a reader finds all of the old ones or all of the new.
/// Returns the file, open at its end. Only one writer may replace a file at a time.
pub fn replace(target: &Path, contents: impl Read, durability: Durability) -> io::Result<File> {
    replace_through(&target.with_added_extension("new"), target, contents, durability)
}

/// Like [`replace`], with the path at which the contents are written before they are renamed.
pub fn replace_through(
    draft: &Path,
    target: &Path,
    mut contents: impl Read,
    durability: Durability,
) -> io::Result<File> {
    let mut file = File::create(draft)?;
    io::copy(&mut contents, &mut file)?;
    if durability == Durability::Synced {
        file.sync_all()?;
    }
    let patience = if durability == Durability::Synced { PATIENCE } else { BRIEF_PATIENCE };
    retry(patience, may_be_in_use, || fs::rename(draft, target))?;
    if durability == Durability::Synced {
        sync(parent_of(target))?;
    }
    Ok(file)
}

/// Windows refuses to rename a folder in which a file is open, and mostly to replace an open file.
/// Virus scanners and readers of a job's status open files for a moment, so this waits for them.
pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    retry(PATIENCE, may_be_in_use, || fs::rename(&from, &to))
}

fn retry(
    patience: Duration,
    may_pass: impl Fn(&io::Error) -> bool,
    mut attempt: impl FnMut() -> io::Result<()>,
) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(error) if may_pass(&error) && started.elapsed() < patience => {}
            outcome => return outcome,
        }
        std::thread::sleep(RENAME_POLL);
    }
}

/// Whether `path` is still the name of an open file.
pub fn leads_to(path: &Path, file: &File) -> io::Result<bool> {
    Ok(identity(path, &path.metadata()?)? == identity_of_open(file)?)
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// What a folder holds, as far as it can be read. One that is missing holds nothing.
pub fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The size of all that lies below `folder`. Links are not followed.
pub fn bytes_below(folder: &Path) -> u64 {
    let size = |entry: DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_below(&entry.path()),
        found => found.map_or(0, |file| file.len()),
    };
    entries(folder).map(size).sum()
}

/// When a file below `folder` was last written. Links are not followed.
pub fn last_write_below(folder: &Path) -> Option<SystemTime> {
    let time = |entry: DirEntry| match entry.metadata().ok()? {
        found if found.is_dir() => last_write_below(&entry.path()),
        file => file.modified().ok(),
    };
    entries(folder).filter_map(time).max()
}

/// The context of an error in reading.
pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// The context of an error in writing.
pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Failing;

    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("cut off"))
        }
    }

    #[test]
    fn only_an_error_that_may_pass_is_tried_again_and_not_for_ever() {
        let outcome = |patience, may_pass| {
            let mut failures = 0..2;
            let attempt = || failures.next().map_or(Ok(()), |_| Err(io::Error::other("in use")));
            retry(patience, |_| may_pass, attempt)
        };
        assert!(outcome(Duration::MAX, true).is_ok());
        assert!(outcome(Duration::MAX, false).is_err() && outcome(Duration::ZERO, true).is_err());
    }

    #[test]
    fn a_name_does_not_lead_to_the_file_that_had_it_before() {
        let folder = tempfile::tempdir().unwrap();
        let [name, moved] = ["name", "moved"].map(|it| folder.path().join(it));
        let file = File::create(&name).unwrap();
        assert!(leads_to(&name, &file).unwrap());
        fs::rename(&name, &moved).unwrap();
        assert!(leads_to(&name, &file).is_err());
        fs::write(&name, "").unwrap();
        assert!(!leads_to(&name, &file).unwrap() && leads_to(&moved, &file).unwrap());
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("status.json");
        replace(&target, &b"first"[..], Durability::Synced).unwrap();
        replace(&target, b"half".chain(Failing), Durability::Cached).unwrap_err();
        assert_eq!(fs::read(&target).unwrap(), b"first");
        replace(&target, &b"2nd"[..], Durability::Cached).unwrap();
        assert_eq!(fs::read(&target).unwrap(), b"2nd");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
