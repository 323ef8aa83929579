//! WikiExtractor's tags.
#![no_main]

use coord_corpus::text::InputFormat;

libfuzzer_sys::fuzz_target!(|text: &str| {
    coord_fuzz::read(text.as_bytes(), &coord_fuzz::in_format(InputFormat::WikiExtractor));
});
