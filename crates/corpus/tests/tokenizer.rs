//! Tokenizers' files, and byte-level BPE against what Hugging Face's `tokenizers` gave.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_corpus::{Export, Tokenizer};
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

fn folder_with(files: &[(&str, String)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn ids_and_merges() -> [(&'static str, String); 2] {
    let model = &read_json("bpe.json")["model"];
    let line = |merge: &Value| match merge.as_str() {
        Some(both) => format!("{both}\n"),
        None => format!("{} {}\n", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()),
    };
    let merges = model["merges"].as_array().unwrap().iter().map(line).collect();
    [("vocab.json", model["vocab"].to_string()), ("merges.txt", merges)]
}

const WORDS: &str = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwater\n##mill\n中\n文\n中文\n";

#[test]
fn byte_level_bpe_gives_hugging_faces_ids_from_each_of_its_files() {
    let mask = json!({"mask_token": {"content": "<mask>", "lstrip": true}}).to_string();
    let folder =
        folder_with(&[&ids_and_merges()[..], &[("special_tokens_map.json", mask)]].concat());
    for path in [fixture("bpe.json"), folder.path().into(), folder.path().join("vocab.json")] {
        let tokenizer = Tokenizer::load(&path, None).unwrap();
        assert!(tokenizer.agrees_with(&byte_level()));
        for (text, ids) in read_json("bpe-ids.json").as_object().unwrap() {
            assert_eq!(json!(tokenizer.encode(text).unwrap()), *ids, "{text}");
        }
    }
}

#[test]
fn a_models_vocabulary_stands_for_all_its_files() {
    let folder = folder_with(&[
        ("vocab.txt", WORDS.into()),
        ("added_tokens.json", json!({"watermill": 10}).to_string()),
        ("tokenizer_config.json", json!({"tokenize_chinese_chars": false}).to_string()),
    ]);
    for path in [folder.path().into(), folder.path().join("vocab.txt")] {
        assert_eq!(
            Tokenizer::load(&path, None).unwrap().encode("WaterMill 中文").unwrap(),
            [10, 9]
        );
    }
    assert_eq!(load("vocab.txt", WORDS).unwrap().encode("WaterMill 中文").unwrap(), [5, 6, 7, 8]);
}

#[test]
fn an_edited_vocabulary_keeps_its_models_options_and_a_bare_config_changes_none() {
    let cased = json!({"do_lower_case": false}).to_string();
    let folder = folder_with(&[("vocab.txt", WORDS.into()), ("tokenizer_config.json", cased)]);
    let path = |name: &str| folder.path().join(name);
    let causal = Export {
        model_type: "gpt2",
        is_causal: true,
        has_token_types: false,
        trained_length: 8,
        earlier_positions: None,
    };
    let files = Tokenizer::load(folder.path(), None).unwrap().export_files(&causal).unwrap();
    fs::write(path("tokenizer.json"), &BTreeMap::from_iter(files)["tokenizer.json"]).unwrap();
    fs::write(path("vocab.txt"), WORDS.replace("water", "Water")).unwrap();
    let ids = |name| Tokenizer::load(&path(name), None).unwrap().encode("Water water").unwrap();
    assert_eq!((ids("vocab.txt"), ids("tokenizer_config.json")), (vec![5, 1], vec![1, 5]));

    fs::remove_file(path("tokenizer_config.json")).unwrap();
    fs::write(path("config.json"), json!({"model_type": "bert"}).to_string()).unwrap();
    assert_eq!((ids("tokenizer.json"), ids("")), (vec![1, 5], vec![1, 5]));
}

#[test]
fn merges_that_were_cut_off_are_refused() {
    let ids: serde_json::Map<_, _> = (0..1000).map(|id| (format!("t{id}"), json!(id))).collect();
    let folder =
        folder_with(&[("vocab.json", json!(ids).to_string()), ("merges.txt", String::new())]);
    let error = Tokenizer::load(&folder.path().join("merges.txt"), None).err().unwrap();
    assert!(error.to_string().contains("merges.txt has 0 merges"), "{error}");
}

#[test]
fn the_configuration_names_the_end_token_whatever_is_spelled_like_one() {
    let file = ("tokenizer.json", read_json("bpe.json").to_string());
    let config = json!({"eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"});
    let folder = folder_with(&[file, ("tokenizer_config.json", config.to_string())]);
    let tokenizer = Tokenizer::load(folder.path(), None).unwrap();
    assert_eq!(tokenizer.token(tokenizer.causal_specials().end), Some("<|end|>"));
    assert_eq!(tokenizer.size(), byte_level().size() + 1);
}

#[test]
fn the_end_of_a_chat_models_turn_ends_no_document() {
    let file = ("tokenizer.json", read_json("bpe.json").to_string());
    let config = json!({
        "bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>",
        "unk_token": "<|endoftext|>", "tokenizer_class": "PreTrainedTokenizerFast",
    });
    let folder = folder_with(&[file, ("tokenizer_config.json", config.to_string())]);
    let tokenizer = Tokenizer::load(folder.path(), None).unwrap();
    let ids = tokenizer.causal_specials();
    assert_eq!([ids.start, ids.end].map(|id| tokenizer.token(id)), [Some("<|endoftext|>"); 2]);
    assert_eq!(ids.pad, None);
}

#[test]
fn a_tokenizer_that_needs_other_code_is_refused() {
    let config = |config: Value| ("tokenizer_config.json", config.to_string());
    let (words, file) =
        (("vocab.txt", WORDS.to_owned()), ("tokenizer.json", read_json("bpe.json").to_string()));
    for (files, message) in [
        ([words, config(json!({"tokenizer_class": "BertJapaneseTokenizer"}))], "needs Python code"),
        (
            [file, config(json!({"auto_map": {"AutoTokenizer": ["a.B", null]}}))],
            "needs Python code",
        ),
        ([("tokenizer.model", "\n\u{e}".into()), config(json!({}))], "save_pretrained"),
    ] {
        let error =
            format!("{:#}", Tokenizer::load(folder_with(&files).path(), None).err().unwrap());
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_damaged_file_is_refused_by_name() {
    for (pointer, value, message) in [
        ("/pre_tokenizer/type", json!("NoSuch"), "cannot read its `pre_tokenizer`"),
        ("/decoder", json!({"type": "NoSuch"}), "cannot read its `decoder`"),
        ("/model/vocab/a", json!(0), "both have the id 0"),
        ("/model/merges/0", json!("no such"), "lacks `no`"),
    ] {
        let mut file = read_json("bpe.json");
        *file.pointer_mut(pointer).unwrap() = value;
        let error = format!("{:#}", load("tokenizer.json", file.to_string()).err().unwrap());
        assert!(error.contains(message) && error.contains("tokenizer.json"), "{error}");
    }
}

#[test]
fn an_export_keeps_published_files_unless_they_would_mislead_the_model() {
    let published = [
        ("tokenizer_config.json", "{ \"model_max_length\":512 }".to_owned()),
        ("vocab.txt", WORDS.into()),
    ];
    let tokenizer = Tokenizer::load(folder_with(&published).path(), None).unwrap();
    let export = |model_type, earlier_positions| {
        let (is_causal, has_token_types) = (model_type == "gpt2", model_type == "bert");
        let model = Export {
            model_type,
            is_causal,
            has_token_types,
            trained_length: 128,
            earlier_positions,
        };
        let files = tokenizer.export_files(&model).unwrap().into_iter();
        files
            .map(|(name, text)| (name, String::from_utf8(text).unwrap()))
            .collect::<BTreeMap<_, _>>()
    };
    assert_eq!(
        export("bert", Some(512)),
        published.clone().map(|(name, text)| (name.into(), text)).into()
    );
    let read = |model_type, name: &str| export(model_type, None)[name].parse::<Value>().unwrap();
    assert_eq!(read("bert", "tokenizer_config.json")["model_max_length"], 128);
    for model_type in ["roberta", "gpt2"] {
        let names = &read(model_type, "tokenizer_config.json")["model_input_names"];
        assert_eq!(*names, json!(["input_ids", "attention_mask"]));
    }
    assert_eq!(read("gpt2", "tokenizer_config.json")["eos_token"], "[SEP]");
    let template = &read("gpt2", "tokenizer.json")["post_processor"]["single"];
    assert_eq!(*template, json!([{"Sequence": {"id": "A", "type_id": 0}}]));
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
fn only_a_vocabulary_can_follow_googles_rules() {
    let (tokens, text) = ("[UNK]\n[CLS]\n[SEP]\n[MASK]\nος\nοσ\na\n##a\n", "ΟΣ a\u{e000}");
    let [google, uni_core] = ["vocab.txt", "dict.txt"].map(|name| load(name, tokens).unwrap());
    assert_eq!(google.encode(text).unwrap(), [5, 6]);
    assert_eq!(google.by_googles_rules().encode(text).unwrap(), [4, 0]);
    assert_eq!(uni_core.by_googles_rules().encode(text).unwrap(), [5, 6]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn byte_level_bpe_loses_nothing(text in "(the | |'s|\n|.){0,40}") {
        let tokenizer = byte_level();
        prop_assert_eq!(tokenizer.decode(&tokenizer.encode(&text).unwrap()), text);
    }

    #[test]
    fn a_damaged_tokenizer_file_is_refused_or_works(place: prop::sample::Index, byte in 32..127u8) {
        let mut bytes = fs::read(fixture("bpe.json")).unwrap();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(tokenizer) = load("tokenizer.json", bytes) {
            let ids = tokenizer.encode("the <mask> café").unwrap_or_default();
            prop_assert!(ids.iter().all(|&id| tokenizer.token(id).is_some()));
        }
    }
}
