//! Hugging Face's weights in several files, which an index lists.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Component, Path};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::pytorch;
use crate::tensors::{Tensor, read_range};

/// That of safetensors' header, which serves for the index too.
const MAX_JSON_BYTES: u64 = 100_000_000;

/// The names of the files beside `index` that it lists.
pub fn file_names(index: &Path) -> Result<BTreeSet<String>> {
    let names = || {
        ensure!(fs::metadata(index)?.len() <= MAX_JSON_BYTES, "it is over {MAX_JSON_BYTES} bytes");
        let json: Value = serde_json::from_str(&coord_os::text::read(index)?)?;
        let names = json["weight_map"].as_object().context("it has no weight_map")?.values();
        names.map(plain_name).collect::<Result<_>>()
    };
    names().with_context(|| format!("cannot read the index {}", index.display()))
}

fn plain_name(name: &Value) -> Result<String> {
    let is_plain = |name: &&str| {
        matches!(Vec::from_iter(Path::new(name).components())[..], [Component::Normal(_)])
    };
    let plain = name.as_str().filter(is_plain).map(String::from);
    plain.with_context(|| format!("{name} is not the name of a file beside it"))
}

pub fn tensors(index: &Path) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::new();
    for name in file_names(index)? {
        let path = index.with_file_name(&name);
        ensure!(path.is_file(), "{} lists {name}, which is missing. Copy it", index.display());
        let is_safetensors = name.ends_with(".safetensors");
        tensors.extend(if is_safetensors { safetensors(&path) } else { pytorch::tensors(&path) }?);
    }
    Ok(tensors)
}

pub fn safetensors(path: &Path) -> Result<Vec<Tensor>> {
    open(path).with_context(|| {
        format!("{} is not a whole safetensors file. Download or copy it again", path.display())
    })
}

fn open(path: &Path) -> Result<Vec<Tensor>> {
    let file = Rc::new(File::open(path)?);
    let header_bytes = u64::from_le_bytes(read_range(&file, 0, 8)?[..].try_into()?);
    ensure!(header_bytes <= MAX_JSON_BYTES, "it announces a header of {header_bytes} bytes");
    let header: Metadata = serde_json::from_slice(&read_range(&file, 8, header_bytes)?)?;
    let start = 8 + header_bytes;
    let size = file.metadata()?.len();
    let expected = start.saturating_add(header.data_len() as u64);
    ensure!(size == expected, "it has {size} bytes, and its header says {expected}");
    let tensors = header.offset_keys().into_iter().filter_map(|name| {
        let info = header.info(&name)?;
        let file = file.clone();
        let (from, to) = info.data_offsets;
        let load = Box::new(move || read_range(&file, start + from as u64, (to - from) as u64));
        Some(Tensor { name, dtype: info.dtype, shape: info.shape.clone(), load })
    });
    Ok(tensors.collect())
}
