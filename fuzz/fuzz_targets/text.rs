//! Compression, encodings, line endings and the choice of format.
#![no_main]

use coord_corpus::text::TextOptions;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let encodings = [None, Some("gb18030"), Some("big5"), Some("windows-1252"), Some("utf-16")];
    let encoding = encodings[bytes.len() % encodings.len()].map(String::from);
    coord_fuzz::read(
        bytes,
        &TextOptions { encoding, skip_bad_lines: bytes.len() % 2 == 1, ..TextOptions::default() },
    );
});
