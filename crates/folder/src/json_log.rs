//! Files with one JSON object a line: metrics, evaluations and events.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_os::files::{Durability, replace_through, truncate};
use serde::{Deserialize, Serialize};

use crate::{Location, leads_to};

/// Lines that a full disk has no space for wait in memory, and only whole lines reach the file.
pub struct JsonLog {
    folder: Location,
    name: &'static str,
    /// The length of its whole lines.
    whole_bytes: u64,
    /// Created at the first write, so that a launch which is refused leaves none. It then stays
    /// open, and so outlasts its own deletion.
    file: Option<File>,
    /// With their steps.
    unwritten: Vec<(u64, Vec<u8>)>,
    last_step: u64,
    /// How many lines have a step, the unwritten ones included.
    lines: u64,
}

impl JsonLog {
    pub fn open(folder: Location, name: &'static str) -> Result<Self> {
        let path = folder.path().join(name);
        let file = match options().open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other.with_context(|| format!("cannot open {}", path.display()))?),
        };
        let mut log =
            Self { folder, name, whole_bytes: 0, file, unwritten: vec![], last_step: 0, lines: 0 };
        log.measure_up_to(u64::MAX).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(log)
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join(self.name)
    }

    /// That of the last line.
    pub fn last_step(&self) -> u64 {
        self.last_step
    }

    /// Of a log with a line for each step: how many it lacks, of those up to `step` or its last.
    pub fn missing_up_to(&self, step: u64) -> u64 {
        step.max(self.last_step).saturating_sub(self.lines)
    }

    /// Drops the lines after `step`, so that each step will stand once.
    pub fn forget_after(&mut self, step: u64) -> Result<()> {
        if self.last_step > step {
            (self.measure_up_to(step).and_then(|()| self.trim().map(drop)))
                .with_context(|| self.unwritable())?;
        }
        Ok(())
    }

    pub fn append(&mut self, step: u64, line: &impl Serialize) {
        let line = serde_json::to_string(line).expect("a line's keys are strings") + "\n";
        self.unwritten.push((step, line.into()));
        self.last_step = step;
        self.lines += 1;
    }

    /// Adds the key `time`.
    pub fn append_timed(&mut self, step: u64, line: &impl Serialize) {
        #[derive(Serialize)]
        struct Timed<T> {
            time: f64,
            #[serde(flatten)]
            line: T,
        }
        self.append(step, &Timed { time: coord_telemetry::unix_time(), line });
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        let mut written = 0;
        let result = self.write_lines(&mut written);
        self.unwritten.drain(..written);
        result.with_context(|| self.unwritable())
    }

    fn write_lines(&mut self, written: &mut usize) -> io::Result<()> {
        let mut file = self.trim()?;
        for (_, line) in &self.unwritten {
            file.write_all(line).inspect_err(|_| drop(truncate(&file, self.whole_bytes)))?;
            self.whole_bytes += line.len() as u64;
            *written += 1;
        }
        Ok(())
    }

    /// The file, made if need be, with nothing after its whole lines.
    fn trim(&mut self) -> io::Result<File> {
        let file = match &self.file {
            Some(file) => file.try_clone()?,
            None => self.file.insert(options().create(true).open(self.path())?).try_clone()?,
        };
        let length = file.metadata()?.len();
        // Somebody has cut it short, and the old length would fill it with zeros.
        if length < self.whole_bytes {
            self.measure_up_to(u64::MAX)?;
        }
        if length > self.whole_bytes {
            truncate(&file, self.whole_bytes)?;
        }
        Ok(file)
    }

    /// Whether the file has been deleted, or another put in its place.
    pub fn is_displaced(&self) -> bool {
        self.file.as_ref().is_some_and(|file| !leads_to(&self.path(), file))
    }

    /// Gives a file that is displaced its name again.
    pub fn restore(&mut self) -> Result<()> {
        let Some(mut file) = self.file.as_ref().filter(|_| self.is_displaced()) else {
            return Ok(());
        };
        let draft = self.folder.scratch().join(self.name.replace('/', "-"));
        let mut copy = || {
            file.rewind()?;
            replace_through(&draft, &self.path(), file.take(self.whole_bytes), Durability::Synced)?;
            options().open(self.path())
        };
        self.file = Some(copy().with_context(|| self.unwritable())?);
        Ok(())
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path().display())
    }

    /// Takes the log to end at `step`.
    fn measure_up_to(&mut self, step: u64) -> io::Result<()> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
        }
        self.whole_bytes = 0;
        self.last_step = 0;
        self.lines = 0;
        if let Some(file) = &self.file {
            let mut reader = BufReader::new(file);
            let mut line = Vec::new();
            reader.rewind()?;
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                match serde_json::from_slice::<Line>(&line) {
                    Ok(line) if line.step > step => break,
                    Ok(line) => (self.last_step, self.lines) = (line.step, self.lines + 1),
                    Err(_) => {}
                }
                self.whole_bytes += line.len() as u64;
                line.clear();
            }
        }
        self.unwritten.retain(|&(of, _)| of <= step);
        self.last_step = self.unwritten.last().map_or(self.last_step, |&(of, _)| of);
        self.lines += self.unwritten.len() as u64;
        Ok(())
    }
}

fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).append(true);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn going_back_drops_later_steps_and_a_torn_line() {
        let whole = "{\"step\":1}\n{\"step\":2}\n";
        for (step, kept) in [(0, ""), (1, "{\"step\":1}\n"), (2, whole), (3, whole)] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("log");
            std::fs::write(&path, format!("{whole}{{\"step\":3,\"lo")).unwrap();
            let mut log = JsonLog::open(Location::claim(folder.path()).unwrap(), "log").unwrap();
            assert_eq!(log.last_step(), 2);
            log.forget_after(step).unwrap();
            log.append(9, &"next");
            log.flush().unwrap();
            assert_eq!(std::fs::read_to_string(path).unwrap(), format!("{kept}\"next\"\n"));
        }
    }
}
