//! The same text gives the same records, however it is stored.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};
use serde_json::json;

use crate::rig::{CREATE, Folder, GOOGLES_FLAGS};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn documents(folder: &Folder) -> Vec<String> {
    folder.read("text.txt").trim().split("\n\n").map(String::from).collect()
}

fn json_lines(folder: &Folder, field: &str) -> String {
    let line = |text: &String| format!("{}\n", json!({ "id": 1, field: text }));
    documents(folder).iter().map(line).collect()
}

#[track_caller]
fn assert_googles(folder: &Folder, input: &str) {
    let flags = "--vocab_file vocab.txt --output_file ours --overwrite";
    folder.ok(&format!("create --input_file {input} {flags} {GOOGLES_FLAGS}"));
    assert!(folder.records("ours") == folder.records("google.tfrecord"), "{input}");
}

#[test]
fn json_lines_give_googles_records_however_they_are_saved() {
    let folder = Folder::new();
    let lines = json_lines(&folder, "text");
    let windows = format!("\u{feff}{}", lines.replace('\n', "\r\n\r\n").replace("\\n", "\\r\\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [lines.trim().as_bytes(), windows.as_bytes(), &utf16, &gzip(&utf16)] {
        folder.write("corpus", bytes);
        assert_googles(&folder, "corpus");
    }
    folder.write("other.jsonl", json_lines(&folder, "body"));
    assert_googles(&folder, "other.jsonl --text_field body");
}

#[test]
fn skipped_lines_are_reported_once_for_all_files() {
    let folder = Folder::new();
    let lines = json_lines(&folder, "text");
    let (first, rest) = lines.split_once('\n').unwrap();
    folder.write("a.jsonl", format!("{first}\n{{\"text\": \"cut\n"));
    folder.write("b.jsonl", format!("junk\n{rest}"));
    folder.expect("vocab a.jsonl b.jsonl --output_file v", 2, "a.jsonl: line 2: ");
    assert_googles(&folder, "a.jsonl,b.jsonl --skip_bad_lines");
    for command in ["vocab --output_file v", "split --shards 2 --output_dir out"] {
        let said = folder.run(&format!("{command} a.jsonl b.jsonl --skip_bad_lines"), 2).stderr;
        let said = String::from_utf8(said).unwrap();
        assert!(said.contains("skipped 2 bad lines: a.jsonl: line 2; b.jsonl: line 1"), "{said}");
        assert_eq!(said.matches("skipped").count(), 1);
    }
}

#[test]
fn a_flag_that_has_no_use_is_refused() {
    let folder = Folder::new();
    let message = "--text_field does not apply to text.txt, which is plain text";
    folder.expect(&format!("{CREATE} --output_file ours --text_field a"), 2, message);
    folder.expect("vocab text.txt --output_file ours --text_field a", 2, message);
    let piped = folder.shell("$0 split - --shards 1 --output_dir out --text_field a < text.txt");
    assert_eq!(piped.status.code(), Some(2));
    folder.write("ids.jsonl", "{\"input_ids\": [5, 6]}\n");
    let create = "create --input_file ids.jsonl --vocab_file vocab.txt --output_dir out";
    folder.expect(&format!("{create} --split_sentences"), 2, "which is a column of token ids");
    folder.write("ids.bin", [5, 0].repeat(10));
    folder.expect(
        "split ids.bin --input_format uint16 --shards 1 --output_dir out",
        2,
        "token ids",
    );
}

#[test]
fn wikiextractors_nested_folders_give_googles_records() {
    let folder = Folder::new();
    for (number, text) in documents(&folder).iter().enumerate() {
        let name = format!("wiki/A{}/wiki_0{}", number / 2, number % 2);
        fs::create_dir_all(folder.path(&name).parent().unwrap()).unwrap();
        let text = text.replace('\n', "\n\n");
        folder.write(&name, format!("<doc id=\"1\" url=\"?\" title=\"T\">\nT\n\n{text}\n</doc>\n"));
    }
    assert_googles(&folder, "wiki");
}

#[test]
fn standard_input_gives_googles_records() {
    let folder = Folder::new();
    folder.write("text.gz", gzip(folder.read("text.txt").as_bytes()));
    let line = format!(
        "cat text.gz | $0 create --input_file - --vocab_file vocab.txt {GOOGLES_FLAGS} \
         --output_file ours && cat ours | $0 inspect - --json"
    );
    let printed = String::from_utf8(folder.shell(&line).stdout).unwrap();
    assert!(printed.ends_with(&folder.ok("inspect google.tfrecord --json")), "{printed}");
}

#[test]
fn a_wordpiece_tokenizer_json_gives_googles_records() {
    let folder = Folder::new();
    let vocabulary = folder.read("vocab.txt");
    let ids: serde_json::Map<_, _> =
        vocabulary.lines().zip(0..).map(|(t, id)| (t.into(), json!(id))).collect();
    let file = json!({
        "normalizer": {
            "type": "BertNormalizer", "lowercase": true, "clean_text": true, "handle_chinese_chars": true,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": {
            "type": "WordPiece", "vocab": ids, "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    });
    folder.write("tokenizer.json", format!("\u{feff}{file:#}").replace('\n', "\r\n"));
    folder.ok(&format!("{CREATE} {GOOGLES_FLAGS} --vocab_file tokenizer.json --output_file ours"));
    assert!(folder.records("ours") == folder.records("google.tfrecord"));
}

#[test]
fn split_writes_plain_text_from_any_mix_of_inputs() {
    let folder = Folder::new();
    let text = folder.read("text.txt").trim().to_owned() + "\n\n";
    folder.write("a.txt", format!("\u{feff}{}", text.trim()));
    folder.write("b.gz", gzip(json_lines(&folder, "text").as_bytes()));
    folder.write("c.txt", text.replace('\n', "\r\n"));
    folder.ok("split a.txt b.gz text.txt c.txt --shards 5 --output_dir out");
    let pieces: Vec<_> = folder.files("out").into_values().collect();
    assert!(pieces.len() == 5 && pieces.iter().all(|piece| piece.ends_with(b"\n\n")));
    assert_eq!(String::from_utf8(pieces.concat()).unwrap(), text.repeat(4));
}

#[test]
fn a_large_text_splits_the_same_from_a_file_as_from_a_pipe() {
    let folder = Folder::new();
    // More than is looked through at once, so that the last line is met in a second round.
    let body = format!("{}\n\n", "中文 and text. ".repeat(50)).repeat(10_000);
    for end in ["", "no line end", "last\n ", "crlf\r\n\r\nmore\r\n", "a\n</s>\nb\n\nc"] {
        folder.write("large.txt", body.clone() + end);
        folder.ok("split text.txt large.txt text.txt --shards 7 --output_dir file --overwrite");
        let split = "$0 split text.txt - text.txt --shards 7 --output_dir pipe --overwrite";
        assert!(folder.shell(&format!("{split} < large.txt")).status.success());
        assert!(folder.files("file") == folder.files("pipe"), "{end:?}");
    }
    folder.write("large.txt", [body.as_bytes(), b"\xff\n"].concat());
    folder.expect("split large.txt --shards 7 --output_dir bad", 2, "line 20001");
}

#[test]
fn a_large_shard_splits_whole_even_if_its_records_hold_records() {
    let folder = Folder::new();
    let plain = fs::read(folder.path("google.tfrecord")).unwrap();
    // A bytes feature `x` that holds a shard, so that a search for a record's start is misled.
    let field = |tag: u8, value: &[u8]| {
        let digit = |place: usize| (value.len() >> (7 * place)) as u8 & 0x7f;
        [&[tag, digit(0) | 0x80, digit(1) | 0x80, digit(2)], value].concat()
    };
    let entry = [field(0x0a, b"x"), field(0x12, &field(0x0a, &field(0x0a, &plain)))].concat();
    let mut nested = coord_records::Writer::new(Vec::new());
    nested.write(&field(0x0a, &field(0x0a, &entry))).unwrap();
    for unit in [nested.into_inner(), plain] {
        let large = unit.repeat((17 << 20) / unit.len());
        folder.write("large", &large);
        folder.ok("split large --shards 3 --output_dir out --overwrite");
        folder.assert_balanced("out", 3);
        assert!(folder.files("out").into_values().skip(1).collect::<Vec<_>>().concat() == large);
    }
}

#[test]
fn an_output_name_that_cannot_work_is_refused_before_the_work() {
    let folder = Folder::new();
    std::os::unix::fs::symlink("nowhere", folder.path("link")).unwrap();
    folder.expect(&format!("{CREATE} --shards 2 --output_dir link/"), 2, "create that folder");
    folder.expect(&format!("{CREATE} --output_file new/"), 2, "names a folder");
    folder.ok(&format!("{CREATE} --shards 2 --output_dir new/."));
    folder.assert_balanced("new", 2);
}

#[test]
fn compressed_records_are_read_by_every_command() {
    let folder = Folder::new();
    let plain = fs::read(folder.path("google.tfrecord")).unwrap().repeat(12);
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
    zlib.write_all(&plain).unwrap();
    folder.write("plain", &plain);
    for packed in [gzip(&plain), zlib.finish().unwrap()] {
        folder.write("packed", &packed);
        assert!(folder.records("packed") == folder.records("plain"));
        assert_eq!(folder.ok("verify packed"), folder.ok("verify plain"));
        assert_eq!(folder.ok("stats packed"), folder.ok("stats plain"));
        folder.ok("split packed --shards 3 --output_dir out --overwrite");
        assert!(folder.records("out") == folder.records("plain") && folder.files("out").len() == 4);
        let block = coord_job::BlockId { shard: 0, block: 1 };
        let [ours, plains] = ["packed", "plain"].map(|name| folder.dataset(name).read_block(block));
        assert!(ours.unwrap() == plains.unwrap());
        folder.write("packed", &packed[..packed.len() - 2]);
        folder.expect("verify packed", 1, "is damaged or cut short");
    }
}

#[test]
fn shards_that_were_gzipped_keep_their_manifest() {
    let folder = Folder::new();
    folder.ok(&format!("{CREATE} --output_dir out --shards 1 --layout pairs"));
    let (shard, before) = (folder.path("out/shard-00000.tfrecord"), folder.dataset("out"));
    folder.write("out/shard-00000.tfrecord.gz", gzip(&fs::read(&shard).unwrap()));
    fs::remove_file(shard).unwrap();
    folder.ok("verify out");
    let after = folder.dataset("out");
    assert_eq!((after.spec(), after.token_format()), (before.spec(), before.token_format()));
}
