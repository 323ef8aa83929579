//! Parquet: each row is a document, held in one column.

use std::fs::File;
use std::path::Path;

use anyhow::{Result, ensure};
use parquet::basic::{Compression, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{ByteArray, DataType};
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::Extract;
use super::bad_lines::{BadLines, Place};
use super::columns::{Leaf, choose, guarded, push_strings};
use super::documents::{Documents, IdRow};

const FORMAT: &str = "Parquet";

pub struct Parquet {
    file: SerializedFileReader<File>,
    file_bytes: u64,
    /// The documents' column, and perhaps that of their attention mask.
    columns: Vec<usize>,
    readers: Vec<ColumnReader>,
    next_group: usize,
    rows_read: u64,
    strings: Vec<ByteArray>,
    ids: IdRow,
}

impl Parquet {
    pub fn open(path: &Path, field: Option<&str>) -> Result<Self> {
        let file = File::open(path)?;
        let file_bytes = file.metadata()?.len();
        let file = guarded(FORMAT, || SerializedFileReader::new(file))?;
        let schema = file.metadata().file_metadata().schema_descr();
        let leaves = schema.columns().iter().enumerate().filter_map(|(address, column)| {
            let holds_ids = match column.physical_type() {
                Type::BYTE_ARRAY => false,
                Type::INT32 | Type::INT64 if column.max_rep_level() > 0 => true,
                _ => return None,
            };
            Some(Leaf { name: column.path().string(), holds_ids, address })
        });
        let columns = choose(&Vec::from_iter(leaves), field)?;
        let (readers, next_group, rows_read, strings, ids) = Default::default();
        Ok(Self { file, file_bytes, columns, readers, next_group, rows_read, strings, ids })
    }

    /// Fills `strings` or `ids`, and returns false at the end of a group of rows.
    fn read_row(&mut self) -> Result<bool> {
        self.strings.clear();
        self.ids.clear();
        let mut has_row = false;
        for (reader, ids) in self.readers.iter_mut().zip([&mut self.ids.ids, &mut self.ids.mask]) {
            has_row |= match reader {
                ColumnReader::ByteArrayColumnReader(reader) => read(reader, &mut self.strings)?,
                ColumnReader::Int64ColumnReader(reader) => read(reader, ids)?,
                ColumnReader::Int32ColumnReader(reader) => {
                    let mut narrow = Vec::new();
                    let has_row = read(reader, &mut narrow)?;
                    ids.extend(narrow.into_iter().map(i64::from));
                    has_row
                }
                _ => false,
            };
        }
        Ok(has_row)
    }

    fn open_next_group(&mut self) -> Result<bool> {
        self.readers.clear();
        let Some(group) = self.file.metadata().row_groups().get(self.next_group) else {
            return Ok(false);
        };
        let column = group.columns().get(self.columns[0]);
        ensure!(
            column.is_none_or(|it| it.compression() != Compression::LZO),
            "the file is compressed with LZO, which PyArrow cannot read either; write it with zstd"
        );
        self.readers = guarded(FORMAT, || {
            let group = self.file.get_row_group(self.next_group)?;
            self.columns.iter().map(|&index| group.get_column_reader(index)).collect()
        })?;
        self.next_group += 1;
        Ok(true)
    }
}

fn read<T: DataType>(reader: &mut ColumnReaderImpl<T>, values: &mut Vec<T::T>) -> Result<bool> {
    let mut definitions = Vec::new();
    let mut repetitions = Vec::new();
    let work = || reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), values);
    Ok(guarded(FORMAT, work)?.0 > 0)
}

impl Extract for Parquet {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        while !documents.is_full() {
            if self.read_row()? {
                self.rows_read += 1;
                let read =
                    push_strings(self.strings.iter().map(ByteArray::data), &mut documents.text)
                        .and_then(|()| documents.add_ids(&self.ids));
                bad.judge(Place::Row(self.rows_read), documents.end_row(read))?;
            } else if !self.open_next_group()? {
                break;
            }
        }
        Ok(!documents.is_empty())
    }

    /// An estimate, from the share of the rows.
    fn bytes_read(&self) -> u64 {
        let rows = self.file.metadata().file_metadata().num_rows().max(1) as f64;
        (self.file_bytes as f64 * (self.rows_read as f64 / rows).min(1.0)) as u64
    }
}
