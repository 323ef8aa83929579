//! Begins a job's folder with another job's checkpoint and history, and leaves that job as it is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_job::{EventKind, JobEvent, Recipe, checkpoint_folder};
use coord_os::files::{parent_of, rename, sync};
use serde::Deserialize;

use crate::checkpoints::{Checkpoints, Draft};
use crate::identity::unforkable;
use crate::{
    EVALUATIONS_FILE, EVENTS_FILE, FirstWeights, JobFolder, JsonLog, METRICS_FILE, recipe_in,
};

const LOGS: [&str; 2] = [METRICS_FILE, EVALUATIONS_FILE];

#[derive(Deserialize)]
struct Line {
    step: u64,
    #[serde(default)]
    tokens: u64,
}

/// The whole lines of a job's log, up to `step`. It may be written meanwhile.
fn lines_up_to(log: &Path, step: u64) -> impl Iterator<Item = (Line, Vec<u8>)> + use<> {
    let lines = File::open(log).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    let parsed = |text: Vec<u8>| Some((serde_json::from_slice::<Line>(&text).ok()?, text));
    lines.map_while(Result::ok).filter_map(parsed).take_while(move |(line, _)| line.step <= step)
}

/// That the job in `folder` has trained on by the end of `step`.
pub fn tokens_up_to(folder: &Path, step: u64) -> u64 {
    lines_up_to(&folder.join(METRICS_FILE), step).map(|(line, _)| line.tokens).sum()
}

impl JobFolder {
    /// Refuses a recipe that cannot go on from the state in `checkpoint`.
    pub fn check_fork(checkpoint: &Path, recipe: &Recipe) -> Result<()> {
        let first =
            recipe_in(parent_of(checkpoint))?.context("--fork_from lies in no job's folder")?;
        let differences = unforkable(&first, recipe);
        ensure!(
            differences.is_empty(),
            "a fork keeps the first job's model, records, seed and optimizer, but {}. Leave that out, or take only the weights with --init_checkpoint in place of --fork_from",
            differences.join("; ")
        );
        Ok(())
    }

    /// Makes this folder that of a job which has trained up to the draft's step, and stopped there.
    /// Nothing here is slow, so a launch that is interrupted leaves a whole fork or none.
    pub fn begin_fork(
        &self,
        fork: ForkDraft,
        recipe: &Recipe,
        first_weights: &FirstWeights,
    ) -> Result<()> {
        let ForkDraft { checkpoints, draft, original } = fork;
        let step = recipe.first_step();
        self.write_job(checkpoints.identity(), recipe, first_weights)?;
        LOGS.iter()
            .try_for_each(|name| rename(self.scratch().join(name), self.path().join(name)))?;
        checkpoints.adopt(&draft, step)?;
        let reason = format!("forked from {}", original.display());
        let mut events = JsonLog::open(self.location(), EVENTS_FILE)?;
        events.append_timed(step, &JobEvent { event: EventKind::Forked, step, rank: None, reason });
        events.flush()
    }
}

/// Copies of a checkpoint and of its job's logs, in the scratch folder of the job that they begin.
pub struct ForkDraft {
    checkpoints: Checkpoints,
    draft: Draft,
    original: PathBuf,
}

impl ForkDraft {
    /// `checkpoints` are the new job's, and `original` is of `step`.
    pub fn copy(checkpoints: Checkpoints, original: PathBuf, step: u64) -> Result<Self> {
        let draft = checkpoints.draft(&checkpoint_folder(step))?;
        let cannot_copy = |file: &Path| {
            format!("cannot copy {} to {}", file.display(), checkpoints.folder().display())
        };
        for file in coord_checkpoint::files(&original)? {
            let copy = draft.path().join(file.file_name().unwrap_or_default());
            // Not `fs::copy`, which would keep a file read-only.
            let copied =
                File::open(&file).and_then(|mut it| io::copy(&mut it, &mut File::create(copy)?));
            copied.with_context(|| cannot_copy(&file))?;
        }
        // The copy is what must be whole, but the user knows only the original.
        Checkpoints::check(&draft, step)
            .or_else(|error| coord_checkpoint::verify(&original).and(Err(error)))?;
        coord_checkpoint::seal(
            &draft.path(),
            &checkpoints.identity().id,
            checkpoints.companions(),
        )?;
        draft.sync().with_context(|| cannot_copy(&original))?;
        for name in LOGS {
            let log = parent_of(&original).join(name);
            copy_log(&log, &draft.path().with_file_name(name), step)
                .with_context(|| cannot_copy(&log))?;
        }
        Ok(Self { checkpoints, draft, original })
    }
}

fn copy_log(original: &Path, copy: &Path, step: u64) -> io::Result<()> {
    let mut file = BufWriter::new(File::create(copy)?);
    for (_, text) in lines_up_to(original, step) {
        file.write_all(&text).and_then(|()| writeln!(file))?;
    }
    file.flush().and_then(|()| sync(copy))
}
