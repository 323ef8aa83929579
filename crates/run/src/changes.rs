//! What the hosts' checkpoint folders mean for our copy. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use coord_proto::wire::TreeEntry;

pub type Files = BTreeMap<String, TreeEntry>;

pub fn by_path(entries: Vec<TreeEntry>) -> Files {
    entries.into_iter().map(|entry| (entry.path.clone(), entry)).collect()
}

/// Permissions are left out, since some file systems keep none.
pub fn is_same(entry: &TreeEntry, other: Option<&TreeEntry>) -> bool {
    let version = |it: &TreeEntry| it.link.is_none().then_some((it.size, it.modified_nanos));
    other.is_some_and(|other| other.link == entry.link && version(other) == version(entry))
}

/// Logs and locks stay open all the time, so waiting for them would mean never collecting.
pub fn is_log(path: &str) -> bool {
    const EXTENSIONS: [&str; 9] =
        ["log", "jsonl", "csv", "out", "err", "wandb", "lock", "db", "sqlite"];
    let name = path.rsplit('/').next().unwrap_or(path);
    // Such as `train.log.1`, `state.db-wal` and TensorBoard's `events.out.tfevents.…`.
    let has_extension = name.split(['.', '-']).skip(1).any(|it| EXTENSIONS.contains(&it));
    has_extension && !holds_tensors(path) || name.contains("log") && name.ends_with(".txt")
}

/// Files of these kinds are never empty, and never a log.
pub fn holds_tensors(path: &str) -> bool {
    const EXTENSIONS: [&str; 8] =
        ["pt", "pth", "bin", "ckpt", "distcp", "npz", "pkl", "safetensors"];
    path.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension))
}

/// Whether a changed file is part of the same save as one of the `torn`: it lies in the same
/// subfolder, or it would replace a file of the last whole save.
pub fn belongs_with(path: &str, torn: &[String], held: &Files) -> bool {
    let is_beside = |torn: &String| match torn.rfind('/') {
        Some(slash) => path.starts_with(&torn[..=slash]),
        None => path == torn,
    };
    !is_log(path) && (held.contains_key(path) || torn.iter().any(is_beside))
}

/// The files that stay open from one save to another, as logs do under any name. Tensors that do so
/// are a slow rank's part of one save.
#[derive(Default)]
pub struct LongOpen {
    /// For each open file, the time of the newest closed one when it was first seen open.
    opened_at: BTreeMap<String, Option<u64>>,
    found: BTreeSet<String>,
}

impl LongOpen {
    pub fn note(&mut self, listed: &[Files], open: &[String]) {
        let files = listed.iter().flat_map(Files::values);
        let closed = files.filter(|it| !is_log(&it.path) && !open.contains(&it.path));
        let newest = closed.map(|it| it.modified_nanos).max();
        self.opened_at.retain(|path, _| open.contains(path));
        for path in open.iter().filter(|path| !holds_tensors(path)) {
            if *self.opened_at.entry(path.clone()).or_insert(newest) != newest {
                self.found.insert(path.clone());
            }
        }
    }

    pub fn contains(&self, path: &str) -> bool {
        self.found.contains(path)
    }

    pub fn has_any(&self) -> bool {
        !self.found.is_empty()
    }
}

