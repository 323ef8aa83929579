//! Tells a file that a rank was still writing when it ended from one that is whole.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;

use super::changes::{holds_tensors, is_log};

/// A ZIP archive ends with a record of 22 bytes, and a comment of up to 65,535.
const ZIP_TAIL_BYTES: u64 = 22 + 65_535;
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// How the ranks of a start ended. The later the variant, the less is taken on trust.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    #[default]
    Finished,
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

impl Ending {
    pub fn note(&mut self, exit: Exit) {
        self.exit = self.exit.max(exit);
    }

    /// `copy` is our copy of the host's file at `path`, and `size_before` the size of its last whole state.
    pub fn has_torn(
        &self,
        host: &str,
        path: &str,
        copy: &Path,
        size_before: Option<u64>,
        was_open: bool,
    ) -> io::Result<bool> {
        let found = copy.symlink_metadata()?;
        if self.exit == Exit::Finished || is_log(path) || !found.is_file() {
            return Ok(false);
        }
        let size = found.len();
        Ok(match inspect(copy, size)? {
            Form::Whole => false,
            Form::CutShort => true,
            // After an exception, `torch.save` closes its archive over the tensors written so far.
            Form::ClosedArchive => size_before.is_some_and(|before| size < before - before / 100),
            Form::Unknown => {
                let has_shrunk = |before| self.exit == Exit::Failed && size < before;
                let is_in_doubt = |before| has_shrunk(before) || self.killed_on.contains(host);
                was_open || size_before.is_some_and(is_in_doubt)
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
    let (mut file, mut head) = (File::open(path)?, vec![]);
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
