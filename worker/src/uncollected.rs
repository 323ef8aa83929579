//! Checkpoints that orphans have left. Each may be the only copy of its job's weights, so none is
//! removed unasked. They are named wherever a user will see it, so that none is forgotten.

use std::fs;
use std::path::Path;

use crate::job::store::{OWNER_FILE, checkpoints_in};
use crate::state::StateFolder;

/// A sentence for each job that has left one, but for the job with the id `except`.
pub fn describe(state: &StateFolder, except: Option<&str>) -> Vec<String> {
    let jobs = state.jobs().into_iter().flat_map(fs::read_dir).flatten().flatten();
    let others = jobs.filter(|job| except.is_none_or(|id| job.file_name() != id));
    let (mut sentences, mut total) = (vec![], 0);
    for folder in others.map(|job| job.path()) {
        let checkpoints = checkpoints_in(&folder);
        let Some(newest) = checkpoints.last() else { continue };
        let bytes: u64 = checkpoints.iter().map(|it| bytes_in(&folder.join(it.folder()))).sum();
        let owner = fs::read_to_string(folder.join(OWNER_FILE)).ok().filter(|it| !it.is_empty());
        total += bytes;
        sentences.push(format!(
            "{} has left its checkpoint of step {} ({:.1} MiB). Launch that job again to collect it, or remove {}",
            owner.as_deref().unwrap_or("an earlier job"),
            newest.step,
            bytes as f64 / f64::from(1 << 20),
            folder.display()
        ));
    }
    crate::metrics::note(|it| it.uncollected_bytes = total);
    sentences
}

/// In the worker's own log.
pub fn warn(state: &StateFolder) {
    describe(state, None).iter().for_each(|sentence| tracing::warn!("{sentence}"));
}

fn bytes_in(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
}
