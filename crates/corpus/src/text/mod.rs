//! The one place where files become documents.
//!
//! Bytes are unpacked (`bytes`), and their format is told (`format`, `foreign`). Text is decoded
//! (`decoded`). A reader for each format then takes the documents out, untouched.

mod arrow;
mod bad_lines;
mod bytes;
mod columns;
mod decoded;
mod dialect;
mod documents;
mod flags;
mod flat;
mod foreign;
mod format;
mod json;
mod json_row;
mod lines;
mod megatron;
mod parallel;
mod parquet;
mod passages;
mod plain;
mod running;
mod table;
mod tokens;
mod wiki;

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use self::parquet::Parquet;
use arrow::Arrow;
use bad_lines::BadLines;
use bytes::Bytes;
use documents::Documents;
pub use documents::{Chunk, Contents, Part};
pub use flat::FlatText;
use format::Input;
pub use format::InputFormat;
use lines::Lines;
pub use lines::Run;
use megatron::Megatron;
pub(crate) use parallel::map_work;
pub(crate) use passages::{Borders, Passage, Work};
use plain::Plain;
pub use plain::{Separator, for_each_separator};
pub(crate) use running::sentence_starts;
use table::Table;
use tokens::{IdType, Tokens};
use wiki::{Articles, Wiki};

/// The path that stands for standard input.
pub const STANDARD_INPUT: &str = "-";
const CHUNK_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TextOptions {
    /// Without it, each file's start and name decide.
    pub format: Option<InputFormat>,
    /// The encoding of files that have no byte-order mark; UTF-8 without it.
    pub encoding: Option<String>,
    /// Where rows hold their documents; `text`, or else `input_ids`, without it.
    pub field: Option<String>,
    pub split_sentences: bool,
    pub skip_bad_lines: bool,
}

impl TextOptions {
    fn field(&self) -> &str {
        self.field.as_deref().unwrap_or(columns::TEXT_FIELD)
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
pub(crate) fn strip(line: &str) -> &str {
    line.trim_matches(|c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c))
}

/// One file's documents.
pub struct Text {
    /// What messages call the file.
    name: String,
    format: InputFormat,
    reader: Reader,
    bad_lines: BadLines,
    /// Whether no other file is read after it.
    is_last: bool,
}

enum Reader {
    Plain(Box<Plain>),
    Other(Box<dyn Extract>, Documents),
}

/// A format whose documents must be copied out of it.
trait Extract {
    /// Adds about a chunk's worth, and returns false if there was no more.
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool>;

    fn bytes_read(&self) -> u64;
}

fn open_bytes(path: &Path) -> Result<Bytes> {
    Bytes::open(path).with_context(|| format!("cannot read {}", name_of(path)))
}

impl Text {
    pub fn open(path: &Path, options: &TextOptions) -> Result<Self> {
        Self::of_bytes(open_bytes(path)?, path, options)
    }

    /// Reads `input` as if it were a pipe called `path`.
    pub fn new(input: impl Read + 'static, path: &Path, options: &TextOptions) -> Result<Self> {
        Self::of_bytes(Bytes::of_stream(Box::new(input))?, path, options)
    }

    fn of_bytes(bytes: Bytes, path: &Path, options: &TextOptions) -> Result<Self> {
        let name = name_of(path);
        let (format, input) =
            format::identify(bytes, path, options).with_context(|| name.clone())?;
        let reader = Reader::new(format, input, path, options).with_context(|| name.clone())?;
        if let Reader::Plain(plain) = &reader {
            plain.announce(&name);
        }
        let bad_lines = BadLines::new(options.skip_bad_lines);
        Ok(Self { name, format, reader, bad_lines, is_last: true })
    }

    /// The end of a plain text or token file may leave its last document open.
    pub fn read(&mut self) -> Result<Option<Chunk<'_>>> {
        let chunk = self.reader.read(&mut self.bad_lines).with_context(|| self.name.clone())?;
        if chunk.is_none() {
            self.bad_lines.finish(&self.name).with_context(|| self.name.clone())?;
            if self.is_last {
                bad_lines::report();
            }
        }
        Ok(chunk)
    }

    /// How much of the stored file has been read.
    pub fn bytes_read(&self) -> u64 {
        match &self.reader {
            Reader::Plain(plain) => plain.lines.input.bytes.stored_bytes(),
            Reader::Other(reader, _) => reader.bytes_read(),
        }
    }
}

impl Reader {
    fn new(format: InputFormat, input: Input, path: &Path, options: &TextOptions) -> Result<Self> {
        use InputFormat as Format;
        let field = options.field.as_deref();
        let reader: Box<dyn Extract> = match input {
            Input::Text(input) => match format {
                Format::Json | Format::JsonLines => {
                    let may_be_columns =
                        format == Format::Json && format::ending_of(path) == "json";
                    json::open(input, field, may_be_columns)
                }
                Format::Csv | Format::Tsv if !input.rest().trim_ascii().is_empty() => {
                    let delimiter = if format == Format::Csv { b',' } else { b'\t' };
                    Box::new(Table::open(input, options.field(), delimiter)?)
                }
                Format::WikiExtractor => {
                    Box::new(Wiki { lines: Lines::new(input), articles: Articles::default() })
                }
                _ => return Ok(Self::Plain(Box::new(Plain::new(Lines::new(input))?))),
            },
            Input::Binary(bytes) => match format {
                Format::Parquet => {
                    ensure!(
                        bytes.is_plain_file(),
                        "Parquet is read from its end, so it cannot be piped or compressed as a whole; name the plain file"
                    );
                    Box::new(Parquet::open(path, field)?)
                }
                Format::Arrow => Box::new(Arrow::open(bytes, path, field)?),
                Format::Megatron => Box::new(Megatron::open(path)?),
                Format::Llmc => Box::new(Tokens::llmc(bytes)?),
                Format::Uint16 => Box::new(Tokens::headerless(bytes, IdType::U16)?),
                _ => Box::new(Tokens::headerless(bytes, IdType::U32)?),
            },
        };
        Ok(Self::Other(reader, Documents::default()))
    }

    fn read(&mut self, bad: &mut BadLines) -> Result<Option<Chunk<'_>>> {
        match self {
            Self::Plain(plain) => plain.read(bad),
            Self::Other(reader, documents) => {
                documents.clear();
                Ok(reader.extract(documents, bad)?.then(|| documents.chunk()))
            }
        }
    }
}

/// A small file's text. Lines that end in CR alone end in LF instead.
pub(crate) fn read_whole(path: &Path, max_bytes: usize) -> Result<String> {
    let name = name_of(path);
    let mut bytes = Vec::new();
    let read = open_bytes(path)?.take(max_bytes as u64 + 1).read_to_end(&mut bytes);
    read.with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= max_bytes, "{name} is over {} MiB", max_bytes >> 20);
    foreign::refuse_by_magic(&bytes)
        .and_then(|()| foreign::refuse_placeholder(&bytes))
        .context(name.clone())?;
    let text = coord_os::text::decode(&bytes).context(name)?;
    Ok(if decoded::cr_ends_lines(text.as_bytes()) { text.replace('\r', "\n") } else { text })
}
