//! CSV and TSV: headers, quotes, and going on after a bad row.
#![no_main]

use coord_corpus::text::{InputFormat, TextOptions};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (format, skip_bad_lines) in [(InputFormat::Csv, false), (InputFormat::Tsv, true)] {
        coord_fuzz::read(bytes, &TextOptions { skip_bad_lines, ..coord_fuzz::in_format(format) });
    }
});
