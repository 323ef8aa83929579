//! Both tokenizers on any text. Byte-level BPE must lose nothing.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use coord_corpus::Tokenizer;

static TOKENIZERS: LazyLock<[Tokenizer; 2]> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    ["crates/corpus/tests/fixtures/bpe.json", "tests/fixtures/shards/vocab.txt"]
        .map(|name| Tokenizer::load(&root.join(name), None).unwrap())
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [byte_level, word_piece] = &*TOKENIZERS;
    // The mask token takes the space before it.
    let text = &text.replace("<mask>", "");
    assert_eq!(byte_level.decode(&byte_level.encode(text).unwrap()), *text);
    word_piece.decode(&word_piece.encode(text).unwrap());
});
