//! Which format a file has: by its magic bytes, then by the user's word, its start and its name.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::bytes::Bytes;
use super::decoded::Decoded;
use super::foreign::{self, TOKENS};
use super::{TextOptions, arrow, dialect, megatron, name_of, tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputFormat {
    Text,
    JsonLines,
    Json,
    Csv,
    Tsv,
    WikiExtractor,
    Parquet,
    Arrow,
    Megatron,
    Llmc,
    Uint16,
    Uint32,
}

impl InputFormat {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Text => "plain text",
            Self::JsonLines | Self::Json => "JSON",
            Self::Csv => "CSV",
            Self::Tsv => "TSV",
            Self::WikiExtractor => "WikiExtractor's output",
            Self::Parquet => "Parquet",
            Self::Arrow => "Arrow",
            Self::Megatron => "Megatron's token file",
            Self::Llmc => "llm.c's token file",
            Self::Uint16 | Self::Uint32 => "a token file",
        }
    }

    pub(super) fn is_token_file(self) -> bool {
        matches!(self, Self::Megatron | Self::Llmc | Self::Uint16 | Self::Uint32)
    }

    pub(super) fn has_encoding(self) -> bool {
        !self.is_token_file() && !matches!(self, Self::Parquet | Self::Arrow)
    }

    pub(super) fn has_fields(self) -> bool {
        !self.is_token_file() && !matches!(self, Self::Text | Self::WikiExtractor)
    }
}

pub enum Input {
    Binary(Bytes),
    Text(Decoded),
}

pub fn identify(bytes: Bytes, path: &Path, options: &TextOptions) -> Result<(InputFormat, Input)> {
    let ending = ending_of(path);
    if let Some(format) = binary_format(bytes.start(), path, &ending, options.format)? {
        return Ok((format, Input::Binary(bytes)));
    }
    let input = Decoded::new(bytes, options.encoding.as_deref())?;
    if foreign::is_binary(input.rest()) {
        const UTF_16: &str =
            "if it is UTF-16 without a byte-order mark, add --encoding utf-16le (or utf-16be)";
        match &*ending {
            _ if !input.decoder.is_utf8() => {
                bail!("the file is binary, not text in {}", input.decoder.name())
            }
            "txt" | "csv" | "tsv" | "json" | "jsonl" | "md" => {
                bail!("the file is binary, not UTF-8 text; {UTF_16}")
            }
            "" => bail!("the file is binary, not UTF-8 text; {TOKENS}; {UTF_16}"),
            "bin" | "dat" | "ids" | "tok" | "tokens" | "u16" | "u32" | "uint16" | "uint32" => {
                bail!("the file is binary, not text; {TOKENS}")
            }
            _ => bail!("the file is binary, not text; leave it out of the input"),
        }
    }
    foreign::refuse_placeholder(input.rest())?;
    let named = options.format.filter(|format| format.has_encoding());
    let format = named.unwrap_or_else(|| text_format(input.rest(), &ending, options.field()));
    if (named, format) == (None, InputFormat::Text)
        && let Some(columns) = dialect::tabbed_header(input.rest())
    {
        bail!(
            "the file is a table with no column called `{}`; name one with --text_field (it has \
             {columns}), or add --input_format text if it is prose",
            options.field()
        );
    }
    if named != Some(InputFormat::Text) && format != InputFormat::WikiExtractor {
        foreign::refuse_markup(input.rest(), &ending)?;
    }
    let promised = match (options.format, &*ending) {
        (Some(InputFormat::Parquet), _) | (None, "parquet") => "Parquet",
        (Some(InputFormat::Arrow), _) | (None, "arrow" | "feather") => "Arrow",
        _ => return Ok((format, Input::Text(input))),
    };
    let kind = if input.rest().is_empty() { "empty" } else { format.name() };
    bail!(
        "the file is {kind}, not {promised}; download it again, or check its name and --input_format"
    )
}

/// The end of the file's name, apart from that of compression or a piece's number.
pub fn ending_of(path: &Path) -> String {
    let name = name_of(path).to_lowercase();
    let name = name.rsplit(['/', '\\']).next().unwrap_or_default();
    let is_added = |end: &&str| {
        ["gz", "zst", "zstd", "bz2", "xz"].contains(end)
            || end.bytes().all(|it| it.is_ascii_digit())
    };
    name.split('.').skip(1).filter(|end| !is_added(end)).last().unwrap_or_default().into()
}

fn binary_format(
    start: &[u8],
    path: &Path,
    ending: &str,
    named: Option<InputFormat>,
) -> Result<Option<InputFormat>> {
    // Text may start with these letters too, but not with a control character after them.
    if matches!(start, [b'P', b'A', b'R', b'1', 0x15 | 0x19, ..]) {
        return Ok(Some(InputFormat::Parquet));
    } else if start.starts_with(arrow::FILE_MAGIC) || arrow::is_stream(start) {
        return Ok(Some(InputFormat::Arrow));
    } else if tokens::llmc_header(start).is_some() {
        return Ok(Some(InputFormat::Llmc));
    }
    foreign::refuse_placeholder(start)?;
    if start.starts_with(megatron::MAGIC) || megatron::has_index(path) {
        return Ok(Some(InputFormat::Megatron));
    }
    foreign::refuse_by_magic(start)?;
    // The start may end inside a character.
    let is_utf8 = str::from_utf8(start).err().is_none_or(|error| error.error_len().is_none());
    if is_utf8 && !foreign::is_binary(start) {
        return Ok(None);
    }
    match (named, ending) {
        (Some(InputFormat::Uint16 | InputFormat::Uint32), _) => {
            let is_text = ["txt", "csv", "tsv", "json", "jsonl"].contains(&ending);
            Ok(named.filter(|_| !is_text))
        }
        // Their readers say what is missing. Streams from before Arrow 0.15 have no marker.
        (Some(InputFormat::Megatron), _) => Ok(named),
        (Some(InputFormat::Arrow), _) | (None, "arrow" | "feather") => Ok(Some(InputFormat::Arrow)),
        (Some(InputFormat::Parquet), _) | (None, "parquet") => {
            bail!("the file does not start as Parquet does; download it again")
        }
        (Some(InputFormat::Llmc), _) => bail!("the file lacks llm.c's header; {TOKENS}"),
        (_, "pkl" | "pickle") => bail!(
            "the file is a Python pickle; load it in Python, and write its text as JSON Lines"
        ),
        _ => {
            ensure!(
                ending != "bin",
                "the file is binary, not text; {TOKENS}. Megatron's .bin needs its .idx beside it"
            );
            Ok(None)
        }
    }
}

fn text_format(start: &[u8], ending: &str, field: &str) -> InputFormat {
    let marks = start.iter().copied().filter(|byte| !byte.is_ascii_whitespace());
    let marks = Vec::from_iter(marks.take(8));
    match ending {
        _ if marks.starts_with(b"<docid=") => InputFormat::WikiExtractor,
        _ if marks.starts_with(b"{\"") || marks.starts_with(b"[{\"") => InputFormat::Json,
        "json" | "jsonl" | "ndjson" => InputFormat::Json,
        "csv" => InputFormat::Csv,
        "tsv" | "tab" => InputFormat::Tsv,
        // Excel's "Unicode text" ends in .txt, and a pipe has no name.
        _ if dialect::is_table(start, field, b'\t') => InputFormat::Tsv,
        _ if b",;".iter().any(|&it| dialect::is_table(start, field, it)) => InputFormat::Csv,
        _ => InputFormat::Text,
    }
}
