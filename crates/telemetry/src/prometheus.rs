//! Prometheus's text format, version 0.0.4.

use crate::http::Document;

pub type Labels = Vec<(&'static str, String)>;

/// The answer to one scrape. Every name gets the prefix `coord_`.
pub struct Exposition(String);

impl Exposition {
    /// It begins with the release of `program`.
    pub fn new(program: &str) -> Self {
        let mut exposition = Self(String::new());
        let labels =
            vec![("program", program.into()), ("version", env!("CARGO_PKG_VERSION").into())];
        exposition.gauges("build_info", "The release that is running.", [(labels, 1.0)]);
        exposition
    }

    /// A value that is not known is left out.
    pub fn gauge(&mut self, name: &str, help: &str, value: impl Into<Option<f64>>) {
        self.gauges(name, help, value.into().map(|value| (vec![], value)));
    }

    pub fn gauges(&mut self, name: &str, help: &str, all: impl IntoIterator<Item = (Labels, f64)>) {
        self.family("gauge", name, help, all);
    }

    /// `name` is without its `_total`.
    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        self.family("counter", &format!("{name}_total"), help, all);
    }

    fn family(
        &mut self,
        kind: &str,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let mut samples = samples.into_iter().peekable();
        if samples.peek().is_some() {
            self.0 += &format!("# HELP coord_{name} {help}\n# TYPE coord_{name} {kind}\n");
        }
        for (labels, value) in samples {
            self.0 += &format!("coord_{name}{} {}\n", braced(&labels), number(value));
        }
    }

    pub fn finish(self) -> Document {
        Document::new("text/plain; version=0.0.4; charset=utf-8", self.0)
    }
}

fn braced(labels: &Labels) -> String {
    // The format has no escape for other controls, so they are spelled out as on a terminal.
    let quote = |value: &str| crate::printable(value).replace('\\', r"\\").replace('"', "\\\"");
    let pairs: Vec<_> =
        labels.iter().map(|(name, value)| format!("{name}=\"{}\"", quote(value))).collect();
    if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) }
}

fn number(value: f64) -> String {
    match value {
        f64::INFINITY => "+Inf".into(),
        f64::NEG_INFINITY => "-Inf".into(),
        _ => value.to_string(),
    }
}
