//! `--fork_from`: which job a launch goes on from, and the command that would make a fork.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_checkpoint::JobIdentity;
use coord_config::Settings;
use coord_config::flags::{ForkFlags, job_of};
use coord_coordinator::Launch;
use coord_data::JobFiles;
use coord_folder::checkpoints::{Checkpoints, step_of, steps_in};
use coord_folder::{DifferentJob, ForkDraft, JobFolder, SETTINGS_FILE, recipe_in, tokens_up_to};
use coord_job::{Fork, checkpoint_folder, first_few};
use coord_os::spelling::System;
use coord_store::Url;

use crate::earlier::Earlier;

/// The job that has trained in `folder`, or else the one that it is to be forked from.
pub fn earlier(flags: &ForkFlags, folder: &JobFolder) -> Result<Option<Earlier>> {
    let own = Earlier::read(folder)?;
    let Some(checkpoint) = &flags.fork_from else { return Ok(own) };
    let Some(own) = own else { return parent(checkpoint, flags.skip_batches, folder).map(Some) };
    // The command of a fork also resumes it, whether or not the first job is still there.
    let step = checkpoint.file_name().and_then(|name| step_of(name.to_str()?));
    let id = JobIdentity::of_folder(job_of(checkpoint)).map(|identity| identity.id);
    let difference = match &own.recipe.fork {
        Some(fork)
            if Some(fork.step) == step
                && (id.is_none() || fork.parent.is_none() || id == fork.parent) =>
        {
            if flags.skip_batches.is_none() || flags.skip_batches == fork.skipped {
                return Ok(Some(own));
            }
            "it has other --skip_batches".into()
        }
        _ => format!("it was not forked from {}", checkpoint.display()),
    };
    Err(DifferentJob::new(folder.path(), difference, false).into())
}

/// Refuses what is no checkpoint of a job. It reads only small files.
pub fn check(settings: &Settings) -> Result<()> {
    let Some(checkpoint) = &settings.fork.fork_from else { return Ok(()) };
    let output = &settings.output_dir;
    if Url::is_one(output) || recipe_in(output)?.is_some() {
        return Ok(());
    }
    ensure!(
        settings.trains(),
        "--fork_from is for training. To score a checkpoint, use `coord eval`"
    );
    step_in(checkpoint).map(drop)
}

fn step_in(checkpoint: &Path) -> Result<u64> {
    let name = checkpoint.display();
    ensure!(
        !Url::is_one(checkpoint),
        "--fork_from {name} is in S3. Copy that checkpoint, and the files that lie in its job's own folder, to this machine"
    );
    let job = if recipe_in(checkpoint).is_ok_and(|it| it.is_some()) {
        checkpoint
    } else {
        job_of(checkpoint)
    };
    ensure!(
        recipe_in(job)?.is_some(),
        "--fork_from {name} is not in a job's folder, which has its settings and history. Name JOB/checkpoint-N, or take only the weights with --init_checkpoint"
    );
    let step = checkpoint.file_name().and_then(|name| step_of(name.to_str()?));
    let steps = steps_in(job)?;
    let Some(step) = step.filter(|step| job != checkpoint && steps.contains(step)) else {
        let paths =
            steps.iter().rev().map(|&it| job.join(checkpoint_folder(it)).display().to_string());
        match steps.is_empty() {
            true => bail!(
                "--fork_from {name}: {} has no checkpoint yet. Save one with `coord stop`",
                job.display()
            ),
            false => {
                bail!("--fork_from {name} is no checkpoint. Name one of {}", first_few(paths, 5))
            }
        }
    };
    let stored = coord_checkpoint::progress(checkpoint).context("--fork_from")?.step;
    let is_foreign = JobIdentity::of_folder(job).is_some_and(|it| it.is_foreign(checkpoint));
    ensure!(
        stored == step && !is_foreign,
        "--fork_from {name} was not saved there, so that job's settings and history are not its own. Name it in the folder of the job that saved it"
    );
    Ok(step)
}

