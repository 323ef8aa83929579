//! Formats that hold a document in each row.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, ListArray, RecordBatch, StringArray};
use arrow_ipc::writer::StreamWriter;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::rig::{assert_refused, documents, documents_with, field, skipping};
use crate::{LONG, utf16};

#[test]
fn tables_are_read_as_spreadsheets_save_them() {
    let expected = ["a, \"b\"\n\nc; ", "5\" é"];
    let plain = "id|text|x\n1|\"a, \"\"b\"\"\n\nc; \"|\n\n2||\n||\n3|\"5\"\" é\"|\n";
    for (name, delimiter) in [("f.csv", ","), ("f.csv", ";"), ("f.tsv", "\t"), ("f.txt", "\t")] {
        let saved = plain.replace('|', delimiter);
        let windows = format!(
            "\u{feff}{}",
            saved.replace(&format!("{delimiter}\n"), &format!("{delimiter}\r\n"))
        );
        assert_eq!(documents(name, saved.trim_end_matches('\n')).unwrap(), expected);
        assert_eq!(documents(name, &windows).unwrap(), expected);
        assert_eq!(documents(name, utf16(&windows, u16::to_le_bytes)).unwrap(), expected);
        assert_eq!(documents(name, saved.repeat(2)).unwrap(), expected.repeat(2));
    }
    assert_eq!(documents("f.csv", format!("sep=|\n{plain}")).unwrap(), expected);
    assert_eq!(documents("f.csv", "A title,\n\nid, Text \r1,a\r").unwrap(), ["a"]);
    assert_eq!(documents("f.csv", "text\na, b\n\"c\nd\"\n").unwrap(), ["a, b", "c\nd"]);
    assert_refused(documents_with("f.csv", "id;body\n1;a\n", &field("x")), "(it has id, body)");
    assert_eq!(documents("f.csv", "id, text\n1, a\n2, \"b\"\n").unwrap(), ["a", "b"]);
    assert_refused(documents("f.csv", ",kind,body\n0,text,a\n"), "(it has , kind, body)");
    assert_refused(documents("f.csv", "text,text\na,b\n"), "two columns");
}

#[test]
fn a_tsv_without_quoting_keeps_its_quotes_and_its_rows() {
    let cells = ["\"opens", "plain", "closes\"", "\"whole\"", "\"Go,\" he said"];
    for (plain_rows, cells) in [(0, &cells[..]), (0, &cells[..3]), (0, &cells[3..]), (LONG, &cells)]
    {
        let expected = [&vec!["abc"; plain_rows], cells].concat();
        let rows: String = expected.iter().map(|cell| format!("1\t{cell}\n")).collect();
        assert!(documents("f.tsv", format!("id\ttext\n{rows}")).unwrap() == expected, "{cells:?}");
    }
}

#[test]
fn json_arrays_are_read_however_they_are_laid_out() {
    let texts: Vec<_> = (0..LONG / 20).map(|number| format!("{number} \"]}},\\")).collect();
    let rows: Vec<_> = texts.iter().map(|text| json!({ "a": [{}, "["], "text": text })).collect();
    let one_by_one: String = rows.iter().map(|row| format!("{row:#}\n")).collect();
    for saved in [
        json!(rows).to_string(),
        format!("{:#}", json!(rows)),
        one_by_one,
        json!(texts).to_string(),
    ] {
        assert!(documents("f.json", &saved).unwrap() == texts);
        assert_refused(
            documents_with("f.json", &saved[..saved.len() - 4], &skipping()),
            "the file ends inside",
        );
    }
    assert_eq!(documents("f.json", "[]").unwrap(), [""; 0]);
    assert_refused(documents("f.json", "[{\"text\": \"a\"},\n{\"text\" 1}]"), "line 2, item 2: ");
}

#[test]
fn pythons_nan_is_null() {
    let row = r#"{"a": NaN, "b": [-Infinity, Infinity, -1], "text": "\" NaN"}"#;
    assert_eq!(documents("f", format!("{row}\n{{\"text\": NaN}}")).unwrap(), ["\" NaN"]);
    assert_eq!(documents("f", format!("[{row}]")).unwrap(), ["\" NaN"]);
}

