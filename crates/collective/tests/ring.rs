use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Barrier;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use coord_collective::ring::{Ring, RingListener, RingOptions, Sharing};
use coord_collective::{Abort, Collective, Exchange, Staged};
use coord_compute::{Buffer, HostStorage, Transfers};
use coord_job::Precision;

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

/// The ranks below this number allow shared memory: none, so few that links are mixed, or all.
const SHARERS: [usize; 3] = [0, 2, usize::MAX];

fn on_ring<T: Send>(world_size: usize, sharers: usize, body: impl Fn(Ring) -> T + Sync) -> Vec<T> {
    let (listeners, addresses) = listeners(world_size);
    on_each(listeners, |rank, listener| {
        let sharing = if rank < sharers { Sharing::WithinHost } else { Sharing::Never };
        body(Ring::connect_with(listener, &options(rank, &addresses), sharing).unwrap())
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

/// Checks that all ranks get the same bits over every kind of link, and returns the largest
/// relative error. The longest bucket takes three ranks two rounds.
fn error_of_sums(world_size: usize, wire: Precision) -> f64 {
    let edges = [0, 0, 1, 3, 10, 3001, 30_000, 830_001];
    let sum = |mut ring: Ring| {
        let buffer = values_of(ring.rank(), 830_001);
        for bucket in edges.windows(2) {
            ring.start(Exchange::AllReduce(wire), &buffer.slice(bucket[0]..bucket[1])).unwrap();
        }
        ring.wait().unwrap();
        buffer.host_read::<u32>().unwrap().to_vec()
    };
    let results = SHARERS.map(|sharers| on_ring(world_size, sharers, sum)).concat();
    assert!(results.iter().all(|result| *result == results[0]));
    let error = |(index, &sum): (usize, &u32)| {
        let expected: f64 = (0..world_size).map(|rank| f64::from(value(rank, index))).sum();
        (f64::from(f32::from_bits(sum)) / expected - 1.0).abs()
    };
    results[0].iter().enumerate().map(error).max_by(f64::total_cmp).unwrap()
}

#[test]
fn buckets_of_any_length_sum_to_the_same_bits_everywhere() {
    for world_size in [2, 3, 5] {
        assert!(error_of_sums(world_size, Precision::F32) < 1e-6);
    }
}

#[test]
fn rounded_sums_have_the_same_bits_everywhere_and_the_error_of_bf16() {
    for world_size in [2, 3] {
        let error = error_of_sums(world_size, Precision::Bf16);
        assert!((1e-3..world_size as f64 / 256.0).contains(&error), "{error}");
    }
}

#[test]
fn a_root_receives_the_sum_and_hands_it_on_while_later_exchanges_are_queued() {
    for (world_size, sharers) in [(2, 0), (3, 2), (5, usize::MAX)] {
        on_ring(world_size, sharers, |mut ring| {
            let buffers: Vec<_> =
                (0..world_size).map(|root| values_of(ring.rank(), 1 + 99_999 * root)).collect();
            let mut marks = vec![];
            for (root, buffer) in buffers.iter().enumerate() {
                ring.start(Exchange::Reduce { wire: Precision::F32, root }, buffer).unwrap();
                ring.start(Exchange::Broadcast { root }, buffer).unwrap();
                marks.push(ring.mark().unwrap());
            }
            for (buffer, mark) in buffers.iter().zip(marks) {
                ring.wait_for(mark).unwrap();
                for (index, sum) in buffer.host_read::<f32>().unwrap().iter().enumerate() {
                    let expected: f32 = (0..world_size).map(|rank| value(rank, index)).sum();
                    assert!((sum / expected - 1.0).abs() < 1e-6);
                }
            }
            ring.barrier().unwrap();
        });
    }
}

#[test]
fn sums_that_are_not_finite_have_the_same_bits_too() {
    for wire in [Precision::F32, Precision::Bf16] {
        let sums = on_ring(2, usize::MAX, |mut ring| {
            let buffer = values_of(0, 3);
            let own = [[0x7fc1_0000, 0x7f80_0001, 0x7f80_0000], [0xffc2_0000, 0, 0]][ring.rank()];
            buffer.host_write::<u32>().unwrap().copy_from_slice(&own);
            ring.start(Exchange::AllReduce(wire), &buffer).and_then(|()| ring.wait()).unwrap();
            buffer.host_read::<u32>().unwrap().to_vec()
        });
        assert_eq!(sums[0], sums[1]);
        let [both, one, infinite] = [0, 1, 2].map(|index| f32::from_bits(sums[0][index]));
        assert!(both.is_nan() && one.is_nan() && infinite == f32::INFINITY);
    }
}

#[test]
fn an_all_reduce_goes_on_while_its_rank_does_something_else() {
    for sharers in [0, 2] {
        let other_is_done = Barrier::new(2);
        on_ring(2, sharers, |mut ring| {
            ring.start(Exchange::AllReduce(Precision::F32), &values_of(0, 1 << 20)).unwrap();
            let result = (ring.rank() == 1).then(|| ring.wait());
            other_is_done.wait();
            result.unwrap_or_else(|| ring.wait()).unwrap();
        });
    }
}

#[test]
fn counters_wrap_and_any_rank_can_broadcast() {
    for sharers in SHARERS {
        on_ring(3, sharers, |mut ring| {
            let mut counters = [ring.rank() as u64 + 1; 40];
            counters[39] = u64::MAX;
            ring.sum_counters(&mut counters).unwrap();
            assert_eq!((counters[0], counters[38], counters[39]), (6, 6, u64::MAX - 2));
            for root in 0..3 {
                let buffer = values_of(ring.rank(), 300_000);
                ring.broadcast(&buffer, root).unwrap();
                let received = buffer.host_read::<f32>().unwrap();
                assert!(received.iter().enumerate().all(|(index, &got)| got == value(root, index)));
            }
        });
    }
}

#[test]
fn a_rank_that_leaves_is_named() {
    for (sharers, len) in [(0, 100), (2, 100), (0, 1 << 20), (2, 1 << 20)] {
        let results = on_ring(2, sharers, |mut ring| -> Result<()> {
            if ring.rank() == 0 {
                ring.start(Exchange::AllReduce(Precision::F32), &values_of(0, len))?;
                ring.wait()?;
            }
            Ok(())
        });
        let error = results[0].as_ref().unwrap_err();
        assert_eq!(error.to_string(), "no connection with rank 1");
    }
}

#[test]
fn an_abort_or_a_drop_ends_an_all_reduce_that_the_other_rank_never_joins() {
    for (sharing, aborts) in
        [Sharing::WithinHost, Sharing::Never].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (listeners, addresses) = listeners(2);
        let mut ranks = on_each(listeners, |rank, listener| {
            let options =
                RingOptions { silence_deadline: Duration::MAX, ..options(rank, &addresses) };
            (Ring::connect_with(listener, &options, sharing).unwrap(), options)
        });
        let (mut ring, options) = ranks.remove(0);
        ring.start(Exchange::AllReduce(Precision::F32), &values_of(0, 1 << 20)).unwrap();
        while options.bytes_moved.load(Ordering::Relaxed) == 0 {
            std::thread::yield_now();
        }
        if aborts {
            options.abort.trigger();
            assert_eq!(ring.wait().unwrap_err().to_string(), "the collective was aborted");
        }
        drop(ring);
        ranks[0].0.start(Exchange::AllReduce(Precision::F32), &values_of(1, 1 << 20)).unwrap();
        let ended = ranks[0].0.sum_counters(&mut [1]);
        assert_eq!(ended.unwrap_err().to_string(), "no connection with rank 0");
    }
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

/// Stands for a GPU, with buffers in host memory.
struct Copies;

impl Transfers for Copies {
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        bytemuck::cast_slice_mut(&mut to.host_write::<u32>()?).copy_from_slice(from);
        Ok(())
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(bytemuck::cast_slice(&from.host_read::<u32>()?));
        Ok(())
    }
}

/// One buffer is larger than a part, and more are under way than the host may hold.
#[test]
fn staged_buffers_of_any_size_and_number_arrive() {
    const SMALL: usize = 300;
    const LEN: usize = 2_200_000;
    let kinds = [
        Exchange::AllReduce(Precision::F32),
        Exchange::Broadcast { root: 1 },
        Exchange::Reduce { wire: Precision::F32, root: 0 },
    ];
    on_ring(2, 0, |ring| {
        let rank = ring.rank();
        let mut staged = Staged::new(ring, Box::new(Copies));
        let buffer = values_of(rank, LEN);
        let expected = |index| match if index < SMALL { index % 3 } else { 0 } {
            1 => value(1, index),
            2 if rank == 1 => value(1, index),
            _ => value(0, index) + value(1, index),
        };
        for index in 0..SMALL {
            staged.start(kinds[index % 3], &buffer.slice(index..index + 1)).unwrap();
        }
        let mark = staged.mark().unwrap();
        staged.start(kinds[0], &buffer.slice(SMALL..LEN)).unwrap();
        staged.wait_for(mark).unwrap();
        assert!(
            buffer
                .prefix(SMALL)
                .host_read::<f32>()
                .unwrap()
                .iter()
                .copied()
                .eq((0..SMALL).map(expected))
        );
        staged.wait().unwrap();
        assert!(buffer.host_read::<f32>().unwrap().iter().copied().eq((0..LEN).map(expected)));
    });
}
