//! The weights that a job starts from: a Hugging Face folder's where it has them, else the seed's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coord_checkpoint::{TensorFile, WEIGHTS_FILE, check_finite};
use coord_compute::Backend;
use coord_job::OrRefuse;
use coord_job::random::derive;

use crate::{Stream, Task, Weights};

/// Where a folder of weights and the model disagree.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ImportReport {
    /// The model's tensors that the folder lacks, which come from the seed.
    pub missing: Vec<String>,
    /// The folder's tensors that the model has no place for.
    pub unused: Vec<String>,
}

/// Fills `weights`. A `folder` with a wrong shape or with no matching tensor is refused.
pub fn initialize(
    backend: &mut dyn Backend,
    task: &dyn Task,
    weights: &Weights,
    seed: u64,
    folder: Option<&Path>,
) -> Result<ImportReport> {
    let open = |folder| Import::open(&weights_file(folder)?, task);
    let mut import = folder.map(open).transpose().or_refuse()?;
    let mut staging = Vec::new();
    for (tensor, index) in task.layout().tensors().iter().zip(0..) {
        staging.resize(tensor.range.len(), 0.0);
        if let Some(import) = &mut import
            && let Some(stored) = import.stored_names.get(&tensor.name)
        {
            import.file.read(stored, &tensor.shape, &mut staging).or_refuse()?;
            tensor.arrange(&mut staging);
        } else {
            tensor.init.fill(derive(Stream::Weights.key(seed), index), &mut staging);
        }
        let place = weights.values().slice(tensor.range.clone());
        backend.upload(bytemuck::cast_slice(&staging), &place)?;
    }
    weights.refresh_working(backend)?;
    Ok(import.map(|import| import.report).unwrap_or_default())
}

struct Import {
    file: TensorFile,
    /// The file's name for each of ours.
    stored_names: BTreeMap<String, String>,
    report: ImportReport,
}

impl Import {
    fn open(path: &Path, task: &dyn Task) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let ours = task.layout().tensors();
        let mut stored_names = BTreeMap::new();
        let mut report = ImportReport::default();
        for stored in file.names() {
            let Some(name) = task.imported_name(&stored) else { continue };
            if !ours.iter().any(|tensor| tensor.name == name) {
                report.unused.push(stored);
            } else if name == stored || !stored_names.contains_key(&name) {
                // A tied tensor may be stored under two names, of which ours wins.
                stored_names.insert(name, stored);
            }
        }
        ensure!(
            !stored_names.is_empty(),
            "no tensor in {} belongs to this model (it has names such as {:?}); give \
             --init_checkpoint the weights of the same architecture",
            path.display(),
            &report.unused[..report.unused.len().min(3)]
        );
        let names = ours.iter().map(|tensor| &tensor.name);
        report.missing = names.filter(|name| !stored_names.contains_key(*name)).cloned().collect();
        Ok(Self { file, stored_names, report })
    }
}

/// Refuses a safetensors file as [`initialize`] would, without a device, and one in which a tensor
/// that the model uses holds NaN or infinity.
pub fn check_importable(task: &dyn Task, file: &Path) -> Result<()> {
    let (mut import, mut staging) = (Import::open(file, task)?, Vec::new());
    for tensor in task.layout().tensors() {
        if let Some(stored) = import.stored_names.get(&tensor.name) {
            staging.resize(tensor.range.len(), 0.0);
            import.file.read(stored, &tensor.shape, &mut staging)?;
            if let Err(error) = check_finite(stored, &staging) {
                bail!("{}: {error}. Name weights from before their job diverged", file.display());
            }
        }
    }
    Ok(())
}

fn weights_file(folder: &Path) -> Result<PathBuf> {
    let path = folder.join(WEIGHTS_FILE);
    ensure!(
        path.is_file(),
        "{} does not exist; give --init_checkpoint a folder that Hugging Face's save_pretrained \
         wrote as one safetensors file",
        path.display()
    );
    Ok(path)
}
