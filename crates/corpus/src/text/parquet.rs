//! Parquet: each row is a document, held in a column of strings or of lists of strings.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::basic::Type;
use parquet::column::reader::{ColumnReaderImpl, get_typed_column_reader};
use parquet::data_type::ByteArrayType;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use super::documents::Documents;
use super::{CHUNK_BYTES, MAX_LINE_BYTES};

const DAMAGED: &str =
    "the Parquet file is damaged, or uses a codec other than Snappy, gzip, zstd and LZ4";

pub struct Column {
    file: SerializedFileReader<File>,
    file_bytes: u64,
    index: usize,
    next_group: usize,
    reader: Option<ColumnReaderImpl<ByteArrayType>>,
    rows_read: u64,
}

/// The library panics on some damaged files.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!(DAMAGED)))
}

impl Column {
    pub fn open(path: &Path, field: &str) -> Result<Self> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let file = guarded(|| SerializedFileReader::new(file).context(DAMAGED))?;
        let schema = file.metadata().file_metadata().schema_descr();
        let index = find(schema, field)?;
        Ok(Self { file, file_bytes, index, next_group: 0, reader: None, rows_read: 0 })
    }

    /// An estimate, from the share of the rows.
    pub fn bytes_read(&self) -> u64 {
        let rows = self.file.metadata().file_metadata().num_rows().max(1) as f64;
        (self.file_bytes as f64 * (self.rows_read as f64 / rows).min(1.0)) as u64
    }

    /// Appends some documents, and returns false if there were no more.
    pub fn extract(&mut self, documents: &mut Documents) -> Result<bool> {
        while documents.text.len() < CHUNK_BYTES
            && guarded(|| self.extract_row(documents))
                .with_context(|| format!("row {}", self.rows_read + 1))?
        {}
        Ok(!documents.text.is_empty())
    }

    fn extract_row(&mut self, documents: &mut Documents) -> Result<bool> {
        let Some(reader) = &mut self.reader else { return self.open_next_group() };
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let (rows, ..) = reader
            .read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)
            .context(DAMAGED)?;
        if rows == 0 {
            return self.open_next_group();
        }
        ensure!(
            values.iter().map(|value| value.len()).sum::<usize>() <= MAX_LINE_BYTES,
            "the text is longer than {} MiB; spread it over several rows",
            MAX_LINE_BYTES >> 20
        );
        for (index, value) in values.iter().enumerate() {
            let text = str::from_utf8(value.data()).context("the text is not UTF-8")?;
            documents.text.extend([if index > 0 { "\n" } else { "" }, text]);
        }
        documents.end();
        self.rows_read += 1;
        Ok(true)
    }

    fn open_next_group(&mut self) -> Result<bool> {
        self.reader = None;
        if self.next_group == self.file.num_row_groups() {
            return Ok(false);
        }
        let group = self.file.get_row_group(self.next_group).context(DAMAGED)?;
        let reader = group.get_column_reader(self.index).context(DAMAGED)?;
        self.reader = Some(get_typed_column_reader(reader));
        self.next_group += 1;
        Ok(true)
    }
}

/// The one column of strings that is `field`, or lies inside it as the items of a list do.
fn find(schema: &SchemaDescriptor, field: &str) -> Result<usize> {
    let strings = (schema.columns().iter().enumerate())
        .filter(|(_, column)| column.physical_type() == Type::BYTE_ARRAY);
    let strings: Vec<_> = strings.map(|(index, column)| (index, column.path().string())).collect();
    let inside = format!("{field}.");
    let mut matches = strings.iter().filter(|(_, name)| name == field || name.starts_with(&inside));
    if let (Some((index, _)), None) = (matches.next(), matches.next()) {
        return Ok(*index);
    }
    let names: Vec<_> = strings.iter().take(20).map(|(_, name)| name.as_str()).collect();
    bail!(
        "there is no column of text called `{field}`; name one with --text_field (the file has {})",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    )
}
