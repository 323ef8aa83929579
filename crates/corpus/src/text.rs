//! The one place where bytes become lines of text.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use crate::Progress;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNKS_PER_BATCH: usize = 64;
const MAX_LINE_BYTES: usize = 16 << 20;

/// Python's `str.strip`, which also removes U+001C to U+001F. What strips to nothing is blank.
pub fn strip(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c))
}

/// A UTF-8 file in runs of whole lines, without its BOM. Every line ends in `\n` alone.
pub struct Chunks {
    file: File,
    path: PathBuf,
    pending: Vec<u8>,
    lines_read: usize,
    bytes_read: u64,
    /// Old Macs end lines with CR. In other files a CR is dropped, as TensorFlow drops it.
    cr_ends_lines: bool,
}

impl Chunks {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut chunks = Self {
            file,
            path: path.to_owned(),
            pending: Vec::new(),
            lines_read: 0,
            bytes_read: 0,
            cr_ends_lines: false,
        };
        chunks.read_more()?;
        let start = &mut chunks.pending;
        check_start(start).with_context(|| format!("{}: line 1", path.display()))?;
        if start.starts_with("\u{feff}".as_bytes()) {
            start.drain(..3);
        }
        let ends_a_line = |pair: &&[u8]| pair[0] != b'\r' && pair[1] == b'\r';
        chunks.cr_ends_lines = start.windows(2).filter(ends_a_line).count()
            > 2 * start.iter().filter(|&&byte| byte == b'\n').count();
        Ok(chunks)
    }

    pub fn read(&mut self) -> Result<Option<String>> {
        let end = loop {
            if let Some(end) = self.end_of_last_line() {
                break end;
            }
            ensure!(
                self.pending.len() <= MAX_LINE_BYTES,
                "{}: line {}: the line is longer than {} MiB; put one sentence on each line",
                self.path.display(),
                self.lines_read + 1,
                MAX_LINE_BYTES >> 20
            );
            if self.read_more()? == 0 {
                break self.pending.len();
            }
        };
        let rest = self.pending.split_off(end);
        let bytes = std::mem::replace(&mut self.pending, rest);
        if bytes.is_empty() { Ok(None) } else { self.decode(bytes).map(Some) }
    }

    fn read_more(&mut self) -> Result<usize> {
        let count = ((&mut self.file).take(CHUNK_BYTES as u64).read_to_end(&mut self.pending))
            .with_context(|| format!("cannot read {}", self.path.display()))?;
        self.bytes_read += count as u64;
        Ok(count)
    }

    fn end_of_last_line(&self) -> Option<usize> {
        // A CR in the last place may be the first half of a CRLF.
        let is_end = |(place, &byte): (usize, &u8)| {
            byte == b'\n' || self.cr_ends_lines && byte == b'\r' && place + 1 < self.pending.len()
        };
        self.pending.iter().enumerate().rposition(is_end).map(|place| place + 1)
    }

    fn decode(&mut self, bytes: Vec<u8>) -> Result<String> {
        let text = String::from_utf8(bytes).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let before = self.with_plain_endings(String::from_utf8_lossy(before).into_owned());
            anyhow!(
                "{}: line {}: the text is not UTF-8; convert it with `iconv -f ENCODING -t UTF-8`, \
                 naming its encoding (such as GB18030 or WINDOWS-1252)",
                self.path.display(),
                self.lines_read + before.matches('\n').count() + 1
            )
        })?;
        let mut text = self.with_plain_endings(text);
        if !text.ends_with('\n') {
            text.push('\n');
        }
        self.lines_read += text.matches('\n').count();
        Ok(text)
    }

    fn with_plain_endings(&self, text: String) -> String {
        match (text.contains('\r'), self.cr_ends_lines) {
            (false, _) => text,
            (true, false) => text.replace('\r', ""),
            (true, true) => text.replace("\r\n", "\n").replace('\r', "\n"),
        }
    }
}

/// A small file's text, with plain line endings.
pub(crate) fn read_whole(path: &Path, max_bytes: usize) -> Result<String> {
    let (mut chunks, mut whole) = (Chunks::open(path)?, String::new());
    while let Some(text) = chunks.read()? {
        whole += &text;
        ensure!(whole.len() <= max_bytes, "{} is over {} MiB", path.display(), max_bytes >> 20);
    }
    Ok(whole)
}

