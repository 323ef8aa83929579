//! Against files that the real TensorFlow, PyTorch and lmdb wrote.

mod damage;
mod hub;
mod identify;
mod lmdb;
mod weights;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_import::{Hub, Pretrained};
use safetensors::{Dtype, SafeTensors};

type Weights = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn copy_of(folder: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(folder)).unwrap().flatten() {
        if entry.path().is_file() {
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
    }
    copy
}

fn convert_with(name: &Path, hub: &Hub) -> Result<Weights> {
    let scratch = tempfile::tempdir()?;
    let weights = Pretrained::find(name, hub, &|_| Ok(()))?;
    weights.check_files()?;
    let mut tensors = Weights::new();
    for path in coord_checkpoint::shards_of(&weights.to_safetensors(scratch.path())?)? {
        let bytes = fs::read(path)?;
        let file = SafeTensors::deserialize(&bytes).expect("what is converted is whole");
        tensors.extend(file.iter().map(|(name, tensor)| {
            (name.into(), (tensor.dtype(), tensor.shape().into(), tensor.data().into()))
        }));
    }
    Ok(tensors)
}

fn convert(name: &Path) -> Result<Weights> {
    convert_with(name, &Hub::new(|name| (name == "HF_HUB_OFFLINE").then(|| "1".into())))
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, phrases: &[&str]) {
    let message = format!("{:#}", result.err().expect("it should fail"));
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
    }
}
