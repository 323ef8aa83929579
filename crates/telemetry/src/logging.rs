//! Writes `tracing`'s events to standard error, as text or as JSON Lines.

use std::fmt;
use std::io::IsTerminal;
use std::sync::RwLock;
use std::time::SystemTime;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::{output, printable, timestamp};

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

/// A program that embeds ours may have set up its own logging, which then stays.
pub fn start() {
    let _ = tracing_subscriber::registry().with(LevelFilter::INFO).with(Lines).try_init();
}

pub fn set_format(format: Format) {
    *FORMAT.write().unwrap() = format;
}

fn format() -> Format {
    *FORMAT.read().unwrap()
}

/// Whether progress is to be a bar, and not lines.
pub fn shows_bars() -> bool {
    let is_dumb = std::env::var_os("TERM").map_or(cfg!(unix), |name| name == "dumb");
    format() == Format::Text && std::io::stderr().is_terminal() && !is_dumb
}

struct Lines;

impl<S: Subscriber> Layer<S> for Lines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut fields, level) = (Fields::default(), *event.metadata().level());
        event.record(&mut fields);
        output::STDERR.push(line(level, fields.0));
    }
}

/// Stands where lines are missing from the log.
pub(crate) fn gap(lines: u64) -> String {
    let message = format!("lines dropped here, because nothing was reading this output: {lines}");
    let fields = [("message".into(), message.into()), ("dropped_lines".into(), lines.into())];
    line(Level::WARN, fields.into_iter().collect())
}

fn line(level: Level, fields: Map<String, Value>) -> String {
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

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}
