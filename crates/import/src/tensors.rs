//! What the formats have in common, and the one safetensors file that each becomes.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_os::files::{FileExt, cannot_write};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

pub const MAX_DIMENSIONS: usize = 8;

/// A tensor whose values are read only when their turn comes, so that memory holds one at a time.
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Gives the values, row-major.
    pub load: Box<dyn FnOnce() -> Result<Vec<u8>>>,
}

fn element_bytes(dtype: Dtype) -> usize {
    dtype.bitsize() / 8
}

pub fn byte_count(dtype: Dtype, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MAX_DIMENSIONS, "it has over {MAX_DIMENSIONS} dimensions");
    let bytes = shape.iter().try_fold(element_bytes(dtype), |bytes, &size| bytes.checked_mul(size));
    bytes.with_context(|| format!("its shape {shape:?} is impossible"))
}

/// Allocates no more than the file holds.
pub fn read_range(file: &File, offset: u64, length: u64) -> Result<Vec<u8>> {
    let size = file.metadata()?.len();
    ensure!(
        offset.checked_add(length).is_some_and(|end| end <= size),
        "{length} bytes at byte {offset} lie beyond the file's end at {size}; copy it again"
    );
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

/// Where a tensor's elements lie in a flat store.
pub struct View {
    pub start: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl View {
    /// The view's elements in row-major order. `read` gives a range of the store's `store_bytes`,
    /// and is asked only for the view's own, since one store may hold a whole model.
    pub fn gather(
        &self,
        dtype: Dtype,
        store_bytes: u64,
        read: impl FnOnce(Range<u64>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let width = element_bytes(dtype);
        let bytes = byte_count(dtype, &self.shape)?;
        if bytes == 0 {
            return Ok(Vec::new());
        }
        let last =
            self.shape.iter().zip(&self.strides).try_fold(self.start, |at, (size, stride)| {
                at.checked_add((size - 1).checked_mul(*stride)?)
            });
        let fits = |last: &usize| {
            self.shape.len() == self.strides.len()
                && bytes as u64 <= store_bytes
                && (*last as u64) < store_bytes / width as u64
        };
        let last = last.filter(fits).context("it reaches beyond its storage")?;
        let span = read((self.start * width) as u64..((last + 1) * width) as u64)?;
        if self.is_row_major() {
            return Ok(span);
        }
        let mut gathered = Vec::with_capacity(bytes);
        append(&mut gathered, &span, &self.shape, &self.strides, width);
        Ok(gathered)
    }

    fn is_row_major(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        axes.try_fold(1, |next, (size, &stride)| (stride == next).then_some(next * size)).is_some()
    }
}

fn append(output: &mut Vec<u8>, store: &[u8], shape: &[usize], strides: &[usize], width: usize) {
    match (shape, strides) {
        ([size], [1]) => output.extend_from_slice(&store[..size * width]),
        ([size, shape @ ..], [stride, strides @ ..]) => {
            for index in 0..*size {
                append(output, &store[index * stride * width..], shape, strides, width);
            }
        }
        _ => output.extend_from_slice(&store[..width]),
    }
}

pub fn write(tensors: Vec<Tensor>, path: &Path) -> Result<()> {
    let header = header(&tensors)?;
    let unwritable = || cannot_write(path);
    let mut file = BufWriter::new(File::create(path).with_context(unwritable)?);
    file.write_all(&(header.len() as u64).to_le_bytes()).with_context(unwritable)?;
    file.write_all(&header).with_context(unwritable)?;
    for Tensor { name, dtype, shape, load } in tensors {
        let size = byte_count(dtype, &shape)?;
        let values = load().with_context(|| format!("cannot read tensor {name}"))?;
        ensure!(values.len() == size, "tensor {name} has {} bytes, not {size}", values.len());
        file.write_all(&values).with_context(unwritable)?;
    }
    file.flush().with_context(unwritable)
}

fn header(tensors: &[Tensor]) -> Result<Vec<u8>> {
    ensure!(!tensors.is_empty(), "it holds no tensor of 32- or 16-bit floats");
    let mut entries = Vec::new();
    let mut names = HashSet::new();
    let mut start = 0_usize;
    for Tensor { name, dtype, shape, .. } in tensors {
        ensure!(names.insert(name), "it holds two tensors named {name}");
        let size = byte_count(*dtype, shape).with_context(|| format!("tensor {name}"))?;
        let end = start.checked_add(size).context("its tensors are impossibly large")?;
        let info = TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) };
        entries.push((name.clone(), info));
        start = end;
    }
    let mut header = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}
