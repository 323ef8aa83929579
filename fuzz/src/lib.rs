//! What the targets that read text share.

use std::io::Cursor;
use std::path::Path;

use coord_corpus::text::{FlatText, InputFormat, Text, TextOptions};

pub fn in_format(format: InputFormat) -> TextOptions {
    TextOptions { format: Some(format), ..TextOptions::default() }
}

/// The text, or `None` if it is refused. Whatever is accepted must come in whole, plain lines.
pub fn read(bytes: &[u8], options: &TextOptions) -> Option<String> {
    let file = Text::new(Cursor::new(bytes.to_vec()), Path::new("input"), options).ok()?;
    let mut file = FlatText::new(file, options.split_sentences);
    let mut whole = String::new();
    // A few compressed bytes can unpack to gigabytes.
    while whole.len() < 1 << 20
        && let Some(chunk) = file.read().ok()?
    {
        assert!(
            !chunk.text.contains('\r') && (chunk.text.is_empty() || chunk.text.ends_with('\n'))
        );
        whole += chunk.text;
    }
    Some(whole)
}
