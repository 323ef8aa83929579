//! The gradients of biases: sums of rows, a group at a time and then over the groups in order.

use anyhow::Result;
use coord_compute::Buffer;

use crate::Threads;
use crate::groups::{add, add_all, group_height};
use crate::scratch::Scratch;
use crate::simd::Simd;

/// Adds every row of `grads` to `bias_grad`, if that is given.
pub fn add_column_sums(
    simd: impl Simd,
    threads: &mut Threads,
    scratch: &mut Scratch,
    grads: &Buffer,
    bias_grad: Option<&Buffer>,
) -> Result<()> {
    let Some(width) = bias_grad.map(Buffer::len) else { return Ok(()) };
    each_group(simd, threads, scratch, (grads, width), bias_grad, |_, _| {})
}

/// Likewise, after `change` has had each group of rows, with the place of its first element. The
/// group is then still in cache.
pub fn each_group(
    simd: impl Simd,
    threads: &mut Threads,
    scratch: &mut Scratch,
    (grads, width): (&Buffer, usize),
    bias_grad: Option<&Buffer>,
    change: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    let len = group_height(grads.len() / width, width) * width;
    let sums_len = if bias_grad.is_some() { grads.len().div_ceil(len) * width } else { 0 };
    scratch.require("a bias's gradient", sums_len)?;
    let sums = &mut scratch.get()[..sums_len];
    let mut grads = grads.host_write()?;
    let mut of_group = sums.chunks_mut(width);
    let groups = grads.chunks_mut(len).enumerate().map(|group| (group, of_group.next()));
    threads.for_each(groups, |_, ((index, rows), sums)| {
        simd.vectorize(
            #[inline(always)]
            || {
                change(index * len, rows);
                let Some(sums) = sums else { return };
                sums.fill(0.0);
                for row in rows.chunks_exact(width) {
                    add(sums, row);
                }
            },
        );
    });
    if let Some(bias_grad) = bias_grad {
        add_all(&mut bias_grad.host_write()?, sums);
    }
    Ok(())
}
