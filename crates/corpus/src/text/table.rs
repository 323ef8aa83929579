//! CSV and TSV: each row is a document, held in one column.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use csv::{ByteRecord, Reader};
use memchr::memchr2;

use super::bad_lines::{BadLines, Place};
use super::decoded::Decoded;
use super::dialect::{Dialect, Quotes, SAMPLE_BYTES, builder, is_well_quoted, trim_line_ends};
use super::documents::Documents;
use super::{Extract, MAX_LINE_BYTES};

/// Lends the reader bytes, and keeps those of the current row, so that it can be read again.
struct Window {
    input: Decoded,
    /// How much of the rest the reader has.
    lent: usize,
}

impl Read for Window {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // A quote that is never closed must not draw in the whole file.
        if self.lent > MAX_LINE_BYTES {
            return Ok(0);
        }
        let rest = self.input.look_ahead(self.lent + 1).map_err(io::Error::other)?;
        (&rest[self.lent..]).read(buffer).inspect(|count| self.lent += count)
    }
}

pub struct Table {
    /// `None` only while it is replaced.
    reader: Option<Reader<Window>>,
    dialect: Dialect,
    row: ByteRecord,
    line: u64,
}

impl Table {
    pub fn open(mut input: Decoded, field: &str, delimiter: u8) -> Result<Self> {
        let dialect = Dialect::of(input.look_ahead(SAMPLE_BYTES)?, field, delimiter)?;
        let line = 1 + input.advance(dialect.first_row);
        let reader =
            builder(dialect.delimiter, dialect.quotes).from_reader(Window { input, lent: 0 });
        Ok(Self { reader: Some(reader), dialect, row: ByteRecord::new(), line })
    }

    /// Starts afresh at the first byte that is not used up.
    fn restart(&mut self) {
        let builder = builder(self.dialect.delimiter, self.dialect.quotes);
        let window = self.reader.take().map(|reader| Window { lent: 0, ..reader.into_inner() });
        self.reader = window.map(|window| builder.from_reader(window));
    }

    /// Returns false at the end.
    fn extract_row(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        let Some(reader) = &mut self.reader else { return Ok(false) };
        let before = reader.position().byte();
        let has_row = reader.read_byte_record(&mut self.row)?;
        let length = (reader.position().byte() - before) as usize;
        let window = reader.get_mut();
        let was_stopped = window.lent > MAX_LINE_BYTES && length == window.lent;
        let blank = trim_line_ends(&window.input.rest()[..length]).0;
        self.line += window.input.advance(blank);
        window.lent -= length;
        if !has_row {
            self.restart();
            return Ok(was_stopped);
        }
        let (input, length, place) = (&mut window.input, length - blank, Place::Line(self.line));
        let stored = trim_line_ends(&input.rest()[..length]).1;
        if self.dialect.quotes == Quotes::Unknown {
            self.dialect.quotes = self.dialect.quotes_of(stored, &self.row);
            if self.dialect.quotes == Quotes::AreText {
                self.restart();
                return Ok(true);
            }
        }
        if was_stopped
            || self.dialect.quotes != Quotes::AreText && !is_well_quoted(stored, &self.row)
        {
            let (end, size) = (memchr2(b'\r', b'\n', stored), MAX_LINE_BYTES >> 20);
            ensure!(
                !was_stopped,
                "{place}: the row is longer than {size} MiB, or a quote is not closed; repair it"
            );
            let error = anyhow::anyhow!(
                "a quote opens a cell, and none closes it at its end; a quote inside a cell must be doubled"
            );
            bad.judge(place, Err(error))?;
            // The lines after this one may be rows of their own.
            self.line += input.advance(end.unwrap_or(length));
            self.restart();
            return Ok(true);
        }
        if let Some(cell) = cell(&self.row, &self.dialect).transpose() {
            let read =
                cell.and_then(|cell| input.check(cell)).map(|it| documents.text.push_str(it));
            bad.judge(place, documents.end_row(read))?;
        }
        self.line += input.advance(length);
        Ok(true)
    }
}

/// `None` for an empty row, or the header again, as in files that were joined.
fn cell<'a>(row: &'a ByteRecord, dialect: &Dialect) -> Result<Option<&'a [u8]>> {
    let (width, cells) = (dialect.header.len(), row.len());
    let is_blank = |cell: &[u8]| matches!(cell.trim_ascii(), b"" | b"\x1a");
    if is_blank(row.as_slice()) || width > 1 && *row == dialect.header {
        return Ok(None);
    }
    ensure!(
        cells >= width && row.iter().skip(width).all(is_blank),
        "the row has {cells} cells, and the header {width}; a cell that holds a delimiter or a line \
         break must stand in quotes"
    );
    // A space after each delimiter shows in the header, and hides quotes from the reader.
    let cell = &row[dialect.column];
    let Some(cell) =
        cell.strip_prefix(b" ").filter(|_| dialect.header[dialect.column].starts_with(b" "))
    else {
        return Ok(Some(cell));
    };
    let inner = cell.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
    Ok(Some(inner.filter(|inner| !inner.contains(&b'"')).unwrap_or(cell)))
}

impl Extract for Table {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        while !documents.is_full() && self.extract_row(documents, bad)? {}
        Ok(!documents.is_empty())
    }

    fn bytes_read(&self) -> u64 {
        self.reader.as_ref().map_or(0, |reader| reader.get_ref().input.bytes.stored_bytes())
    }
}
