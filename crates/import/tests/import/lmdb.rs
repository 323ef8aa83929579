use std::path::Path;

use anyhow::Result;
use coord_import::LmdbTexts;

use crate::{assert_fails, fixture};

pub fn read(path: &Path) -> Result<Vec<String>> {
    LmdbTexts::open(path)?.collect()
}

#[test]
fn both_versions_and_every_pickle_protocol_are_read_in_the_order_of_the_keys() {
    let mut keys: Vec<usize> = (0..120).collect();
    keys.sort_by_key(|key| key.to_string());
    let line =
        |&n: &usize| format!("line {n} \\u é 中 😀\n").repeat(if n == 7 { 400 } else { 1 + n % 3 });
    let expected: Vec<_> = keys.iter().map(line).collect();
    for name in ["version-0.lmdb", "version-1.lmdb"] {
        assert_eq!(read(&fixture(name)).unwrap(), expected, "{name}");
    }
}

#[test]
fn other_values_and_other_files_are_named() {
    assert_fails(read(&fixture("object.lmdb")), &["object.lmdb", "key 1", "a Python object"]);
    assert_fails(read(&fixture("zipped.bin")), &["zipped.bin", "not a 64-bit LMDB file"]);
}