fn check_start(start: &[u8]) -> Result<()> {
    const UTF_16: &str =
        "the text is UTF-16 or UTF-32; convert it to UTF-8, as with `iconv -f UTF-16 -t UTF-8`";
    match start {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!(UTF_16),
        [0x1f, 0x8b, ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', ..]
        | [b'P', b'K', 3, 4, ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            bail!("the file is compressed; unpack it first")
        }
        _ => {}
    }
    // ASCII saved as UTF-16 without a BOM is valid UTF-8, but every other byte is zero.
    let zeros = start.iter().filter(|&&byte| byte == 0).count();
    ensure!(zeros <= 1 + start.len() / 10, "the file is binary, or {UTF_16}");
    Ok(())
}

/// Maps the chunks of `paths` on all cores, and consumes the results in order. `consume` is also
/// told whether the chunk is the first of its file.
pub(crate) fn map_chunks<T: Send>(
    paths: &[PathBuf],
    progress: Progress<'_>,
    map: impl Fn(&str) -> T + Sync,
    mut consume: impl FnMut(T, bool) -> Result<()>,
) -> Result<()> {
    let mut batch: Vec<(String, bool)> = Vec::new();
    let mut run = |batch: &mut Vec<(String, bool)>| {
        let mapped: Vec<_> = batch.par_drain(..).map(|(text, first)| (map(&text), first)).collect();
        mapped.into_iter().try_for_each(|(result, first)| consume(result, first))
    };
    let mut batch_bytes = 0;
    for path in paths {
        let mut chunks = Chunks::open(path)?;
        let mut reported = 0;
        while let Some(text) = chunks.read()? {
            batch_bytes += text.len();
            batch.push((text, reported == 0));
            progress(chunks.bytes_read - reported);
            reported = chunks.bytes_read;
            if batch_bytes >= CHUNK_BYTES * CHUNKS_PER_BATCH {
                run(&mut batch)?;
                batch_bytes = 0;
            }
        }
    }
    run(&mut batch)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<String> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let mut chunks = Chunks::open(file.path())?;
        std::iter::from_fn(|| chunks.read().transpose()).collect()
    }

    fn refusal(bytes: impl AsRef<[u8]>) -> String {
        format!("{:#}", read(bytes).unwrap_err())
    }

    #[test]
    fn line_endings_survive_the_edges_of_chunks() {
        for ending in ["\n", "\r\n", "\r", "\r\r\n"] {
            for shift in 0..6 {
                let plain = "x".repeat(shift) + &"é\n".repeat(CHUNK_BYTES / 3 + 5);
                assert!(read(plain.replace('\n', ending)).unwrap() == plain, "{ending:?} {shift}");
            }
        }
    }

    #[test]
    fn a_stray_carriage_return_is_dropped() {
        assert_eq!(read("one\rword\nnext\n").unwrap(), "oneword\nnext\n");
    }

    #[test]
    fn other_encodings_are_refused_with_their_line() {
        let late = ["fine\r\n".repeat(100_000).as_bytes(), b"caf\xe9\r\n"].concat();
        assert!(refusal(late).contains("line 100001: the text is not UTF-8"));
        assert!(refusal(b"\xff\xfea\0").contains("UTF-16"));
        assert!(refusal(b"a\0b\0\n\0").contains("UTF-16"));
        assert!(refusal(b"\x1f\x8b\x08\0").contains("compressed"));
    }

    #[test]
    fn an_endless_line_is_refused() {
        let text = "short\n".to_owned() + &"a".repeat(MAX_LINE_BYTES + 1);
        assert!(refusal(text).contains("line 2: the line is longer than 16 MiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_way_of_saving_gives_the_same_lines(
            lines in prop::collection::vec("[a-zé中 ]{0,8}", 0..8),
            last in "[a-zé中]{1,8}",
            bom in "\u{feff}?",
            ending in "\n|\r\n|\r",
            ends_last_line: bool,
        ) {
            let lines = [vec!["first".to_owned()], lines, vec![last]].concat();
            let saved = bom + &lines.join(&ending) + if ends_last_line { &ending } else { "" };
            prop_assert_eq!(read(saved).unwrap(), lines.join("\n") + "\n");
        }

        #[test]
        fn only_utf8_is_accepted(bytes in prop::collection::vec(any::<u8>(), 0..6)) {
            prop_assert!(read(&bytes).is_err() || str::from_utf8(&bytes).is_ok());
        }
    }
}
