//! Cutting sentences, which may move only white space.
#![no_main]

use coord_corpus::text::{InputFormat, TextOptions};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let visible = |split_sentences| {
        let options = TextOptions { split_sentences, ..coord_fuzz::in_format(InputFormat::Text) };
        let text = coord_fuzz::read(text.as_bytes(), &options)?;
        Some(text.replace(|c: char| c.is_whitespace() || c.is_control(), ""))
    };
    assert_eq!(visible(true), visible(false));
});
