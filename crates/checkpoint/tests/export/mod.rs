use std::fs;

use coord_checkpoint::ExportPrecision::{Bf16, F32};
use coord_checkpoint::{
    Checkpoint, ExportFormat, ExportPrecision, INDEX_FILE, NotFinite, Shards, Tensor, WEIGHTS_FILE,
    is_of_weights,
};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// Of vectors named `a`, `b` and so on.
fn checkpoint_of(vectors: &[&[f32]]) -> TempDir {
    let shapes: Vec<_> = vectors.iter().map(|values| [values.len()]).collect();
    let weights = vectors.iter().zip(&shapes).zip('a'..).map(|((&values, shape), name)| Tensor {
        name: name.into(),
        shape,
        values,
        transposed: false,
    });
    let checkpoint = Checkpoint {
        progress: crate::PROGRESS,
        counters: None,
        algorithms: Default::default(),
        config: &json!({"model_type": "own", "torch_dtype": "float16"}),
        weights: weights.collect(),
        optimizer: vec![],
    };
    let dir = tempdir().unwrap();
    checkpoint.write(dir.path()).unwrap();
    dir
}

fn export(
    from: &TempDir,
    precision: ExportPrecision,
    max_shard_bytes: u64,
) -> anyhow::Result<TempDir> {
    let into = tempdir().unwrap();
    ExportFormat { precision, max_shard_bytes }.write(from.path(), into.path()).map(|()| into)
}

fn read(dir: &TempDir, name: &str) -> Vec<u8> {
    fs::read(dir.path().join(name)).unwrap()
}

fn json_in(dir: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&read(dir, name)).unwrap()
}

#[test]
fn a_model_that_fits_one_file_is_the_checkpoints_own_in_f32() {
    let long: Vec<_> = (0..(1 << 20) + 3).map(|place| place as f32).collect();
    let checkpoint = checkpoint_of(&[&[0.5], &long]);
    let exported = export(&checkpoint, F32, 4 * (1 + long.len() as u64)).unwrap();
    assert!(read(&exported, WEIGHTS_FILE) == read(&checkpoint, WEIGHTS_FILE));
    assert!(!exported.path().join(INDEX_FILE).exists());
    let config = json!({"model_type": "own", "dtype": "float32", "torch_dtype": "float32"});
    assert_eq!(json_in(&exported, "config.json"), config);
}

#[test]
fn bf16_is_the_nearest_value_and_on_a_tie_the_even_one() {
    let cases: [(u32, u16); 7] = [
        (0x3f80_7fff, 0x3f80),
        (0x3f80_8000, 0x3f80),
        (0x3f80_8001, 0x3f81),
        (0x3f81_8000, 0x3f82),
        (0xbfff_8000, 0xc000),
        (0x0001_8000, 0x0002),
        (0x7f7f_7fff, 0x7f7f),
    ];
    let checkpoint = checkpoint_of(&[&cases.map(|(bits, _)| f32::from_bits(bits))]);
    let exported = export(&checkpoint, Bf16, 1000).unwrap();
    let bytes = read(&exported, WEIGHTS_FILE);
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor("a").unwrap();
    assert_eq!(tensor.dtype(), Dtype::BF16);
    assert_eq!(tensor.data(), cases.map(|(_, bits)| bits.to_le_bytes()).concat());
    assert_eq!(json_in(&exported, "config.json")["torch_dtype"], "bfloat16");
}

#[test]
fn nothing_is_exported_that_is_not_finite_or_would_round_to_infinity() {
    for (value, precision) in [(f32::NAN, F32), (f32::NAN, Bf16), (f32::MAX, Bf16)] {
        let error = export(&checkpoint_of(&[&[1.0], &[value]]), precision, 1000).unwrap_err();
        assert_eq!(error.downcast::<NotFinite>().unwrap().0, "b");
    }
}

#[test]
fn shards_keep_to_their_size_unless_one_tensor_is_larger() {
    let checkpoint = checkpoint_of(&[&[1.0; 9], &[2.0; 3], &[3.0], &[4.0, 5.0, 6.0]]);
    let exported = export(&checkpoint, Bf16, 8).unwrap();
    let [first, second, third] = [1, 2, 3].map(|it| format!("model-0000{it}-of-00003.safetensors"));
    let index = json!({
        "metadata": {"total_parameters": 16, "total_size": 32},
        "weight_map": {"a": first, "b": second, "c": second, "d": third},
    });
    assert_eq!(json_in(&exported, INDEX_FILE), index);
    assert!(!exported.path().join(WEIGHTS_FILE).exists());
    assert!(is_of_weights(&first) && !is_of_weights("model-1-of-mine.safetensors"));

    let open = || Shards::open(&exported.path().join(INDEX_FILE));
    let mut values = [0.0; 2];
    open().unwrap().read_part("d", &[3], 1, &mut values).unwrap();
    assert_eq!(values, [5.0, 6.0]);
    fs::write(exported.path().join(&third), read(&exported, &first)).unwrap();
    crate::assert_says(open().err().unwrap(), &["two tensors named a"]);
}
