//! Reading text: encodings, line endings, compression, formats and sentences.

mod refusals;
mod rig;
mod rows;
mod token_files;

use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_corpus::text::{FlatText, InputFormat, Text, TextOptions};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rig::{assert_refused, documents, encoding, field};
use serde_json::json;

/// More than is read at once.
const LONG: usize = 300_000;
/// What every file among the fixtures holds.
const FIXTURE_TEXT: &str = "First sentence.\nSecond, café.\n\n第三句。\n\n";

fn drain(text: Text) -> Result<String> {
    flatten(text, false)
}

fn flatten(text: Text, split_sentences: bool) -> Result<String> {
    let mut text = FlatText::new(text, split_sentences);
    let mut whole = String::new();
    while let Some(chunk) = text.read()? {
        whole += chunk.text;
    }
    Ok(whole)
}

fn read_with(bytes: impl AsRef<[u8]>, options: &TextOptions) -> Result<String> {
    flatten(
        Text::new(Cursor::new(bytes.as_ref().to_vec()), Path::new("file"), options)?,
        options.split_sentences,
    )
}

#[test]
fn documents_come_untouched_wherever_chunks_end() {
    for shift in 0..24 {
        for (document, separator) in [(" a \nb ", "\n \n\n"), (" a \n\n \nb ", "\n\n</s>\n\n")] {
            let mut expected = vec![document.to_owned(); LONG / 8];
            expected[0].insert_str(0, &"x".repeat(shift));
            let saved = expected.join(separator) + "\n";
            assert!(documents("file", &saved).unwrap() == expected, "{shift} {separator:?}");
            assert!(
                documents("file", saved.replace('\n', "\r\n")).unwrap() == expected,
                "{shift} {separator:?}"
            );
        }
    }
    let field = " a \r\n\n\tb\n";
    assert_eq!(documents("file", json!({ "text": field }).to_string()).unwrap(), [field]);
    assert_eq!(documents("file", r#"{"text": ["a ", "", "b"]}"#).unwrap(), ["a \n\nb"]);
}

#[test]
fn blank_lines_end_documents_unless_end_of_text_lines_separate_them() {
    let book = "A paragraph.\n\n".repeat(LONG / 10) + "The end.";
    let found = documents("file", format!("{book}\n<|endoftext|>\n").repeat(3) + "a </s>\n\nb\n");
    assert!(found.unwrap() == [&book, &book, &book, "a </s>\n\nb"]);
    assert!(documents("file", format!("{book}\n</s>\n\n")).unwrap() == [book.as_str()]);
    assert_eq!(documents("file", "a\n\nb\n</s>\nc\n\nd\n").unwrap(), ["a\n\nb", "c\n\nd"]);

    let (stray, clean) = (format!("{book}\n</s>\n{book}\n"), format!("{book}\n\n{book}\n"));
    assert!(documents("file", &stray).unwrap() == documents("file", &clean).unwrap());
    assert!(read(&stray).unwrap() == clean);

    let lines = format!("{}\n\n", "a".repeat(1 << 20)).repeat(20);
    let found = documents("file", "b\n</s>\n".repeat(3) + &lines).unwrap();
    // Blank lines count again from the sixteenth after the last end-of-text line.
    let megabytes = Vec::from_iter(found.iter().map(|text| text.len() >> 20));
    assert_eq!(megabytes, [0, 0, 0, 16, 1, 1, 1, 1]);
}

fn read(bytes: impl AsRef<[u8]>) -> Result<String> {
    read_with(bytes, &TextOptions::default())
}

fn sentences(text: &str) -> String {
    read_with(text, &TextOptions { split_sentences: true, ..TextOptions::default() }).unwrap()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

#[test]
fn line_endings_and_characters_survive_the_edges_of_chunks() {
    for ending in ["\n", "\r\n", "\r", "\r\r\n"] {
        for shift in 0..4 {
            let plain = "x".repeat(shift) + &"é😀\n".repeat(LONG / 7);
            let saved = plain.replace('\n', ending);
            assert!(read(&saved).unwrap() == plain, "{ending:?} {shift}");
            assert!(
                read_with(utf16(&saved, u16::to_le_bytes), &encoding("utf-16le")).unwrap() == plain,
                "{ending:?} {shift}"
            );
        }
    }
}

#[test]
fn a_stray_carriage_return_is_dropped() {
    assert_eq!(read("one\rword\nnext\n").unwrap(), "oneword\nnext\n");
}

#[test]
fn other_encodings_are_named_with_their_line_and_read_when_asked() {
    for (name, line) in [
        ("gb18030", "这是一个简单的句子，我们用它来检查文字的编码是否正确。"),
        ("Big5", "這是一個簡單的句子，我們用它來檢查文字的編碼是否正確。"),
        ("windows-1252", "Le café était fermé, déjà très tôt – dommage."),
    ] {
        let text = format!("{}{line}\n", "fine\n".repeat(LONG / 5));
        let bytes = coord_os::text::Encoding::for_label(name.as_bytes()).unwrap().encode(&text).0;
        assert_refused(read(&bytes), "file: line 60001: the text is not UTF-8; ");
        assert_refused(read(&bytes), "--encoding");
        assert!(read_with(&bytes, &encoding(name)).unwrap() == text);
        assert!(
            read_with(format!("\u{feff}{text}"), &encoding(name)).unwrap() == text,
            "a mark wins"
        );
    }
    assert_refused(
        read_with(b"ok\n\xa4\x20\n", &encoding("big5")),
        "line 2: the text is not valid Big5",
    );
    assert_refused(
        read(["ééééé\n".as_bytes(), b"a\xffb\n"].concat()),
        "line 2: the text is not UTF-8",
    );
    assert_refused(read(b"\xff\xfea\0\n\0b"), "line 2: the text is not valid UTF-16LE");
}

#[test]
fn compressed_files_may_be_joined_and_may_not_be_cut_short() {
    for (end, name) in [("gz", "gzip"), ("zst", "zstd"), ("bz2", "bzip2"), ("xz", "xz")] {
        let bytes = std::fs::read(fixture(&format!("text.{end}"))).unwrap();
        assert_eq!(read(bytes.repeat(2)).unwrap(), FIXTURE_TEXT.repeat(2));
        assert_refused(read(&bytes[..bytes.len() - 3]), &format!("cannot unpack the {name} data"));
    }
}

#[test]
fn parquet_gives_a_document_for_each_row() {
    let path = fixture("text.parquet");
    for name in ["text", "sentences", "page.body", "plain"] {
        assert_eq!(drain(Text::open(&path, &field(name)).unwrap()).unwrap(), FIXTURE_TEXT);
    }
    assert_refused(Text::open(&path, &field("id")).and_then(drain), "(the file has text, ");
    assert_refused(read(std::fs::read(path).unwrap()), "cannot be piped");
}

#[test]
fn json_lines_hold_strings_lists_and_nulls() {
    let lines = r#"{"text": "a\r\n\nb", "x": {"text": 1}}
        {"text": null}
        {"text": ["c", "half \ud800"]}"#;
    assert_eq!(read(lines).unwrap().replace('\u{fffd}', ""), "a\nb\n\nc\nhalf \n\n");
    assert_eq!(read_with(r#"{"page": {"body": "a"}}"#, &field("page.body")).unwrap(), "a\n\n");
    for (second, message) in [
        (
            r#"{"id": 1, "body": ""}"#,
            "line 2: there is no field `text`; name one with --text_field (this line has ",
        ),
        (r#"{"text": 5}"#, "expected text, or a list of sentences; check --text_field"),
        (r#"{"text": "cut"#, "line 2: column 13: EOF"),
        (r#"{"text": "a"} {"text": "b"}"#, "trailing characters"),
    ] {
        assert_refused(read(format!("{{\"text\": \"\"}}\n{second}")), message);
    }
    let as_text = TextOptions { format: Some(InputFormat::Text), ..TextOptions::default() };
    assert_eq!(read_with("{\"a\"} is a set\n", &as_text).unwrap(), "{\"a\"} is a set\n");
}

#[test]
fn wikiextractors_articles_lose_their_tags_titles_and_escapes() {
    let article = "<doc id=\"1\" url=\"u\" title=\"A &amp; B\">\nA &amp; B\n\nOne &lt;.\n\nA &amp; B\n</doc>\n";
    assert_eq!(read(article).unwrap(), "One <.\nA & B\n\n");
    assert_refused(read(format!("{article}stray\n")), "line 8: the text is outside any <doc>");
}

#[test]
fn running_text_is_cut_into_sentences() {
    for expected in [
        "Dr. J. Smith paid 3.50 in the U.S. Mint. |\"Why?\" she asked. |So did I. |Go!",
        "今天下雨。|他说：“不去了！”|好吗？|好",
        "「行きます。」と言った。|本当ですか？|はい。",
    ] {
        let lines = expected.replace(" |", "\n").replace('|', "\n") + "\n";
        assert_eq!(sentences(&expected.replace('|', "")), lines);
    }
    let wrapped =
        "A Title\nIt was\nwrapped. And\nso.\n\n雨が降って雨が降って雨が降って雨が降って\nいる。\n";
    let joined =
        "A Title\nIt was wrapped.\nAnd so.\n\n雨が降って雨が降って雨が降って雨が降っている。\n";
    assert_eq!(sentences(wrapped), joined);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_way_of_saving_gives_the_same_lines(
        lines in vec("[a-zé一я ]{0,8}", 1..8),
        last in "[a-zé中]{1,8}",
        bom in "\u{feff}?",
        ending in "\n|\r\n|\r",
        ends_last_line: bool,
    ) {
        let lines = [vec!["first".to_owned()], lines, vec![last]].concat();
        let saved = bom + &lines.join(&ending) + if ends_last_line { &ending } else { "" };
        let marked = format!("\u{feff}{}", saved.trim_start_matches('\u{feff}'));
        for bytes in [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes), saved.into()] {
            prop_assert_eq!(read(bytes).unwrap(), lines.join("\n") + "\n");
        }
    }

    #[test]
    fn json_lines_give_back_what_was_put_in(texts in vec("[a-z\"\\\\{é😀][ -~\t]{0,9}", 1..5)) {
        let lines: String = texts.iter().map(|text| format!("{}\n", json!({ "a": [text], "text": text }))).collect();
        prop_assert_eq!(read(lines).unwrap(), texts.join("\n\n") + "\n\n");
    }

    #[test]
    fn cutting_sentences_moves_only_white_space(text in "[aA1.!?。」と\"' \n]{0,60}") {
        let visible = |text: &str| text.split_whitespace().collect::<String>();
        prop_assert_eq!(visible(&sentences(&text)), visible(&text));
    }

    #[test]
    fn any_bytes_give_whole_lines_or_an_error(
        start in "|id,text\n|id\ttext\n|\\[\\{\"text\":|\\{\"text\":|<doc id=\"1\" title=\"",
        rest in vec(prop_oneof![any::<u8>(), prop::sample::select(&b"\"\\\n\r\0[]{}>,\t"[..])], 0..20),
        skip_bad_lines: bool,
    ) {
        if let Ok(text) = read_with([start.as_bytes(), &rest].concat(), &TextOptions { skip_bad_lines, ..TextOptions::default() }) {
            prop_assert!(!text.contains('\r') && (text.is_empty() || text.ends_with('\n')));
        }
    }
}
