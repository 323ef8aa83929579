//! Which checkpoint a folder stands for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::{identify, tensorflow};

pub const SAFETENSORS_FILE: &str = coord_checkpoint::WEIGHTS_FILE;
/// What may hold the weights in a Hugging Face folder, best first.
pub const WEIGHT_FILES: [&str; 4] = [
    SAFETENSORS_FILE,
    coord_checkpoint::INDEX_FILE,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const EXTENSIONS: [&str; 9] =
    [".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".index", ".pt.tar", ".pth.tar", ".ckpt.tar"];
/// Parts of the names of the files that trainers save beside the weights, or in place of them.
const NOT_A_MODEL: [&str; 10] = [
    "optim",
    "scheduler",
    "scaler",
    "rng_state",
    "random_states",
    "sampler",
    "training_args",
    "adapter_model",
    "zero_pp_rank_",
    "-of-0",
];

/// A file of weights, a TensorFlow prefix, or a folder to look in next.
pub fn checkpoint_in(folder: &Path) -> Option<PathBuf> {
    let only = |paths: Vec<PathBuf>| <[_; 1]>::try_from(paths).ok().map(|[path]| path);
    let indexes = || entries(folder).filter(|path| path.extension() == Some("index".as_ref()));
    (WEIGHT_FILES.iter().map(|name| folder.join(name)).find(|path| path.is_file()))
        .or_else(|| tensorflow::latest_in(folder))
        .or_else(|| only(indexes().collect()))
        .or_else(|| newest_checkpoint(folder))
        .or_else(|| only(candidates(&deepspeeds_latest(folder).unwrap_or(folder.into()))))
}

/// Refuses a folder for which [`checkpoint_in`] found nothing, if there is more to say than that.
pub fn explain(folder: &Path) -> Result<()> {
    if last_sound_step(folder).is_some() {
        bail!("that job has diverged, and has no checkpoint from before that");
    }
    let folder = &deepspeeds_latest(folder).unwrap_or(folder.into());
    let found = candidates(folder);
    let names = found.iter().take(5).filter_map(|path| path.file_name()?.to_str());
    ensure!(
        found.len() < 2,
        "there is no {SAFETENSORS_FILE} there, nor one other checkpoint, but {}, such as {}. Name the file that you mean",
        found.len(),
        names.collect::<Vec<_>>().join(", ")
    );
    identify::check_folder(folder, &entries(folder).collect::<Vec<_>>())
}

/// The folder that DeepSpeed was told to save in, if `file` is in one of its checkpoints there.
pub fn deepspeeds_root(file: &Path) -> Option<&Path> {
    let is_deepspeeds = file.to_str()?.ends_with("_model_states.pt");
    file.parent()?.parent().filter(|root| is_deepspeeds && root.join("latest").is_file())
}

fn deepspeeds_latest(folder: &Path) -> Option<PathBuf> {
    let tag = fs::read_to_string(folder.join("latest")).ok()?;
    Some(folder.join(tag.trim())).filter(|path| path.is_dir())
}

fn candidates(folder: &Path) -> Vec<PathBuf> {
    let is_candidate = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        EXTENSIONS.iter().any(|end| name.ends_with(end))
            && !name.starts_with('.')
            && !NOT_A_MODEL.iter().any(|part| name.contains(part))
            && path.is_file()
    };
    entries(folder).filter(is_candidate).collect()
}

/// In order of name.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<_> = coord_os::files::entries(folder).map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter()
}

/// `None` unless the folder is that of a job that has diverged.
fn last_sound_step(job: &Path) -> Option<u64> {
    coord_checkpoint::last_sound_step(&fs::read(job.join(coord_checkpoint::STATUS_FILE)).ok()?)
}

/// Of a job's folder, and from before the job diverged.
fn newest_checkpoint(job: &Path) -> Option<PathBuf> {
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("checkpoint-")?.parse().ok();
    let identity = coord_checkpoint::JobIdentity::of_folder(job);
    let is_own = |path: &Path| identity.as_ref().is_none_or(|job| !job.is_foreign(path));
    let checkpoints =
        entries(job).filter(|path| path.join(SAFETENSORS_FILE).is_file() && is_own(path));
    let last = last_sound_step(job).unwrap_or(u64::MAX);
    let numbered = checkpoints.filter_map(|path| Some((step(&path)?, path)));
    let newest: Option<(u64, _)> = numbered.filter(|&(step, _)| step <= last).max();
    let finished =
        Some(job.join("final")).filter(|path| coord_checkpoint::weights_in(path).is_some());
    newest.map(|(_, path)| path).or(finished)
}

/// What a job of ours saved where another tool would have written `path`, so that a script which
/// chains two runs needs no change.
pub fn checkpoint_of_ours(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    if name == "checkpoint_last.pt" {
        return newest_checkpoint(&path.with_file_name("."));
    }
    let unicore = || name.strip_prefix("checkpoint_")?.strip_suffix(".pt")?.split('_').nth(1);
    let step = name.strip_prefix("model.ckpt-").or_else(unicore)?;
    Some(path.with_file_name(format!("checkpoint-{step}")))
}
