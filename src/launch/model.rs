//! Which model the flags ask for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coord_checkpoint::CONFIG_FILE;
use coord_import::{Hub, Pretrained};
use coord_job::ModelSpec;
use coord_model::bert;

use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

/// That of Google's English models.
const DEFAULT_VOCAB_SIZE: usize = 30_522;

pub struct ModelSource {
    shape: Shape,
    weights: Option<Pretrained>,
}

enum Shape {
    /// Its vocabulary size follows the data.
    Preset(String),
    Config(ModelSpec),
}

impl ModelSource {
    pub fn find(flags: &LaunchFlags) -> Result<Self> {
        let weights = flags.init_checkpoint.as_deref().map(find_weights).transpose()?;
        let own_config = weights.as_ref().and_then(|weights| weights.beside(CONFIG_FILE));
        let shape = match (&flags.arch, &flags.bert_config_file, &own_config) {
            (Some(arch), ..) => {
                bert::preset(arch, DEFAULT_VOCAB_SIZE).map(|_| Shape::Preset(arch.clone()))?
            }
            (_, Some(path), _) | (_, _, Some(path)) => Shape::Config(read_config(path)?),
            _ => bail!(
                "no model is named. Give --arch (such as bert_tiny or bert_base) or --bert_config_file"
            ),
        };
        Ok(Self { shape, weights })
    }

    pub fn spec(&self, vocabulary_size: Option<usize>) -> Result<ModelSpec> {
        match &self.shape {
            Shape::Preset(arch) => {
                bert::preset(arch, vocabulary_size.unwrap_or(DEFAULT_VOCAB_SIZE))
            }
            Shape::Config(spec) => Ok(spec.clone()),
        }
    }

    /// Weights of the right shapes may still have been trained for other arithmetic.
    pub fn check_against_weights(&self, spec: &ModelSpec) -> Result<()> {
        let Some(path) = self.beside_weights(CONFIG_FILE) else { return Ok(()) };
        let theirs = read_config(&path)?;
        let difference = |key: &str| {
            let (ours, theirs) = (&spec.config[key], &theirs.config[key]);
            (ours != theirs).then(|| {
                format!("{key} is {ours}, but {theirs} in {}. Without --arch and --bert_config_file, that file is used", path.display())
            })
        };
        if let Some(difference) = difference("num_attention_heads") {
            bail!(difference);
        }
        for difference in ["hidden_act", "layer_norm_eps"].into_iter().filter_map(difference) {
            tracing::warn!("{difference}");
        }
        Ok(())
    }

    /// The first weights, as ranks read them. Other formats are converted into `scratch`.
    pub fn weight_files(&self, scratch: &Path) -> Result<Vec<PathBuf>> {
        let convert = |weights: &Pretrained| {
            let name = || format!("--init_checkpoint {}", weights.path().display());
            weights.to_safetensors(scratch).with_context(name)
        };
        self.weights.iter().map(convert).collect()
    }

    /// The file of this name beside the `--init_checkpoint`, if there is one.
    pub fn beside_weights(&self, name: &str) -> Option<PathBuf> {
        self.weights.as_ref()?.beside(name)
    }
}

fn find_weights(name: &Path) -> Result<Pretrained> {
    let hub = Hub::new(|variable| std::env::var(variable).ok());
    Pretrained::find(name, &hub).with_context(|| format!("--init_checkpoint {}", name.display()))
}

fn read_config(path: &Path) -> Result<ModelSpec> {
    bert::from_json(&small_file::read_text(path)?).with_context(|| path.display().to_string())
}

/// A size in the model's configuration, by Hugging Face's name for it.
pub fn dimension(spec: &ModelSpec, name: &str) -> Result<usize> {
    spec.config[name]
        .as_u64()
        .map(|size| size as usize)
        .with_context(|| format!("the model has no {name}"))
}
