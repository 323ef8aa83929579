//! Reads a safetensors file one tensor at a time.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

/// The format's own limit.
pub(crate) const MAX_HEADER_BYTES: u64 = 100_000_000;
const WIDENED_AT_ONCE: usize = 1 << 15;
const PART_LEN: usize = 1 << 20;

/// Cuts a tensor's elements into parts of a few megabytes, since one table may take gigabytes.
pub fn parts(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PART_LEN).map(move |start| start..len.min(start + PART_LEN))
}

pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let mut file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
        let (header, data_start) = read_header(&mut file)
            .with_context(|| format!("{shown} is not a whole safetensors file"))?;
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }

    /// In the order in which the tensors are stored.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| &info.shape[..])
    }

    /// Fills `values`, which has the size of `shape`, from a tensor of f32, f16 or bf16.
    /// A tensor of another shape is an error.
    pub fn read(&mut self, name: &str, shape: &[usize], values: &mut [f32]) -> Result<()> {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        self.read_part(name, shape, 0, values)
    }

    /// Likewise, from the tensor's element `start` on.
    pub fn read_part(
        &mut self,
        name: &str,
        shape: &[usize],
        start: usize,
        values: &mut [f32],
    ) -> Result<()> {
        assert!(start + values.len() <= shape.iter().product());
        self.fill(name, shape, start, values)
            .with_context(|| format!("cannot read tensor {name} of {}", self.path.display()))
    }

    fn fill(
        &mut self,
        name: &str,
        shape: &[usize],
        start: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let info = self.header.info(name).context("the file has no such tensor")?;
        ensure!(
            info.shape == shape,
            "its shape is {:?}, and the model needs {shape:?}; use the configuration that these \
             weights were made with",
            info.shape
        );
        let offset = info.data_offsets.0 + start * info.dtype.bitsize() / 8;
        self.file.seek(SeekFrom::Start(self.data_start + offset as u64))?;
        match info.dtype {
            Dtype::F32 => Ok(self.file.read_exact(bytemuck::cast_slice_mut(values))?),
            Dtype::F16 => widen(&mut self.file, values, |bits| f16::from_bits(bits).to_f32()),
            Dtype::BF16 => widen(&mut self.file, values, |bits| bf16::from_bits(bits).to_f32()),
            other => bail!("it holds {other:?}; save it as F32, F16 or BF16"),
        }
    }
}

/// Returns the header and the offset of the data.
fn read_header(file: &mut File) -> Result<(Metadata, u64)> {
    let file_bytes = file.metadata()?.len();
    let mut length = [0; size_of::<u64>()];
    file.read_exact(&mut length).context("it has no header")?;
    let header_bytes = u64::from_le_bytes(length);
    ensure!(
        header_bytes <= MAX_HEADER_BYTES.min(file_bytes),
        "it has {file_bytes} bytes, and its first eight announce a header of {header_bytes} \
         (the limit is {MAX_HEADER_BYTES})"
    );
    let mut text = vec![0; header_bytes as usize];
    file.read_exact(&mut text).context("its header is cut short")?;
    let header: Metadata = serde_json::from_slice(&text).context("its header does not parse")?;
    let data_start = file.stream_position()?;
    let expected = data_start.saturating_add(header.data_len() as u64);
    ensure!(expected == file_bytes, "it has {file_bytes} bytes, and its header says {expected}");
    Ok((header, data_start))
}

fn widen(file: &mut File, values: &mut [f32], convert: impl Fn(u16) -> f32) -> Result<()> {
    let mut narrow = vec![0_u16; values.len().min(WIDENED_AT_ONCE)];
    for chunk in values.chunks_mut(WIDENED_AT_ONCE) {
        file.read_exact(bytemuck::cast_slice_mut(&mut narrow[..chunk.len()]))?;
        for (value, &bits) in chunk.iter_mut().zip(&narrow) {
            *value = convert(bits);
        }
    }
    Ok(())
}
