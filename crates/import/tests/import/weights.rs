use std::fs;

use coord_import::{Hub, Pretrained};
use safetensors::Dtype;

use crate::{assert_fails, convert, copy_of, fixture};

/// The fixtures' values at these places of a flat tensor.
fn pattern(places: impl Iterator<Item = usize>) -> Vec<u8> {
    places.flat_map(|place| (((place % 23) as f32 - 11.0) / 64.0).to_le_bytes()).collect()
}

fn plain(shape: &[usize]) -> (Dtype, Vec<usize>, Vec<u8>) {
    (Dtype::F32, shape.into(), pattern(0..shape.iter().product()))
}

fn transposed(rows: usize, columns: usize) -> (Dtype, Vec<usize>, Vec<u8>) {
    let places = (0..columns).flat_map(|column| (0..rows).map(move |row| row * columns + column));
    (Dtype::F32, vec![columns, rows], pattern(places))
}

#[test]
fn googles_variables_take_hugging_faces_names_and_layout() {
    let weights = convert(&fixture("google/bert_model.ckpt")).unwrap();
    for (name, expected) in [
        ("bert.embeddings.word_embeddings.weight", plain(&[300, 8])),
        ("bert.embeddings.LayerNorm.weight", plain(&[8])),
        ("bert.encoder.layer.0.attention.self.query.weight", transposed(8, 8)),
        ("bert.encoder.layer.0.intermediate.dense.weight", transposed(8, 12)),
        ("bert.encoder.layer.0.output.LayerNorm.bias", plain(&[8])),
        ("cls.predictions.bias", plain(&[300])),
        ("cls.seq_relationship.weight", plain(&[2, 8])),
    ] {
        assert_eq!(weights[name], expected, "{name}");
    }
    // Embeddings, one layer, the pooler and the two heads: no step and no moments.
    assert_eq!(weights.len(), 5 + 16 + 2 + 5 + 2);
}

#[test]
fn a_checkpoint_is_found_by_any_of_its_files_or_its_folder() {
    let (copy, expected) =
        (copy_of("google"), convert(&fixture("google/bert_model.ckpt")).unwrap());
    let path = |name: &str| copy.path().join(name);
    for name in ["bert_model.ckpt.index", "bert_model.ckpt.data-00000-of-00001"] {
        assert_eq!(convert(&path(name)).unwrap(), expected, "{name}");
    }
    fs::remove_file(path("checkpoint")).unwrap();
    assert_eq!(convert(copy.path()).unwrap(), expected);
    fs::write(path("older.ckpt.index"), "").unwrap();
    assert_fails(convert(copy.path()), &["nor one other checkpoint"]);
    fs::write(path("checkpoint"), "model_checkpoint_path: \"/moved/bert_model.ckpt\"\n").unwrap();
    assert_eq!(convert(copy.path()).unwrap(), expected);
    fs::remove_file(path("bert_model.ckpt.data-00000-of-00001")).unwrap();
    assert_fails(convert(copy.path()), &["bert_model.ckpt.data-00000-of-00001"]);
}

#[test]
fn pytorchs_two_formats_and_sharded_safetensors_hold_the_same_weights() {
    let mut sharded = convert(&fixture("sharded")).unwrap();
    sharded.remove("position_ids").unwrap();
    assert_eq!(sharded["plain"], plain(&[4, 6]));
    assert_eq!(sharded["transposed"], transposed(4, 6));
    assert_eq!(sharded["rows"].2, pattern(12..24));
    assert_eq!((sharded["half"].0, sharded["bfloat"].0), (Dtype::F16, Dtype::BF16));
    for name in ["zipped.bin", "old.bin"] {
        assert_eq!(convert(&fixture(name)).unwrap(), sharded, "{name}");
    }
}

