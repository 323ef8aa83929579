//! `vocab.txt`, `dict.txt` and `tokenizer.json`.
#![no_main]

use std::path::Path;

use coord_corpus::Tokenizer;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let name = if text.len() % 2 == 0 { "vocab.txt" } else { "dict.txt" };
    if let Ok(tokenizer) = Tokenizer::parse(text, Path::new(name), None) {
        let _ = tokenizer.encode("The café's <mask> [MASK] 中文").map(|ids| tokenizer.decode(&ids));
        tokenizer.entry();
    }
});
