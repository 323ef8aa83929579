//! Adding rows to a table, in the order in which they come.

use coord_compute::ops::ScatterAddRows;

use super::*;
use crate::kernels::{LinkRows, Scatter};
use crate::scratch::{LINKED_ROWS, take};

impl Run for ScatterAddRows<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let width = self.width;
        for first in (0..self.indices.len()).step_by(LINKED_ROWS) {
            let rows = LINKED_ROWS.min(self.indices.len() - first);
            let indices = &self.indices.slice(first..first + rows);
            let links = &take(&gpu.scratch()?.words, rows)?;
            gpu.launch_threads(rows, LinkRows { indices, links, rows })?;
            gpu.in_windows(&[Some(self.table)], width, |gpu, window| {
                let call = Scatter {
                    input: &self.input.slice(first * width..(first + rows) * width),
                    indices,
                    links,
                    table: &self.table.slice(window.clone()),
                    len: rows * width,
                    width,
                    first_entry: window.start / width,
                    window_entries: window.len() / width,
                    padding: self.padding.unwrap_or(u32::MAX) as usize,
                };
                gpu.launch_threads(call.len, call)
            })?;
        }
        Ok(())
    }
}
