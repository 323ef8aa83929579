//! Reads a file's whole lines as they come, and notices when the file has been cut back.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Of a longer line, only this much is passed on.
const MAX_LINE_BYTES: u64 = 16 << 20;
const LANDMARK_BYTES: u64 = 512;

/// A file that does not exist is one with no lines yet. It is open only during a call.
#[derive(Clone)]
pub struct Tail {
    path: PathBuf,
    offset: u64,
    /// The bytes before the offset.
    landmark: Vec<u8>,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self { path, offset: 0, landmark: vec![] }
    }

    /// `offset` is where a line begins.
    pub fn starting_at(path: PathBuf, offset: u64) -> Self {
        Self { offset, ..Self::new(path) }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Goes on from the same place in a copy of the file.
    pub fn move_to(&mut self, path: PathBuf) {
        self.path = path;
    }

    /// After a read to the end, this means a line that is not whole.
    pub fn has_unread_bytes(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.len() > self.offset)
    }

    /// Starts again from the top if what was read last is no longer there, and says whether it did.
    pub fn restart_if_rewritten(&mut self) -> bool {
        let found = File::open(&self.path).and_then(|file| landmark(&file, self.offset));
        let is_rewritten = self.offset > 0 && found.ok().as_ref() != Some(&self.landmark);
        if is_rewritten {
            self.offset = 0;
            self.landmark = vec![];
        }
        is_rewritten
    }

    /// Passes on new lines, without their ends, until there are no more or `budget` bytes are read.
    pub fn read(&mut self, budget: u64, mut each: impl FnMut(&[u8])) -> Result<()> {
        self.read_with_offsets(budget, |_, line| each(line))
    }

    pub fn read_with_offsets(&mut self, budget: u64, each: impl FnMut(u64, &[u8])) -> Result<()> {
        let Ok(metadata) = self.path.metadata() else { return Ok(()) };
        ensure!(metadata.is_file(), "{} is not a file", self.path.display());
        let end = metadata.len().min(self.offset.saturating_add(budget));
        if self.offset >= end {
            return Ok(());
        }
        match self.read_to(end, each) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            read => read.with_context(|| format!("cannot read {}", self.path.display())),
        }
    }

    fn read_to(&mut self, end: u64, mut each: impl FnMut(u64, &[u8])) -> io::Result<()> {
        let mut reader = BufReader::with_capacity(64 << 10, File::open(&self.path)?);
        reader.seek(SeekFrom::Start(self.offset))?;
        let mut line = Vec::new();
        while self.offset < end {
            line.clear();
            let mut length = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
            if line.pop_if(|last| *last == b'\n').is_none() {
                if (length as u64) < MAX_LINE_BYTES {
                    break;
                }
                length += reader.skip_until(b'\n')?;
            }
            each(self.offset, &line);
            self.offset += length as u64;
        }
        // If the file was cut back just now, the empty landmark makes the next call start again.
        self.landmark = landmark(reader.get_ref(), self.offset).unwrap_or_default();
        Ok(())
    }
}

fn landmark(mut file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let length = offset.min(LANDMARK_BYTES);
    let mut bytes = vec![0; length as usize];
    file.seek(SeekFrom::Start(offset - length))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_each_whole_line_once_until_the_file_is_rewritten() {
        let folder = tempfile::tempdir().unwrap();
        let mut tail = Tail::new(folder.path().join("log"));
        for (contents, restarts, expected) in [
            ("a\nb", false, "a,"),
            ("a\nbc\nd\n", false, "bc,d,"),
            ("a\nbc\nd\n", false, ""),
            ("a\nxy\nz\nlonger\n", true, "a,xy,z,longer,"),
            ("a\n", true, "a,"),
        ] {
            std::fs::write(tail.path(), contents).unwrap();
            assert_eq!(tail.restart_if_rewritten(), restarts, "{contents:?}");
            let mut seen = Vec::new();
            tail.read(u64::MAX, |line| seen.extend([line, b","].concat())).unwrap();
            assert_eq!(String::from_utf8(seen).unwrap(), expected);
        }
    }
}