#[test]
fn shards_are_rewritten_only_if_a_rank_could_not_read_them_where_they_are() {
    let copy = copy_of("sharded");
    let path = |name: &str| copy.path().join(name);
    let index = path("model.safetensors.index.json");
    let is_rewritten = || {
        let scratch = tempfile::tempdir().unwrap();
        let weights = Pretrained::find(&index, &Hub::new(|_| None), &|_| Ok(())).unwrap();
        assert_eq!(convert(&index).unwrap(), convert(&fixture("sharded")).unwrap());
        weights.to_safetensors(scratch.path()).unwrap().starts_with(scratch.path())
    };
    assert!(!is_rewritten());
    // It would be read in place of the index that was named.
    fs::copy(path("model-1.safetensors"), path("model.safetensors")).unwrap();
    assert!(is_rewritten());
    fs::remove_file(path("model.safetensors")).unwrap();
    fs::rename(path("model-1.safetensors"), path("第一.safetensors")).unwrap();
    fs::write(&index, fs::read_to_string(&index).unwrap().replace("model-1", "第一")).unwrap();
    assert!(is_rewritten());
}

#[test]
fn an_index_may_name_only_files_that_are_beside_it() {
    let copy = copy_of("sharded");
    fs::remove_file(copy.path().join("model-2.safetensors")).unwrap();
    assert_fails(convert(copy.path()), &["lists model-2.safetensors, which is missing"]);
    let index = r#"{"weight_map": {"plain": "../model-1.safetensors"}}"#;
    fs::write(copy.path().join("model.safetensors.index.json"), index).unwrap();
    assert_fails(convert(copy.path()), &["not the name of a file beside it"]);
}

#[test]
fn the_names_that_other_tools_give_checkpoints_find_ours() {
    let job = tempfile::tempdir().unwrap();
    for (step, part) in [(9, "sharded/model-1.safetensors"), (10, "sharded/model-2.safetensors")] {
        let folder = job.path().join(format!("checkpoint-{step}"));
        fs::create_dir(&folder).unwrap();
        fs::copy(fixture(part), folder.join("model.safetensors")).unwrap();
    }
    let weights = |name: &str| convert(&job.path().join(name));
    for (name, step) in
        [("model.ckpt-9", 9), ("checkpoint_1_9.pt", 9), ("checkpoint_last.pt", 10), (".", 10)]
    {
        assert_eq!(weights(name).unwrap(), weights(&format!("checkpoint-{step}")).unwrap());
    }
    assert_fails(weights("model.ckpt-11"), &["no such file or folder"]);
}

#[test]
fn a_format_is_known_by_its_bytes() {
    let folder = tempfile::tempdir().unwrap();
    for (real, name) in [("zipped.bin", "a.safetensors"), ("sharded/model-1.safetensors", "b.bin")]
    {
        fs::copy(fixture(real), folder.path().join(name)).unwrap();
        assert_eq!(convert(&folder.path().join(name)).unwrap(), convert(&fixture(real)).unwrap());
    }
}

#[test]
fn a_trainers_folder_gives_its_one_checkpoint_and_the_models_configuration() {
    for file in
        ["ckpt_1.pt", "last.ckpt", "checkpoint.pth.tar", "global_step7/mp_rank_00_model_states.pt"]
    {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        if let Some((tag, _)) = file.split_once('/') {
            fs::create_dir(path(tag)).unwrap();
            fs::write(path("latest"), tag).unwrap();
        }
        fs::copy(fixture("zipped.bin"), path(file)).unwrap();
        for other in ["optimizer.pt", "training_args.bin", "rng_state_0.pth"] {
            fs::write(path(file).with_file_name(other), "").unwrap();
        }
        let weights = Pretrained::find(folder.path(), &Hub::new(|_| None), &|_| Ok(())).unwrap();
        assert_eq!(weights.path(), path(file));
        let utf16 = "\u{feff}{\"model_type\": \"bert\"}".encode_utf16().flat_map(u16::to_le_bytes);
        fs::write(path("config.json"), Vec::from_iter(utf16)).unwrap();
        assert_eq!(weights.beside("config.json"), Some(path("config.json")));
        for (name, text, expected) in [
            ("config.json", r#"{"train_batch_size": 8}"#, None),
            ("config.json", r#"{"model_type": "bert"}"#, Some("config.json")),
            ("bert_config.json", "{}", Some("bert_config.json")),
        ] {
            fs::write(path(name), text).unwrap();
            assert_eq!(weights.beside("config.json"), expected.map(path), "{file}");
        }
    }
}