#[test]
fn input_ids_are_taken_where_there_is_no_text() {
    let rows = "{\"input_ids\": null}\n{\"attention_mask\": [0, 1, 1], \"input_ids\": [0, 5, 6]}\n{\"input_ids\": [7]}\n";
    assert_eq!(documents("f", rows).unwrap(), ["#5#6", "#7"]);
    let both = r#"{"text": "a", "input_ids": [1]}"#;
    assert_eq!(documents("f", both).unwrap(), ["a"]);
    assert_eq!(documents_with("f", both, &field("input_ids")).unwrap(), ["#1"]);
    assert_refused(documents("f", r#"{"input_ids": [1, -100]}"#), "line 1: -100 is not a token id");
    assert_refused(
        documents("f", format!("{rows}{{\"text\": \"a\"}}")),
        "line 4: there is no field `input_ids`",
    );
}

#[test]
fn an_arrow_stream_gives_text_or_ids() {
    let ids = [Some(vec![Some(1), Some(2)]), None, Some(vec![Some(3)])];
    let batch = RecordBatch::try_from_iter([
        ("input_ids", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(ids)) as ArrayRef),
        ("body", Arc::new(StringArray::from(vec![Some("a\n\n"), Some("é"), None]))),
    ]);
    let batch = batch.unwrap();
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    [&batch, &batch.slice(1, 2)].into_iter().for_each(|batch| writer.write(batch).unwrap());
    let bytes = writer.into_inner().unwrap();
    assert_eq!(documents("f", &bytes).unwrap(), ["#1#2", "#3", "#3"]);
    assert_eq!(documents_with("f", &bytes, &field("body")).unwrap(), ["a\n\n", "é", "é"]);
    assert_refused(documents_with("f", &bytes, &field("x")), "(the file has input_ids, body)");
    assert_refused(documents("f", &bytes[..bytes.len() - 20]), "damaged or cut short");
}

#[test]
fn bad_lines_are_refused_or_skipped() {
    let long = format!("{{\"text\": \"{}\"}}\n", "a".repeat(17 << 20));
    let json = ("f.jsonl", "{\"text\": \"a\"}\n\n", "{\"text\": \"b\"}\n");
    let table = ("f.csv", "id,text\r\n1,a\r\n", "3,\"b\"\r\n");
    for ((name, before, after), bad) in [
        (json, &b"{\"text\": [\"x\", \"cut\n"[..]),
        (json, b"{\"text\": \"x\"}{\"text\": \"y\"}\n"),
        (json, b"{\"text\": \"\xff\"}\n"),
        (json, long.as_bytes()),
        (("f.json", "[{\"text\": \"a\"},\n\n", "{\"text\": \"b\"}]"), b"{\"text\": 1},"),
        (table, b"2,x,y\r\n"),
        (table, b"2\r\n"),
        (table, b"2,\"never closed\r\n"),
        (table, b"2,\"x\" y\r\n"),
        (table, b"2,\xff\r\n"),
        (("f.txt", "a\n\n", "b\n"), b"x\xff\n"),
    ] {
        let bytes = [before.as_bytes(), bad, after.as_bytes()].concat();
        assert_refused(documents(name, &bytes), &format!("{name}: line 3"));
        assert_refused(documents(name, &bytes), "--skip_bad_lines");
        assert_eq!(documents_with(name, &bytes, &skipping()).unwrap(), ["a", "b"]);
    }
    assert_eq!(documents_with("f", b"a\n\xff\nb\n", &skipping()).unwrap(), ["a\nb"]);
    let outcome = documents_with("f", "{\"body\": \"a\"}\n".repeat(3), &skipping());
    assert_refused(outcome, "--text_field (this line has body). 3 of 3 lines cannot be read");
    assert_refused(documents_with("f", b"a\n\n\xd2\n\n\xd2\n", &skipping()), "2 of 3 lines");
    let outcome =
        documents_with("f.csv", format!("id,text\n1,\"{}", "a\n".repeat(9 << 20)), &skipping());
    assert_refused(outcome, "line 2: the row is longer than 16 MiB, or a quote is not closed");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn tables_give_back_what_was_put_in(
        texts in vec("[aé][a,;\t\" \r\n]{0,6}", 1..6),
        (name, delimiter) in prop::sample::select(vec![("f.csv", ","), ("f.csv", ";"), ("f.tsv", "\t")]),
        quotes_all: bool,
    ) {
        let cell = |text: &String| match quotes_all || text.contains(['"', '\r', '\n']) || text.contains(delimiter) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text.clone(),
        };
        let rows: String = texts.iter().map(|text| format!("1{delimiter}{}{delimiter}2\r\n", cell(text))).collect();
        prop_assert_eq!(documents(name, format!("id{delimiter}text{delimiter}x\r\n{rows}")).unwrap(), texts);
    }
}

#[test]
fn a_table_that_is_named_as_text_is_not_read_as_prose() {
    assert_eq!(documents("f.txt", "id\tText\n1\tOne.\n2\tTwo.\n").unwrap(), ["One.", "Two."]);
    let other = "id\tcontent\n1\tOne.\n2\tTwo.";
    assert_refused(
        documents("f.txt", other),
        "--text_field (it has id, content), or add --input_format text",
    );
    assert_eq!(documents_with("f.txt", other, &field("content")).unwrap(), ["One.", "Two."]);
    for prose in ["Text, as we know\nis long, too", "Go.\tVa !\nRun.\tCours !", "\tOne\n\tTwo"] {
        assert_eq!(documents("f.txt", prose).unwrap(), [prose]);
    }
}

#[test]
fn json_of_another_shape_gets_advice_that_fits_it() {
    let pandas = r#"{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}"#;
    for (saved, advice) in [
        (pandas, r#"orient="records", lines=True"#),
        (r#"{"text": ["a", "b"]}"#, "`jq .text`"),
        ("{\n\"text\": [\"a\", \"b\"]\n}", "`jq .text`"),
        (r#"{"text": [{"text": "a"}]}"#, "`jq -c '.text[]'`"),
        (r#"{"body": "a"}"#, "name one with --text_field"),
    ] {
        let said = format!("{:#}", documents("f.json", saved).unwrap_err());
        assert!(said.contains(advice) && !said.contains("--skip_bad_lines"), "{said}");
    }
    assert_eq!(documents("f.json", "{\"text\": [\"a\", \"b\"]}\n".repeat(2)).unwrap(), ["a\nb"; 2]);
    assert_refused(documents("f.json", "{\"text\": \"a\"}\n{}"), "--skip_bad_lines");
}
