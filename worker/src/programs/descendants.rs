//! Finds processes, and the files that they write, in `/proc`.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::process::Pid;

fn processes() -> impl Iterator<Item = Pid> {
    let entries = coord_os::files::entries("/proc".as_ref());
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn file_of(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_nonzero()).into()
}

fn parent_of(pid: Pid) -> Option<Pid> {
    let stat = fs::read(file_of(pid, "stat")).ok()?;
    // The name before it may hold anything, brackets too.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    Pid::from_raw(str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()?)
}

/// Those of this process, parents first.
pub fn own() -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for pid in processes() {
        parent_of(pid).into_iter().for_each(|parent| children.entry(parent).or_default().push(pid));
    }
    let mut found = children.remove(&rustix::process::getpid()).unwrap_or_default();
    let mut visited = 0;
    while let Some(parent) = found.get(visited) {
        found.extend(children.remove(parent).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Those that were started with `assignment` (`NAME=VALUE`) in their environment.
pub fn marked_with(assignment: &[u8]) -> Vec<Pid> {
    let is_marked = |pid: &Pid| {
        let environment = fs::read(file_of(*pid, "environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|found| found == assignment)
    };
    processes().filter(is_marked).collect()
}

/// The files that this process's descendants have open for writing.
pub fn files_being_written() -> BTreeSet<PathBuf> {
    let descriptors = own().into_iter().flat_map(|pid| fs::read_dir(file_of(pid, "fd")));
    let descriptors = descriptors.flatten().flatten();
    // A descriptor's link has the permissions with which its file was opened.
    let writable = descriptors.filter(|it| it.metadata().is_ok_and(|it| it.mode() & 0o200 != 0));
    writable.filter_map(|it| fs::read_link(it.path()).ok()).collect()
}
