//! Adding rows to a table: the backward pass of a lookup.

use super::scalar::{add_scaled, read, write};
use super::*;
use crate::case::{EDGE_SHAPES, ROWS, TOKENS};

/// `table[indices[r]] += input[r]`. Indices may repeat. `table` is `f32` if it is a parameter's
/// gradient, and in the compute type if it is an activation's: its [`Buffer::element`] tells.
#[derive(Clone, Copy)]
pub struct ScatterAddRows<'a> {
    pub width: usize,
    /// `[rows, width]`
    pub input: &'a Buffer,
    /// `u32 [rows]`
    pub indices: &'a Buffer,
    /// Rows of this index add nothing, as with PyTorch's `padding_idx`.
    pub padding: Option<u32>,
    /// `[any, width]`
    pub table: &'a Buffer,
}

impl Operation for ScatterAddRows<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let check = Check("scatter_add_rows");
        let entries = check.rows("table", self.table, self.width)?;
        check.shape("input", self.input, &[self.indices.len(), self.width])?;
        check.indices("index", self.indices, entries)
    }

    fn reference(self) -> Result<()> {
        let input = read(self.input)?;
        let indices = self.indices.host_read::<u32>()?;
        let mut sums = vec![0.0; self.table.len()];
        for (values, &index) in input.chunks(self.width).zip(indices.iter()) {
            if Some(index) != self.padding {
                add_scaled(&mut sums[index as usize * self.width..], 1.0, values);
            }
        }
        write(self.table, Store::Add, &sums)
    }
}

pub(super) fn cases(depth: Depth, precision: Precision) -> Vec<Case> {
    use Table::{Activation, Padded, Parameter};
    match depth {
        Depth::Quick => vec![
            scatter_add_rows(70, 19, 2, Parameter),
            scatter_add_rows(7, 19, 5, Activation),
            scatter_add_rows(70, 24, 2, Parameter),
            scatter_add_rows(7, 24, 5, Activation),
            scatter_add_rows(70, 24, 3, Padded),
        ],
        Depth::Full => {
            let mut all = vec![
                scatter_add_rows(300, 33, 2, Parameter),
                scatter_add_rows(256, 264, 1, Parameter),
                scatter_add_rows(2100, 8, 700, Parameter),
                scatter_add_rows(8300, 1, 3, Parameter),
                scatter_add_rows(130, 16, 7, Activation),
                scatter_add_rows(300, 33, 4, Padded),
                scatter_add_rows(9, 8, 1, Padded),
            ];
            all.extend(
                EDGE_SHAPES.map(|(rows, width)| scatter_add_rows(rows, width, 40, Parameter)),
            );
            all
        }
        Depth::Production => vec![
            scatter_add_rows(TOKENS, 768, 30_522, Parameter),
            scatter_add_rows(TOKENS, 768, 2, Parameter),
            scatter_add_rows(2459, 768, TOKENS, Activation),
            scatter_add_rows(ROWS, 576, 49_152, Padded),
            far_rows(precision),
        ],
    }
}

/// Adds to the last rows of a table of over 2³¹ bytes, which 32-bit offsets would miss, and looks
/// them up again. The table stays on its device.
fn far_rows(precision: Precision) -> Case {
    const WIDTH: usize = 4096;
    const USED: usize = 100;
    let entries = (1 << 31) / (WIDTH * Element::from(precision).bytes()) + USED;
    case(
        format!("scatter_add_rows and gather_rows width={WIDTH} entries={entries}"),
        move |trial| {
            let input = &trial.input("input", USED * WIDTH, 1.0)?;
            // The first rows are looked up too, since an offset that wraps round lands there.
            let indices: Vec<_> =
                (entries - USED..entries).chain(0..USED).map(|it| it as u32).collect();
            let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
            let output = &trial.output("output", Expect::Exact, 2 * USED * WIDTH)?;
            let table = &trial.backend.allocate_as(input.element(), entries * WIDTH)?;
            let last = &indices.prefix(USED);
            let op = ScatterAddRows { width: WIDTH, input, indices: last, padding: None, table };
            trial.backend.scatter_add_rows(op)?;
            let store = Store::Overwrite;
            trial.backend.gather_rows(GatherRows { width: WIDTH, table, indices, output, store })
        },
    )
}

/// Whose gradient the table is.
#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Parameter,
    /// A parameter whose commonest row is for padding.
    Padded,
    Activation,
}

pub fn scatter_add_rows(rows: usize, width: usize, entries: usize, table: Table) -> Case {
    let shape = format!("rows={rows} width={width} entries={entries}");
    // `coord check-gpu` prints these names.
    let label = match table {
        Table::Parameter => "Gradient",
        Table::Padded => "Padded",
        Table::Activation => "Real",
    };
    let padding = (table == Table::Padded).then_some(entries as u32 / 2);
    case(format!("scatter_add_rows {shape} table={label}"), move |trial| {
        let input = &trial.input("input", rows * width, 1.0)?;
        let mut indices = trial.indices(rows, entries);
        if table != Table::Activation {
            // As in text, one entry is far more common than the rest.
            indices.iter_mut().step_by(4).for_each(|index| *index = entries as u32 / 2);
        }
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let table = &match table {
            Table::Parameter | Table::Padded => trial.f32_updated("table", entries * width, 1.0)?,
            Table::Activation => trial.random("table", Expect::Rounded(4), entries * width, 1.0)?,
        };
        trial.backend.scatter_add_rows(ScatterAddRows { width, input, indices, padding, table })
    })
}
