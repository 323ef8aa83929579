//! The lines of the log, as text or as JSON.

use std::sync::RwLock;
use std::time::SystemTime;

use serde_json::{Map, Value};
use tracing::Level;

use crate::{printable, timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Lines, and on a terminal bars for progress.
    Text,
    /// Lines only.
    Plain,
    /// An object a line, with the event's fields.
    Json,
}

/// It can change, since logging starts before the command line is read.
static FORMAT: RwLock<Format> = RwLock::new(Format::Text);

pub fn set_format(format: Format) {
    *FORMAT.write().unwrap() = format;
}

pub(crate) fn format() -> Format {
    *FORMAT.read().unwrap()
}

/// Stands where lines are missing from the log.
pub(crate) fn gap(lines: u64) -> String {
    let message = format!("lines dropped here, because nothing was reading this output: {lines}");
    let fields = [("message".into(), message.into()), ("dropped_lines".into(), lines.into())];
    line(Level::WARN, fields.into_iter().collect())
}

pub(crate) fn line(level: Level, fields: Map<String, Value>) -> String {
    match format() {
        Format::Json => json(level, fields),
        Format::Text | Format::Plain => text(level, &fields),
    }
}

/// The message says it all, so the other fields are left out. Only a warning has a prefix.
fn text(level: Level, fields: &Map<String, Value>) -> String {
    let message = fields.get("message").and_then(Value::as_str).unwrap_or_default();
    let lines: Vec<_> = message.split('\n').map(printable).collect();
    format!("{}{}\n", if level == Level::WARN { "warning: " } else { "" }, lines.join("\n"))
}

fn json(level: Level, mut fields: Map<String, Value>) -> String {
    fields.insert("time".into(), timestamp(SystemTime::now()).into());
    fields.insert("level".into(), level.as_str().to_lowercase().into());
    format!("{}\n", Value::Object(fields))
}
