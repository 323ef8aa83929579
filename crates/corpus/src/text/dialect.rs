//! How a CSV or TSV file is written: its delimiter, its header and whether it quotes.

use anyhow::{Result, bail, ensure};
use csv::{ByteRecord, ReaderBuilder};
use memchr::{memchr, memchr_iter};

use super::columns::{IDS_FIELD, listed};

/// How much of a file is looked at.
pub const SAMPLE_BYTES: usize = 1 << 20;
/// Never part of UTF-8. A table of one column has no delimiter, whatever its cells hold.
const NO_DELIMITER: u8 = 0xfe;
/// A title, a date or `sep=;` may stand above the header.
const MAX_ROWS_ABOVE: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Quotes {
    /// A cell may stand in quotes, as spreadsheets and pandas write it.
    Enclose,
    /// They are part of the text, as in many TSV files.
    AreText,
    /// No row has shown which.
    Unknown,
}

pub struct Dialect {
    pub delimiter: u8,
    pub quotes: Quotes,
    pub header: ByteRecord,
    /// Where the header ends.
    pub first_row: usize,
    pub column: usize,
}

pub fn builder(delimiter: u8, quotes: Quotes) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(quotes != Quotes::AreText);
    builder
}

/// Each row of `bytes`, with where it ends.
fn rows(bytes: &[u8], delimiter: u8) -> impl Iterator<Item = (ByteRecord, usize)> {
    let mut reader = builder(delimiter, Quotes::Enclose).from_reader(bytes);
    std::iter::from_fn(move || {
        let mut row = ByteRecord::new();
        reader.read_byte_record(&mut row).ok()?.then(|| (row, reader.position().byte() as usize))
    })
}

/// Whether a file with no telling name starts as a table that has this column.
pub fn is_table(start: &[u8], field: &str, delimiter: u8) -> bool {
    let mut rows = rows(start, delimiter).map(|(row, _)| row);
    rows.next().is_some_and(|header| {
        header.len() > 1
            && (header.iter().any(|name| name == field.as_bytes())
                || has_only_names(&header) && !matches!(find(&header, field), Ok(None)))
            && rows.next().is_some_and(|row| row.len() == header.len())
    })
}

/// The columns of a file that clearly starts as a table with tabs. Prose has commas, but no such rows.
pub fn tabbed_header(start: &[u8]) -> Option<String> {
    let first_line = start.split(|byte| b"\r\n".contains(byte)).next()?;
    memchr(b'\t', first_line)?;
    let mut rows = rows(start, b'\t').map(|(row, _)| row);
    let header = rows.next().filter(has_only_names)?;
    let widths: Vec<_> = rows.take(3).map(|row| row.len()).collect();
    (!widths.is_empty() && widths.iter().all(|&width| width == header.len()))
        .then(|| listed(header.iter().map(String::from_utf8_lossy)))
}

/// Whether its cells look like the names of columns. pandas gives its index none.
fn has_only_names(header: &ByteRecord) -> bool {
    let is_name = |name: &str| {
        name.len() <= 32
            && name.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && name.split(' ').count() <= 3
            && name.chars().all(|c| c.is_alphanumeric() || " _-".contains(c))
    };
    let mut names = header.iter().skip(usize::from(header.get(0) == Some(b"")));
    names.clone().count() > 1 && names.all(|name| str::from_utf8(name).is_ok_and(is_name))
}

/// A row as stored, without the line ends around it.
pub fn trim_line_ends(bytes: &[u8]) -> (usize, &[u8]) {
    let is_text = |byte: &u8| !b"\r\n".contains(byte);
    let start = bytes.iter().position(is_text).unwrap_or(bytes.len());
    (start, &bytes[start..bytes.iter().rposition(is_text).map_or(start, |last| last + 1)])
}

/// Whether each quote that opens a cell of `stored` is closed at that cell's end. The `csv` crate
/// makes what it can of any other row.
pub fn is_well_quoted(stored: &[u8], row: &ByteRecord) -> bool {
    let mut at = 0;
    for cell in row {
        if stored.get(at) == Some(&b'"') {
            at += memchr_iter(b'"', cell).count() + 2;
            if stored.get(at + cell.len() - 1) != Some(&b'"') {
                return false;
            }
        }
        at += cell.len() + 1;
    }
    at == stored.len() + 1
}

