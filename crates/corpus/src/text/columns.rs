//! What Parquet and Arrow share: which column holds the documents, and how its values make one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, bail};

pub const TEXT_FIELD: &str = "text";
pub const IDS_FIELD: &str = "input_ids";
pub const MASK_FIELD: &str = "attention_mask";

/// A column of strings, of lists of strings or of lists of whole numbers.
pub struct Leaf<T> {
    /// With dots for nesting.
    pub name: String,
    pub holds_ids: bool,
    /// How its format finds it.
    pub address: T,
}

/// The address of the column of documents, and then that of the attention mask that goes with ids.
pub fn choose<T: Clone>(leaves: &[Leaf<T>], named: Option<&str>) -> Result<Vec<T>> {
    // The one leaf that is the field, or lies inside it as the items of a list do.
    let find = |field: &str| {
        let inside = format!("{field}.");
        let mut found = leaves.iter().filter(|it| it.name == field || it.name.starts_with(&inside));
        found.next().filter(|_| found.next().is_none())
    };
    let ids = |field| find(field).filter(|leaf| leaf.holds_ids);
    let found = match named {
        Some(field) => find(field),
        None => find(TEXT_FIELD).filter(|leaf| !leaf.holds_ids).or_else(|| ids(IDS_FIELD)),
    };
    let Some(found) = found else {
        bail!(
            "there is no column of text called `{}`; name one with --text_field (the file has {})",
            named.unwrap_or(TEXT_FIELD),
            listed(leaves.iter().map(|leaf| &leaf.name))
        );
    };
    let mask = ids(MASK_FIELD).filter(|_| found.holds_ids);
    Ok([found].into_iter().chain(mask).map(|leaf| leaf.address.clone()).collect())
}

/// Some names, short enough for a message.
pub fn listed(names: impl Iterator<Item = impl AsRef<str>>) -> String {
    let short = |name: &str| name.chars().filter(|c| !c.is_control()).take(60).collect::<String>();
    let names: Vec<_> = names.take(20).map(|name| short(name.as_ref())).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

/// Appends a row's one string, or its sentences as lines.
pub fn push_strings<'a>(strings: impl Iterator<Item = &'a [u8]>, text: &mut String) -> Result<()> {
    for (index, bytes) in strings.enumerate() {
        let string = simdutf8::basic::from_utf8(bytes).ok().context("the text is not UTF-8")?;
        text.extend([if index > 0 { "\n" } else { "" }, string]);
    }
    Ok(())
}

/// Runs a call into the library for this `format`, which panics on some damaged files.
pub fn guarded<T, E: std::error::Error + Send + Sync + 'static>(
    format: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let damaged = || format!("the {format} file is damaged or cut short; copy it again");
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| anyhow!(damaged()))?.with_context(damaged)
}
