//! What reaches the records of a document: all of its text, its own ids, and its words.

use std::collections::BTreeSet;

use coord_shard_tool::Tokenizer;
use serde_json::{Value, json};

use crate::rig::{Folder, numbers, original_tokens};

const BPE: &str = "create --tokenizer tokenizer.json --output_dir out --shards 1 --overwrite";
const CHINESE_WORDS: [&str; 6] = ["图书馆", "我们", "早晨", "面包", "散步", "学生"];

fn with_bpe(texts: &str) -> (Folder, Tokenizer) {
    let folder = Folder::new();
    folder.ok(&format!("vocab {texts} --kind bpe --size 1200 --output_file tokenizer.json"));
    let tokenizer = Tokenizer::load(&folder.path("tokenizer.json"), None).unwrap();
    (folder, tokenizer)
}

fn records(folder: &Folder) -> Vec<Vec<u32>> {
    let ids = |record: &Value| numbers(record, "input_ids").iter().map(|&id| id as u32).collect();
    folder.records("out").iter().map(ids).collect()
}

#[test]
fn a_trained_bpe_is_the_same_on_any_number_of_threads() {
    let (folder, _) = with_bpe("sample.txt chinese.txt");
    folder.run("vocab sample.txt chinese.txt --kind bpe --size 1200 --output_file again.json", 1);
    assert_eq!(folder.read("again.json"), folder.read("tokenizer.json"));
    folder.expect("vocab sample.txt --kind bpe --output_file v.txt", 2, "tokenizer.json");
}

#[test]
fn a_document_comes_back_to_the_last_space() {
    let (folder, tokenizer) = with_bpe("sample.txt");
    let text = "\n# Title  \n\n\ndef f(x):\n    return x. Then\r\n\t中文。第二句。 \n";
    folder.write("a.jsonl", json!({"text": text}).to_string());
    for (flags, start) in [("packed", ""), ("sentences", "<|endoftext|>")] {
        for split in ["", "--split_sentences"] {
            folder.ok(&format!("{BPE} --input_file a.jsonl --layout {flags} {split}"));
            let [ids] = &records(&folder)[..] else { panic!() };
            assert_eq!(tokenizer.decode(ids), format!("{start}{text}<|endoftext|>"));
        }
    }
}

/// It is tokenized in passages and stored in parts, and neither may show.
#[test]
fn a_long_document_has_the_ids_of_the_whole_and_one_end_token() {
    let (folder, _) = with_bpe("sample.txt");
    let fast: Value = folder.read("tokenizer.json").parse().unwrap();
    let mut general = fast.clone();
    general["normalizer"] = json!({"type": "Prepend", "prepend": "#"});
    let lines = folder.read("sample.txt").replace("\n\n", " \n  ");
    let unbroken = lines.replace(['\n', ' '], "");
    let text = format!("{}{}.", lines.repeat(9), unbroken.repeat(150_000 / unbroken.len()));
    folder.write("long.txt", &text);
    for file in [fast, general] {
        folder.write("tokenizer.json", file.to_string());
        folder.ok(&format!("{BPE} --input_file long.txt --layout packed --max_seq_length 1000"));
        let tokenizer = Tokenizer::load(&folder.path("tokenizer.json"), None).unwrap();
        let whole = [tokenizer.encode(&text).unwrap(), vec![0]].concat();
        assert!(whole.len() > 70_000);
        let (mut expected, mut found): (Vec<_>, _) =
            (whole.chunks(1000).collect(), records(&folder));
        expected.sort();
        found.sort();
        assert!(found == expected);
    }
}

#[test]
fn a_tokenizer_that_starts_its_texts_starts_each_document() {
    let (folder, _) = with_bpe("sample.txt");
    let mut file: Value = folder.read("tokenizer.json").parse().unwrap();
    let piece = |kind: &str, id: &str| json!({kind: {"id": id, "type_id": 0}});
    file["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [piece("SpecialToken", "<|pad|>"), piece("Sequence", "A")],
        "pair": [piece("Sequence", "A"), piece("Sequence", "B")],
        "special_tokens": {"<|pad|>": {"id": "<|pad|>", "ids": [1], "tokens": ["<|pad|>"]}},
    });
    folder.write("tokenizer.json", file.to_string());
    folder.write("a.txt", "a\n\na\n");
    folder.ok(&format!("{BPE} --input_file a.txt --layout packed"));
    assert_eq!(records(&folder), [[1, 100, 0, 1, 100, 0]]);
}

