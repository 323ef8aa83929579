//! `logs/`: what the coordinator and each rank have said, a file for each. A line is a timestamp, a
//! space and the text.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use coord_telemetry::timestamp;

use crate::Location;

pub const LOGS_FOLDER: &str = "logs";
/// Lines are written when they are flushed, or sooner once there are this many bytes.
const FLUSH_BYTES: usize = 1 << 20;
/// What may wait in memory for a disk that is full. Further lines are only counted.
const MAX_UNWRITTEN_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Coordinator,
    Rank(u32),
}

impl Source {
    fn file_name(self) -> String {
        match self {
            Self::Coordinator => "coordinator.log".into(),
            Self::Rank(rank) => format!("rank-{rank}.log"),
        }
    }

    fn of_file(name: &str) -> Option<Self> {
        let rank = name.trim_matches(|letter: char| !letter.is_ascii_digit()).parse();
        Some(rank.map_or(Self::Coordinator, Self::Rank)).filter(|it| it.file_name() == name)
    }

    pub fn path(self, job_folder: &Path) -> PathBuf {
        job_folder.join(LOGS_FOLDER).join(self.file_name())
    }
}

/// Those that have a file.
pub fn sources(job_folder: &Path) -> Result<Vec<Source>> {
    let folder = job_folder.join(LOGS_FOLDER);
    let entries = match fs::read_dir(&folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(vec![]),
        other => other.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    Ok(entries.filter_map(|entry| Source::of_file(entry.ok()?.file_name().to_str()?)).collect())
}

/// It keeps no file open, since a job may have more ranks than a process has descriptors.
pub(crate) struct TextLog {
    job_folder: Location,
    unwritten: BTreeMap<Source, Vec<u8>>,
    unwritten_bytes: usize,
    lines_dropped: u64,
    is_failing: bool,
    has_told_failure: bool,
}

impl TextLog {
    pub fn new(job_folder: Location) -> Self {
        Self {
            job_folder,
            unwritten: BTreeMap::new(),
            unwritten_bytes: 0,
            lines_dropped: 0,
            is_failing: false,
            has_told_failure: false,
        }
    }

    pub fn append(&mut self, source: Source, text: &str) {
        if self.unwritten_bytes > FLUSH_BYTES && !self.is_failing {
            // The caller's next flush tries again, and tells of a failure.
            let _ = self.flush();
        }
        if self.unwritten_bytes > MAX_UNWRITTEN_BYTES {
            self.lines_dropped += 1;
            return;
        }
        let time = timestamp(SystemTime::now());
        let bytes = self.unwritten.entry(source).or_default();
        for line in text.split('\n') {
            let line = format!("{time} {line}\n");
            self.unwritten_bytes += line.len();
            bytes.extend(line.as_bytes());
        }
    }

    /// Returns an error only if the last call had none.
    pub fn flush_or_new_failure(&mut self) -> Option<anyhow::Error> {
        let failure = self.flush().err();
        let was_told = std::mem::replace(&mut self.has_told_failure, failure.is_some());
        failure.filter(|_| !was_told)
    }

    fn flush(&mut self) -> Result<()> {
        if self.unwritten.is_empty() && self.lines_dropped == 0 {
            return Ok(());
        }
        self.is_failing = true;
        // A folder that was deleted is about to be made again.
        if !self.job_folder.is_held() {
            return Ok(());
        }
        let folder = self.job_folder.path().join(LOGS_FOLDER);
        let _ = fs::create_dir(&folder);
        while let Some(mut entry) = self.unwritten.first_entry() {
            let path = folder.join(entry.key().file_name());
            let before = entry.get().len();
            let written = drain_into(&path, entry.get_mut());
            self.unwritten_bytes -= before - entry.get().len();
            written.with_context(|| format!("cannot write {}", path.display()))?;
            entry.remove();
        }
        self.is_failing = false;
        match std::mem::take(&mut self.lines_dropped) {
            0 => Ok(()),
            count => {
                let line = format!("warning: {count} lines were lost while the logs had no room");
                self.append(Source::Coordinator, &line);
                self.flush()
            }
        }
    }
}

/// Leaves in `bytes` what could not be written.
fn drain_into(path: &Path, bytes: &mut Vec<u8>) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    while !bytes.is_empty() {
        match file.write(bytes)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => drop(bytes.drain(..written)),
        }
    }
    Ok(())
}
