//! A trained model with its tokenizer, as `coord fill-mask` and `coord generate` open it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::CONFIG_FILE;
use coord_compute::Backend;
use coord_cpu::CpuBackend;
use coord_data::find_weights;
use coord_import::Pretrained;
use coord_job::{ModelSpec, OrRefuse, Refusal};
use coord_model::{Registry, Trained, positions};
use coord_shard_tool::Tokenizer;

use crate::model::{dimension, read_config};

/// Memory sets the pace of one text, and more threads than this only wait for it.
const MOST_THREADS: usize = 8;

pub struct SavedModel<'a> {
    /// As the user named it.
    name: &'a Path,
    registry: &'a Registry,
    pub weights: Pretrained,
    spec: ModelSpec,
    pub tokenizer: Tokenizer,
}

impl<'a> SavedModel<'a> {
    /// `check` may refuse the model before its weights are fetched.
    pub fn open(
        name: &'a Path,
        registry: &'a Registry,
        check: impl Fn(&ModelSpec) -> Result<()>,
    ) -> Result<Self> {
        let read = |config: &Path| {
            read_config(config, registry).and_then(|spec| check(&spec).map(|()| spec))
        };
        let weights = find_weights(name, &|config| read(config).map(drop));
        let weights = weights.with_context(|| name.display().to_string())?;
        weights.check_files()?;
        let config = weights.beside(CONFIG_FILE);
        let config =
            config.with_context(|| format!("{} holds no {CONFIG_FILE}", name.display()))?;
        let spec = read(&config)?;
        let tokenizer = Tokenizer::load(config.parent().unwrap_or(name), None)?;
        Ok(Self { name, registry, weights, spec, tokenizer })
    }

    /// Refuses a text that the model cannot read, and returns how many more tokens it has positions for.
    pub fn room_after(&self, tokens: &[u32]) -> Result<usize> {
        let rows = dimension(&self.spec, "vocab_size")?;
        let largest = tokens.iter().copied().max().unwrap_or(0);
        ensure!(
            (largest as usize) < rows,
            "the text holds the token {:?}, whose id {largest} is beyond the model's vocab_size of {rows}",
            self.tokenizer.decode(&[largest])
        );
        let positions = positions(&self.spec)?;
        let length = tokens.len();
        ensure!(
            length <= positions,
            "the text is {length} tokens long, and the model has {positions} positions. Shorten it"
        );
        Ok(positions - length)
    }

    /// Gives `work` a CPU and the model. Its errors get the model's name.
    pub fn run<T>(
        &self,
        work: impl FnOnce(Box<dyn Backend>, Trained<'_>) -> Result<T>,
    ) -> Result<T> {
        let scratch =
            coord_os::temporary::Folder::new().context("cannot make a temporary folder")?;
        let file = self.weights.to_safetensors(scratch.path()).or_refuse()?;
        let folder = file.parent().context("the weights lie in no folder")?;
        let threads =
            std::thread::available_parallelism().map_or(1, |count| count.get().min(MOST_THREADS));
        let model = Trained { registry: self.registry, spec: &self.spec, folder };
        let result = work(Box::new(CpuBackend::new(threads)?), model).map_err(|error| match error
            .downcast()
        {
            // The file may be a conversion, which the user has never seen.
            Ok(Refusal(message)) => {
                let [own, read] =
                    [self.weights.path(), &file].map(|path| path.display().to_string());
                Refusal(message.replace(&read, &own)).into()
            }
            Err(error) => error,
        });
        result.with_context(|| self.name.display().to_string())
    }
}
