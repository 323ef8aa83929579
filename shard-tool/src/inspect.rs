//! `shard-tool inspect`: shows records.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_job::FeatureKind;
use coord_records::Reader;
use coord_records::example::{self, Feature};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A heading for each record, and a line for each feature.
    Text,
    /// One object a line.
    Json,
}

/// Shows the first `limit` records of each file.
pub fn inspect(paths: &[PathBuf], format: Format, limit: u64, mut out: impl Write) -> Result<()> {
    let shown = paths.iter().try_for_each(|path| show_file(path, format, limit, &mut out));
    let flushed = out.flush();
    match shown.and(flushed.map_err(Into::into)) {
        // The reader has seen enough, as with `| head`.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn show_file(path: &Path, format: Format, limit: u64, out: &mut impl Write) -> Result<()> {
    let mut reader = Reader::open(path)?;
    for number in 0..limit {
        let offset = reader.offset();
        let Some(payload) = reader.read()? else { break };
        let place = || format!("{}: byte offset {offset}", path.display());
        let features = decode(payload).with_context(place)?;
        if format == Format::Json {
            writeln!(out, "{}", serde_json::to_string(&features)?)?;
            continue;
        }
        writeln!(out, "{}: record {number}", place())?;
        for (name, values) in features {
            let values: Vec<_> = values.iter().map(Value::to_string).collect();
            writeln!(out, "  {name} ({}): {}", values.len(), values.join(" "))?;
        }
    }
    Ok(())
}

fn decode(payload: &[u8]) -> Result<BTreeMap<&str, Vec<Value>>> {
    let decode_entry = |(name, feature)| Ok((name, values_of(feature)?));
    example::features(payload).map(|entry| entry.and_then(decode_entry)).collect()
}

fn values_of(feature: Feature<'_>) -> Result<Vec<Value>> {
    let (mut int64s, mut floats) = (Vec::new(), Vec::new());
    Ok(match feature.kind() {
        FeatureKind::Int64 => {
            feature.int64s(&mut int64s)?;
            int64s.into_iter().map(Value::from).collect()
        }
        FeatureKind::Float => {
            feature.floats(&mut floats)?;
            floats.into_iter().map(Value::from).collect()
        }
        FeatureKind::Bytes => (feature.byte_strings()?.into_iter())
            .map(|bytes| str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from))
            .collect(),
    })
}
