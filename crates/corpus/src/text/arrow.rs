//! Arrow's stream and file formats: each row is a document, held in one column.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, downcast_dictionary_array, downcast_integer_array};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{DataType, Fields, Schema};

use super::Extract;
use super::bad_lines::{BadLines, Place};
use super::bytes::Bytes;
use super::columns::{Leaf, choose, guarded, push_strings};
use super::documents::{Documents, IdRow};

const FORMAT: &str = "Arrow";
pub const FILE_MAGIC: &[u8] = b"ARROW1\0\0";

/// The numbers of a column and of the fields that lead inwards from it.
type Address = Vec<usize>;

enum Batches {
    Stream(StreamReader<Bytes>),
    /// With the file's size, and how many batches have been read.
    File(FileReader<File>, u64, usize),
}

pub struct Arrow {
    batches: Batches,
    /// The documents' column, and perhaps that of their attention mask.
    columns: Vec<Address>,
    batch: Option<RecordBatch>,
    /// The rows of the batch that are yet to be read.
    rows: Range<usize>,
    rows_read: u64,
    ids: IdRow,
}

/// A stream has no magic bytes but the marker before each message, the first of which is its schema.
pub fn is_stream(start: &[u8]) -> bool {
    matches!(start, [0xff, 0xff, 0xff, 0xff, low, _, _, 0, 1..=0xff, 0, 0, 0, ..] if low % 8 == 0)
}

impl Arrow {
    pub fn open(bytes: Bytes, path: &Path, field: Option<&str>) -> Result<Self> {
        let (batches, columns) = if bytes.start().starts_with(FILE_MAGIC) {
            ensure!(
                bytes.is_plain_file(),
                "an Arrow file is read from its end, so it cannot be piped or compressed as a whole; name the plain file"
            );
            let file = File::open(path)?;
            let schema = guarded(FORMAT, || FileReader::try_new(&file, None))?.schema();
            let mut columns = find(&schema, field)?;
            // Other columns are then not unpacked.
            let wanted = (columns.iter_mut().enumerate())
                .map(|(index, address)| std::mem::replace(&mut address[0], index));
            let size = file.metadata()?.len();
            let reader = guarded(FORMAT, || FileReader::try_new(file, Some(wanted.collect())))?;
            (Batches::File(reader, size, 0), columns)
        } else {
            let reader = guarded(FORMAT, || StreamReader::try_new(bytes, None))?;
            let columns = find(&reader.schema(), field)?;
            (Batches::Stream(reader), columns)
        };
        Ok(Self { batches, columns, batch: None, rows: 0..0, rows_read: 0, ids: IdRow::default() })
    }

    fn read_batch(&mut self) -> Result<bool> {
        // One batch at a time is in memory.
        self.batch = None;
        self.batch = guarded(FORMAT, || match &mut self.batches {
            Batches::Stream(reader) => reader.next().transpose(),
            Batches::File(reader, _, count) => reader.next().inspect(|_| *count += 1).transpose(),
        })?;
        self.rows = 0..self.batch.as_ref().map_or(0, RecordBatch::num_rows);
        Ok(self.batch.is_some())
    }
}

impl Extract for Arrow {
    fn extract(&mut self, documents: &mut Documents, bad: &mut BadLines) -> Result<bool> {
        while !documents.is_full() {
            if let (Some(batch), Some(row)) = (&self.batch, self.rows.next()) {
                self.rows_read += 1;
                self.ids.clear();
                let mut strings = Vec::new();
                for (to, ids) in self.columns.iter().zip([&mut self.ids.ids, &mut self.ids.mask]) {
                    collect(batch.column(to[0]), row..row + 1, &to[1..], &mut strings, ids);
                }
                let read = push_strings(strings.into_iter(), &mut documents.text)
                    .and_then(|()| documents.add_ids(&self.ids));
                bad.judge(Place::Row(self.rows_read), documents.end_row(read))?;
            } else if !self.read_batch()? {
                break;
            }
        }
        Ok(!documents.is_empty())
    }

    fn bytes_read(&self) -> u64 {
        match &self.batches {
            Batches::Stream(reader) => reader.get_ref().stored_bytes(),
            Batches::File(reader, size, count) => {
                size / reader.num_batches().max(1) as u64 * *count as u64
            }
        }
    }
}

fn find(schema: &Schema, field: Option<&str>) -> Result<Vec<Address>> {
    let mut leaves = Vec::new();
    list_leaves(schema.fields(), "", &[], false, &mut leaves);
    choose(&leaves, field)
}

fn list_leaves(
    fields: &Fields,
    prefix: &str,
    outer: &[usize],
    is_in_list: bool,
    leaves: &mut Vec<Leaf<Address>>,
) {
    use DataType::*;
    for (index, field) in fields.iter().enumerate() {
        let name = format!("{prefix}{}", field.name());
        let address = [outer, &[index]].concat();
        let mut kind = field.data_type();
        let mut is_in_list = is_in_list;
        while let List(item) | LargeList(item) | FixedSizeList(item, _) = kind {
            kind = item.data_type();
            is_in_list = true;
        }
        if let Dictionary(_, values) = kind {
            kind = values;
        }
        match kind {
            Struct(inner) => list_leaves(inner, &(name + "."), &address, is_in_list, leaves),
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => {
                leaves.push(Leaf { name, holds_ids: false, address });
            }
            _ if kind.is_integer() && is_in_list => {
                leaves.push(Leaf { name, holds_ids: true, address });
            }
            _ => {}
        }
    }
}

/// Gathers the values, other than null, that `rows` hold at `address`.
fn collect<'a>(
    array: &'a dyn Array,
    rows: Range<usize>,
    address: &[usize],
    strings: &mut Vec<&'a [u8]>,
    ids: &mut Vec<i64>,
) {
    let nulls = array.nulls();
    let rows = rows.filter(|&row| nulls.is_none_or(|nulls| nulls.is_valid(row)));
    downcast_integer_array!(
        array => return ids.extend(rows.map(|row| i128::from(array.value(row)) as i64)),
        _ => {}
    );
    for row in rows {
        let mut inside = |array, rows, address| collect(array, rows, address, strings, ids);
        match array.data_type() {
            DataType::Utf8 => strings.push(array.as_string::<i32>().value(row).as_bytes()),
            DataType::LargeUtf8 => strings.push(array.as_string::<i64>().value(row).as_bytes()),
            DataType::Utf8View => strings.push(array.as_string_view().value(row).as_bytes()),
            DataType::Binary => strings.push(array.as_binary::<i32>().value(row)),
            DataType::LargeBinary => strings.push(array.as_binary::<i64>().value(row)),
            DataType::BinaryView => strings.push(array.as_binary_view().value(row)),
            DataType::Struct(_) => {
                inside(array.as_struct().column(address[0]), row..row + 1, &address[1..]);
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                let ends = list.offsets();
                inside(list.values(), ends[row] as usize..ends[row + 1] as usize, address);
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                let ends = list.offsets();
                inside(list.values(), ends[row] as usize..ends[row + 1] as usize, address);
            }
            &DataType::FixedSizeList(_, size) => {
                let items = row * size as usize..(row + 1) * size as usize;
                inside(array.as_fixed_size_list().values(), items, address);
            }
            _ => downcast_dictionary_array!(
                array => {
                    let key = array.key(row).map_or(0..0, |key| key..key + 1);
                    inside(array.values(), key, address)
                },
                _ => {}
            ),
        }
    }
}
