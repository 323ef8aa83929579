//! `tf.train.Example`: what the quick test lets through must also decode in full.
#![no_main]

use std::io::Cursor;
use std::path::Path;

use coord_records::{Reader, ShardIndex, Writer};

fn is_accepted(payloads: &[&[u8]]) -> bool {
    let mut file = Writer::new(Vec::new());
    payloads.iter().for_each(|payload| file.write(payload).unwrap());
    let reader = Reader::new(Cursor::new(file.into_inner()), Path::new("input"));
    reader.and_then(ShardIndex::scan).is_ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Only a later record meets the quick test, so the order must not matter.
    let (first, second) = bytes.split_at(bytes.len() / 2);
    assert_eq!(is_accepted(&[first, second]), is_accepted(&[second, first]));
});
