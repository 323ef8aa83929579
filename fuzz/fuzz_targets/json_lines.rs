//! Finding a field in JSON Lines and JSON arrays.
#![no_main]

use coord_corpus::text::{InputFormat, TextOptions};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for field in [None, Some("page.text".into())] {
        let options = TextOptions { field, ..coord_fuzz::in_format(InputFormat::JsonLines) };
        coord_fuzz::read(text.as_bytes(), &options);
    }
});