#[test]
fn token_ids_are_packed_as_they_are() {
    let (folder, _) = with_bpe("sample.txt");
    let rows = |rows: Vec<&[u32]>| {
        rows.iter().map(|ids| format!("{}\n", json!({"input_ids": ids}))).collect::<String>()
    };
    let packed = |input: &str| {
        folder.ok(&format!("{BPE} --input_file {input} --layout packed --max_seq_length 500"));
        records(&folder).concat()
    };
    // A stream whose documents start with token 2 and end with token 0, and that stops in one.
    let stream: Vec<u32> =
        (0..330).map(|place| [0, 2].get(place % 50).copied().unwrap_or(place as u32 + 3)).collect();
    folder.write(
        "flat.bin",
        stream.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect::<Vec<_>>(),
    );
    assert_eq!(packed("flat.bin --input_format uint16"), stream);
    folder.write("blocks.jsonl", rows(stream.chunks(32).collect()));
    assert_eq!(packed("blocks.jsonl"), stream);
    for (row, expected) in [
        (&[2, 7, 0, 2, 8][..], &[2, 7, 0, 2, 8, 0][..]),
        (&[7, 0, 0, 0], &[7, 0]),
        (&[7, 8, 1, 1], &[7, 8, 0]),
    ] {
        folder.write("rows.jsonl", rows(vec![row; 3]));
        assert_eq!(packed("rows.jsonl"), expected.repeat(3));
    }
}

#[test]
fn whole_words_of_any_script_with_spaces_stay_together_under_a_bpe() {
    let (folder, tokenizer) = with_bpe("sample.txt");
    let words = ["대한민국에서는", "अंतरराष्ट्रीय", "nghiễm", "Zyzzyvas"];
    folder.write("a.txt", words.join(" "));
    folder.ok(&format!("{BPE} --input_file a.txt --layout sentences --do_whole_word_mask"));
    let found = words_of(&folder, &tokenizer);
    assert_eq!(found, words.map(String::from).into());
}

/// Sentences of [`CHINESE_WORDS`] in every order, with `gap` between the words.
fn chinese(words: &[&str], gap: &str) -> String {
    let sentence = |number: usize| {
        (0..5).map(|place| words[number / (1 + place * place) % words.len()]).collect::<Vec<_>>()
    };
    let lines = (0..120).map(|number| {
        sentence(number).join(gap) + if number % 10 == 9 { "。\n\n" } else { "。\n" }
    });
    lines.collect()
}

fn words_of(folder: &Folder, tokenizer: &Tokenizer) -> BTreeSet<String> {
    let mut words = BTreeSet::new();
    for record in folder.records("out") {
        let marked: Vec<_> = numbers(&record, "input_ids")
            .into_iter()
            .zip(numbers(&record, "word_starts"))
            .collect();
        for word in marked.chunk_by(|_, (_, starts)| *starts == 0) {
            let ids: Vec<_> = word.iter().map(|&(id, _)| id as u32).collect();
            words.insert(tokenizer.decode(&ids).replace(' ', ""));
        }
    }
    words.retain(|word| word.starts_with(char::is_alphabetic));
    words
}

#[test]
fn whole_words_are_found_in_chinese_or_taken_from_its_spaces() {
    // No dictionary has the second kind.
    for (words, gap) in [(&CHINESE_WORDS[..], ""), (&["图书", "馆我们", "早", "晨面"][..], " ")]
    {
        let folder = Folder::new();
        folder.write("zh.txt", chinese(words, gap));
        folder.ok("vocab zh.txt --output_file zh-vocab.txt");
        folder.ok("vocab sample.txt --kind bpe --size 300 --output_file zh.json");
        for name in ["zh-vocab.txt", "zh.json"] {
            folder.ok(&format!("{BPE} --tokenizer {name} --input_file zh.txt --layout sentences --do_whole_word_mask"));
            let tokenizer = Tokenizer::load(&folder.path(name), None).unwrap();
            assert_eq!(words_of(&folder, &tokenizer), words.iter().map(|&it| it.into()).collect());
        }
    }
}

#[test]
fn stored_masks_cover_whole_chinese_words_except_in_googles_records() {
    let folder = Folder::new();
    folder.write("zh.txt", chinese(&CHINESE_WORDS, ""));
    folder.ok("vocab zh.txt --output_file zh-vocab.txt");
    let create = "create --input_file zh.txt --vocab_file zh-vocab.txt --dupe_factor 2";
    folder.ok(&format!("{create} --do_whole_word_mask --output_dir out --shards 1 --max_seq_length 256 --max_predictions_per_seq 39 --short_seq_prob 0"));
    let tokenizer = Tokenizer::load(&folder.path("zh-vocab.txt"), None).unwrap();
    for record in folder.records("out") {
        let (ids, places) = (original_tokens(&record), numbers(&record, "masked_lm_positions"));
        let masked: Vec<_> =
            places.iter().filter(|&&it| it > 0).map(|&it| ids[it] as u32).collect();
        let masked = tokenizer.decode(&masked).replace([' ', '。'], "");
        let rest = CHINESE_WORDS.iter().fold(masked.clone(), |rest, word| rest.replace(word, ""));
        assert!(!masked.is_empty() && rest.is_empty(), "{masked}");
    }
    folder.ok(&format!("{create} --output_file plain"));
    let whole = format!("{create} --do_whole_word_mask --output_file whole");
    folder.expect(&whole, 0, "--do_whole_word_mask does nothing");
    assert_eq!(folder.records("whole"), folder.records("plain"));
}
