//! Looking up rows of a table.

use super::scalar::{read, row, write};
use super::*;
use crate::case::{EDGE_SHAPES, ROUNDED_ONCE, TOKENS};

/// `output[r] = table[indices[r]]`.
#[derive(Clone, Copy)]
pub struct GatherRows<'a> {
    pub width: usize,
    /// `[any, width]`
    pub table: &'a Buffer,
    /// `u32 [rows]`
    pub indices: &'a Buffer,
    /// `[rows, width]`
    pub output: &'a Buffer,
    pub store: Store,
}

impl Operation for GatherRows<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("gather_rows");
        let entries = check.rows("table", self.table, self.width)?;
        check.shape("output", self.output, &[self.indices.len(), self.width])?;
        check.indices("index", self.indices, entries)
    }

    fn reference(self) -> Result<()> {
        let table = read(self.table)?;
        let indices = self.indices.host_read::<u32>()?;
        let rows = indices.iter().flat_map(|&index| row(&table, self.width, index as usize));
        write(self.output, self.store, &rows.copied().collect::<Vec<_>>())
    }
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    let both = |rows, width, entries| {
        [Store::Overwrite, Store::Add].map(|store| gather_rows(rows, width, entries, store))
    };
    match depth {
        Depth::Quick => [19, 24].into_iter().flat_map(|width| both(7, width, 5)).collect(),
        Depth::Full => {
            let edges = EDGE_SHAPES.into_iter().flat_map(|(rows, width)| both(rows, width, 9));
            edges.chain([wrong_length()]).collect()
        }
        Depth::Production => vec![gather_rows(TOKENS, 768, 30_522, Store::Add)],
    }
}

pub fn gather_rows(rows: usize, width: usize, entries: usize, store: Store) -> Case {
    let name = format!("gather_rows rows={rows} width={width} entries={entries} store={store:?}");
    case(name, move |trial| {
        let table = &trial.input("table", entries * width, 1.0)?;
        let indices = trial.indices(rows, entries);
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let output = &trial.stored("output", ROUNDED_ONCE, rows * width, store)?;
        trial.backend.gather_rows(GatherRows { width, table, indices, output, store })
    })
}

fn wrong_length() -> Case {
    case("gather_rows with a short output".into(), |trial| {
        let table = &trial.input("table", 6, 1.0)?;
        let indices = &trial.buffer("indices", Expect::Exact, &[0u32, 1])?;
        let output = &trial.output("output", Expect::Exact, 5)?;
        let op = GatherRows { width: 3, table, indices, output, store: Store::Overwrite };
        ensure!(trial.backend.gather_rows(op).is_err(), "it was not refused");
        Ok(())
    })
}
