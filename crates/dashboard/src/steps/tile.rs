//! Spans as the page receives them: in columns, and as differences where those compress better.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::span::{Span, Spread, Totals};

#[derive(Serialize)]
pub struct Tile {
    /// Before its first span.
    start: Totals,
    /// These three are what each span adds.
    steps: Vec<u64>,
    tokens: Vec<u64>,
    microseconds: Vec<u64>,
    /// The Unix time at each span's end, less the job's wall time until then.
    clock: Vec<i64>,
    skipped: Vec<u64>,
    /// The means, and unless the spans are single steps, the least and the greatest values.
    loss: Vec<Vec<f32>>,
    learning_rate: Vec<Vec<f32>>,
    grad_norm: Vec<Vec<f32>>,
}

impl Tile {
    pub fn new(start: Totals, spans: &[Span], are_single_steps: bool) -> Self {
        let added = |total: fn(&Totals) -> u64| {
            let befores = [&start].into_iter().chain(spans.iter().map(|span| &span.end));
            spans
                .iter()
                .zip(befores)
                .map(|(span, before)| total(&span.end) - total(before))
                .collect()
        };
        let columns = |spread: fn(&Span) -> &Spread, narrow: fn(f64) -> f32| {
            let column =
                |index: usize| spans.iter().map(|it| narrow(spread(it).values()[index])).collect();
            (0..if are_single_steps { 1 } else { 3 }).map(column).collect()
        };
        let clock =
            |span: &Span| (span.end.time - span.end.microseconds as f64 / 1e6).round() as i64;
        Self {
            start,
            steps: added(|it| it.step),
            tokens: added(|it| it.tokens),
            microseconds: added(|it| it.microseconds),
            clock: spans.iter().map(clock).collect(),
            skipped: spans.iter().map(|span| span.skipped).collect(),
            loss: columns(|it| &it.loss, to_f32),
            learning_rate: columns(|it| &it.learning_rate, to_four_digits),
            grad_norm: columns(|it| &it.grad_norm, to_four_digits),
        }
    }

    /// Its JSON in gzip and Base64, for a report.
    pub fn packed(&self) -> Result<String> {
        let mut gzip = GzEncoder::new(vec![], Compression::new(2));
        std::io::Write::write_all(&mut gzip, &serde_json::to_vec(self)?)?;
        Ok(BASE64_STANDARD.encode(gzip.finish()?))
    }
}

/// NaN stays, and is null in JSON.
fn to_f32(value: f64) -> f32 {
    (value as f32).clamp(f32::MIN, f32::MAX)
}

/// The page shows no more, and a long run's report is much smaller for it.
fn to_four_digits(value: f64) -> f32 {
    let unit = 10f64.powf(value.abs().log10().floor() - 3.0);
    to_f32(if unit.is_normal() { (value / unit).round() * unit } else { value })
}
