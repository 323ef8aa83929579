//! Finds the blank lines of a text, or of a part of a plain file.

use std::fs::File;
use std::ops::Range;

use coord_corpus::text::{Separator, for_each_separator};
use coord_os::files::FileExt;
use memchr::memchr;

/// How much is read at a time to find the end of a part's last line, and how much at most.
const STEP_BYTES: usize = 2 << 10;
const MAX_OVERHANG_BYTES: usize = 1 << 20;

/// The blank lines among those that start in `part` of a file of `size` bytes. `None` unless those
/// lines are readable UTF-8 without a CR or an end-of-text line, and of moderate length.
pub fn in_part(
    file: &File,
    size: u64,
    part: Range<u64>,
    buffer: &mut Vec<u8>,
) -> Option<Vec<Range<u64>>> {
    // The byte before tells whether a line starts with the part. More are read, since some
    // processors copy slowly to a place just past the source's place in its page.
    let lead = part.start.min(256) as usize;
    let from = part.start - lead as u64;
    buffer.resize((part.end - from) as usize, 0);
    file.read_exact_at(buffer, from).ok()?;
    let first = match lead {
        0 => 0,
        _ => match memchr(b'\n', &buffer[lead - 1..buffer.len() - 1]) {
            Some(end) => lead + end,
            None => return Some(Vec::new()),
        },
    };
    finish_line(file, size, part.end, buffer)?;
    let text = simdutf8::basic::from_utf8(&buffer[first..]).ok()?;
    let mut blanks = Vec::new();
    let offset = from + first as u64;
    let mut is_simple = memchr(b'\r', text.as_bytes()).is_none();
    for_each_separator(text, |line, separator| {
        is_simple &= separator == Separator::Blank;
        blanks.push(offset + line.start as u64..offset + line.end as u64);
    });
    is_simple.then_some(blanks)
}

/// Reads on from `start` until `buffer` ends in a line end, and adds one if the file lacks it.
fn finish_line(file: &File, size: u64, start: u64, buffer: &mut Vec<u8>) -> Option<()> {
    let mut steps = (start..size).step_by(STEP_BYTES).enumerate();
    while !buffer.ends_with(b"\n") {
        let Some((step, offset)) = steps.next() else {
            buffer.push(b'\n');
            break;
        };
        let more = &mut [0; STEP_BYTES][..(size - offset).min(STEP_BYTES as u64) as usize];
        file.read_exact_at(more, offset)
            .ok()
            .filter(|()| step < MAX_OVERHANG_BYTES / STEP_BYTES)?;
        buffer.extend_from_slice(&more[..memchr(b'\n', more).map_or(more.len(), |end| end + 1)]);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    #[test]
    fn parts_of_any_size_find_each_blank_line_once() {
        let text = "\n中文 text\n\u{3000}\n\nlonger than a part\n \nend\n ";
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(text.as_bytes()).unwrap();
        let size = text.len() as u64;
        for step in 1..=size {
            let parts = (0..size).step_by(step as usize).map(|at| at..size.min(at + step));
            let found =
                parts.flat_map(|part| super::in_part(&file, size, part, &mut Vec::new()).unwrap());
            assert_eq!(Vec::from_iter(found), [0..1, 13..17, 17..18, 37..39, 43..45], "{step}");
        }
    }
}
