//! Finds the blank lines of a text, or of a part of a plain file.

use std::fs::File;
use std::ops::Range;

use coord_corpus::text::strip;
use coord_os::files::FileExt;
use memchr::memchr;

/// How much is read at a time to find the end of a part's last line, and how much at most.
const STEP_BYTES: usize = 2 << 10;
const MAX_OVERHANG_BYTES: usize = 1 << 20;

/// Visits each blank line, with its line end.
pub fn for_each(text: &str, mut visit: impl FnMut(Range<usize>)) {
    const WINDOW: usize = 32;
    let mut look_at = |start: usize| {
        if let Some(length) = memchr(b'\n', &text.as_bytes()[start..])
            && strip(&text[start..start + length]).is_empty()
        {
            visit(start..start + length + 1);
        }
    };
    // Only a line that starts with a space, a control or more than ASCII may be blank.
    let may_be_blank = |before: u8, first: u8| (before == b'\n') & (first as i8 <= b' ' as i8);
    // This test vectorizes, and spares looking at most lines.
    let is_dull = |bytes: &[u8; WINDOW + 1]| {
        (0..WINDOW).fold(0, |any, at| any | u8::from(may_be_blank(bytes[at], bytes[at + 1]))) == 0
    };
    look_at(0);
    for offset in (0..text.len()).step_by(WINDOW) {
        let rest = &text.as_bytes()[offset..];
        if !rest.first_chunk().is_some_and(is_dull) {
            let pairs = rest.array_windows::<2>().take(WINDOW).zip(offset + 1..);
            for (_, start) in pairs.filter(|(pair, _)| may_be_blank(pair[0], pair[1])) {
                look_at(start);
            }
        }
    }
}

/// The blank lines among those that start in `part` of a file of `size` bytes. `None` unless those
/// lines are readable UTF-8 without a CR, and of moderate length.
pub fn in_part(
    (file, size): (&File, u64),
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
    finish_line((file, size), part.end, buffer)?;
    let text = simdutf8::basic::from_utf8(&buffer[first..]).ok()?;
    memchr(b'\r', text.as_bytes()).is_none().then(|| {
        let (mut blanks, offset) = (Vec::new(), from + first as u64);
        for_each(text, |line| blanks.push(offset + line.start as u64..offset + line.end as u64));
        blanks
    })
}

/// Reads on from `start` until `buffer` ends in a line end, and adds one if the file lacks it.
fn finish_line((file, size): (&File, u64), start: u64, buffer: &mut Vec<u8>) -> Option<()> {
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
            let found = parts
                .flat_map(|part| super::in_part((&file, size), part, &mut Vec::new()).unwrap());
            assert_eq!(Vec::from_iter(found), [0..1, 13..17, 17..18, 37..39, 43..45], "{step}");
        }
    }
}
