//! One row of JSON: an object, one of whose fields holds a document.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::bad_lines::WrongField;
use super::columns::{IDS_FIELD, MASK_FIELD, TEXT_FIELD, listed};
use super::documents::{Documents, IdRow};

#[derive(Default)]
pub struct Rows {
    named: Option<String>,
    /// The first row with a document decides.
    holds_ids: Option<bool>,
    ids: IdRow,
    /// Until a second row comes, the file may be one object that holds a table by its columns.
    may_be_columns: bool,
    is_one_list: bool,
}

impl Rows {
    pub fn new(field: Option<&str>, may_be_columns: bool) -> Self {
        Self { named: field.map(String::from), may_be_columns, ..Self::default() }
    }

    fn text_field(&self) -> &str {
        self.named.as_deref().unwrap_or(TEXT_FIELD)
    }

    /// Passes on whether there `is_more` to read, and judges the whole file if not.
    pub fn go_on(&self, is_more: bool) -> Result<bool> {
        let field = self.text_field();
        ensure!(
            is_more || !self.is_one_list,
            "the file is one object, whose `{field}` is a list. If those are documents, take the list out, \
             as with `jq .{field}`, and name no field. If they are one document's sentences, add --input_format jsonl"
        );
        Ok(is_more)
    }

    /// An array's item may also be the text itself.
    pub fn add_item(&mut self, item: &str, documents: &mut Documents) -> Result<()> {
        if !item.starts_with('"') || self.named.is_some() || self.holds_ids == Some(true) {
            return self.add(item, documents);
        }
        let mut json = serde_json::Deserializer::from_str(item);
        let read = Contents(&mut documents.text).deserialize(&mut json).and_then(|()| json.end());
        self.holds_ids = Some(false);
        documents.end_row(read.map_err(Into::into))
    }

    pub fn add(&mut self, row: &str, documents: &mut Documents) -> Result<()> {
        ensure!(row.starts_with('{'), "this is not a JSON object");
        let is_texts = |list: &Vec<Value>| list.len() > 1 && list.iter().any(Value::is_string);
        self.is_one_list = std::mem::take(&mut self.may_be_columns)
            && value_of(row, self.text_field()).as_array().is_some_and(is_texts);
        let mut holds_ids = self.holds_ids.unwrap_or(false);
        let mut read = self.parse(row, holds_ids, documents);
        if read.is_err() && self.holds_ids.is_none() && self.parse(row, true, documents).is_ok() {
            holds_ids = true;
            read = Ok(());
        }
        let read =
            read.and_then(|()| if holds_ids { documents.add_ids(&self.ids) } else { Ok(()) });
        if read.is_ok() && documents.is_open() {
            self.holds_ids = Some(holds_ids);
        }
        documents.end_row(read)
    }

    fn parse(&mut self, row: &str, as_ids: bool, documents: &mut Documents) -> Result<()> {
        let field = self.named.as_deref().unwrap_or(if as_ids { IDS_FIELD } else { TEXT_FIELD });
        let mut search = |row: &str| {
            documents.discard();
            self.ids.clear();
            let ids = as_ids.then_some(&mut self.ids);
            let mut json = serde_json::Deserializer::from_str(row);
            let found = Search { field, text: &mut documents.text, ids }.deserialize(&mut json)?;
            json.end().map(|()| found)
        };
        let found = search(row).or_else(|error| match without_nan(row) {
            Some(row) => search(&row),
            None => Err(error),
        });
        match found {
            Ok(true) => Ok(()),
            Ok(false) => bail!(WrongField(format!(
                "there is no field `{field}`; name one with --text_field (this line has {})",
                names_in(row)
            ))),
            Err(error) => {
                let message = error.to_string();
                let cause = message.split(" at line ").next().unwrap_or_default();
                ensure!(!error.is_data(), WrongField(advice(row, field, cause)));
                let column = (error.line() == 1).then(|| format!("column {}: ", error.column()));
                bail!("{}{cause}; this is not one whole JSON object", column.unwrap_or_default());
            }
        }
    }
}

/// For a row whose `field` holds something else than text, as `cause` says.
fn advice(row: &str, field: &str, cause: &str) -> String {
    let is_nested = |it: &Value| it.is_object() || it.is_array();
    match value_of(row, field) {
        Value::Object(cells) if cells.keys().all(|key| key.parse::<i64>().is_ok()) => format!(
            "`{field}` holds a whole column, as pandas writes it; save the table with `to_json(…, orient=\"records\", lines=True)`"
        ),
        Value::Object(inner) => format!(
            "`{field}` holds an object (with {}); check --text_field, which names a field inside it as `{field}.NAME`",
            listed(inner.keys())
        ),
        Value::Array(items) if items.iter().any(is_nested) => format!(
            "{cause}; check --text_field, or take rows out of an inner array as with `jq -c '.{field}[]'`"
        ),
        _ => format!("{cause}; check --text_field"),
    }
}

/// Null if there is none. It builds the whole row, which is too slow for every one.
fn value_of(row: &str, field: &str) -> Value {
    let mut row: Value =
        serde_json::from_str(without_nan(row).as_deref().unwrap_or(row)).unwrap_or_default();
    row.pointer_mut(&format!("/{}", field.replace('.', "/"))).map(Value::take).unwrap_or_default()
}

/// The row with null for each `NaN` and `Infinity`, which Python writes and JSON lacks, if it has any.
fn without_nan(row: &str) -> Option<String> {
    let mut mended = String::new();
    let mut copied = 0;
    let mut bytes = row.bytes().enumerate();
    let mut is_in_string = false;
    while let Some((at, byte)) = bytes.next() {
        match (byte, is_in_string) {
            (b'"', _) => is_in_string ^= true,
            (b'\\', true) => drop(bytes.next()),
            (b'N' | b'I' | b'-', false) if at >= copied => {
                let words = ["NaN", "Infinity", "-Infinity"];
                if let Some(word) = words.iter().find(|&word| row[at..].starts_with(word)) {
                    mended.extend([&row[copied..at], "null"]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    (copied > 0).then(|| mended + &row[copied..])
}

fn names_in(row: &str) -> String {
    let mended = without_nan(row);
    let fields =
        serde_json::from_str::<BTreeMap<String, IgnoredAny>>(mended.as_deref().unwrap_or(row));
    listed(fields.unwrap_or_default().keys())
}

/// Looks for `field` in an object, passing over all else unbuilt, and tells whether it was there.
/// Dots in `field` lead into nested objects.
struct Search<'a> {
    field: &'a str,
    text: &'a mut String,
    /// Given if the field holds token ids.
    ids: Option<&'a mut IdRow>,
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

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<bool, A::Error> {
        let start = self.text.len();
        let mut found = false;
        while let Some(key) = map.next_key::<String>()? {
            let inner = self.field.strip_prefix(&key).and_then(|rest| rest.strip_prefix('.'));
            found |= key == self.field;
            match (self.ids.as_deref_mut(), inner) {
                (Some(row), _) if key == self.field => {
                    row.ids = map.next_value::<Option<_>>()?.unwrap_or_default();
                }
                (Some(row), _) if key == MASK_FIELD => {
                    row.mask = map.next_value::<Option<_>>()?.unwrap_or_default();
                }
                (None, _) if key == self.field => {
                    // Of a repeated key, the last counts.
                    self.text.truncate(start);
                    map.next_value_seed(Contents(self.text))?;
                }
                (ids, Some(field)) => {
                    found |= map.next_value_seed(Search { field, text: self.text, ids })?;
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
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
