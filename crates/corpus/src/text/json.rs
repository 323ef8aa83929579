//! JSON Lines, and JSON whose rows may lie anywhere: in an array, or one after another.

use anyhow::{Result, bail, ensure};
use memchr::memchr2;

use super::bad_lines::{BadLines, Place};
use super::decoded::Decoded;
use super::documents::Documents;
use super::json_row::Rows;
use super::lines::Lines;
use super::{Extract, MAX_LINE_BYTES};

/// Whichever of the two the user or the name said, the file's start tells how it is laid out.
pub fn open(input: Decoded, field: Option<&str>, may_be_columns: bool) -> Box<dyn Extract> {
    let start = input.rest().trim_ascii_start();
    let rows = Rows::new(field, may_be_columns && start.starts_with(b"{"));
    let first_line = start.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
    match start.starts_with(b"[") || first_line.trim_ascii() == b"{" {
        true => Box::new(Values { input, rows, line: 1, items: 0, is_in_array: false }),
        false => Box::new(JsonLines { lines: Lines::new(input), rows }),
    }
}

struct JsonLines {
    lines: Lines,
    rows: Rows,
}

impl Extract for JsonLines {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        let is_more = self.lines.for_each(bad, |line| {
            // Files joined with `cat` have their marks between rows, and DOS ends a file with Ctrl-Z.
            match line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '\x1a') {
                "" => Ok(()),
                row => self.rows.add(row, documents),
            }
        })?;
        self.rows.go_on(is_more)
    }

    fn bytes_read(&self) -> u64 {
        self.lines.input.bytes.stored_bytes()
    }
}

struct Values {
    input: Decoded,
    rows: Rows,
    line: u64,
    items: u64,
    is_in_array: bool,
}

impl Extract for Values {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        while !documents.is_full() && self.find_item()? {
            self.items += 1;
            let place = Place::Item(self.items, self.line);
            let length = self.measure_item(place)?;
            let row = self.input.check(&self.input.rest()[..length]);
            bad.judge(place, row.and_then(|row| self.rows.add_item(row, documents)))?;
            self.line += self.input.advance(length);
        }
        self.rows.go_on(!documents.is_empty())
    }

    fn bytes_read(&self) -> u64 {
        self.input.bytes.stored_bytes()
    }
}

impl Values {
    /// Passes over what lies between items, and returns false at the end.
    fn find_item(&mut self) -> Result<bool> {
        while let Some(&byte) = self.input.look_ahead(1)?.first() {
            match (byte, self.is_in_array) {
                (b'[', false) | (b']', true) => self.is_in_array ^= true,
                (b',' | b' ' | b'\t' | b'\r' | b'\n' | 0x1a, _) => {}
                _ => return Ok(true),
            }
            self.line += self.input.advance(1);
        }
        ensure!(
            !self.is_in_array,
            "line {}: the file ends inside its array; copy it again",
            self.line
        );
        Ok(false)
    }

    /// Finds the item's end without parsing it, so that a bad one can be skipped.
    fn measure_item(&mut self, place: Place) -> Result<usize> {
        let mut at = 0;
        let mut depth = 0;
        let mut is_in_string = false;
        loop {
            let rest = self.input.rest();
            while let Some(&byte) = rest.get(at) {
                at += 1;
                match (byte, is_in_string) {
                    (b'"', _) => is_in_string ^= true,
                    (b'\\', true) => at += 1,
                    (_, true) => at += memchr2(b'"', b'\\', &rest[at..]).unwrap_or(rest.len() - at),
                    (b'{' | b'[', _) => depth += 1,
                    (b'}', _) if depth <= 1 => return Ok(at),
                    (b',' | b']', _) if depth == 0 => return Ok((at - 1).max(1)),
                    (b'}' | b']', _) => depth -= 1,
                    _ => {}
                }
            }
            ensure!(
                at <= MAX_LINE_BYTES,
                "{place}: the item is longer than {} MiB, or lacks a quote or a bracket. If the rows \
                 are in an array inside it, take that out, as with `jq -c '.data[]'`. From pandas, save with \
                 `orient=\"records\", lines=True`",
                MAX_LINE_BYTES >> 20
            );
            if !self.input.read_more(0)? {
                bail!(
                    "{place}: the file ends inside the item; it is cut short, or lacks a quote or a bracket"
                );
            }
        }
    }
}
