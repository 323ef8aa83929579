//! Tokenizers' files, and byte-level BPE against what Hugging Face's `tokenizers` gave.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_corpus::Tokenizer;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn read_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

fn byte_level() -> Tokenizer {
    Tokenizer::load(&fixture("bpe.json"), None).unwrap()
}

fn load(name: &str, contents: impl AsRef<[u8]>) -> Result<Tokenizer> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join(name), contents)?;
    Tokenizer::load(&folder.path().join(name), None)
}

#[test]
fn byte_level_bpe_gives_hugging_faces_ids_from_each_of_its_files() {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in byte_level().export_files(8) {
        fs::write(folder.path().join(name), contents).unwrap();
    }
    for path in [fixture("bpe.json"), folder.path().into(), folder.path().join("vocab.json")] {
        let tokenizer = Tokenizer::load(&path, None).unwrap();
        assert!(tokenizer.stored() == byte_level().stored());
        for (text, ids) in read_json("bpe-ids.json").as_object().unwrap() {
            assert_eq!(json!(tokenizer.encode_marked(text)), *ids, "{text}");
        }
    }
}

#[test]
fn what_would_give_other_ids_is_refused_by_name() {
    for (pointer, value, message) in [
        ("/model/type", json!("Unigram"), "the model `Unigram` is not supported"),
        ("/pre_tokenizer/type", json!("Metaspace"), "pre_tokenizer \"Metaspace\""),
        ("/normalizer", json!({ "type": "NFKC" }), "normalizer.type is \"NFKC\""),
        ("/added_tokens/0/special", json!(false), "`<s>` is not special"),
        ("/model/vocab/a", json!(9999), "do not count up from 0"),
        ("/model/merges/0", json!("no such"), "lacks `no`"),
    ] {
        let mut file = read_json("bpe.json");
        *file.pointer_mut(pointer).unwrap() = value;
        let error = format!("{:#}", load("tokenizer.json", file.to_string()).err().unwrap());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_vocabulary_from_windows_has_the_same_ids() {
    let text = "\u{feff}[UNK]\r\n[CLS] \r\n[SEP]\r\n[MASK]\r\n\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        assert_eq!(
            load("vocab.txt", bytes).unwrap().tokens(),
            ["[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        );
    }
    let error = load("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n").err().unwrap();
    assert!(format!("{error:#}").contains("no line `[MASK]`"));
}

#[test]
fn a_dictionary_follows_hugging_faces_rules_and_a_vocabulary_googles() {
    let (tokens, text) = ("[UNK]\n[CLS]\n[SEP]\n[MASK]\nος\nοσ\na\n##a\n", "ΟΣ a\u{e000}");
    let long = "a".repeat(101);
    let [google, uni_core] = ["vocab.txt", "dict.txt"].map(|name| load(name, tokens).unwrap());
    assert_eq!((google.encode(text), google.encode(&long).len()), (vec![4, 0], 101));
    assert_eq!((uni_core.encode(text), uni_core.encode(&long)), (vec![5, 6], vec![0]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn byte_level_bpe_loses_nothing(text in "(the | |'s|\n|.){0,40}") {
        let tokenizer = byte_level();
        prop_assert_eq!(tokenizer.decode(&tokenizer.encode(&text)), text);
    }

    #[test]
    fn a_damaged_tokenizer_file_is_refused_or_works(place: prop::sample::Index, byte in 32..127u8) {
        let mut bytes = fs::read(fixture("bpe.json")).unwrap();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(tokenizer) = load("tokenizer.json", bytes) {
            let ids = tokenizer.encode_marked("the <mask> café");
            prop_assert!(ids.iter().all(|&id| tokenizer.token(id).is_some()));
        }
    }
}
