//! `shard-tool inspect`: shows records.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_corpus::Tokenizer;
use coord_job::FeatureKind;
use coord_records::example::{self, Feature};
use coord_telemetry::output::ignore_broken_pipe;
use serde_json::Value;

use crate::decoding::{Origin, Tokens, origins};
use crate::inputs::open_records;

/// Shows the first `limit` records of each file: as one JSON object a line, or else with a line for
/// each feature, and decoded by `vocab_file` or the vocabulary beside them.
pub fn inspect(
    paths: &[PathBuf],
    as_json: bool,
    limit: u64,
    vocab_file: Option<&Path>,
    mut out: impl Write,
) -> Result<()> {
    let origins = match as_json {
        false => origins(paths, vocab_file)?,
        true => vec![Origin::default(); paths.len()],
    };
    if !as_json && origins.iter().any(|origin| origin.tokenizer.is_none()) {
        tracing::info!("give --vocab_file to see the records as text");
    }
    let shown = (paths.iter().zip(origins)).try_for_each(|(path, origin)| {
        show_file(path, as_json, limit, origin.tokenizer.as_deref(), &mut out)
    });
    ignore_broken_pipe(shown.and(out.flush().map_err(Into::into)))
}

fn show_file(
    path: &Path,
    as_json: bool,
    limit: u64,
    tokenizer: Option<&Tokenizer>,
    out: &mut impl Write,
) -> Result<()> {
    let mut reader = open_records(path)?;
    for number in 0..limit {
        let offset = reader.offset();
        let Some(payload) = reader.read()? else { break };
        let place = || coord_records::place(path, offset);
        let features = decode(payload).with_context(place)?;
        if as_json {
            writeln!(out, "{}", serde_json::to_string(&features)?)?;
            continue;
        }
        writeln!(out, "{}: record {number}", place())?;
        if let (Some(tokenizer), Some(record)) = (tokenizer, Tokens::of(payload)?) {
            writeln!(out, "  text: {}", with_masks(&record, tokenizer))?;
        }
        for (name, values) in features {
            let values: Vec<_> = values.iter().map(Value::to_string).collect();
            writeln!(out, "  {name} ({}): {}", values.len(), values.join(" "))?;
        }
    }
    Ok(())
}

/// The text on one line. A masked token reads `{what the model sees => what it must predict}`.
fn with_masks(record: &Tokens, tokenizer: &Tokenizer) -> String {
    let originals: BTreeMap<_, _> = record.masks.iter().copied().collect();
    let mut text = Vec::new();
    for (position, &id) in record.ids.iter().enumerate() {
        let Some(&original) = originals.get(&position) else {
            tokenizer.push_text(id, &mut text);
            continue;
        };
        let [seen, wanted] = [id, original].map(|id| tokenizer.decode(&[id]));
        text.extend(format!(" {{{} => {}}}", seen.trim_start(), wanted.trim_start()).bytes());
    }
    let visible = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    String::from_utf8_lossy(&text).chars().map(visible).collect()
}

fn decode(payload: &[u8]) -> Result<BTreeMap<&str, Vec<Value>>> {
    let decode_entry = |(name, feature)| Ok((name, values_of(feature)?));
    example::features(payload).map(|entry| entry.and_then(decode_entry)).collect()
}

fn values_of(feature: Feature<'_>) -> Result<Vec<Value>> {
    Ok(match feature.kind() {
        FeatureKind::Int64 => {
            let mut int64s = Vec::new();
            feature.int64s(&mut int64s)?;
            int64s.into_iter().map(Value::from).collect()
        }
        FeatureKind::Float => {
            let mut floats = Vec::new();
            feature.floats(&mut floats)?;
            floats.into_iter().map(Value::from).collect()
        }
        FeatureKind::Bytes => (feature.byte_strings()?.into_iter())
            .map(|bytes| str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from))
            .collect(),
    })
}
