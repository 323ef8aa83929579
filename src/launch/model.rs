//! Which model the flags ask for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use coord_checkpoint::CONFIG_FILE;
use coord_import::{Hub, Pretrained};
use coord_job::{ModelSpec, TokenFormat, TokenLayout};
pub use coord_model::positions;
use coord_model::{Catalogue, Choices, Registry, Task};

use crate::cli::launch_flags::LaunchFlags;
use crate::objects::download_weights;
use crate::small_file;

/// That of Google's English models.
pub const DEFAULT_VOCAB_SIZE: usize = 30_522;

pub struct ModelSource {
    registry: Registry,
    shape: Shape,
    choices: Choices,
    weights: Option<Pretrained>,
}

enum Shape {
    /// Its vocabulary size follows the data.
    Preset(String),
    Config(ModelSpec),
}

impl ModelSource {
    pub fn find(flags: &LaunchFlags, registry: &Registry) -> Result<Self> {
        let weights = flags.init_checkpoint.as_deref().map(find_weights).transpose()?;
        let own_config = weights.as_ref().and_then(|weights| weights.beside(CONFIG_FILE));
        let shape = match (&flags.arch, &flags.bert_config_file, &own_config) {
            (Some(arch), ..) => Shape::Preset(arch.clone()),
            (_, Some(path), _) | (_, _, Some(path)) => Shape::Config(read_config(path, registry)?),
            _ => bail!(
                "no model is named. Give --arch (such as bert_tiny or bert_base) or --bert_config_file"
            ),
        };
        let (task, loss) = (flags.task.clone(), flags.loss.clone());
        let choices = Choices { task, loss, changes: flags.model_changes.clone(), tokens: None };
        let source = Self { registry: registry.clone(), shape, choices, weights };
        source.spec(None, None).map(|_| source)
    }

    /// `tokens` is the format of the job's shards, unless their masks are stored.
    pub fn spec(
        &self,
        vocabulary_size: Option<usize>,
        tokens: Option<TokenFormat>,
    ) -> Result<ModelSpec> {
        let catalogue = Catalogue(&self.registry);
        let base = match &self.shape {
            Shape::Preset(arch) => {
                let specials = tokens.map(|format| format.specials);
                &catalogue.preset(arch, vocabulary_size.unwrap_or(DEFAULT_VOCAB_SIZE), specials)?
            }
            Shape::Config(spec) => spec,
        };
        catalogue.choose(base, &Choices { tokens, ..self.choices.clone() })
    }

    /// The token shards that the task wants of raw text, or `None` for records with stored masks.
    pub fn text_layout(&self) -> Result<Option<TokenLayout>> {
        Ok(Catalogue(&self.registry).text_layout(&self.spec(None, None)?))
    }

    /// A rank would find the same faults, but in its own copy. `files` are those of
    /// [`Self::weight_files`].
    pub fn check_importable(&self, files: &[PathBuf], task: &dyn Task) -> Result<()> {
        self.weights.iter().zip(files).try_for_each(|(weights, file)| {
            coord_model::check_importable(task, file).map_err(|error| {
                // The file may be a conversion, which the user has never seen.
                let [own, read] = [weights.path(), file].map(|path| path.display().to_string());
                anyhow!("--init_checkpoint: {}", format!("{error:#}").replace(&read, &own))
            })
        })
    }

    /// Weights of the right shapes may still have been trained for other arithmetic.
    pub fn check_against_weights(&self, spec: &ModelSpec) -> Result<()> {
        let Some(path) = self.beside_weights(CONFIG_FILE) else { return Ok(()) };
        let theirs = read_config(&path, &self.registry)?;
        let difference = |key: &str| {
            let (ours, theirs) = (&spec.config[key], &theirs.config[key]);
            (ours != theirs).then(|| {
                format!("{key} is {ours}, but {theirs} in {}. Without --arch and --bert_config_file, that file is used", path.display())
            })
        };
        let decisive = ["model_type", "num_attention_heads", "post_ln", "pad_token_id"];
        if let Some(difference) = decisive.into_iter().find_map(difference) {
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
    let found = download_weights(name).and_then(|path| Pretrained::find(&path, &hub));
    found.with_context(|| format!("--init_checkpoint {}", name.display()))
}

pub fn read_config(path: &Path, registry: &Registry) -> Result<ModelSpec> {
    Catalogue(registry)
        .parse(&small_file::read_text(path)?)
        .with_context(|| path.display().to_string())
}

/// A size in the model's configuration, by Hugging Face's name for it.
pub fn dimension(spec: &ModelSpec, name: &str) -> Result<usize> {
    spec.config[name]
        .as_u64()
        .map(|size| size as usize)
        .with_context(|| format!("the model has no {name}"))
}
