//! The weights that a job starts from: a Hugging Face folder's where it has them, else the seed's.

mod names;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_checkpoint::{Shards, WEIGHTS_FILE, check_finite, parts, weights_in};
use coord_compute::{Backend, Buffer};
use coord_job::random::derive;
use coord_job::{OrRefuse, first_few};

use self::names::Mapping;
use crate::layout::StoredTensor;
use crate::{Assembly, Layout, Stream, Weights};

/// Where a folder of weights and the model disagree.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ImportReport {
    /// The model's tensors that the folder lacks, which come from the seed.
    pub missing: Vec<String>,
    /// The folder's tensors that the model has no place for.
    pub unused: Vec<String>,
}

impl ImportReport {
    pub fn warn(&self) {
        const NAMES_SHOWN: usize = 12;
        for (what, names) in [
            ("lacks these tensors, which start from the seed", &self.missing),
            ("holds these tensors, which the model does not use", &self.unused),
        ] {
            if !names.is_empty() {
                tracing::warn!("--init_checkpoint {what}: {}", first_few(names, NAMES_SHOWN));
            }
        }
    }
}

/// Fills `weights`, and makes the checks of [`check_importable`] in the same reading of the file.
pub(crate) fn initialize_checked(
    backend: &mut dyn Backend,
    assembly: &Assembly,
    weights: &Weights,
    folder: &Path,
) -> Result<ImportReport> {
    let import = weights_file(folder).and_then(|file| Import::open(&file, assembly, true));
    InitialWeights { layout: &assembly.layout, seed: 0, import: Some(import.or_refuse()?) }
        .fill(backend, weights)
}

/// Refuses a safetensors file or index unless the model, given its tensors, computes what the file's
/// own model did. Heads may be missing or left over. It needs no device.
pub fn check_importable(assembly: &Assembly, file: &Path) -> Result<()> {
    let mut import = Import::open(file, assembly, true)?;
    let mut staging = Vec::new();
    for tensor in assembly.layout.tensors() {
        for part in parts(tensor.range.len()) {
            staging.resize(part.len(), 0.0);
            import.read(tensor, part.start, &mut staging)?;
        }
    }
    Ok(())
}

/// Gives any part of any tensor, so that a rank need make only its own.
pub struct InitialWeights<'a> {
    layout: &'a Layout,
    seed: u64,
    import: Option<Import>,
}

impl<'a> InitialWeights<'a> {
    /// A `folder` with a wrong shape or with no matching tensor is refused; the rest is for
    /// [`check_importable`] to judge, once, before a job begins.
    pub fn open(assembly: &'a Assembly, seed: u64, folder: Option<&Path>) -> Result<Self> {
        let open = |folder| Import::open(&weights_file(folder)?, assembly, false);
        Ok(Self {
            layout: &assembly.layout,
            seed,
            import: folder.map(open).transpose().or_refuse()?,
        })
    }

    /// Fills `place` from the layout's tensor number `index`, from its element `first` on. That is
    /// even, and a transposed tensor is taken whole.
    pub fn load(
        &mut self,
        backend: &mut dyn Backend,
        index: usize,
        first: usize,
        place: &Buffer,
    ) -> Result<()> {
        let tensor = &self.layout.tensors()[index];
        let key = derive(Stream::Weights.key(self.seed), index as u64);
        match self.import.as_mut().filter(|import| import.has(tensor)) {
            Some(import) => tensor.upload(backend, place, |start, values| {
                import.read(tensor, first + start, values).or_refuse()
            }),
            None => upload_parts(backend, place, |start, values| {
                tensor.init.fill(key, first + start, values);
                Ok(())
            }),
        }
    }

    /// `None` without a folder.
    pub fn report(&self) -> Option<&ImportReport> {
        self.import.as_ref().map(|import| &import.mapping.report)
    }

    /// Loads every tensor.
    pub fn fill(mut self, backend: &mut dyn Backend, weights: &Weights) -> Result<ImportReport> {
        for (index, tensor) in self.layout.tensors().iter().enumerate() {
            self.load(backend, index, 0, &weights.values().slice(tensor.range.clone()))?;
        }
        weights.refresh_working(backend)?;
        Ok(self.import.map(|import| import.mapping.report).unwrap_or_default())
    }
}

impl StoredTensor {
    /// Fills `place` with what `read` gives, from each start on, in the order of a file.
    pub fn upload(
        &self,
        backend: &mut dyn Backend,
        place: &Buffer,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if !self.transposed {
            return upload_parts(backend, place, read);
        }
        let mut values = vec![0.0; place.len()];
        read(0, &mut values)?;
        self.arrange(&mut values);
        backend.upload(bytemuck::cast_slice(&values), place)
    }
}

