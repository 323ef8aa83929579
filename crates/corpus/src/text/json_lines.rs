//! JSON Lines: each line is an object, one of whose fields holds a document.

use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::documents::Documents;

const ONE_A_LINE: &str = "each line must hold one whole JSON object. `jq -c` rewrites other JSON so \
                          (`jq -c '.[]'` for an array), and --input_format text reads plain text";

/// Adds the line's document. Dots in `field` lead into nested objects.
pub fn extract(line: &str, field: &str, documents: &mut Documents) -> Result<()> {
    // Files joined with `cat` keep their marks, and DOS ends a file with Ctrl-Z.
    let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\x1a');
    if line.is_empty() {
        return Ok(());
    }
    ensure!(line.starts_with('{'), ONE_A_LINE);
    let mut json = serde_json::Deserializer::from_str(line);
    let found = Search { field, text: &mut documents.text }.deserialize(&mut json);
    match found.and_then(|found| json.end().map(|()| found)) {
        Ok(true) => documents.end(),
        Ok(false) => bail!(
            "there is no field `{field}`; name one with --text_field (this line has {})",
            names_in(line)
        ),
        Err(error) => {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            let fix = if error.is_data() { "check --text_field" } else { ONE_A_LINE };
            bail!("column {}: {cause}; {fix}", error.column());
        }
    }
    Ok(())
}

fn names_in(line: &str) -> String {
    let fields = (line.len() < 1 << 20).then(|| serde_json::from_str::<Map<_, Value>>(line).ok());
    let names: Vec<_> = fields.flatten().into_iter().flatten().map(|(name, _)| name).collect();
    if names.is_empty() { "none to show".into() } else { names[..names.len().min(20)].join(", ") }
}

/// Looks for `field` in an object, passing over all else unbuilt, and tells whether it was there.
struct Search<'a> {
    field: &'a str,
    text: &'a mut String,
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<bool, D::Error> {
        json.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "an object that holds `{}`", self.field)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<bool, A::Error> {
        let (start, mut found) = (self.text.len(), false);
        while let Some(key) = map.next_key::<String>()? {
            let inner = self.field.strip_prefix(&key).and_then(|rest| rest.strip_prefix('.'));
            if key == self.field {
                // Of a repeated key, the last counts.
                self.text.truncate(start);
                found = map.next_value_seed(Contents(self.text)).map(|()| true)?;
            } else if let Some(field) = inner {
                found |= map.next_value_seed(Search { field, text: self.text })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

/// A string, a list of them, or null.
struct Contents<'a>(&'a mut String);

impl<'de> DeserializeSeed<'de> for Contents<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Contents<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("text, or a list of sentences")
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        Ok(())
    }

    /// Asks for bytes, since web text has halves of surrogate pairs, which no `str` can hold.
    fn visit_some<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_bytes(self)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<(), E> {
        match simdutf8::basic::from_utf8(bytes) {
            Ok(field) => self.0.push_str(field),
            Err(_) => self.0.push_str(&String::from_utf8_lossy(bytes)),
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let start = self.0.len();
        while list.next_element_seed(Contents(self.0))?.is_some() {
            self.0.push('\n');
        }
        self.0.truncate(start.max(self.0.len().saturating_sub(1)));
        Ok(())
    }
}
