//! Checkpoints that orphans have left, and what users' programs wrote. Each may be the only copy,
//! so none is removed unasked. They are named wherever a user will see it, and so not forgotten.

use std::fs;
use std::path::Path;

use coord_os::files::{bytes_below, entries};

use crate::code_copy;
use crate::state::{JOBS_FOLDER, StateFolder};
use crate::store::{self, OWNER_FILE, checkpoints_in};

/// A sentence for each job that has left one, but for the job with the id `except`.
pub fn describe(state: &StateFolder, except: Option<&str>) -> Vec<String> {
    let jobs = state.jobs().into_iter().flat_map(|jobs| entries(&jobs));
    let others = jobs.filter(|job| except.is_none_or(|id| job.file_name() != id));
    let mut sentences = vec![];
    let mut total = 0;
    for folder in others.map(|job| job.path()) {
        let Some((what, bytes)) = checkpoint(&folder).or_else(|| written(&folder)) else {
            continue;
        };
        let owner = fs::read_to_string(folder.join(OWNER_FILE)).ok().filter(|it| !it.is_empty());
        total += bytes;
        sentences.push(format!(
            "{} has left {what} ({:.1} MiB). Launch that job again to collect it, or remove {}",
            owner.as_deref().unwrap_or("an earlier job"),
            bytes as f64 / f64::from(1 << 20),
            folder.display()
        ));
    }
    crate::metrics::note(|it| it.uncollected_bytes = total);
    sentences
}

fn checkpoint(folder: &Path) -> Option<(String, u64)> {
    let checkpoints = checkpoints_in(folder);
    let names = checkpoints.iter().flat_map(|it| [it.version.folder(), it.version.part_folder()]);
    let bytes = names.map(|name| bytes_below(&folder.join(name))).sum();
    let Some(newest) = checkpoints.last() else {
        let damaged = || ("a damaged part of a checkpoint".into(), bytes_below(folder));
        return store::has_checkpoint(folder).then(damaged);
    };
    let what = if newest.pieces.is_all() { "its checkpoint" } else { "a part of its checkpoint" };
    Some((format!("{what} of step {}", newest.version.step), bytes))
}

fn written(folder: &Path) -> Option<(String, u64)> {
    Some(("what its program wrote".into(), code_copy::bytes_written(folder).ok()??))
}

/// In the worker's own log.
pub fn warn(state: &StateFolder) {
    describe(state, None).iter().for_each(|sentence| tracing::warn!("{sentence}"));
}

/// Whether the state folder at `root` holds what no coordinator has collected.
pub fn holds_uncollected(root: &Path) -> bool {
    entries(&root.join(JOBS_FOLDER)).any(|job| store::is_needed(&job.path()))
}

/// Removes what a worker that was killed left half done.
pub fn tidy(state: &StateFolder) {
    state.jobs().iter().flat_map(|jobs| entries(jobs)).for_each(|job| store::tidy(&job.path()));
}
