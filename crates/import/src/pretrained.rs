//! Finds the weights that a user names, in whichever format they are.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coord_checkpoint::{CONFIG_FILE, Shards, weights_in};
use coord_os::files::parent_of;

use crate::folder::SAFETENSORS_FILE;
use crate::tensorflow::{self, with_suffix};
use crate::{ConfigCheck, Hub, folder, hub, identify, pytorch, sharded, tensors};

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
    hub_name: Option<String>,
}

impl Pretrained {
    /// `name` is a path if there is one, and otherwise a model on the hub, which is downloaded
    /// if its configuration passes `check`.
    pub fn find(name: &Path, hub: &Hub, check: ConfigCheck<'_>) -> Result<Self> {
        // A bare file name has no folder for the files beside it to be in.
        let is_bare = name.parent() == Some(Path::new("")) && !name.is_dir();
        if let Some(found) = Self::on_disk(&Path::new(if is_bare { "." } else { "" }).join(name)) {
            return Ok(found);
        }
        if name.is_symlink() && !name.exists() {
            identify::check_file(name)?;
        }
        if name.is_dir() {
            folder::explain(name)?;
            bail!("there is no {SAFETENSORS_FILE} there, nor one other checkpoint. {KINDS}");
        }
        let Some(model) = hub::ModelName::parse(name) else {
            bail!("there is no such file or folder, nor an index of that name. {KINDS}");
        };
        let folder = hub.fetch(&model, hub::Wanted::Model(check)).with_context(|| {
            format!("no folder here has that name and a {SAFETENSORS_FILE}, so the hub was tried")
        })?;
        let found = Self::in_folder(&folder)
            .context("the hub's model has no safetensors or PyTorch weights")?;
        Ok(Self { hub_name: Some(model.repository), ..found })
    }

    fn on_disk(path: &Path) -> Option<Self> {
        let checkpoint = |prefix: &Path| Self {
            format: Format::TensorFlow,
            path: prefix.into(),
            hub_name: None,
        };
        if with_suffix(path, ".index").is_file() {
            return Some(checkpoint(path));
        }
        if path.is_dir() {
            return Self::in_folder(path);
        }
        if !path.is_file() {
            return Self::in_folder(&folder::checkpoint_of_ours(path)?);
        }
        let format = match path.extension().unwrap_or_default().to_string_lossy().as_ref() {
            "json" => Format::Sharded,
            part if matches!(part, "index" | "meta") || part.starts_with("data-") => {
                return Some(checkpoint(&path.with_extension("")));
            }
            extension => match identify::head(path).unwrap_or_default() {
                head if identify::is_safetensors(&head) => Format::Safetensors,
                head if extension == "safetensors" && !pytorch::starts(&head) => {
                    Format::Safetensors
                }
                _ => Format::PyTorch,
            },
        };
        Some(Self { format, path: path.into(), hub_name: None })
    }

    fn in_folder(folder: &Path) -> Option<Self> {
        Self::on_disk(&folder::checkpoint_in(folder)?)
    }

    /// Whether `name` means weights on this machine, and not a model on the hub.
    pub fn is_local(name: &Path) -> bool {
        Self::on_disk(name).is_some()
    }

    /// Where the weights are, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The repository that they came from, if they were named on the hub.
    pub fn hub_name(&self) -> Option<&str> {
        self.hub_name.as_deref()
    }

    /// Whether they are in a file that `save_pretrained` writes together with its `config.json`.
    pub fn is_hugging_faces(&self) -> bool {
        let extension = self.path.extension().unwrap_or_default();
        extension == "safetensors" || extension == "bin" || extension == "json"
    }

    /// The file beside the weights that a Hugging Face folder would hold under this name.
    pub fn beside(&self, name: &str) -> Option<PathBuf> {
        let find = |name: &str| {
            let folders = self.path.parent().into_iter().chain(folder::deepspeeds_root(&self.path));
            folders.map(|folder| folder.join(name)).find(|path| path.is_file())
        };
        match name {
            CONFIG_FILE if self.is_hugging_faces() => {
                find(name).or_else(|| find("bert_config.json"))
            }
            CONFIG_FILE => {
                find("bert_config.json").or_else(|| find(name).filter(|it| describes_a_model(it)))
            }
            _ => find(name),
        }
    }

    /// Refuses files that are something else than weights, by what they are.
    pub fn check_files(&self) -> Result<()> {
        match self.format {
            Format::Safetensors => {
                identify::check_file(&self.path)?;
                sharded::safetensors(&self.path).map(drop)
            }
            Format::PyTorch => identify::check_file(&self.path),
            Format::Sharded => {
                let names = sharded::file_names(&self.path)
                    .or_else(|error| identify::check_not_a_pointer(&self.path).and(Err(error)))?;
                let parts = names.iter().map(|name| self.path.with_file_name(name));
                let mut parts = parts.filter(|path| path.symlink_metadata().is_ok());
                parts.try_for_each(|path| identify::check_file(&path))
            }
            Format::TensorFlow => {
                let index = with_suffix(&self.path, ".index");
                let data = with_suffix(&self.path, ".data-00000-of-00001");
                [index, data].iter().try_for_each(|path| identify::check_not_a_pointer(path))
            }
        }
    }

    /// A `model.safetensors`, or the index of its shards: whichever is read from that file's folder.
    /// Weights in any other form are written into `scratch`, a tensor at a time and in their own type.
    pub fn to_safetensors(&self, scratch: &Path) -> Result<PathBuf> {
        let is_folders = weights_in(parent_of(&self.path)).is_some_and(|it| it == self.path);
        let tensors = match self.format {
            Format::Safetensors if is_folders => return Ok(self.path.clone()),
            Format::Sharded if is_folders && Shards::open(&self.path).is_ok() => {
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

/// Another tool's checkpoint may lie beside a `config.json` that holds its training settings.
fn describes_a_model(config: &Path) -> bool {
    let config = coord_os::text::decode_lossy(&fs::read(config).unwrap_or_default());
    let keys = ["\"model_type\"", "\"num_hidden_layers\""];
    keys.iter().any(|key| config.contains(key))
}
