//! One rank of the all-reduce that `bench/all_reduce.py` times.
//!
//! `time_all_reduce RANK RANKS ADDRESS f32|bf16 BYTES:REPEATS...` prints where it listens, reads
//! where the next rank does, and then prints the median seconds of each size.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coord_collective::ring::{Ring, RingListener, RingOptions};
use coord_collective::{Collective, Exchange};
use coord_compute::{Buffer, HostStorage};
use coord_job::Precision;

const PATIENCE: Duration = Duration::from_secs(120);
const WARM_GROUPS: usize = 2;
const TIMED_GROUPS: usize = 5;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [rank, ranks, address, format, sizes @ ..] = &arguments[..] else {
        bail!("usage: time_all_reduce RANK RANKS ADDRESS f32|bf16 BYTES:REPEATS...");
    };
    let wire = match format.as_str() {
        "f32" => Precision::F32,
        "bf16" => Precision::Bf16,
        _ => bail!("{format} is neither f32 nor bf16"),
    };
    let listener = RingListener::bind(address.parse()?)?;
    println!("{}", listener.address()?);
    let options = RingOptions {
        rank: rank.parse()?,
        world_size: ranks.parse()?,
        next: std::io::stdin().lines().next().context("no next rank was named")??.parse()?,
        secret: b"nothing but ones and zeros travels here",
        connect_deadline: PATIENCE,
        silence_deadline: PATIENCE,
        abort: Default::default(),
        bytes_moved: Default::default(),
    };
    let mut ring = Ring::connect(listener, &options)?;
    for size in sizes {
        let (bytes, repeats) = size.split_once(':').context("a size is BYTES:REPEATS")?;
        let values = HostStorage::allocate(bytes.parse::<usize>()? / size_of::<f32>())?;
        println!("{:e}", median_time(&mut ring, wire, &values, repeats.parse()?)?.as_secs_f64());
    }
    Ok(())
}

/// Checks one sum, and then times zeros, since they stay zeros.
fn median_time(
    ring: &mut Ring,
    wire: Precision,
    values: &Buffer,
    repeats: u32,
) -> Result<Duration> {
    let ranks = ring.world_size() as f32;
    let mut time = |repeats: u32| {
        let started = Instant::now();
        for _ in 0..repeats {
            ring.start(Exchange::AllReduce(wire), values)?;
            ring.wait()?;
        }
        started.elapsed().checked_div(repeats).context("there are no repeats")
    };
    values.host_write()?.fill(1.0_f32);
    time(1)?;
    ensure!(values.host_read::<f32>()?.iter().all(|&sum| sum == ranks), "a sum is wrong");
    values.host_write()?.fill(0.0_f32);
    let groups = (0..WARM_GROUPS + TIMED_GROUPS).map(|_| time(repeats));
    let mut times = groups.collect::<Result<Vec<_>>>()?.split_off(WARM_GROUPS);
    times.sort();
    Ok(times[TIMED_GROUPS / 2])
}
