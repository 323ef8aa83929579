//! The time that each kernel takes, measured with events.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_nvidia::{Event, Stream};
use coord_os::files::{Durability, replace_through};

/// Names a file that receives a line of JSON for each kernel, with its calls and its total time.
pub const KERNEL_TIMES_VARIABLE: &str = "COORD_KERNEL_TIMES";

/// The launches that may be unread before the host waits for them.
const MOST_PENDING: usize = 16_384;

#[derive(Default)]
struct Total {
    calls: u64,
    milliseconds: f64,
}

pub struct Timer {
    stream: Arc<Stream>,
    file: PathBuf,
    /// Pairs of events, of which the first belong to `pending`.
    events: Vec<[Event; 2]>,
    pending: Vec<&'static str>,
    totals: BTreeMap<&'static str, Total>,
}

impl Timer {
    pub fn if_asked_for(stream: &Arc<Stream>) -> Option<Self> {
        let file = std::env::var_os(KERNEL_TIMES_VARIABLE).filter(|file| !file.is_empty())?.into();
        let (events, pending, totals) = Default::default();
        Some(Self { stream: stream.clone(), file, events, pending, totals })
    }

    pub fn time<T>(&mut self, name: &'static str, work: impl Fn() -> Result<T>) -> Result<T> {
        if self.pending.len() == MOST_PENDING {
            self.collect()?;
        }
        if self.pending.len() == self.events.len() {
            let device = self.stream.device();
            self.events.push([Event::timed(device)?, Event::timed(device)?]);
        }
        let [start, end] = &mut self.events[self.pending.len()];
        start.record(&self.stream)?;
        let result = work()?;
        end.record(&self.stream)?;
        self.pending.push(name);
        Ok(result)
    }

    pub fn reset(&mut self) {
        self.pending.clear();
        self.totals.clear();
    }

    fn collect(&mut self) -> Result<()> {
        self.stream.wait()?;
        for (name, [start, end]) in self.pending.drain(..).zip(&self.events) {
            let total = self.totals.entry(name).or_default();
            total.calls += 1;
            total.milliseconds += f64::from(end.milliseconds_since(start)?);
        }
        Ok(())
    }

    /// Waits for the stream, and brings the file up to date.
    pub fn report(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        self.collect()?;
        let mut text = String::new();
        for (name, Total { calls, milliseconds }) in &self.totals {
            writeln!(
                text,
                r#"{{"kernel":"{name}","calls":{calls},"milliseconds":{milliseconds}}}"#
            )?;
        }
        // A rank may be ended at any moment, so the file is replaced whole.
        let draft = self.file.with_added_extension(std::process::id().to_string());
        replace_through(&draft, &self.file, text.as_bytes(), Durability::Cached)
            .map(drop)
            .with_context(|| {
                format!("cannot write {}, which {KERNEL_TIMES_VARIABLE} names", self.file.display())
            })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Err(error) = self.report() {
            tracing::warn!("{error:#}");
        }
    }
}
