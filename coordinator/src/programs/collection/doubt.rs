//! Which of a round's files look torn, and for how long they put the rounds off.

use std::collections::HashSet;

use anyhow::Result;
use coord_proto::wire::TreeEntry;

use super::Collection;
use super::listings::without_logs;
use crate::programs::changes::Files;
use crate::programs::remote::Remote;
use crate::programs::staging::{Found, Staging};
use crate::programs::torn::Ending;

/// A program that saves this often after a file that looks torn has meant it so. Once is too few,
/// since that may be a slow rank's part of the same save.
const LATER_SAVES: u32 = 2;

/// Time cannot clear a file, since a rank that has failed may hang for hours.
#[derive(Default)]
pub struct Doubt {
    pending: Option<Pending>,
    /// Names and sizes, since such a file tends to come again in the folder of each save.
    cleared: HashSet<(String, u64)>,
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

impl Doubt {
    /// The file in doubt, if nothing has been saved since it was judged.
    pub fn standing(&self, listed: &[Files]) -> Option<String> {
        let pending = self.pending.as_ref().filter(|it| without_logs(listed).eq(&it.judged))?;
        Some(pending.latest.clone())
    }

    /// Takes what looks torn in a new save. Returns the file that puts the round off, if any does.
    pub fn judge(&mut self, torn: &[&TreeEntry], listed: &[Files]) -> Option<String> {
        let (pending, latest) = (self.pending.take(), torn.first()?.path.clone());
        let (first, later_saves) = match pending {
            Some(pending) => (pending.first, pending.later_saves + 1),
            None => (torn.iter().copied().cloned().collect(), 0),
        };
        if later_saves == LATER_SAVES {
            let still: HashSet<_> = torn.iter().copied().map(name_and_size).collect();
            self.cleared.extend(first.iter().map(name_and_size).filter(|it| still.contains(it)));
            return None;
        }
        let judged = without_logs(listed).cloned().collect();
        self.pending = Some(Pending { first, latest: latest.clone(), judged, later_saves });
        Some(latest)
    }

    /// For a new start, whose saves say nothing of an earlier one's.
    pub fn forget_pending(&mut self) {
        self.pending = None;
    }

    fn has_cleared(&self, entry: &TreeEntry) -> bool {
        self.cleared.contains(&name_and_size(entry))
    }
}

impl Collection<'_> {
    pub(super) fn find_torn<'b>(
        &self,
        mut ending: Ending,
        hosts: &[Remote],
        held: &Files,
        changed: &[Found<'b>],
        staging: &Staging,
    ) -> Result<Vec<&'b TreeEntry>> {
        let mut torn = vec![];
        // Such a file has kept us from collecting, so mere doubt would cost all of the start's work.
        if self.long_open.has_any() {
            ending.killed_on.clear();
        }
        for &(index, entry) in changed {
            let (host, path) = (&hosts[index], &entry.path);
            let seen = self.seen.get(&host.id);
            let before = seen.and_then(|it| it.get(path)).or(held.get(path));
            let is_old = match seen {
                Some(_) => self.has(host, path, entry),
                None => before.is_some_and(|it| it.modified_nanos > entry.modified_nanos),
            };
            let mut roots = self.roots.get(&host.id).into_iter().flatten();
            let was_open =
                roots.any(|it| ending.left_open.contains(&[it, path.as_bytes()].join(&b'/')));
            let (copy, size_before) = (staging.path((index, entry)), before.map(|it| it.size));
            if !is_old
                && !self.long_open.contains(path)
                && !self.doubt.has_cleared(entry)
                && ending.has_torn(&host.name, path, &copy, size_before, was_open)?
            {
                torn.push(entry);
            }
        }
        Ok(torn)
    }
}
