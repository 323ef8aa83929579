//! Files that are no corpus, and flags that have no use.

use coord_corpus::text::{InputFormat, TextOptions, Texts};

use crate::fixture;
use crate::rig::{assert_refused, documents, documents_with, encoding, field, format, skipping};

#[test]
fn what_is_no_corpus_is_refused_by_what_it_is() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
    for (name, bytes, message) in [
        ("f.txt", &b"\xff\xfe\0\0a\0\0\0"[..], "UTF-32"),
        ("f.txt", b"a\0b\0c\0\n\0", "--encoding utf-16le"),
        ("f.txt", b"PK\x03\x04abc", "zip archive"),
        ("f.csv", b"PK\x03\x04[Content_Types].xml", "as CSV"),
        ("f.txt", b"%PDF-1.7\n", "pdftotext"),
        ("f.bin", b"\x93NUMPY\x01\0", "NumPy array"),
        ("f", b"\x80\x04\x95\x05\0\0\0\0\0\0\0\x8c\x01a\x94.", "pickle"),
        ("f", &[0; 100], "binary"),
        ("f.parquet", pointer, "git lfs pull"),
        ("f.txt", pointer, "git lfs pull"),
        ("f.bin", b"/annex/objects/MD5E-s9--00.bin\n", "git annex get"),
        ("f.txt.dvc", b"outs:\n- md5: 00\n  size: 9\n  path: f.txt\n", "dvc pull"),
        ("f.txt", b"Entry not found", "download the file again"),
        ("f.jsonl.gz", b"\n<!DOCTYPE html>\n<title>404</title>", "an HTML page, such as a failed"),
        ("f.xml", b"<mediawiki xmlns=\"\">\n", "WikiExtractor"),
        ("f.parquet", b"Some words.\n", "plain text, not Parquet"),
        ("f.arrow", b"", "empty, not Arrow"),
    ] {
        assert_refused(documents(name, bytes), message);
        assert_refused(documents_with(name, bytes, &skipping()), message);
    }
    assert_refused(documents_with("f", pointer, &format(InputFormat::Uint16)), "git lfs pull");
    assert_refused(documents_with("f", Vec::from_iter(0..=255), &encoding("latin1")), "binary");
    assert_eq!(documents_with("f", "<html>", &format(InputFormat::Text)).unwrap(), ["<html>"]);
}

#[test]
fn a_flag_must_apply_to_some_file() {
    let check = |names: &[&str], options| {
        Texts { paths: names.iter().copied().map(fixture).collect(), options }.check_flags()
    };
    assert_refused(check(&["text.gz"], field("text")), "--text_field does not apply");
    assert_refused(check(&["text.parquet"], encoding("big5")), "--encoding does not apply");
    assert_refused(check(&["text.gz"], format(InputFormat::Uint16)), "which is plain text");
    let both = TextOptions { field: Some("text".into()), ..encoding("big5") };
    check(&["text.gz", "text.parquet"], both).unwrap();
}