impl Dialect {
    /// The delimiter is the one under which a header has the column, trying the `usual` one first.
    pub fn of(start: &[u8], field: &str, usual: u8) -> Result<Self> {
        ensure!(
            field != IDS_FIELD,
            "token ids are read from JSON, Parquet or Arrow, not from a table's cells"
        );
        let delimiters = match start.strip_prefix(b"\"").unwrap_or(start) {
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', named, ..] => vec![*named],
            _ => vec![usual, b',', b';', b'\t', b'|'],
        };
        let mut tables: Vec<_> = delimiters.iter().map(|&it| (it, rows(start, it), 0)).collect();
        let mut widest = ByteRecord::new();
        for _ in 0..=MAX_ROWS_ABOVE {
            let may_be_header = widest.len() <= 1;
            for (delimiter, rows, width_above) in &mut tables {
                let Some((header, first_row)) = rows.next() else { continue };
                // Below a full row, a cell that spells the name is data.
                if header.len() > *width_above
                    && (header.len() > 1 || may_be_header)
                    && let Some(column) = find(&header, field)?
                {
                    let delimiter = if header.len() > 1 { *delimiter } else { NO_DELIMITER };
                    let quotes = Quotes::Enclose;
                    let mut dialect = Self { delimiter, quotes, header, first_row, column };
                    if delimiter == b'\t' || delimiter == NO_DELIMITER && usual == b'\t' {
                        dialect.quotes = dialect.quotes_in(start);
                    }
                    return Ok(dialect);
                }
                if header.iter().filter(|cell| !cell.is_empty()).count() > 1 {
                    *width_above = header.len().max(*width_above);
                }
                if may_be_header && header.len() > widest.len() && !header[0].starts_with(b"sep=") {
                    widest = header;
                }
            }
        }
        ensure!(
            str::from_utf8(widest.as_slice()).is_ok(),
            "line 1: the header is not UTF-8; name the file's encoding with --encoding"
        );
        bail!(
            "there is no column called `{field}`; the first row must name the columns, and \
             --text_field one of them (it has {})",
            listed(widest.iter().map(String::from_utf8_lossy))
        )
    }

    /// Lets the first rows vote.
    fn quotes_in(&self, start: &[u8]) -> Quotes {
        if start[..self.first_row].trim_ascii_end().ends_with(b"\"") {
            return Quotes::Enclose;
        }
        let (sample, is_cut) = (&start[self.first_row..], start.len() >= SAMPLE_BYTES);
        // A row of several cells hardly ever looks well quoted by chance.
        let weight = if self.header.len() > 1 { 8 } else { 1 };
        let (mut enclose, mut are_text, mut from) = (0, 0, 0);
        for (row, end) in rows(sample, self.delimiter).filter(|it| !is_cut || it.1 < sample.len()) {
            match self.quotes_of(trim_line_ends(&sample[from..end]).1, &row) {
                Quotes::Enclose => enclose += weight,
                Quotes::AreText => are_text += 1,
                Quotes::Unknown => {}
            }
            from = end;
        }
        match (enclose, are_text) {
            (0, 0) => Quotes::Unknown,
            _ if enclose >= are_text => Quotes::Enclose,
            _ => Quotes::AreText,
        }
    }

    /// What one row shows, which was read as if quotes enclose.
    pub fn quotes_of(&self, stored: &[u8], row: &ByteRecord) -> Quotes {
        if memchr(b'"', stored).is_none() {
            return Quotes::Unknown;
        }
        let width = self.header.len();
        let is_row = |line: &[u8]| memchr_iter(self.delimiter, line).count() + 1 == width;
        let mut lines = stored.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
        let starts_as_row = lines.next().is_some_and(is_row);
        let holds = |bytes: &[u8]| row.as_slice().iter().any(|byte| bytes.contains(byte));
        let has_bare_quote = stored.len() + 1 == row.as_slice().len() + row.len();
        let has_swallowed_rows =
            starts_as_row && width > 1 && holds(b"\r\n") && !holds(b"\"") && lines.all(is_row);
        let is_odd = !is_well_quoted(stored, row)
            || row.len() != width
            || has_bare_quote
            || has_swallowed_rows;
        match is_odd {
            true if starts_as_row => Quotes::AreText,
            false if holds(b"\"\t\r\n") => Quotes::Enclose,
            _ => Quotes::Unknown,
        }
    }
}

/// The column with exactly that name, or else with other spaces or capitals.
fn find(header: &ByteRecord, field: &str) -> Result<Option<usize>> {
    let field = field.as_bytes();
    let is_like = |name: &[u8]| name.trim_ascii().eq_ignore_ascii_case(field);
    let has_exact = header.iter().any(|name| name == field);
    let is_it = |name: &[u8]| if has_exact { name == field } else { is_like(name) };
    let mut columns = (0..header.len()).filter(|&column| is_it(&header[column]));
    let first = columns.next();
    ensure!(
        columns.next().is_none(),
        "two columns are called `{}`; rename one",
        String::from_utf8_lossy(field)
    );
    Ok(first)
}
