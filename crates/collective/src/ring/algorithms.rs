//! The collective operations, as hops between neighbours. The order of a sum depends on the rank
//! count and the length alone, never on timing or on what the links are made of.

use std::ops::Range;

use anyhow::Result;
use bytemuck::cast_slice;
use coord_job::Precision;

use super::coding::{Arrival, Format};
use super::links::{Hop, Links};
use crate::Exchange;

/// The elements that one rank sums in one round: few enough to be in cache when they are passed on.
const PART: usize = 256 << 10;
/// Up to this many elements over all ranks, hops cost more than bytes.
const GATHERED: usize = 16 << 10;

pub fn exchange(links: &mut Links, exchange: Exchange, values: &mut [f32]) -> Result<()> {
    let format = |wire| if wire == Precision::Bf16 { Format::Bf16 } else { Format::Exact };
    match exchange {
        Exchange::AllReduce(wire) => all_reduce(links, values, format(wire)),
        Exchange::Reduce { wire, root } => {
            let first = (root + 1) % links.position.world_size;
            pass_along(links, values, format(wire), first, Arrival::Add)
        }
        Exchange::Broadcast { root } => {
            pass_along(links, values, Format::Exact, root, Arrival::Replace)
        }
    }
}

fn all_reduce(links: &mut Links, values: &mut [f32], format: Format) -> Result<()> {
    if links.position.world_size == 2 {
        swap_and_add(links, values, format)
    } else if values.len() * links.position.world_size <= GATHERED {
        gather_and_add(links, values, format)
    } else {
        sum_round_the_ring(links, values, format)
    }
}

/// Two ranks send as many bytes as a ring would, but neither waits for an answer.
fn swap_and_add(links: &mut Links, values: &mut [f32], format: Format) -> Result<()> {
    let len = values.len();
    let hop = |_| Hop { send: 0..len, receive: 0..len, arrival: Arrival::Add, forwards: false };
    links.run(values, format, 1, hop)
}

/// Half the hops of the ring's sum.
fn gather_and_add(links: &mut Links, values: &mut [f32], format: Format) -> Result<()> {
    let all = gather(links, values, format)?;
    for (rank, addends) in all.chunks(values.len().max(1)).enumerate() {
        let arrival = if rank == 0 { Arrival::Replace } else { Arrival::Add };
        arrival.apply(addends.iter().copied(), values);
    }
    Ok(())
}

/// In each round, every rank completes the sum of one part as it comes by, and then the finished
/// parts go round again.
fn sum_round_the_ring(links: &mut Links, values: &mut [f32], format: Format) -> Result<()> {
    let position = links.position;
    let len = values.len();
    let ranks = position.world_size;
    let hops_in_round = 2 * (ranks - 1);
    let rounds = len.div_ceil(PART * ranks);
    links.run(values, format, rounds * hops_in_round, |index| {
        let round = share(index / hops_in_round, rounds, 0..len);
        let hop = index % hops_in_round;
        Hop {
            send: share(position.behind(hop), ranks, round.clone()),
            receive: share(position.behind(hop + 1), ranks, round),
            arrival: if hop < ranks - 1 { Arrival::Add } else { Arrival::Replace },
            forwards: hop > 0,
        }
    })
}

fn share(index: usize, shares: usize, whole: Range<usize>) -> Range<usize> {
    let boundary = |index| whole.start + whole.len() * index / shares;
    boundary(index)..boundary(index + 1)
}

/// Every rank's `own`, in the order of the ranks.
fn gather(links: &mut Links, own: &[f32], format: Format) -> Result<Vec<f32>> {
    let position = links.position;
    let of = |rank| rank * own.len()..(rank + 1) * own.len();
    let mut all = vec![0.0; position.world_size * own.len()];
    all[of(position.rank)].copy_from_slice(own);
    links.run(&mut all, format, position.world_size - 1, |hop| Hop {
        send: of(position.behind(hop)),
        receive: of(position.behind(hop + 1)),
        arrival: Arrival::Replace,
        forwards: hop > 0,
    })?;
    Ok(all)
}

pub fn sum_counters(links: &mut Links, counters: &mut [u64]) -> Result<()> {
    let all = gather(links, cast_slice(counters), Format::Exact)?;
    counters.fill(0);
    for (bytes, index) in cast_slice(&all).as_chunks().0.iter().zip((0..counters.len()).cycle()) {
        counters[index] = counters[index].wrapping_add(u64::from_le_bytes(*bytes));
    }
    Ok(())
}

/// Once round the ring from rank `first`, each element as soon as it has come.
fn pass_along(
    links: &mut Links,
    values: &mut [f32],
    format: Format,
    first: usize,
    arrival: Arrival,
) -> Result<()> {
    let len = values.len();
    let is_first = links.position.rank == first;
    let is_last = links.position.next() == first;
    let all_if = |condition| if condition { 0..len } else { 0..0 };
    links.run(values, format, 2, |hop| Hop {
        receive: all_if(hop == 0 && !is_first),
        send: all_if(hop == 1 && !is_last),
        arrival,
        forwards: hop == 1,
    })
}
