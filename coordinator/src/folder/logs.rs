//! `metrics.jsonl` and `events.jsonl`.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use coord_job::{JobEvent, StepMetrics};
use serde::{Deserialize, Serialize};

pub(crate) struct Logs {
    folder: PathBuf,
    metrics: Option<File>,
}

const METRICS_FILE: &str = "metrics.jsonl";
const EVENTS_FILE: &str = "events.jsonl";

impl Logs {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), metrics: None }
    }

    /// Drops the lines after `step`, and any torn line, so that each step will stand once.
    pub fn resume_metrics_after(&mut self, step: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
        }
        let file = self.open(METRICS_FILE)?;
        let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
        while reader.read_until(b'\n', &mut line)? > 0
            && line.ends_with(b"\n")
            && !serde_json::from_slice::<Line>(&line).is_ok_and(|line| line.step > step)
        {
            kept += line.len() as u64;
            line.clear();
        }
        file.set_len(kept)?;
        self.metrics = Some(file);
        Ok(())
    }

    pub fn record_step(&mut self, metrics: &StepMetrics) -> Result<()> {
        let file = self.metrics.as_ref().context("a step was reported before training began")?;
        self.append(file, METRICS_FILE, metrics)
    }

    pub fn record_event(&self, event: &JobEvent) -> Result<()> {
        #[derive(Serialize)]
        struct Timed<'a> {
            time: f64,
            #[serde(flatten)]
            event: &'a JobEvent,
        }
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        self.append(&self.open(EVENTS_FILE)?, EVENTS_FILE, &Timed { time, event })
    }

    pub fn metrics_path(&self) -> PathBuf {
        self.folder.join(METRICS_FILE)
    }

    fn open(&self, name: &str) -> Result<File> {
        let path = self.folder.join(name);
        let file = OpenOptions::new().read(true).append(true).create(true).open(&path);
        file.with_context(|| format!("cannot open {}", path.display()))
    }

    fn append(&self, mut file: &File, name: &str, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        file.write_all(line.as_bytes())
            .with_context(|| format!("cannot write {}", self.folder.join(name).display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resuming_drops_later_steps_and_a_torn_line() {
        let whole = "{\"step\":1}\n{\"step\":2}\n";
        for (step, kept) in [(0, ""), (1, "{\"step\":1}\n"), (2, whole), (3, whole)] {
            let folder = tempfile::tempdir().unwrap();
            let mut logs = Logs::new(folder.path());
            std::fs::write(logs.metrics_path(), format!("{whole}{{\"step\":3,\"lo")).unwrap();
            logs.resume_metrics_after(step).unwrap();
            assert_eq!(std::fs::read_to_string(logs.metrics_path()).unwrap(), kept);
        }
    }
}
