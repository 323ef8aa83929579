//! The real state machines of the coordinator and the ranks, on a simulated clock and network.
//!
//! Each schedule follows from its seed. All along, the world checks that no step completes in any
//! generation but the newest, that the ranks of a step hold the same bits in every piece, that no
//! checkpoint mixes two states, and that the metrics get
//! each step once and in order. Once the faults have stopped, the job must finish.
//! `SIMULATION_TRACE=SEED` runs one schedule, and prints its faults and the coordinator's actions.

mod coordinator;
mod faults;
mod host;
mod rank;
mod state;
mod world;

use std::ops::Range;
use std::time::Duration;

use coord_job::{MemberId, Ownership};
use faults::Fault;
use world::{Dice, Happening, Seen, Shape, World};

/// Returns the faults that struck, the generations that were formed, and the paths that were taken.
fn run_schedules(seeds: Range<u64>, shape: impl Fn(&mut Dice) -> Shape) -> (usize, u64, Seen) {
    let only = std::env::var("SIMULATION_TRACE").ok().and_then(|seed| seed.parse().ok());
    seeds.filter(|&seed| only.is_none_or(|only: u64| seed == only)).fold(
        (0, 0, Seen::default()),
        |(faults, generations, seen), seed| {
            let mut dice = Dice::new(seed);
            let shape = shape(&mut dice);
            let mut world = World::new(shape, dice);
            world.seen = seen;
            world.schedule_faults();
            world.run_to_the_end();
            (
                faults + world.faults_struck,
                generations + world.disk.membership.generation,
                world.seen,
            )
        },
    )
}

fn small(dice: &mut Dice) -> Shape {
    let hosts = 1 + dice.below(4);
    let slots = 1 + dice.below(3);
    let min_ranks = if dice.one_in(3) { 1 + dice.below(hosts * slots) } else { 1 };
    let max_ranks = if dice.one_in(3) { min_ranks + dice.below(4) } else { hosts * slots };
    Shape { min_ranks, max_ranks, evaluates: dice.one_in(3), ..Shape::new(hosts, slots) }
}

#[test]
fn small_clusters_finish_under_any_faults() {
    let (faults, generations, _) = run_schedules(0..1500, small);
    assert!(faults > 4000 && generations > 5000, "{faults} faults, {generations} generations");
}

#[test]
fn while_one_rank_lives_no_more_than_a_step_is_lost() {
    let shape = |dice: &mut Dice| {
        let shape = Shape::new(2 + dice.below(3), 1 + dice.below(2));
        Shape { struck_hosts: [1, shape.hosts], ..shape }
    };
    let (faults, generations, _) = run_schedules(10_000..10_600, shape);
    assert!(faults > 1500 && generations > 1800, "{faults} faults, {generations} generations");
}

#[test]
fn small_sharded_clusters_finish_under_any_faults() {
    let shape = |dice: &mut Dice| {
        let shape = small(dice);
        // Some cannot lose a rank and still hold the state.
        let least = 100_u64.div_ceil(shape.max_ranks.min(shape.hosts * shape.slots) as u64) + 8;
        let capacity = if dice.one_in(3) { least } else { 100 };
        Shape { copies: 1 + dice.below(2), capacity, ..shape }
    };
    let (_, _, seen) = run_schedules(60_000..61_500, shape);
    let Seen { steps_finished_alone, returns_to_a_backup, backups_saved, waits_for_memory, .. } =
        seen;
    let counts = [
        steps_finished_alone,
        returns_to_a_backup,
        backups_saved,
        waits_for_memory,
        seen.later_backups,
    ];
    assert!(
        counts.iter().all(|&count| count > 10) && seen.orphans_parts_collected > 10,
        "{seen:?}"
    );
}

