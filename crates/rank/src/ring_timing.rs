//! A process that times the real ring for `coord doctor`, as its worker directs.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coord_collective::ring::{Ring, RingListener, RingOptions};
use coord_collective::{Abort, Collective, Exchange};
use coord_compute::HostStorage;
use coord_job::Precision;
use coord_proto::wire::ring_event::Event;
use coord_proto::wire::ring_order::Order;
use coord_proto::wire::{RingEvent, RingOrder, RingPlace, RingTiming};

/// The size doubles from the first to the last, so that a slow link is done in time too.
const FIRST_VALUES: usize = 16 << 10;
const MOST_VALUES: usize = 4 << 20;
/// The coordinator gives up sooner, and the worker then ends this process.
const DEADLINE: Duration = Duration::from_secs(60);

pub fn time_ring() -> Result<()> {
    let Some(Order::Address(address)) = read_order()? else { bail!("expected an address") };
    let listener = RingListener::bind(address.parse()?)?;
    tell(Event::Contact(listener.address()?.to_string()))?;
    let Some(Order::Place(place)) = read_order()? else { bail!("expected a place in the ring") };
    let RingPlace { rank, world_size, next, secret, milliseconds } = place;
    let options = RingOptions {
        rank: rank as usize,
        world_size: world_size as usize,
        next: next.parse()?,
        secret: &secret,
        connect_deadline: DEADLINE,
        silence_deadline: DEADLINE,
        abort: Abort::default(),
        bytes_moved: Default::default(),
    };
    let mut ring = Ring::connect(listener, &options)?;
    tell(Event::Timing(measure(&mut ring, Duration::from_millis(milliseconds.into()))?))
}

/// The quickest all-reduce of the largest size.
fn measure(ring: &mut Ring, budget: Duration) -> Result<RingTiming> {
    let buffer = HostStorage::allocate(MOST_VALUES)?;
    ring.sum_counters(&mut [0])?;
    let started = Instant::now();
    let mut len = FIRST_VALUES;
    let mut best = Duration::MAX;
    loop {
        let values = buffer.prefix(len);
        // The first touch of a page is slow, and no part of an all-reduce.
        values.host_write()?.fill(0.0_f32);
        ring.sum_counters(&mut [0])?;
        let round = Instant::now();
        ring.start(Exchange::AllReduce(Precision::F32), &values)?;
        ring.wait()?;
        let took = round.elapsed();
        best = best.min(took);
        let mut votes_to_stop = [u64::from(started.elapsed() + 2 * took > budget)];
        ring.sum_counters(&mut votes_to_stop)?;
        if votes_to_stop != [0] {
            return Ok(RingTiming { bytes: values.bytes() as u64, seconds: best.as_secs_f64() });
        }
        if len < MOST_VALUES {
            len *= 2;
            best = Duration::MAX;
        }
    }
}

fn read_order() -> Result<Option<Order>> {
    Ok(coord_proto::read_frame::<RingOrder>(&mut std::io::stdin())?.order)
}

fn tell(event: Event) -> Result<()> {
    let mut output = std::io::stdout();
    output.write_all(&coord_proto::frame(&RingEvent { event: Some(event) }))?;
    Ok(output.flush()?)
}
