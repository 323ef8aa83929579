mod export;
mod part;

use std::fs;
use std::path::{Path, PathBuf};

use coord_checkpoint::{
    Checkpoint, Counters, JobIdentity, MANIFEST_FILE, NewerFormat, OPTIMIZER_FILE, Progress,
    Tensor, TensorFile, WEIGHTS_FILE, counters, progress, seal, verify,
};
use safetensors::SafeTensors;
use serde_json::json;
use tempfile::{TempDir, tempdir};

const VALUES: [f32; 6] = [1.0, -2.5, 0.0, 0.375, 1024.0, -0.125];
const PROGRESS: Progress = Progress { step: 7, order_version: 1 };

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn written() -> TempDir {
    let tensor = |name: &str| Tensor {
        name: name.into(),
        shape: &[2, 3],
        values: &VALUES,
        transposed: false,
    };
    let checkpoint = Checkpoint {
        progress: PROGRESS,
        counters: None,
        algorithms: Default::default(),
        config: &json!({"model_type": "bert"}),
        weights: vec![tensor("dense.weight")],
        optimizer: vec![tensor("m.dense.weight"), tensor("v.dense.weight")],
    };
    let dir = tempdir().unwrap();
    checkpoint.write(dir.path()).unwrap();
    dir
}

fn read(path: &Path, name: &str) -> anyhow::Result<[f32; 6]> {
    let mut values = [f32::NAN; 6];
    TensorFile::open(path)?.read(name, &[2, 3], &mut values)?;
    Ok(values)
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn with_manifest_edit(from: &str, to: &str) -> anyhow::Error {
    let dir = written();
    let path = dir.path().join(MANIFEST_FILE);
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    verify(dir.path()).unwrap_err()
}

#[track_caller]
fn assert_says(error: anyhow::Error, words: &[&str]) {
    let message = format!("{error:#}");
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn the_safetensors_library_reads_what_is_written() {
    let dir = written();
    fs::write(dir.path().join("vocab.txt"), "[PAD]\n").unwrap();
    assert_eq!(verify(dir.path()).unwrap(), 7);
    let bytes = fs::read(dir.path().join(WEIGHTS_FILE)).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("dense.weight").unwrap();
    assert_eq!(tensor.shape(), [2, 3]);
    assert_eq!(tensor.data(), VALUES.map(f32::to_le_bytes).concat());
    let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
}

#[test]
fn version_1_still_opens() {
    let dir = fixture("version-1");
    assert_eq!(verify(&dir).unwrap(), 7);
    assert_eq!(progress(&dir).unwrap(), PROGRESS);
    assert_eq!(read(&dir.join(OPTIMIZER_FILE), "v.dense.weight").unwrap(), VALUES);
    assert_eq!(counters(&dir).unwrap(), None);
}

#[test]
fn version_2_holds_the_optimizers_counters() {
    let dir = fixture("version-2");
    assert_eq!(verify(&dir).unwrap(), 7);
    let expected =
        Counters { updates: 6, loss_scale: Some(4096.0), loss_scale_age: 2, learning_rate: None };
    assert_eq!(counters(&dir).unwrap(), Some(expected));
}

#[test]
fn version_3_names_its_job_and_guards_its_tokenizer() {
    let job = |id: &str| JobIdentity { id: id.into(), anonymous_up_to: Some(7) };
    let sealed = written();
    seal(sealed.path(), "a-job", &[("vocab.txt".into(), b"[PAD]\n".into())]).unwrap();
    for dir in [&fixture("version-3"), sealed.path()] {
        assert_eq!(verify(dir).unwrap(), 7);
        assert!(!job("a-job").is_foreign(dir) && job("another").is_foreign(dir));
    }
    edit(&sealed.path().join("vocab.txt"), |bytes| bytes[1] = b'B');
    assert_says(verify(sealed.path()).unwrap_err(), &["vocab.txt", "checksum"]);
}

#[test]
fn version_3_holds_the_algorithms_that_gpus_have_chosen() {
    let words = |version| coord_checkpoint::algorithms(&fixture(version)).unwrap().to_words();
    assert_eq!(words("version-3"), [u64::MAX - 58, 32_768, 2]);
    assert!(words("version-2").is_empty());
}

#[test]
fn a_checkpoint_that_names_no_job_is_of_one_that_had_come_as_far() {
    for (anonymous_up_to, is_foreign) in [(None, true), (Some(6), true), (Some(7), false)] {
        let job = JobIdentity { id: "a-job".into(), anonymous_up_to };
        assert_eq!(job.is_foreign(&fixture("version-2")), is_foreign);
    }
}

#[test]
fn floats_saved_by_pytorch_are_widened_and_integers_refused() {
    let path = fixture("pytorch.safetensors");
    for name in ["float32", "float16", "bfloat16"] {
        assert_eq!(read(&path, name).unwrap(), VALUES, "{name}");
    }
    assert_says(read(&path, "int64").unwrap_err(), &["pytorch.safetensors", "I64"]);
}

#[test]
fn a_wrong_shape_gives_both_shapes() {
    let mut file = TensorFile::open(&fixture("pytorch.safetensors")).unwrap();
    let error = file.read("float32", &[3, 2], &mut [0.0; 6]).unwrap_err();
    assert_says(error, &["float32", "[2, 3]", "[3, 2]"]);
}

#[test]
fn damage_names_the_file() {
    let dir = written();
    let path = dir.path().join(OPTIMIZER_FILE);
    edit(&path, |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_says(verify(dir.path()).unwrap_err(), &[OPTIMIZER_FILE, "checksum"]);
    edit(&path, |bytes| bytes.truncate(20));
    assert_says(verify(dir.path()).unwrap_err(), &[OPTIMIZER_FILE, "20 bytes"]);
    fs::remove_file(dir.path().join(MANIFEST_FILE)).unwrap();
    assert_says(verify(dir.path()).unwrap_err(), &[MANIFEST_FILE]);
}

#[test]
fn a_tensor_file_cut_anywhere_does_not_open() {
    let dir = written();
    let path = dir.path().join(WEIGHTS_FILE);
    for _ in 0..fs::metadata(&path).unwrap().len() {
        edit(&path, |bytes| bytes.truncate(bytes.len() - 1));
        assert_says(TensorFile::open(&path).err().unwrap(), &[WEIGHTS_FILE, "not a whole"]);
    }
}

#[test]
fn a_newer_format_is_told_apart_from_damage() {
    let newer = with_manifest_edit("\"format_version\": 3", "\"format_version\": 4");
    assert_eq!(newer.downcast_ref::<NewerFormat>().unwrap().version, 4);
    assert!(!with_manifest_edit("\"step\"", "\"stop\"").is::<NewerFormat>());
}

#[test]
fn a_manifest_lists_the_three_files_and_none_outside_its_folder() {
    assert_says(with_manifest_edit("model.safe", "other.safe"), &["does not list", WEIGHTS_FILE]);
    let outside = r#""files": {"../x": {"bytes": 0, "crc32c": 0},"#;
    assert_says(with_manifest_edit("\"files\": {", outside), &["../x", "not a file in its folder"]);
}
