//! Tells a file that a rank was still writing when it ended from one that is whole.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;
use zip::ZipArchive;

use crate::changes::{holds_tensors, is_log};

/// A ZIP archive ends with a record of 22 bytes, and a comment of up to 65,535.
const ZIP_TAIL_BYTES: u64 = 22 + 65_535;
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// How the ranks of a start ended. The later the variant, the less is taken on trust.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    #[default]
    Finished,
    /// They have not ended, and have closed the file.
    Running,
    /// They were told to end, and all exited with 0.
    Stopped,
    Failed,
}

#[derive(Clone, Default)]
pub struct Ending {
    pub exit: Exit,
    /// The hosts that were lost, or where a rank died of a signal that we did not send.
    pub killed_on: HashSet<String>,
    /// Full paths on the hosts, of the files that were open for writing when our signal struck.
    pub left_open: HashSet<Vec<u8>>,
}

/// The state of a file that a new one replaces.
#[derive(Clone, Copy)]
pub struct Before<'a> {
    pub size: u64,
    /// Our copy, which is of another state if its size differs.
    pub file: &'a Path,
}

impl<'a> Before<'a> {
    fn copy(self) -> Option<&'a Path> {
        self.file.metadata().is_ok_and(|it| it.len() == self.size).then_some(self.file)
    }

    fn was_cut_short(self) -> bool {
        self.copy().is_some_and(|it| matches!(inspect(it, self.size), Ok(Form::CutShort)))
    }

    /// By their contents where we have both, since compression varies from save to save.
    fn outweighs(self, archive: &Path, size: u64) -> bool {
        let contents = self.copy().and_then(unpacked_size).zip(unpacked_size(archive));
        let (before, now) = contents.unwrap_or((self.size, size));
        now < before - before / 100
    }
}

fn unpacked_size(archive: &Path) -> Option<u64> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(archive).ok()?)).ok()?;
    (0..archive.len()).map(|index| Some(archive.by_index_raw(index).ok()?.size())).sum()
}

impl Ending {
    pub fn note(&mut self, exit: Exit) {
        self.exit = self.exit.max(exit);
    }

    /// `copy` is our copy of the host's file at `path`.
    pub fn has_torn(
        &self,
        host: &str,
        path: &str,
        copy: &Path,
        before: Option<Before<'_>>,
        was_open: bool,
    ) -> io::Result<bool> {
        let found = copy.symlink_metadata()?;
        if self.exit == Exit::Finished || is_log(path) || !found.is_file() {
            return Ok(false);
        }
        let size = found.len();
        Ok(match inspect(copy, size)? {
            Form::Whole => false,
            // A file that was never whole, such as a trace, is meant so.
            Form::CutShort if before.is_some_and(Before::was_cut_short) => holds_tensors(path),
            // A new, empty file may mark a save as complete.
            Form::CutShort if self.exit == Exit::Running && size == 0 && before.is_none() => {
                holds_tensors(path)
            }
            Form::CutShort => true,
            // After an exception, `torch.save` closes its archive over the tensors written so far.
            Form::ClosedArchive => before.is_some_and(|it| it.outweighs(copy, size)),
            Form::Unknown => {
                let has_shrunk = |before| self.exit == Exit::Failed && size < before;
                let is_in_doubt = |before| has_shrunk(before) || self.killed_on.contains(host);
                was_open || before.map(|it| it.size).is_some_and(is_in_doubt)
            }
        })
    }
}

enum Form {
    Whole,
    CutShort,
    ClosedArchive,
    Unknown,
}

fn inspect(path: &Path, size: u64) -> io::Result<Form> {
    let mut file = File::open(path)?;
    let mut head = vec![];
    (&mut file).take(8).read_to_end(&mut head)?;
    Ok(match path.extension().and_then(|it| it.to_str()).unwrap_or_default() {
        "safetensors" => match head.try_into().map(u64::from_le_bytes) {
            Ok(header_bytes) => inspect_safetensors(file, header_bytes, size),
            Err(_) => Form::CutShort,
        },
        "json" => {
            file.rewind()?;
            match serde_json::from_reader::<_, IgnoredAny>(BufReader::new(file)) {
                Ok(_) => Form::Whole,
                Err(error) if error.is_eof() => Form::CutShort,
                Err(_) => Form::Unknown,
            }
        }
        _ if head.starts_with(b"PK\x03\x04") => {
            let mut tail = vec![];
            file.seek(SeekFrom::Start(size.saturating_sub(ZIP_TAIL_BYTES)))?;
            file.read_to_end(&mut tail)?;
            let is_closed = tail.windows(22).any(|record| record.starts_with(b"PK\x05\x06"));
            if is_closed { Form::ClosedArchive } else { Form::CutShort }
        }
        _ if size == 0 && holds_tensors(&path.to_string_lossy()) => Form::CutShort,
        _ => Form::Unknown,
    })
}

/// `file` is at the header, which says where each tensor ends.
fn inspect_safetensors(file: File, header_bytes: u64, size: u64) -> Form {
    if header_bytes > MAX_HEADER_BYTES {
        return Form::Unknown;
    }
    let Some(data_bytes) = size.checked_sub(8 + header_bytes) else { return Form::CutShort };
    let header = serde_json::from_reader(BufReader::new(file.take(header_bytes)));
    let Ok(Value::Object(tensors)) = header else { return Form::Unknown };
    let mut ends = tensors.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64());
    if ends.all(|end| end <= data_bytes) { Form::Whole } else { Form::CutShort }
}
