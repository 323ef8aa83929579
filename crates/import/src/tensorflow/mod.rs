//! TensorFlow's checkpoints: `PREFIX.index` says where in `PREFIX.data-*` each variable lies.

mod names;
mod table;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use safetensors::Dtype;

use crate::tensors::{Tensor, View, byte_count, read_range};

const MAX_INDEX_BYTES: u64 = 64 << 20;

#[derive(Message)]
struct Header {
    #[prost(int32, tag = "1")]
    shards: i32,
    #[prost(bool, tag = "2")]
    is_big_endian: bool,
}

#[derive(Message)]
struct Variable {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, required, tag = "2")]
    shape: Shape,
    #[prost(int32, tag = "3")]
    shard: i32,
    #[prost(uint64, tag = "4")]
    offset: u64,
    #[prost(uint64, tag = "5")]
    size: u64,
    #[prost(fixed32, tag = "6")]
    checksum: u32,
    #[prost(bytes = "vec", repeated, tag = "7")]
    slices: Vec<Vec<u8>>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "2")]
    dimensions: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(uint64, tag = "1")]
    size: u64,
}

pub fn with_suffix(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// The weights, under Hugging Face's names and in its layout.
pub fn tensors(prefix: &Path) -> Result<Vec<Tensor>> {
    let index = with_suffix(prefix, ".index");
    let entries = read_index(&index).with_context(|| {
        format!("{} is damaged, or is not a checkpoint's index. Copy it again", index.display())
    })?;
    let [(first_key, header), variables @ ..] = &entries[..] else { bail!("it is empty") };
    ensure!(first_key.is_empty(), "{} has no header", index.display());
    let header = Header::decode(&header[..])?;
    ensure!(!header.is_big_endian, "it was written on a big-endian machine");
    let mut tensors = Vec::new();
    // The pieces of a partitioned variable have keys that start with a zero.
    for (key, value) in variables.iter().filter(|(key, _)| key.first() != Some(&0)) {
        let name = String::from_utf8_lossy(key);
        ensure!(
            name != "_CHECKPOINTABLE_OBJECT_GRAPH",
            "it was written by tf.train.Checkpoint, whose variables lack Google's names. Convert it to a Hugging Face folder"
        );
        let variable = Variable::decode(&value[..]).with_context(|| name.to_string())?;
        let data = format!(".data-{:05}-of-{:05}", variable.shard, header.shards);
        let weight = variable.into_weight(&name, with_suffix(prefix, &data));
        tensors.extend(weight.with_context(|| format!("variable {name}"))?);
    }
    Ok(tensors)
}

fn read_index(path: &Path) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(size <= MAX_INDEX_BYTES, "it has {size} bytes, and the limit is {MAX_INDEX_BYTES}");
    table::entries(&read_range(&file, 0, size)?)
}

impl Variable {
    /// `None` for an optimizer's state, and for scalars such as the step and the loss scale.
    fn into_weight(self, name: &str, data: PathBuf) -> Result<Option<Tensor>> {
        let mut shape: Vec<_> = self.shape.dimensions.iter().map(|d| d.size as usize).collect();
        let Some(renamed) = names::rename(name).filter(|_| !shape.is_empty()) else {
            return Ok(None);
        };
        ensure!(self.slices.is_empty(), "it is partitioned. Save it without a partitioner");
        let dtype = match self.dtype {
            1 => Dtype::F32,
            14 => Dtype::BF16,
            19 => Dtype::F16,
            2 => bail!("it holds float64. Save it as float32"),
            _ => return Ok(None),
        };
        ensure!(byte_count(dtype, &shape)? as u64 == self.size, "its size does not fit its shape");
        let is_kernel = name.rsplit('/').next() == Some("kernel");
        let transposed = (is_kernel && shape.len() == 2).then(|| {
            shape.reverse();
            View { start: 0, shape: shape.clone(), strides: vec![1, shape[0]] }
        });
        let load = Box::new(move || {
            let values = self.read(&data).with_context(|| data.display().to_string())?;
            match transposed {
                Some(view) => view.gather(dtype, values.len() as u64, |_all| Ok(values)),
                None => Ok(values),
            }
        });
        Ok(Some(Tensor { name: renamed, dtype, shape, load }))
    }

    fn read(&self, data: &Path) -> Result<Vec<u8>> {
        let values = read_range(&File::open(data)?, self.offset, self.size)?;
        ensure!(
            table::masked_checksum(&values) == self.checksum,
            "the values at byte {} do not match their checksum; copy the file again",
            self.offset
        );
        Ok(values)
    }
}

/// The checkpoint that a folder's `checkpoint` file calls the latest.
pub fn latest_in(folder: &Path) -> Option<PathBuf> {
    let state = coord_os::text::read(folder.join("checkpoint")).ok()?;
    let named = state.lines().find_map(|line| line.strip_prefix("model_checkpoint_path:"))?;
    let named = Path::new(named.trim().trim_matches('"'));
    // The path is often absolute, and the folder may have been copied since.
    let candidates = [folder.join(named.file_name()?), folder.join(named)];
    candidates.into_iter().find(|prefix| with_suffix(prefix, ".index").is_file())
}
