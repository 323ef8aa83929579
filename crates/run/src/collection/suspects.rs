//! Which of a round's files look torn, and for how long they put the rounds off.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use coord_proto::wire::TreeEntry;

use super::listings::without_logs;
use super::{Collection, View};
use crate::changes::{Changes, Files, LongOpen, holds_tensors, is_same};
use crate::staging::{Found, Staging};
use crate::torn::{Before, Ending, Exit};

/// The rounds go on after this many saves. One is too few, since that may be a slow rank's part of
/// the same save.
const LATER_SAVES: u32 = 2;

/// Time cannot clear a file, since a rank that has failed may hang for hours.
#[derive(Default)]
pub struct Suspects {
    pending: Option<Pending>,
    /// Names and sizes, since such a file tends to come again in the folder of each save.
    cleared: HashSet<(String, u64)>,
    /// The rounds go on without these, since later saves of other files do not make them whole.
    passed_over: Vec<TreeEntry>,
    /// The last state of each file that looked torn. An archive that stays that small is meant so.
    suspected: HashMap<String, TreeEntry>,
}

struct Pending {
    /// What looked torn at first, and one file that does now.
    first: Vec<TreeEntry>,
    latest: String,
    /// The hosts' files, as they were last judged.
    judged: Vec<TreeEntry>,
    later_saves: u32,
}

fn name_and_size(entry: &TreeEntry) -> (String, u64) {
    (entry.path.rsplit('/').next().unwrap_or_default().into(), entry.size)
}

impl Suspects {
    /// The file in doubt, if nothing has been saved since it was judged.
    pub fn still_suspect(&self, listed: &[Files]) -> Option<String> {
        let pending = self.pending.as_ref().filter(|it| without_logs(listed).eq(&it.judged))?;
        Some(pending.latest.clone())
    }

    fn note(&mut self, changed: &[Found<'_>], torn: &[&TreeEntry]) {
        changed.iter().for_each(|(_, entry)| _ = self.suspected.remove(&entry.path));
        self.suspected.extend(torn.iter().map(|&it| (it.path.clone(), it.clone())));
    }

    /// Takes what looks torn in a new save. Returns the file that puts the round off, if any does.
    fn judge(&mut self, torn: &[&TreeEntry], listed: &[Files], held: &Files) -> Option<String> {
        let pending = self.pending.take();
        let latest = torn.first()?.path.clone();
        let (first, later_saves) = match pending {
            Some(pending) => (pending.first, pending.later_saves + 1),
            None => (torn.iter().copied().cloned().collect(), 0),
        };
        if later_saves == LATER_SAVES {
            let is_grave = |it: &&TreeEntry| held.contains_key(&it.path) || holds_tensors(&it.path);
            let (grave, slight): (Vec<_>, Vec<_>) = torn.iter().copied().partition(is_grave);
            self.passed_over.extend(grave.into_iter().cloned());
            let still: HashSet<_> = slight.into_iter().map(name_and_size).collect();
            self.cleared.extend(first.iter().map(name_and_size).filter(|it| still.contains(it)));
            return None;
        }
        let judged = without_logs(listed).cloned().collect();
        self.pending = Some(Pending { first, latest: latest.clone(), judged, later_saves });
        Some(latest)
    }

    /// For a new start, whose saves say nothing of an earlier one's.
    pub fn forget_start(&mut self) {
        *self = Self { cleared: std::mem::take(&mut self.cleared), ..Self::default() };
    }

    pub fn has_passed_over(&self, entry: &TreeEntry) -> bool {
        self.passed_over.contains(entry)
    }

    fn has_cleared(&self, entry: &TreeEntry) -> bool {
        self.cleared.contains(&name_and_size(entry))
    }
}

impl Collection<'_> {
    /// For while the ranks run. Returns the file that puts the round off, or else takes those that
    /// are passed over out of `changes`.
    pub(super) fn judge_running(
        &mut self,
        changes: &mut Changes<'_>,
        changed: &[Found<'_>],
        view: &View<'_>,
        staging: &Staging,
    ) -> Result<Option<String>> {
        self.long_open = LongOpen::default();
        // No rank has failed yet, so only a file's own form speaks against it.
        let running = Ending { exit: Exit::Running, ..Ending::default() };
        let torn = self.find_torn(running, view, changed, staging)?;
        self.suspects.note(changed, &torn);
        let known = self.suspects.passed_over.len();
        if let Some(path) = self.suspects.judge(&torn, &view.listings.listed, &view.held) {
            return Ok(Some(path));
        }
        for TreeEntry { path, .. } in &self.suspects.passed_over[known..] {
            self.console.warn(format!("{path} looks torn, so the collection goes on without it"));
        }
        changes.leave_out(|it| self.suspects.has_passed_over(it));
        // The program may have removed the last whole save in favour of a torn one.
        if !self.suspects.passed_over.is_empty()
            && !changes.fresh.keys().any(|it| holds_tensors(it))
        {
            changes.removed.clear();
        }
        Ok(None)
    }

    pub(super) fn find_torn<'b>(
        &self,
        mut ending: Ending,
        View { hosts, held, .. }: &View<'_>,
        changed: &[Found<'b>],
        staging: &Staging,
    ) -> Result<Vec<&'b TreeEntry>> {
        let [folder, ..] = self.folders();
        let mut torn = vec![];
        // Such a file has kept us from collecting, so mere doubt would cost all of the start's work.
        if self.long_open.has_any() {
            ending.killed_on.clear();
        }
        for &(index, entry) in changed {
            let host = &hosts[index];
            let path = &entry.path;
            let seen = self.seen.get(&host.id);
            let before = seen.and_then(|it| it.get(path)).or(held.get(path));
            let is_old = match seen {
                Some(_) => self.has(host, path, entry),
                None => before.is_some_and(|it| it.modified_nanos > entry.modified_nanos),
            };
            let mut roots = self.roots.get(&host.id).into_iter().flatten();
            let was_open =
                roots.any(|it| ending.left_open.contains(&[it, path.as_bytes()].join(&b'/')));
            let copy = staging.path((index, entry));
            let file = &folder.join(path);
            let suspected =
                self.suspects.suspected.get(path).filter(|&it| !is_same(entry, Some(it)));
            let size_before = before.into_iter().chain(suspected).map(|it| it.size).min();
            let before = size_before.map(|size| Before { size, file });
            if !is_old
                && !self.long_open.contains(path)
                && (held.contains_key(path) || !self.suspects.has_cleared(entry))
                && ending.has_torn(&host.name, path, &copy, before, was_open)?
            {
                torn.push(entry);
            }
        }
        Ok(torn)
    }
}
