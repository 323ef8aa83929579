//! TFRecord framing, plain and compressed: reading and indexing must agree.
#![no_main]

use std::io::Cursor;
use std::path::Path;

use coord_records::{Reader, ShardIndex};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let open = || Reader::new(Cursor::new(bytes.to_vec()), Path::new("input")).unwrap();
    let mut reader = open();
    let mut records = 0;
    while let Ok(Some(_)) = reader.read() {
        records += 1;
    }
    if let Ok(index) = ShardIndex::scan(open()) {
        assert_eq!((index.records(), index.bytes()), (records, reader.offset()));
    }
});
