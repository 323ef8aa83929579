use std::collections::BTreeSet;

use coord_job::RecordId;
use coord_job::ShardSummary;
use coord_trainer::ORDER_VERSION;
use coord_trainer::order::{DataOrder, slots_of};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn order(seed: u64, sizes: &[u64], batch: u32) -> DataOrder {
    let shards: Vec<_> =
        sizes.iter().map(|&records| ShardSummary { records, fingerprint: 0 }).collect();
    DataOrder::new(seed, &shards, batch).unwrap()
}

fn all_records(sizes: &[u64]) -> Vec<RecordId> {
    let shards = sizes.iter().zip(0..);
    shards
        .flat_map(|(&size, shard)| (0..size).map(move |record| RecordId { shard, record }))
        .collect()
}

fn epoch(order: &mut DataOrder, sizes: &[u64], batch: u32, epoch: u64) -> Vec<RecordId> {
    let records = sizes.iter().sum::<u64>();
    let batch = u64::from(batch);
    let samples = epoch * records..(epoch + 1) * records;
    samples.map(|sample| order.record(sample / batch, (sample % batch) as u32)).collect()
}

fn sizes() -> impl Strategy<Value = Vec<u64>> {
    let size = prop_oneof![0..4_u64, 255..258_u64, 1..900_u64];
    prop::collection::vec(size, 1..6).prop_filter("empty", |sizes| sizes.iter().sum::<u64>() > 0)
}

fn batches() -> impl Strategy<Value = u32> {
    prop_oneof![1..40_u32, 1000..5000_u32]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_epoch_holds_each_record_once(
        seed: u64,
        sizes in sizes(),
        batch in batches(),
        index in prop_oneof![0..4_u64, 0..1_u64 << 40],
    ) {
        let mut records = epoch(&mut order(seed, &sizes, batch), &sizes, batch, index);
        records.sort();
        prop_assert_eq!(records, all_records(&sizes));
    }

    #[test]
    fn a_batch_needs_no_replay_and_is_the_same_for_any_ranks(
        seed: u64,
        sizes in sizes(),
        batch in 1..70_u32,
        step in 0..30_u64,
        ranks in 1..9_usize,
    ) {
        let mut replayed = order(seed, &sizes, batch);
        let batch_of = |step| (0..batch).map(|slot| replayed.record(step, slot)).collect();
        let expected: Vec<Vec<_>> = (0..=step).map(batch_of).collect();
        let mut dealt = Vec::new();
        for rank in 0..ranks {
            let mut fresh = order(seed, &sizes, batch);
            let slots = slots_of(rank, ranks, batch);
            prop_assert!(slots.len().abs_diff(batch as usize / ranks) <= 1);
            dealt.extend(slots.map(|slot| fresh.record(step, slot)));
        }
        prop_assert_eq!(&dealt, &expected[step as usize]);
    }
}

#[test]
fn a_rank_reads_about_its_share_of_the_blocks() {
    let sizes = [30_000, 50_001, 20_480, 27_519];
    let batch = 16;
    let ranks = 4;
    let blocks = 502;
    let mut order = order(5, &sizes, batch);
    for rank in 0..ranks {
        let mut read = BTreeSet::new();
        for step in 0..128_000 / u64::from(batch) {
            read.extend(slots_of(rank, ranks, batch).map(|slot| order.record(step, slot).block()));
        }
        assert!(read.len() <= blocks / ranks + 5, "rank {rank} read {} blocks", read.len());
    }
}

#[test]
fn shards_blocks_and_records_are_shuffled_anew_for_each_epoch_and_seed() {
    let sizes = [2560; 10];
    let firsts = (0..8).flat_map(|seed| (0..8).map(move |epoch| (seed, epoch * 25_600)));
    let firsts: Vec<_> =
        firsts.map(|(seed, step)| order(seed, &sizes, 1).record(step, 0)).collect();
    let distinct =
        |part: fn(&RecordId) -> u64| firsts.iter().map(part).collect::<BTreeSet<_>>().len();
    assert!(distinct(|id| id.shard.into()) >= 9);
    assert!(distinct(|id| id.block().block.into()) >= 9);
    assert!(distinct(|id| id.record % 256) >= 48);
}

#[test]
fn evaluation_reads_the_shards_in_order_and_wraps() {
    let sizes = [2, 0, 3];
    let order = order(1, &sizes, 4);
    let read: Vec<_> = (0..10).map(|index| order.unshuffled(index)).collect();
    assert_eq!(read, all_records(&sizes).repeat(2));
}

/// A job resumes in the order in which it began, so this file never changes within a version.
#[test]
fn the_order_is_the_one_that_its_version_stored() {
    let mut lines = format!("version {ORDER_VERSION}\n");
    for batch in [5, 1500] {
        let mut order = order(12345, &[700, 3, 256, 1041], batch);
        for step in [0, 1, 2, 399, 400, 1 << 40] {
            let slots = [0, 1, batch / 2, batch - 1].map(|slot| {
                let RecordId { shard, record } = order.record(step, slot);
                format!("{slot}={shard}/{record}")
            });
            lines += &format!("batch {batch} step {step}: {}\n", slots.join(" "));
        }
    }
    assert_eq!(lines, include_str!("fixtures/order.txt"));
}