/// Among thousands of ranks, most hold no piece.
fn striking_one_holder(shape: Shape, dice: &mut Dice) -> Shape {
    let member = |rank: usize| MemberId {
        host: (rank / shape.slots) as u32,
        slot: (rank % shape.slots) as u32,
    };
    let members: Vec<_> = (0..shape.max_ranks).map(member).collect();
    let ownership = Ownership::new(&shape.piece_bytes(), &members, shape.copies);
    let host = ownership.owner(dice.below(shape.pieces)) / shape.slots;
    Shape { struck_hosts: [host, host + 1], ..shape }
}

/// With two copies that is one step, and with one the steps since the last backup.
#[test]
fn whatever_befalls_one_host_and_the_coordinator_no_more_is_lost_than_promised() {
    let shape = |dice: &mut Dice| {
        let shape = Shape::new(2 + dice.below(3), 1 + dice.below(3));
        striking_one_holder(Shape { copies: 1 + dice.below(2), ..shape }, dice)
    };
    let (faults, _, seen) = run_schedules(70_000..71_000, shape);
    assert!(faults > 2500 && seen.orphans_parts_collected > 10, "{faults} faults, {seen:?}");
}

#[test]
fn sharded_clusters_of_up_to_4096_ranks_lose_no_more_than_promised() {
    for (seeds, hosts) in [(80_000..80_012, 16), (81_000..81_002, 512)] {
        run_schedules(seeds, |dice| {
            let copies = 1 + dice.seed as usize % 2;
            striking_one_holder(
                Shape { copies, pieces: 128, last_step: 16, ..Shape::new(hosts, 8) },
                dice,
            )
        });
    }
}

#[test]
fn clusters_of_up_to_256_ranks_finish() {
    run_schedules(20_000..20_040, |dice| Shape::new(32 >> dice.below(3), 8));
}

#[test]
fn clusters_of_4096_ranks_finish() {
    run_schedules(30_000..30_003, |_| Shape::new(512, 8));
}

#[test]
fn the_work_of_replacing_a_rank_grows_linearly() {
    let bytes_per_rank = |hosts| {
        let sent = |fault: Option<Fault>| {
            let mut world =
                World::new(Shape { last_step: 6, ..Shape::new(hosts, 8) }, Dice::new(1));
            fault
                .into_iter()
                .for_each(|fault| world.schedule_fault(Duration::from_secs(3), 1, fault));
            world.run_to_the_end();
            assert!(fault.is_none() || world.disk.membership.generation > 1);
            world.bytes_sent as f64
        };
        (sent(Some(Fault::KillRank)) - sent(None)) / (8 * hosts) as f64
    };
    let few = bytes_per_rank(8);
    let many = bytes_per_rank(256);
    assert!(few > 0.0 && many < 2.5 * few, "{few} bytes a rank among 64, {many} among 2,048");
}

/// The whole generation is out of reach and trains on, while the other host's ranks stand by.
#[test]
fn spares_take_over_only_once_the_lease_of_a_silent_generation_has_run_out() {
    for seed in 40_000..40_040 {
        let shape = Shape { max_ranks: 2, last_step: 200, ..Shape::new(2, 2) };
        let mut world = World::new(shape, Dice::new(seed));
        world.schedule_outage(Duration::from_secs(3)..Duration::from_secs(70), 0);
        world.run_to_the_end();
        assert!(world.disk.membership.oldest_valid > 1, "the spares of seed {seed} never trained");
    }
}

#[test]
fn only_the_host_that_its_peers_cannot_reach_is_quarantined() {
    for seed in 50_000..50_200 {
        let mut dice = Dice::new(seed);
        let shape = Shape::new(3 + dice.below(3), 1 + dice.below(2));
        let host = dice.below(shape.hosts);
        let time = Duration::from_secs(3) + dice.up_to(2000);
        let mut world = World::new(shape, dice);
        world.after(time, Happening::Isolation(host));
        world.run_to_the_end();
        assert_eq!(world.hosts_of_killed_ranks, [host as u32].into(), "seed {seed}");
    }
}