/// Fills `place` with what `read` gives from each start on, a few megabytes at a time.
pub fn upload_parts(
    backend: &mut dyn Backend,
    place: &Buffer,
    mut read: impl FnMut(usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let mut staging = Vec::new();
    parts(place.len()).try_for_each(|part| {
        staging.resize(part.len(), 0.0);
        read(part.start, &mut staging)?;
        backend.upload(bytemuck::cast_slice(&staging), &place.slice(part))
    })
}

struct Import {
    file: Shards,
    /// The file, for messages.
    shown: String,
    mapping: Mapping,
    is_checked: bool,
}

impl Import {
    fn open(path: &Path, assembly: &Assembly, is_checked: bool) -> Result<Self> {
        let file = Shards::open(path)?;
        let shown = path.display().to_string();
        let mapping = Mapping::new(&file.names(), assembly);
        check_not_transposed(&file, &mapping, assembly, &shown)?;
        if is_checked || mapping.stored_names.is_empty() {
            mapping.check(&shown)?;
        }
        let import = Self { file, shown, mapping, is_checked };
        import.check_vocabulary_size(assembly).map(|()| import)
    }

    /// NVIDIA's and other scripts pad the vocabulary, and leave their configuration as it was.
    fn check_vocabulary_size(&self, assembly: &Assembly) -> Result<()> {
        if let Some(words) = assembly.layout.tensors().first()
            && let Some(stored) = self.mapping.stored_names.get(&words.name).map(|names| &names[0])
            && let (&[rows, width], Some(&[stored_rows, stored_width])) =
                (&words.shape[..], self.file.shape(stored))
            && assembly.exported_config["vocab_size"] == rows
            && stored_width == width
            && (rows + 1..=rows.next_multiple_of(128)).contains(&stored_rows)
            && stored_rows.is_multiple_of(8)
        {
            bail!(
                "{stored} of {} has {stored_rows} rows, and the model's vocab_size is {rows}. If the vocabulary is the same and was padded, change that in its configuration, or launch with --model_changes '{{\"vocab_size\": {stored_rows}}}'",
                self.shown
            );
        }
        Ok(())
    }

    fn has(&self, tensor: &StoredTensor) -> bool {
        self.mapping.stored_names.contains_key(&tensor.name)
    }

    /// Fills `values` from the tensor's element `start` on, if the file has the tensor.
    fn read(&mut self, tensor: &StoredTensor, start: usize, values: &mut [f32]) -> Result<()> {
        let names = self.mapping.stored_names.get(&tensor.name);
        let Some((stored, twins)) = names.and_then(|names| names.split_first()) else {
            return Ok(());
        };
        self.file.read_part(stored, &tensor.shape, start, values)?;
        if !self.is_checked {
            return Ok(());
        }
        if let Err(error) = check_finite(stored, values) {
            bail!("{}: {error}. Name weights from before their job diverged", self.shown);
        }
        for twin in twins {
            let mut others = vec![0.0; values.len()];
            self.file.read_part(twin, &tensor.shape, start, &mut others)?;
            ensure!(
                others == values,
                "{twin} differs from {stored} in {}, and the model has one tensor for both. Name weights that were trained with the two tied",
                self.shown
            );
        }
        Ok(())
    }
}

/// nanoGPT uses GPT-2's names for another model, so loading its matrices transposed is not enough.
fn check_not_transposed(
    file: &Shards,
    mapping: &Mapping,
    assembly: &Assembly,
    shown: &str,
) -> Result<()> {
    let fused =
        assembly.layout.tensors().iter().filter(|it| it.name.ends_with("attn.c_attn.weight"));
    let mut transposed = fused.filter_map(|tensor| {
        let name = mapping.stored_names.get(&tensor.name)?.first()?;
        let shape = file.shape(name)?;
        (shape != &tensor.shape[..] && shape.iter().rev().eq(&tensor.shape)).then_some(name)
    });
    match transposed.next() {
        Some(name) => bail!(
            "{name} of {shown} is transposed, as nanoGPT saves it. Convert the model to transformers' GPT2LMHeadModel: transpose each c_attn, c_proj and c_fc weight, give zeros for any missing bias, set activation_function to \"gelu\", and call save_pretrained"
        ),
        None => Ok(()),
    }
}

fn weights_file(folder: &Path) -> Result<PathBuf> {
    weights_in(folder).with_context(|| {
        format!(
            "{} does not exist; give --init_checkpoint a folder that Hugging Face's save_pretrained wrote",
            folder.join(WEIGHTS_FILE).display()
        )
    })
}