fn parent(checkpoint: &Path, skipped: Option<[u64; 2]>, folder: &JobFolder) -> Result<Earlier> {
    let step = step_in(checkpoint)?;
    if let Some([first, _]) = skipped {
        ensure!(
            first > step,
            "--skip_batches starts at step {first}, which {} has trained on already. Fork from an earlier checkpoint, or start at {}",
            checkpoint.display(),
            step + 1
        );
    }
    let job = job_of(checkpoint);
    let recipe = recipe_in(job)?.context("--fork_from is not in a job's folder")?;
    let mut parent =
        Earlier::in_folder(job, recipe, Some(checkpoint.into()), &folder.scratch(), true)?;
    let id = JobIdentity::of_folder(job).map(|identity| identity.id);
    let mut trained_on = parent.settings.fork.take().map(|it| it.trained_on).unwrap_or_default();
    trained_on.extend(parent.files.iter().flat_map(JobFiles::trained_on));
    let tokens = tokens_up_to(job, step);
    parent.settings.fork = Some(Fork { parent: id, step, tokens, skipped, trained_on });
    Ok(parent)
}

/// Copies the checkpoint off this thread, which keeps answering the workers' pings.
pub async fn begin(checkpoint: PathBuf, launch: &Launch, folder: &JobFolder) -> Result<()> {
    folder.check_job(&launch.job)?;
    let checkpoints = Checkpoints::new(folder, launch.companions.clone())?;
    let step = launch.job.recipe.first_step();
    let copy = tokio::task::spawn_blocking(move || ForkDraft::copy(checkpoints, checkpoint, step));
    folder.begin_fork(copy.await??, &launch.job.recipe, &launch.export.card.first_weights)
}

/// Adds to the refusal of a different job the command that goes on from it with the new settings.
pub fn suggest(error: anyhow::Error, settings: &Settings, folder: &JobFolder) -> anyhow::Error {
    let Some(&DifferentJob { can_fork, .. }) = error.downcast_ref() else { return error };
    let steps = steps_in(&folder.path()).unwrap_or_default();
    let Some(&newest) = steps.last().filter(|_| can_fork && !Url::is_one(&settings.output_dir))
    else {
        return anyhow!("{error:#}, where --init_checkpoint can name its model");
    };
    let last = settings.max_steps().or_else(|| Earlier::read(folder).ok()??.settings.steps());
    let step = steps.into_iter().rfind(|&step| last.is_none_or(|last| step < last));
    let mut replaced = vec!["output_dir", "save_dir", "fork_from", "skip_batches"];
    if step.is_none() {
        replaced.extend(["num_train_steps", "num_train_epochs", "num_train_tokens"]);
    }
    let mut words = arguments_without(&replaced);
    if step.is_none() {
        words.extend(["--num_train_steps".into(), (2 * newest).to_string()]);
    }
    // A fork does not read it unless it is named.
    if Path::new(SETTINGS_FILE).exists() && !words.iter().any(|it| it.starts_with("--config")) {
        words.extend(["--config".into(), SETTINGS_FILE.into()]);
    }
    let job = match settings.output_dir.components().as_path() {
        job if job.file_name().is_none() => coord_os::files::full_path(job).unwrap_or(job.into()),
        job => job.into(),
    };
    let names = (1..).map(|number| format!("{}-fork-{number}", job.display()));
    let free = names.into_iter().find(|name| !Path::new(name).exists()).unwrap_or_default();
    let checkpoint = job.join(checkpoint_folder(step.unwrap_or(newest))).display().to_string();
    words.extend(["--fork_from".into(), checkpoint, "--output_dir".into(), free]);
    let command = words.iter().map(|word| System::THIS.quote(word)).collect::<Vec<_>>().join(" ");
    anyhow!("{error:#}. To go on from its checkpoint with the new settings, fork it:\n  {command}")
}

/// This program's command line, less some flags that take one value each.
fn arguments_without(flags: &[&str]) -> Vec<String> {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        let flag = word.strip_prefix("--").map(|flag| flag.replace('-', "_")).unwrap_or_default();
        match flag.split_once('=') {
            Some((name, _)) if flags.contains(&name) => {}
            None if flags.contains(&flag.as_str()) => drop(words.next()),
            _ => kept.push(word),
        }
    }
    kept
}
