use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Barrier;
use std::time::Duration;

use anyhow::Result;
use coord_collective::ring::{Ring, RingListener, RingOptions};
use coord_collective::{Abort, Collective};
use coord_compute::{Buffer, HostStorage};

const PATIENT: Duration = Duration::from_secs(60);

fn options(rank: usize, addresses: &[SocketAddr]) -> RingOptions<'_> {
    RingOptions {
        rank,
        world_size: addresses.len(),
        next: addresses[(rank + 1) % addresses.len()],
        secret: b"secret",
        connect_deadline: PATIENT,
        silence_deadline: PATIENT,
        abort: Abort::default(),
        bytes_moved: Default::default(),
    }
}

fn listeners(count: usize) -> (Vec<RingListener>, Vec<SocketAddr>) {
    let listeners: Vec<_> =
        (0..count).map(|_| RingListener::bind(Ipv4Addr::LOCALHOST.into()).unwrap()).collect();
    let addresses = listeners.iter().map(|listener| listener.address().unwrap()).collect();
    (listeners, addresses)
}

fn on_each<T: Send>(
    listeners: Vec<RingListener>,
    body: impl Fn(usize, RingListener) -> T + Sync,
) -> Vec<T> {
    let body = &body;
    std::thread::scope(|scope| {
        let spawn = |(rank, listener)| scope.spawn(move || body(rank, listener));
        let threads: Vec<_> = listeners.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_ring<T: Send>(world_size: usize, body: impl Fn(Ring) -> T + Sync) -> Vec<T> {
    let (listeners, addresses) = listeners(world_size);
    on_each(listeners, |rank, listener| {
        body(Ring::connect(listener, &options(rank, &addresses)).unwrap())
    })
}

fn value(rank: usize, index: usize) -> f32 {
    1.0 + ((index * 31 + rank * 17) % 1009) as f32 / 7.0
}

fn values_of(rank: usize, len: usize) -> Buffer {
    let buffer = HostStorage::allocate(len).unwrap();
    let mut values = buffer.host_write().unwrap();
    values.iter_mut().enumerate().for_each(|(index, slot)| *slot = value(rank, index));
    drop(values);
    buffer
}

#[test]
fn buckets_of_any_length_sum_to_the_same_bits_everywhere() {
    let edges = [0, 0, 1, 3, 10, 131_083, 600_000];
    for world_size in [2, 3, 5] {
        let results = on_ring(world_size, |mut ring| {
            let buffer = values_of(ring.rank(), 600_000);
            for bucket in edges.windows(2) {
                ring.start_all_reduce(&buffer.slice(bucket[0]..bucket[1])).unwrap();
            }
            ring.wait().unwrap();
            buffer.host_read::<f32>().unwrap().to_vec()
        });
        assert!(results.iter().all(|result| *result == results[0]));
        for (index, &sum) in results[0].iter().enumerate() {
            let expected: f64 = (0..world_size).map(|rank| f64::from(value(rank, index))).sum();
            assert!((f64::from(sum) - expected).abs() < 1e-6 * expected, "element {index}");
        }
    }
}

#[test]
fn counters_wrap_and_any_rank_can_broadcast() {
    on_ring(3, |mut ring| {
        let mut counters = [ring.rank() as u64 + 1; 40];
        counters[39] = u64::MAX;
        ring.sum_counters(&mut counters).unwrap();
        assert_eq!((counters[0], counters[38], counters[39]), (6, 6, u64::MAX - 2));
        for root in 0..3 {
            let buffer = values_of(ring.rank(), 150_000);
            ring.broadcast(&buffer, root).unwrap();
            let received = buffer.host_read::<f32>().unwrap();
            assert!(received.iter().enumerate().all(|(index, &got)| got == value(root, index)));
        }
    });
}

#[test]
fn a_rank_that_leaves_is_named() {
    let results = on_ring(2, |mut ring| -> Result<()> {
        if ring.rank() == 0 {
            ring.start_all_reduce(&values_of(0, 100))?;
            ring.wait()?;
        }
        Ok(())
    });
    let error = results[0].as_ref().unwrap_err();
    assert_eq!(error.to_string(), "no connection with rank 1");
}

#[test]
fn a_silent_rank_is_named_at_the_deadline() {
    let (listeners, addresses) = listeners(2);
    let both_done = Barrier::new(2);
    let results = on_each(listeners, |rank, listener| {
        let hasty = RingOptions {
            silence_deadline: Duration::from_millis(20),
            ..options(rank, &addresses)
        };
        let mut ring = Ring::connect(listener, &hasty).unwrap();
        let result = (rank == 0).then(|| ring.sum_counters(&mut [1]).unwrap_err());
        both_done.wait();
        result
    });
    let message = format!("{:#}", results[0].as_ref().unwrap());
    assert_eq!(message, "no connection with rank 1: it has been silent for 20ms");
}

#[test]
fn callers_without_the_secret_are_not_heard_and_delay_nobody() {
    let (listeners, addresses) = listeners(2);
    let mut stranger = TcpStream::connect(addresses[0]).unwrap();
    stranger.write_all(&[7; 64]).unwrap();
    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(addresses[0]).unwrap()).collect();
    let sums = on_each(listeners, |rank, listener| {
        let mut counter = [10 + rank as u64];
        Ring::connect(listener, &options(rank, &addresses))
            .unwrap()
            .sum_counters(&mut counter)
            .unwrap();
        counter[0]
    });
    assert_eq!(sums, [21, 21]);
}

#[test]
fn an_abort_ends_a_wait_for_a_neighbour_that_never_comes() {
    let (mut listeners, addresses) = listeners(2);
    let options = options(0, &addresses);
    let error = std::thread::scope(|scope| {
        let listener = listeners.remove(0);
        let connecting = scope.spawn(|| Ring::connect(listener, &options).map(drop));
        options.abort.trigger();
        connecting.join().unwrap().unwrap_err()
    });
    assert!(format!("{error:#}").contains("aborted"), "{error:#}");
}
