//! The collective operations, in terms of exchanges with the two neighbours.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};

use super::links::Links;

/// Elements received before they are added or passed on: few enough to stay in cache.
pub const SEGMENT: usize = 64 << 10;

/// Each rank sums one part as it comes round, then the finished parts go round again. A part is
/// summed once, in ring order, so every rank ends with the same bits.
pub fn all_reduce(links: &mut Links, values: &mut [f32], scratch: &mut [f32]) -> Result<()> {
    let (world_size, len) = (links.world_size, values.len());
    let part = |index: usize| len * index / world_size..len * (index + 1) / world_size;
    for hop in 0..2 * (world_size - 1) {
        let (outgoing, incoming) =
            two_parts(values, part(links.behind(hop)), part(links.behind(hop + 1)));
        if hop >= world_size - 1 {
            links.exchange(cast_slice(outgoing), cast_slice_mut(incoming))?;
            continue;
        }
        let (mut outgoing, mut sums) = (outgoing.chunks(SEGMENT), incoming.chunks_mut(SEGMENT));
        while outgoing.len() + sums.len() > 0 {
            let sums = sums.next().unwrap_or_default();
            let addends = &mut scratch[..sums.len()];
            links.exchange(
                cast_slice(outgoing.next().unwrap_or_default()),
                cast_slice_mut(addends),
            )?;
            sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum += *addend);
        }
    }
    Ok(())
}

fn two_parts(
    values: &mut [f32],
    read: Range<usize>,
    written: Range<usize>,
) -> (&[f32], &mut [f32]) {
    if read.end <= written.start {
        let (front, back) = values.split_at_mut(written.start);
        (&front[read], &mut back[..written.len()])
    } else {
        let (front, back) = values.split_at_mut(read.start);
        (&back[..read.len()], &mut front[written])
    }
}

/// Every rank's counters go round whole, which takes half the hops of an all-reduce.
pub fn sum_counters(links: &mut Links, counters: &mut [u64]) -> Result<()> {
    const PIECE: usize = 32;
    for sums in counters.chunks_mut(PIECE) {
        let len = sums.len();
        let (mut outgoing, mut incoming) = ([0; PIECE], [0; PIECE]);
        outgoing[..len].copy_from_slice(sums);
        for _ in 1..links.world_size {
            links.exchange(cast_slice(&outgoing[..len]), cast_slice_mut(&mut incoming[..len]))?;
            sums.iter_mut().zip(incoming).for_each(|(sum, addend)| *sum = sum.wrapping_add(addend));
            outgoing = incoming;
        }
    }
    Ok(())
}

pub fn broadcast(links: &mut Links, values: &mut [u32], root: usize) -> Result<()> {
    let is_last = links.behind(links.world_size - 1) == root;
    for segment in values.chunks_mut(SEGMENT) {
        if links.rank != root {
            links.exchange(&[], cast_slice_mut(segment))?;
        }
        if !is_last {
            links.exchange(cast_slice(segment), &mut [])?;
        }
    }
    Ok(())
}
