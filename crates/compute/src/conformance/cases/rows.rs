//! Moving, rounding and dropping values.

use anyhow::ensure;
use bytemuck::{cast_slice, cast_slice_mut};

use super::{Case, ROUNDED_ONCE, case, dropout_at, origins, stored};
use crate::Element;
use crate::conformance::formats::rounded;
use crate::conformance::trial::Expect;
use crate::ops::{GatherRows, ScatterAddRows, Store};

pub fn memory(len: usize) -> Case {
    case(format!("memory len={len}"), move |trial| {
        let (fresh, mut values) = (trial.backend.allocate(len)?, vec![1.0f32; len]);
        trial.backend.download(&fresh, cast_slice_mut(&mut values))?;
        trial.buffer("allocated", Expect::Exact, &values)?;
        let zeroed = trial.output("zeroed", len)?;
        trial.backend.zero(&zeroed)?;
        let zeroed = trial.real_output("zeroed reals", Expect::Exact, len)?;
        trial.backend.zero(&zeroed)?;
        let (uploaded, sent) = (trial.output("uploaded", len)?, trial.values(len, 1.0));
        trial.backend.upload(cast_slice(&sent), &uploaded)?;
        trial.backend.download(&uploaded, cast_slice_mut(&mut values))?;
        trial.buffer("downloaded", Expect::Exact, &values).map(drop)
    })
}

pub fn narrow(len: usize) -> Case {
    case(format!("narrow len={len}"), move |trial| {
        // Ties of each format that round down and up, then what `f16` overflows and underflows on.
        let ties = [1.0 / 256.0, 3.0 / 256.0, 1.0 / 2048.0, 3.0 / 2048.0].map(|step| 1.0 + step);
        let values = [&ties[..], &[-7e4, 3e-6, 1e-9], &trial.values(len, 4.0)].concat();
        let from = trial.buffer("from", Expect::Exact, &values)?;
        let to = trial.real_output("to", Expect::Exact, values.len())?;
        match to.element() {
            Element::Word => {
                trial.backend.upload(cast_slice(&rounded(trial.precision, &values)), &to)
            }
            _ => trial.backend.narrow(&from, &to),
        }
    })
}

pub fn wrong_length() -> Case {
    case("gather_rows with a short output".into(), |trial| {
        let table = &trial.real_input("table", 6, 1.0)?;
        let indices = &trial.buffer("indices", Expect::Exact, &[0u32, 1])?;
        let output = &trial.real_output("output", Expect::Exact, 5)?;
        let op = GatherRows { width: 3, table, indices, output, store: Store::Overwrite };
        ensure!(trial.backend.gather_rows(op).is_err(), "it was not refused");
        Ok(())
    })
}

pub fn gather_rows(rows: usize, width: usize, entries: usize, store: Store) -> Case {
    let name = format!("gather_rows rows={rows} width={width} entries={entries} store={store:?}");
    case(name, move |trial| {
        let table = &trial.real_input("table", entries * width, 1.0)?;
        let indices = trial.indices(rows, entries);
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let output = &stored(trial, "output", ROUNDED_ONCE, rows * width, store)?;
        trial.backend.gather_rows(GatherRows { width, table, indices, output, store })
    })
}

/// What rows are added to.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    /// A parameter's, in `f32`.
    Gradient,
    Real,
}

pub fn scatter_add_rows(rows: usize, width: usize, entries: usize, table: Table) -> Case {
    let shape = format!("rows={rows} width={width} entries={entries}");
    case(format!("scatter_add_rows {shape} table={table:?}"), move |trial| {
        let input = &trial.real_input("input", rows * width, 1.0)?;
        let mut indices = trial.indices(rows, entries);
        if let Table::Gradient = table {
            // As in text, one entry is far more common than the rest.
            indices.iter_mut().step_by(4).for_each(|index| *index = entries as u32 / 2);
        }
        let indices = &trial.buffer("indices", Expect::Exact, &indices)?;
        let table = &match table {
            Table::Gradient => trial.updated("table", entries * width, 1.0)?,
            Table::Real => trial.real_random("table", Expect::Rounded(4), entries * width, 1.0)?,
        };
        trial.backend.scatter_add_rows(ScatterAddRows { width, input, indices, table })
    })
}

pub fn dropout(rows: usize, width: usize) -> Case {
    case(format!("dropout rows={rows} width={width}"), move |trial| {
        let values = trial.real_random("values", ROUNDED_ONCE, rows * width, 1.0)?;
        let origins = origins(trial, rows)?;
        trial.backend.dropout(&values, width, dropout_at(&origins))
    })
}

/// Thresholds at and just above an element's own random bits, where the last bit decides.
pub fn dropout_at_the_threshold() -> Case {
    const WIDTH: usize = 4096;
    case("dropout at the threshold".into(), |trial| {
        let origins = trial.buffer("origins", Expect::Exact, &[3u32, 5])?;
        let dropout = dropout_at(&origins);
        let mask = dropout.row(3, 5, 0);
        // A rate holds 24 bits, so only such thresholds can be asked for exactly.
        let exact =
            (0..WIDTH as u32).map(|column| mask.bits(column)).filter(|bits| bits >> 24 == 0);
        for threshold in exact.take(4).flat_map(|bits| [bits, bits + 1]) {
            let values = trial.real("values", ROUNDED_ONCE, &[1.0; WIDTH])?;
            let rate = threshold as f32 / 4_294_967_296.0;
            trial.backend.dropout(&values, WIDTH, crate::Dropout { rate, ..dropout })?;
        }
        Ok(())
    })
}