/// Files are given with the index of their host.
#[derive(Default)]
pub struct Changes<'a> {
    /// To be fetched into the copy.
    pub fresh: BTreeMap<&'a str, (usize, &'a TreeEntry)>,
    /// Another file has their path in the copy.
    pub conflicts: Vec<(usize, &'a TreeEntry)>,
    /// By the program, on a host that we know.
    pub written: Vec<(usize, &'a TreeEntry)>,
    pub removed: BTreeSet<&'a str>,
}

impl<'a> Changes<'a> {
    /// A view is what a host had before and has now. Times are compared only for a host that is new
    /// to us, because clocks differ. Where two hosts have written one path, the first wins.
    pub fn find<'b>(
        held: &'a Files,
        views: impl Iterator<Item = (Option<&'b Files>, &'a Files)>,
    ) -> Self {
        let mut changes = Self::default();
        for (host, (before, now)) in views.enumerate() {
            for (path, entry) in now {
                let ours = held.get(path);
                let theirs = changes.fresh.get(&**path).map(|it| it.1);
                let is_newer = |it: &TreeEntry| entry.modified_nanos > it.modified_nanos;
                let wins = match before {
                    Some(before) if is_same(entry, before.get(path)) => continue,
                    Some(_) => {
                        changes.written.push((host, entry));
                        theirs.is_none()
                    }
                    None => theirs.or(ours).is_none_or(is_newer),
                };
                if wins && !is_same(entry, theirs.or(ours)) {
                    changes.fresh.insert(path, (host, entry));
                }
                changes.conflicts.extend((!is_same(entry, ours)).then_some((host, entry)));
            }
            let gone = before.into_iter().flat_map(Files::keys).filter(|it| !now.contains_key(*it));
            changes.removed.extend(gone.filter_map(|it| Some(held.get(it)?.path.as_str())));
        }
        let fresh = &changes.fresh;
        changes
            .conflicts
            .retain(|(_, entry)| !is_same(entry, fresh.get(&*entry.path).map(|it| it.1)));
        changes
    }

    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.conflicts.is_empty() && self.removed.is_empty()
    }

    /// Leaves those files out of what is fetched, and of what counts as written.
    pub fn leave_out(&mut self, is_left_out: impl Fn(&TreeEntry) -> bool) {
        self.fresh.retain(|_, (_, entry)| !is_left_out(entry));
        self.conflicts.retain(|(_, entry)| !is_left_out(entry));
        self.written.retain(|(_, entry)| !is_left_out(entry));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(entries: &[(&str, u64)]) -> Files {
        let entry = |&(path, modified_nanos): &(&str, u64)| TreeEntry {
            path: path.into(),
            modified_nanos,
            ..TreeEntry::default()
        };
        by_path(entries.iter().map(entry).collect())
    }

    fn sources<'a>(
        files: impl IntoIterator<Item = (usize, &'a TreeEntry)>,
    ) -> Vec<(&'a str, usize)> {
        files.into_iter().map(|(host, entry)| (&*entry.path, host)).collect()
    }

    #[test]
    fn what_a_host_has_changed_is_taken_even_if_its_clock_is_behind() {
        let held = files(&[("last", 100), ("old", 100)]);
        let first = files(&[("last", 100), ("old", 100), ("both", 1)]);
        let second = files(&[("last", 5), ("both", 2), ("own", 5)]);
        let views = [(Some(&held), &first), (Some(&held), &second)];
        let changes = Changes::find(&held, views.into_iter());
        assert_eq!(sources(changes.fresh.into_values()), [("both", 0), ("last", 1), ("own", 1)]);
        assert_eq!(sources(changes.conflicts), [("both", 1)]);
        assert_eq!(changes.removed, ["old"].into());
    }

    #[test]
    fn tensors_are_no_log_whatever_their_name_and_however_long_they_are_open() {
        assert!(
            ["a/train.log.1", "state.db-wal", "events.out.tfevents.1.gpu1"].map(is_log)
                == [true; 3]
        );
        assert!(["model-out.pt", "ckpt-db.safetensors"].map(is_log) == [false; 2]);
        let mut long_open = LongOpen::default();
        let open = ["rank1.pt".into(), "history".into()];
        long_open.note(&[files(&[("rank0.pt", 1)])], &open);
        long_open.note(&[files(&[("rank0.pt", 2)])], &open);
        assert_eq!(open.map(|path| long_open.contains(&path)), [false, true]);
    }

    #[test]
    fn a_new_host_gives_only_what_is_newer_and_removes_nothing() {
        let held = files(&[("a", 100), ("b", 100), ("c", 100)]);
        let first = files(&[("a", 50), ("b", 150)]);
        let second = files(&[("b", 200), ("d", 1)]);
        let changes = Changes::find(&held, [(None, &first), (None, &second)].into_iter());
        assert_eq!(sources(changes.fresh.into_values()), [("b", 1), ("d", 1)]);
        assert_eq!(sources(changes.conflicts), [("a", 0), ("b", 0)]);
        assert!(changes.removed.is_empty());
    }
}
