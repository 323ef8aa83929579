//! `shard-tool split`: files to balanced pieces, in their order.

mod blanks;
mod records;
mod text;

use std::path::Path;

use anyhow::Result;
use coord_corpus::text::{TextOptions, Texts};
use coord_job::{OrRefuse, refuse};

use crate::inputs::{is_shard, require_text};
use crate::output::{Kind, NewFolder, check_shard_count};

/// Splits TFRecord files between records, or text between documents.
pub fn split(inputs: &Texts, shards: usize, output_dir: &Path, overwrite: bool) -> Result<()> {
    check_shard_count(shards)?;
    let mut records = None;
    let mut text = None;
    for path in &inputs.paths {
        if is_shard(path).or_refuse()? { records = Some(path) } else { text = Some(path) }
    }
    if let (Some(records), Some(text)) = (records, text) {
        let records = records.display();
        let text = text.display();
        refuse!("{records} is a TFRecord file and {text} is not; split one kind at a time");
    }
    let kind = if records.is_some() { Kind::Records } else { Kind::Text };
    if kind == Kind::Text {
        require_text(inputs)?;
        inputs.check_flags().or_refuse()?;
    } else if inputs.options != TextOptions::default() {
        refuse!("the flags for raw text do not apply to TFRecord files; leave them out");
    }
    let folder = NewFolder::begin(output_dir, kind, overwrite, &inputs.paths)?;
    folder.clear()?;
    match kind {
        Kind::Records => records::split(&inputs.paths, shards, &folder)?,
        Kind::Text => text::split(inputs, shards, folder.path())?,
    }
    folder.publish()
}
