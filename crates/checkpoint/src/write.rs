//! Streams a checkpoint to disk, straight from the caller's memory.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_job::Algorithms;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::file::{write_file, write_json};
use crate::manifest::{Counters, FORMAT_VERSION, Manifest, Progress};
use crate::{CONFIG_FILE, MANIFEST_FILE, OPTIMIZER_FILE, WEIGHTS_FILE};

/// The elements of a tensor, which need not all be in one place.
pub trait Values {
    /// Hands over all of them, in order.
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()>;
}

impl<T: AsRef<[f32]> + ?Sized> Values for &T {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        take(self.as_ref())
    }
}

pub struct Tensor<'a, V = &'a [f32]> {
    pub name: String,
    pub shape: &'a [usize],
    /// Row-major.
    pub values: V,
    /// Whether `values` is the transpose of the matrix to be written.
    pub transposed: bool,
}

/// The transpose of a matrix whose rows have `width` elements.
pub fn transpose(values: &[f32], width: usize) -> Vec<f32> {
    /// Rows that are read together, so that the writes fill whole cache lines.
    const BAND: usize = 16;
    let mut result = vec![0.0; values.len()];
    for (band, first) in values.chunks(BAND * width).zip((0..).step_by(BAND)) {
        for (column, target) in result.chunks_mut(values.len() / width).enumerate() {
            for (value, row) in target[first..].iter_mut().zip(band.chunks(width)) {
                *value = row[column];
            }
        }
    }
    result
}

pub struct Checkpoint<'a, V = &'a [f32]> {
    pub progress: Progress,
    pub counters: Option<Counters>,
    pub algorithms: Algorithms,
    /// What `config.json` holds.
    pub config: &'a serde_json::Value,
    pub weights: Vec<Tensor<'a, V>>,
    pub optimizer: Vec<Tensor<'a, V>>,
}

impl<V: Values> Checkpoint<'_, V> {
    /// Writes into `dir`, which is made if need be. A write that is cut short leaves a folder that
    /// [`verify`](crate::verify) rejects. Syncing and renaming into place are the caller's.
    pub fn write(&self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let files = BTreeMap::from([
            write_file(dir, CONFIG_FILE, |file| write_json(file, self.config))?,
            write_file(dir, WEIGHTS_FILE, |file| write_tensors(file, &self.weights))?,
            write_file(dir, OPTIMIZER_FILE, |file| write_tensors(file, &self.optimizer))?,
        ]);
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            job: None,
            progress: self.progress,
            optimizer: self.counters,
            algorithms: self.algorithms.clone(),
            files,
        };
        write_file(dir, MANIFEST_FILE, |file| write_json(file, &manifest))?;
        Ok(())
    }
}

fn write_tensors(file: &mut dyn Write, tensors: &[Tensor<'_, impl Values>]) -> Result<()> {
    let shapes = tensors.iter().map(|tensor| (&tensor.name[..], tensor.shape));
    file.write_all(&header(shapes, Dtype::F32)?)?;
    tensors.iter().try_for_each(|tensor| write_tensor(file, tensor))
}

pub(crate) fn write_tensor(file: &mut dyn Write, tensor: &Tensor<'_, impl Values>) -> Result<()> {
    let mut len = 0;
    let mut whole = Vec::new();
    tensor.values.each_run(&mut |run| {
        len += run.len();
        if tensor.transposed {
            whole.extend_from_slice(run);
            return Ok(());
        }
        Ok(file.write_all(bytemuck::cast_slice(run))?)
    })?;
    let Tensor { name, shape, .. } = tensor;
    ensure!(len == shape.iter().product::<usize>(), "{name} has {len} elements, not {shape:?}");
    if tensor.transposed {
        file.write_all(bytemuck::cast_slice(&transpose(&whole, shape[0])))?;
    }
    Ok(())
}

/// All of a safetensors file that comes before the values of these tensors.
pub(crate) fn header<'a>(
    tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
    dtype: Dtype,
) -> Result<Vec<u8>> {
    let mut end = 0;
    let entries = tensors.map(|(name, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.to_owned(), TensorInfo { dtype, shape: shape.into(), data_offsets: (start, end) })
    });
    let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), entries.collect())?)?;
    // Readers that map the file need the data aligned.
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
}
