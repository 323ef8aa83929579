//! Puts the page together: its markup, style, script and data in one document.

use std::fmt::Write;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use coord_telemetry::http::Document;
use serde::Serialize;

use crate::history::View;
use crate::settings::Difference;
use crate::steps::TileId;

/// A file of uPlot's package, which `build.rs` has unpacked.
macro_rules! uplot {
    ($file:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/package/", $file))
    };
}

const OPENING: &str = "<!doctype html>\n<!-- Made by coord. -->";
const BODY: &str = include_str!("body.html");
const STYLE: &str = concat!(uplot!("dist/uPlot.min.css"), include_str!("style.css"));
const LIBRARY: &str =
    concat!("/* uPlot\n\n", uplot!("LICENSE"), "\n*/\n", uplot!("dist/uPlot.iife.min.js"));
/// One module, in which each file may use those before it.
const SCRIPT: &str = concat!(
    include_str!("format.js"),
    include_str!("events.js"),
    include_str!("steps.js"),
    include_str!("summary.js"),
    include_str!("hosts.js"),
    include_str!("comparison.js"),
    include_str!("curves.js"),
    include_str!("chart.js"),
    include_str!("gestures.js"),
    include_str!("board.js"),
    include_str!("connection.js"),
    include_str!("page.js"),
);

#[derive(Serialize)]
pub struct Data<'a> {
    time: f64,
    runs: Vec<View<'a>>,
    differences: Vec<Difference>,
}

impl<'a> Data<'a> {
    pub fn new(runs: Vec<View<'a>>, differences: Vec<Difference>) -> Self {
        Self { time: coord_telemetry::unix_time(), runs, differences }
    }
}

pub enum Mode<'a> {
    /// It keeps asking its server for changes.
    Live,
    /// With each run's packed tiles.
    Report(&'a [Vec<(TileId, String)>]),
}

/// The job's text is only ever in the data, from where the script sets it as text.
pub fn render(data: &Data<'_>, mode: Mode<'_>) -> Result<Document> {
    let nonce = uuid::Uuid::new_v4().simple();
    let (name, servers, runs) = match mode {
        Mode::Live => ("live", "'self'", &[][..]),
        Mode::Report(runs) => ("report", "'none'", runs),
    };
    let mut tiles = String::new();
    for (run, own) in runs.iter().enumerate() {
        for (TileId { level, index }, packed) in own {
            writeln!(
                tiles,
                r#"<script type="text/plain" id="tile-{run}-{level}-{index}">{packed}</script>"#
            )?;
        }
    }
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; \
         connect-src {servers}; img-src data:; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'"
    );
    // Nothing without a `<` can end a script element.
    let data = serde_json::to_string(data)?.replace('<', r"\u003c");
    let body = format!(
        r#"{OPENING}
<html lang="en" data-mode="{name}">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="referrer" content="no-referrer">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>coord</title>
<style nonce="{nonce}">{STYLE}</style>
{BODY}
<script type="application/json" id="data">{data}</script>
{tiles}<script nonce="{nonce}">{LIBRARY}</script>
<script type="module" nonce="{nonce}">{SCRIPT}</script>
</html>
"#
    );
    Ok(Document { media_type: "text/html; charset=utf-8", body, policy })
}

/// Whether writing a report there loses nothing but an earlier one.
pub fn is_report(path: &Path) -> bool {
    let mut start = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(OPENING.len() as u64).read_to_end(&mut start)).is_ok()
        && OPENING.as_bytes().starts_with(&start)
}
