//! `vocab.txt`, `dict.txt` and `tokenizer.json`.
#![no_main]

use std::path::Path;

use coord_corpus::Tokenizer;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let name = if text.len() % 2 == 0 { "vocab.txt" } else { "dict.txt" };
    if let Ok(tokenizer) = Tokenizer::parse(text, Path::new(name), None) {
        tokenizer.decode(&tokenizer.encode_marked("The café's <mask> [MASK] 中文"));
        tokenizer.export_files(8);
    }
});
