//! Files with one JSON object a line: metrics, evaluations and events.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_os::files::truncate;
use serde::{Deserialize, Serialize};

/// Lines that a full disk has no room for wait in memory, and only whole lines reach the file.
pub(crate) struct Log {
    path: PathBuf,
    /// The length of its whole lines.
    whole_bytes: u64,
    /// Opened at the first write, so that a launch which is refused leaves no file.
    file: Option<File>,
    /// With their steps.
    unwritten: Vec<(u64, Vec<u8>)>,
    last_step: u64,
}

impl Log {
    pub fn open(path: PathBuf) -> Result<Self> {
        let mut log = Self { path, whole_bytes: 0, file: None, unwritten: vec![], last_step: 0 };
        log.measure_up_to(u64::MAX)?;
        Ok(log)
    }

    pub fn path(&self) -> &PathBuf {
        &self.path
    }

    /// That of the last line.
    pub fn last_step(&self) -> u64 {
        self.last_step
    }

    /// Drops the lines after `step`, so that each step will stand once.
    pub fn forget_after(&mut self, step: u64) -> Result<()> {
        if self.last_step > step {
            self.measure_up_to(step)?;
            self.unwritten.retain(|&(of, _)| of <= step);
            self.last_step = self.unwritten.last().map_or(self.last_step, |&(of, _)| of);
            self.file = Some(self.open_at_end().with_context(|| self.unwritable())?);
        }
        Ok(())
    }

    pub fn append(&mut self, step: u64, line: &impl Serialize) {
        let line = serde_json::to_string(line).expect("a line's keys are strings") + "\n";
        self.unwritten.push((step, line.into()));
        self.last_step = step;
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut written = 0;
        let result = self.write_lines(&mut written);
        self.unwritten.drain(..written);
        result.with_context(|| self.unwritable())
    }

    fn write_lines(&mut self, written: &mut usize) -> io::Result<()> {
        for (_, line) in &self.unwritten {
            let mut file = self.file.take().map_or_else(|| self.open_at_end(), Ok)?;
            file.write_all(line).inspect_err(|_| drop(truncate(&file, self.whole_bytes)))?;
            self.whole_bytes += line.len() as u64;
            (self.file, *written) = (Some(file), *written + 1);
        }
        Ok(())
    }

    fn open_at_end(&self) -> io::Result<File> {
        let file = OpenOptions::new().append(true).create(true).open(&self.path)?;
        truncate(&file, self.whole_bytes).map(|()| file)
    }

    fn unwritable(&self) -> String {
        format!("cannot write {}", self.path.display())
    }

    fn measure_up_to(&mut self, step: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Line {
            step: u64,
        }
        (self.whole_bytes, self.last_step) = (0, 0);
        let unreadable = || format!("cannot read {}", self.path.display());
        let mut reader = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => BufReader::new(other.with_context(unreadable)?),
        };
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line).with_context(unreadable)? > 0
            && line.ends_with(b"\n")
        {
            match serde_json::from_slice::<Line>(&line) {
                Ok(line) if line.step > step => break,
                Ok(line) => self.last_step = line.step,
                Err(_) => {}
            }
            self.whole_bytes += line.len() as u64;
            line.clear();
        }
        Ok(())
    }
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
            let mut log = Log::open(path.clone()).unwrap();
            assert_eq!(log.last_step(), 2);
            log.forget_after(step).unwrap();
            log.append(9, &"next");
            log.flush().unwrap();
            assert_eq!(std::fs::read_to_string(path).unwrap(), format!("{kept}\"next\"\n"));
        }
    }
}
