//! Reads bytes as a file of some name, into whole documents.

use std::fmt::Debug;
use std::io::Cursor;
use std::path::Path;

use anyhow::Result;
use coord_corpus::text::{Contents, InputFormat, Text, TextOptions};

pub fn field(name: &str) -> TextOptions {
    TextOptions { field: Some(name.into()), ..TextOptions::default() }
}

pub fn encoding(name: &str) -> TextOptions {
    TextOptions { encoding: Some(name.into()), ..TextOptions::default() }
}

pub fn format(format: InputFormat) -> TextOptions {
    TextOptions { format: Some(format), ..TextOptions::default() }
}

pub fn skipping() -> TextOptions {
    TextOptions { skip_bad_lines: true, ..TextOptions::default() }
}

pub fn documents(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<String>> {
    documents_with(name, bytes, &TextOptions::default())
}

pub fn documents_with(
    name: &str,
    bytes: impl AsRef<[u8]>,
    options: &TextOptions,
) -> Result<Vec<String>> {
    drain(Text::new(Cursor::new(bytes.as_ref().to_vec()), Path::new(name), options)?)
}

/// Ids are written out, each after a `#`.
pub fn drain(mut file: Text) -> Result<Vec<String>> {
    let mut documents = vec![String::new()];
    while let Some(chunk) = file.read()? {
        for part in chunk.parts {
            let open = documents.last_mut().unwrap();
            match chunk.contents {
                Contents::Text(text) => open.push_str(&text[part.range.clone()]),
                Contents::Ids(ids) => open.push_str(&spell(&ids[part.range.clone()])),
            }
            documents.extend(part.ends_document.then(String::new));
        }
    }
    documents.retain(|text| !text.is_empty());
    Ok(documents)
}

pub fn spell(ids: &[u32]) -> String {
    ids.iter().map(|id| format!("#{id}")).collect()
}

#[track_caller]
pub fn assert_refused(outcome: Result<impl Debug>, message: &str) {
    let error = format!("{:#}", outcome.unwrap_err());
    assert!(error.contains(message), "{error}");
}
