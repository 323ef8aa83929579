//! The one place where files become documents.
//!
//! Bytes are unpacked (`bytes`), decoded (`encoding`) and cut at line ends (`lines`). Documents are
//! then taken out of their format (`plain`, `json_lines`, `wiki`, `parquet`), untouched.

mod bytes;
mod documents;
mod encoding;
mod flat;
mod json_lines;
mod lines;
mod parallel;
mod parquet;
mod plain;
mod running;
mod wiki;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use self::parquet::Column;
use bytes::Bytes;
use documents::Documents;
pub use documents::{Chunk, Contents, Part};
pub use flat::FlatText;
use lines::Lines;
pub use lines::Run;
pub(crate) use parallel::map_chunks;
use plain::Plain;
pub use plain::{Separator, for_each_separator};
use wiki::Articles;

/// The path that stands for standard input.
pub const STANDARD_INPUT: &str = "-";
const CHUNK_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputFormat {
    Text,
    JsonLines,
    Parquet,
    WikiExtractor,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TextOptions {
    /// Without it, each file's start decides.
    pub format: Option<InputFormat>,
    /// The encoding of files that are neither UTF-8 nor UTF-16.
    pub encoding: Option<String>,
    /// Where JSON Lines and Parquet hold the text; `text` without it.
    pub field: Option<String>,
    pub split_sentences: bool,
}

impl TextOptions {
    pub fn check(&self) -> Result<()> {
        self.encoding.as_deref().map(encoding::by_name).transpose().map(|_| ())
    }

    fn field(&self) -> &str {
        self.field.as_deref().unwrap_or("text")
    }
}

/// Some files, and how to read them.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    pub paths: Vec<PathBuf>,
    pub options: TextOptions,
}

impl Texts {
    pub fn no_text(&self) -> String {
        match &self.paths[..] {
            [path] => format!("{} holds no text", name_of(path)),
            paths => format!("none of the {} input files holds any text", paths.len()),
        }
    }
}

/// Whether the path is standard input or a pipe, which can be read only once.
pub fn is_stream(path: &Path) -> bool {
    path == STANDARD_INPUT || path.metadata().is_ok_and(|kind| !kind.is_file() && !kind.is_dir())
}

/// The names of the pipes that were copied to files, by the paths of the copies.
static COPIES: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());

/// Has messages about `copy` name the `stream` that the user gave.
pub fn note_copy(stream: &Path, copy: &Path) {
    let name = name_of(stream);
    COPIES.lock().unwrap().insert(copy.into(), name);
}

fn name_of(path: &Path) -> String {
    if let Some(name) = COPIES.lock().unwrap().get(path) {
        return name.clone();
    }
    if path == STANDARD_INPUT { "standard input".into() } else { path.display().to_string() }
}

/// Python's `str.strip`, which also removes U+001C to U+001F. What strips to nothing is blank.
pub fn strip(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c))
}

/// One file's documents.
pub struct Text {
    name: String,
    source: Source,
    extracted: Documents,
}

enum Source {
    Plain(Plain),
    JsonLines(Lines, String),
    Wiki(Lines, Articles),
    Parquet(Box<Column>),
}

impl Text {
    pub fn open(path: &Path, options: &TextOptions) -> Result<Self> {
        let bytes = Bytes::open(path).with_context(|| format!("cannot read {}", name_of(path)))?;
        Self::of_bytes(bytes, path, options)
    }

    /// Reads `input` as if it were a pipe called `path`.
    pub fn new(input: impl Read + 'static, path: &Path, options: &TextOptions) -> Result<Self> {
        Self::of_bytes(Bytes::of_stream(Box::new(input))?, path, options)
    }

    fn of_bytes(bytes: Bytes, path: &Path, options: &TextOptions) -> Result<Self> {
        let name = name_of(path);
        let source = Source::new(bytes, path, options).with_context(|| name.clone())?;
        Ok(Self { name, source, extracted: Documents::default() })
    }

    /// What messages call the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The end of a plain text or token file may leave its last document open.
    pub fn read(&mut self) -> Result<Option<Chunk<'_>>> {
        self.source.read(&mut self.extracted).with_context(|| self.name.clone())
    }

    /// How much of the stored file has been read.
    pub fn bytes_read(&self) -> u64 {
        match &self.source {
            Source::Plain(plain) => plain.lines.bytes_read(),
            Source::JsonLines(lines, _) | Source::Wiki(lines, _) => lines.bytes_read(),
            Source::Parquet(column) => column.bytes_read(),
        }
    }
}

impl Source {
    fn new(bytes: Bytes, path: &Path, options: &TextOptions) -> Result<Self> {
        if bytes.is_parquet() || options.format == Some(InputFormat::Parquet) {
            ensure!(
                bytes.is_plain_file(),
                "Parquet is read from its end, so it cannot be piped or compressed as a whole; name the plain file"
            );
            return Ok(Self::Parquet(Box::new(Column::open(path, options.field())?)));
        }
        let mut lines = Lines::new(bytes, options.encoding.as_deref()).context("line 1")?;
        Ok(match options.format.unwrap_or(format_of(path, lines.look_ahead(1)?)) {
            InputFormat::JsonLines => Self::JsonLines(lines, options.field().into()),
            InputFormat::WikiExtractor => Self::Wiki(lines, Articles::default()),
            _ => Self::Plain(Plain::new(lines)?),
        })
    }

    fn read<'a>(&'a mut self, extracted: &'a mut Documents) -> Result<Option<Chunk<'a>>> {
        extracted.clear();
        let more = match self {
            Self::Plain(plain) => return plain.read(),
            Self::JsonLines(lines, field) => {
                lines.for_each(|line| json_lines::extract(line, field, extracted))?
            }
            Self::Wiki(lines, articles) => {
                lines.for_each(|line| articles.extract(line, extracted))?
            }
            Self::Parquet(column) => column.extract(extracted)?,
        };
        Ok(more.then(|| extracted.chunk()))
    }
}

fn format_of(path: &Path, start: &[u8]) -> InputFormat {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_named_json = name.split('.').skip(1).any(|end| ["jsonl", "ndjson"].contains(&end));
    let marks: Vec<u8> =
        start.iter().copied().filter(|b| !b.is_ascii_whitespace()).take(8).collect();
    if marks.starts_with(b"<docid=") {
        InputFormat::WikiExtractor
    } else if marks.starts_with(b"{\"")
        || marks.starts_with(b"[{\"")
        || is_named_json && !name.ends_with(".txt")
        || name.ends_with(".json")
    {
        InputFormat::JsonLines
    } else {
        InputFormat::Text
    }
}

/// A small file's text, with plain line endings.
pub(crate) fn read_whole(path: &Path, max_bytes: usize) -> Result<String> {
    let name = || name_of(path);
    let bytes = Bytes::open(path).with_context(|| format!("cannot read {}", name()))?;
    let (mut lines, mut whole) = (Lines::new(bytes, None).with_context(name)?, String::new());
    while let Some(run) = lines.read(0).with_context(name)? {
        whole += run.text;
        ensure!(whole.len() <= max_bytes, "{} is over {} MiB", path.display(), max_bytes >> 20);
    }
    Ok(whole)
}
