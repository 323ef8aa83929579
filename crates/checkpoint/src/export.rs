//! Makes a checkpoint's model into the one that is handed out: narrower or in shards, if need be.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::read::{TensorFile, parts};
use crate::shards::{Index, shard_name};
use crate::write::header;
use crate::{CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE, check_finite};

/// How an export stores its weights.
#[derive(Clone, Copy, Debug)]
pub struct ExportFormat {
    pub precision: ExportPrecision,
    /// Of the tensors in one file. A larger tensor has a file to itself.
    pub max_shard_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExportPrecision {
    F32,
    /// Rounded to the nearest value, and on a tie to the even one.
    Bf16,
}

impl ExportPrecision {
    pub fn bytes(self) -> u64 {
        self.dtype().bitsize() as u64 / 8
    }

    /// PyTorch's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bfloat16",
        }
    }

    fn dtype(self) -> Dtype {
        match self {
            Self::F32 => Dtype::F32,
            Self::Bf16 => Dtype::BF16,
        }
    }
}

struct Entry {
    name: String,
    shape: Vec<usize>,
}

impl Entry {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

impl ExportFormat {
    /// Writes the configuration and the weights of `checkpoint` into the empty folder `into`,
    /// holding a few megabytes at a time. Weights that are not finite, before or after rounding,
    /// give a [`NotFinite`](crate::NotFinite). Syncing and renaming into place are the caller's.
    pub fn write(self, checkpoint: &Path, into: &Path) -> Result<()> {
        let mut source = TensorFile::open(&checkpoint.join(WEIGHTS_FILE))?;
        let entry = |name: String| Some(Entry { shape: source.shape(&name)?.into(), name });
        let entries: Vec<_> = source.names().into_iter().filter_map(entry).collect();
        let shards = self.divide(&entries);
        let mut index = Index { metadata: self.totals(&entries), weight_map: Default::default() };
        for (shard, number) in shards.iter().zip(1..) {
            let name = match shards.len() {
                1 => WEIGHTS_FILE.into(),
                count => shard_name(number, count),
            };
            self.write_shard(&mut source, shard, &into.join(&name))?;
            index.weight_map.extend(shard.iter().map(|entry| (entry.name.clone(), name.clone())));
        }
        if shards.len() > 1 {
            write_json(&into.join(INDEX_FILE), &json!(index))?;
        }
        write_json(&into.join(CONFIG_FILE), &self.config(&checkpoint.join(CONFIG_FILE))?)
    }

    /// Fills each shard in turn, so that the tensors keep their order.
    fn divide(self, entries: &[Entry]) -> Vec<&[Entry]> {
        let mut shards = Vec::new();
        let mut first = 0;
        let mut bytes = 0;
        for (place, entry) in entries.iter().enumerate() {
            let size = entry.len() as u64 * self.precision.bytes();
            if place > first && bytes + size > self.max_shard_bytes {
                shards.push(&entries[first..place]);
                first = place;
                bytes = 0;
            }
            bytes += size;
        }
        shards.push(&entries[first..]);
        shards
    }

    fn totals(self, entries: &[Entry]) -> Value {
        let parameters: u64 = entries.iter().map(|entry| entry.len() as u64).sum();
        json!({"total_parameters": parameters, "total_size": parameters * self.precision.bytes()})
    }

    fn write_shard(self, source: &mut TensorFile, entries: &[Entry], path: &Path) -> Result<()> {
        let unwritable = || format!("cannot write {}", path.display());
        let mut file = File::create(path).with_context(unwritable)?;
        let mut write = |bytes: &[u8]| file.write_all(bytes).with_context(unwritable);
        let shapes = entries.iter().map(|entry| (&entry.name[..], &entry.shape[..]));
        write(&header(shapes, self.precision.dtype())?)?;
        let mut values = Vec::new();
        let mut rounded = Vec::new();
        for entry @ Entry { name, shape } in entries {
            for part in parts(entry.len()) {
                values.resize(part.len(), 0.0);
                source.read_part(name, shape, part.start, &mut values)?;
                let is_rounded = self.precision == ExportPrecision::Bf16;
                if is_rounded {
                    rounded.resize(part.len(), bf16::ZERO);
                    rounded.convert_from_f32_slice(&values);
                    // The very largest numbers round to infinity.
                    rounded.convert_to_f32_slice(&mut values);
                }
                check_finite(name, &values)?;
                write(match is_rounded {
                    true => bytemuck::cast_slice(rounded.reinterpret_cast()),
                    false => bytemuck::cast_slice(&values),
                })?;
            }
        }
        Ok(())
    }

    fn config(self, path: &Path) -> Result<Value> {
        let unreadable = || format!("cannot read {}", path.display());
        let text = fs::read(path).with_context(unreadable)?;
        let mut config: Map<_, _> = serde_json::from_slice(&text).with_context(unreadable)?;
        // `transformers` renamed the key, and other tools read one or the other.
        config
            .extend(["dtype", "torch_dtype"].map(|key| (key.into(), self.precision.name().into())));
        Ok(config.into())
    }
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    fs::write(path, format!("{value:#}\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}
