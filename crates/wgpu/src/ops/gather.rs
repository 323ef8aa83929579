//! Looking up rows of a table, which may be larger than a binding.

use coord_compute::ops::GatherRows;

use super::*;
use crate::kernels::Gather;

impl Run for GatherRows<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let width = self.width;
        gpu.in_windows(&[Some(self.output)], width, |gpu, part| {
            let len = part.len();
            let indices = &self.indices.slice(part.start / width..part.end / width);
            let output = &self.output.slice(part);
            gpu.in_windows(&[Some(self.table)], width, |gpu, window| {
                let call = Gather {
                    table: &self.table.slice(window.clone()),
                    indices,
                    output,
                    len,
                    width,
                    entries: self.table.len() / width,
                    first_entry: window.start / width,
                    window_entries: window.len() / width,
                    adds: self.store,
                };
                gpu.launch_threads(len, call)
            })
        })
    }
}
