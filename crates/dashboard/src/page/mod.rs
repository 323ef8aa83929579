//! Puts the page together: its markup, style, script and data in one document.

use std::io::Read;
use std::path::Path;

use anyhow::Result;
use coord_telemetry::http::Document;

use super::history::View;

const OPENING: &str = "<!doctype html>\n<!-- Made by coord. -->";
const BODY: &str = include_str!("body.html");
const STYLE: &str = include_str!("style.css");
const SCRIPT: &str =
    concat!(include_str!("format.js"), include_str!("charts.js"), include_str!("page.js"));

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It keeps asking its server for changes.
    Live,
    Report,
}

/// The job's text is only ever in the data, from where the script sets it as text.
pub fn render(view: &View<'_>, mode: Mode) -> Result<Document> {
    let nonce = uuid::Uuid::new_v4().simple();
    let (name, servers) =
        if mode == Mode::Live { ("live", "'self'") } else { ("report", "'none'") };
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; \
         connect-src {servers}; img-src data:; base-uri 'none'; form-action 'none'; \
         require-trusted-types-for 'script'"
    );
    // Nothing without a `<` can end a script element.
    let data = serde_json::to_string(view)?.replace('<', r"\u003c");
    let body = format!(
        r#"{OPENING}
<html lang="en" data-mode="{name}">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>coord</title>
<style nonce="{nonce}">{STYLE}</style>
{BODY}
<script type="application/json" id="data">{data}</script>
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
