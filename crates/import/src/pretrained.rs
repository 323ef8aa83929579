//! Finds the weights that a user names, in whichever format they are.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::tensorflow::{self, with_suffix};
use crate::{Hub, hub, pytorch, sharded, tensors};

const SAFETENSORS_FILE: &str = "model.safetensors";
/// What may hold the weights in a Hugging Face folder, best first.
pub const WEIGHT_FILES: [&str; 4] = [
    SAFETENSORS_FILE,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const KINDS: &str = "Name a Hugging Face folder (with model.safetensors) or hub model, a TensorFlow checkpoint such as bert_model.ckpt, a PyTorch file, or a job's folder";

#[derive(Clone, Debug)]
enum Format {
    Safetensors,
    Sharded,
    PyTorch,
    TensorFlow,
}

/// Weights on this machine, with the files that lie beside them.
#[derive(Clone, Debug)]
pub struct Pretrained {
    format: Format,
    /// For TensorFlow, the prefix of its files.
    path: PathBuf,
}

impl Pretrained {
    /// `name` is a path if there is one, and otherwise a model on the hub, which is downloaded.
    pub fn find(name: &Path, hub: &Hub) -> Result<Self> {
        // A bare file name has no folder for the files beside it to be in.
        let is_bare = name.parent() == Some(Path::new("")) && !name.is_dir();
        if let Some(found) = Self::on_disk(&Path::new(if is_bare { "." } else { "" }).join(name)) {
            return Ok(found);
        }
        if last_sound_step(name).is_some() {
            bail!("that job has diverged, and has no checkpoint from before that");
        }
        if name.is_dir() {
            bail!("there is no {SAFETENSORS_FILE} there, nor one other checkpoint. {KINDS}");
        }
        let Some(model) = hub::ModelName::parse(name) else {
            bail!("there is no such file or folder, nor an index of that name. {KINDS}");
        };
        let folder = hub.model(&model, &|_| Ok(())).with_context(|| {
            format!("no folder here has that name and a {SAFETENSORS_FILE}, so the hub was tried")
        })?;
        Self::in_folder(&folder).context("the hub's model has no safetensors or PyTorch weights")
    }

    fn on_disk(path: &Path) -> Option<Self> {
        let checkpoint = |prefix: &Path| Self { format: Format::TensorFlow, path: prefix.into() };
        if with_suffix(path, ".index").is_file() {
            return Some(checkpoint(path));
        }
        if path.is_dir() {
            return Self::in_folder(path);
        }
        if !path.is_file() {
            return Self::in_folder(&checkpoint_of_ours(path)?);
        }
        let format = match path.extension().unwrap_or_default().to_string_lossy().as_ref() {
            "safetensors" => Format::Safetensors,
            "json" => Format::Sharded,
            part if matches!(part, "index" | "meta") || part.starts_with("data-") => {
                return Some(checkpoint(&path.with_extension("")));
            }
            _ => Format::PyTorch,
        };
        Some(Self { format, path: path.into() })
    }

    fn in_folder(folder: &Path) -> Option<Self> {
        let only_index = || {
            let mut indexes =
                entries(folder).filter(|path| path.extension() == Some("index".as_ref()));
            indexes.next().filter(|_| indexes.next().is_none())
        };
        let path = (WEIGHT_FILES.iter().map(|name| folder.join(name)).find(|path| path.is_file()))
            .or_else(|| tensorflow::latest_in(folder))
            .or_else(only_index)
            .or_else(|| newest_checkpoint(folder))?;
        Self::on_disk(&path)
    }

    /// Whether `name` means weights on this machine, and not a model on the hub.
    pub fn is_local(name: &Path) -> bool {
        Self::on_disk(name).is_some()
    }

    /// Where the weights are, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file beside the weights that a Hugging Face folder would hold under this name.
    pub fn beside(&self, name: &str) -> Option<PathBuf> {
        // A `config.json` that happens to lie beside another tool's checkpoint is not its own.
        let is_hugging_faces = (self.path.extension())
            .is_some_and(|end| end == "safetensors" || end == "bin" || end == "json");
        let names = match name {
            "config.json" if is_hugging_faces => vec![name, "bert_config.json"],
            "config.json" => vec!["bert_config.json"],
            _ => vec![name],
        };
        names.iter().map(|name| self.path.with_file_name(name)).find(|path| path.is_file())
    }

    /// The weights as one `model.safetensors`, which is written into `scratch` if they are not that.
    pub fn to_safetensors(&self, scratch: &Path) -> Result<PathBuf> {
        let tensors = match self.format {
            Format::Safetensors if self.path.ends_with(SAFETENSORS_FILE) => {
                return Ok(self.path.clone());
            }
            Format::Safetensors => sharded::safetensors(&self.path),
            Format::Sharded => sharded::tensors(&self.path),
            Format::PyTorch => pytorch::tensors(&self.path),
            Format::TensorFlow => tensorflow::tensors(&self.path),
        };
        let converted = scratch.join(SAFETENSORS_FILE);
        tensors::write(tensors?, &converted)?;
        Ok(converted)
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// `None` unless the folder is that of a job that has diverged.
fn last_sound_step(job: &Path) -> Option<u64> {
    let status: serde_json::Value =
        serde_json::from_slice(&fs::read(job.join("status.json")).ok()?).ok()?;
    status["diverged"]["last_sound_step"].as_u64()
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
    let finished = Some(job.join("final")).filter(|path| path.join(SAFETENSORS_FILE).is_file());
    newest.map(|(_, path)| path).or(finished)
}

/// What a job of ours saved where another tool would have written `path`, so that a script which
/// chains two runs needs no change.
fn checkpoint_of_ours(path: &Path) -> Option<PathBuf> {
    let name = path.file_name()?.to_str()?;
    if name == "checkpoint_last.pt" {
        return newest_checkpoint(&path.with_file_name("."));
    }
    let unicore = || name.strip_prefix("checkpoint_")?.strip_suffix(".pt")?.split('_').nth(1);
    let step = name.strip_prefix("model.ckpt-").or_else(unicore)?;
    Some(path.with_file_name(format!("checkpoint-{step}")))
}
