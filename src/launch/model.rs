//! Which model the flags ask for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_checkpoint::{CONFIG_FILE, MODEL_FILES, WEIGHTS_FILE};
use coord_job::ModelSpec;
use coord_model::bert;

use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

/// That of Google's English models.
const DEFAULT_VOCAB_SIZE: usize = 30_522;

pub struct ModelSource {
    shape: Shape,
    /// A Hugging Face folder.
    weights: Option<PathBuf>,
}

enum Shape {
    /// Its vocabulary size follows the data.
    Preset(String),
    Config(ModelSpec),
}

impl ModelSource {
    pub fn find(flags: &LaunchFlags) -> Result<Self> {
        let weights = flags.init_checkpoint.clone();
        if let Some(folder) = &weights {
            ensure!(
                folder.join(WEIGHTS_FILE).is_file(),
                "--init_checkpoint {}: there is no {WEIGHTS_FILE} there. Name a Hugging Face model folder, as save_pretrained writes it",
                folder.display()
            );
        }
        let shape = match (&flags.arch, &flags.bert_config_file, &weights) {
            (Some(arch), ..) => {
                bert::preset(arch, DEFAULT_VOCAB_SIZE).map(|_| Shape::Preset(arch.clone()))?
            }
            (_, Some(path), _) => Shape::Config(read_config(path)?),
            (_, _, Some(folder)) => Shape::Config(read_config(&folder.join(CONFIG_FILE))?),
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

    pub fn weight_files(&self) -> Vec<PathBuf> {
        MODEL_FILES.iter().filter_map(|name| self.beside_weights(name)).collect()
    }

    /// The file of this name in the `--init_checkpoint` folder, if there is one.
    pub fn beside_weights(&self, name: &str) -> Option<PathBuf> {
        self.weights.as_ref().map(|folder| folder.join(name)).filter(|path| path.is_file())
    }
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
