use super::*;

const PLAN: Plan = Plan {
    first_step: 0,
    last_step: 95,
    checkpoint_interval: 20,
    evaluation_interval: Some(10),
    evaluation_batches: 30.0,
};

fn metrics(step: u64) -> StepMetrics {
    StepMetrics {
        step,
        tokens: 100,
        world_size: 2,
        model_flops: Some(600.0),
        // By its own rank's account, a step took half a second on cards with a peak of 2,000.
        model_flops_per_second: Some(1200.0),
        mfu: Some(0.6),
        ..StepMetrics::default()
    }
}

/// Starts for 5 s, and then takes a second for each step. Returns the time too.
fn trained(steps: u64) -> (Timekeeper, f64) {
    let plan = Plan { checkpoint_interval: 1000, evaluation_interval: None, ..PLAN };
    let mut keeper = Timekeeper::new(plan, TimeSpent::default());
    keeper.begin(0, 5.0);
    (1..=steps).for_each(|step| keeper.note_step(&metrics(step), 5.0 + step as f64));
    (keeper, 5.0 + steps as f64)
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-9 * expected, "{found} is not {expected}");
}

#[test]
fn the_end_stays_put_through_evaluations_and_checkpoints() {
    let mut keeper = Timekeeper::new(PLAN, TimeSpent::default());
    keeper.begin(0, 0.0);
    let mut now = 0.0;
    let mut ends = vec![];
    for step in 1..=95 {
        now += 1.0;
        keeper.note_step(&metrics(step), now);
        ends.push((step, now + keeper.seconds_left(now).unwrap()));
        for (work, interval, seconds) in [(Work::Saving, 20, 2), (Work::Evaluating, 10, 8)] {
            if step % interval == 0 || step == 95 {
                keeper.turn_to(work, now);
                for _ in 0..seconds {
                    now += 1.0;
                    ends.push((step, now + keeper.seconds_left(now).unwrap()));
                }
            }
        }
        keeper.turn_to(Work::Training, now);
    }
    assert_eq!(now, 95.0 + 5.0 * 2.0 + 10.0 * 8.0);
    // Before any is timed, each of ten evaluations is taken for a third of 30 steps.
    assert_near(ends[0].1, 95.0 + 10.0 * 10.0);
    ends.iter().filter(|(step, _)| *step > 20).for_each(|&(_, end)| assert_near(end, now));
    let spent =
        TimeSpent { training: 95.0, evaluating: 80.0, saving: 10.0, ..TimeSpent::default() };
    assert_eq!(keeper.spent(now), spent);
    let speed = keeper.speed(now).unwrap();
    assert_near(speed.tokens_per_second, 100.0);
    assert_near(speed.mfu.unwrap(), 0.3);
}

#[test]
fn a_hang_and_the_steps_that_it_loses_count_as_recovering() {
    let (mut keeper, now) = trained(10);
    assert_eq!(keeper.activity(now + 5.0), Activity::Training);
    assert_eq!(keeper.activity(now + 7.0), Activity::Stalled);
    assert_eq!((keeper.speed(now + 7.0), keeper.seconds_left(now + 7.0)), (None, None));
    keeper.rest(Activity::Recovering, now + 10.0);
    keeper.lose(10, 6);
    keeper.begin(6, now + 12.0);
    let spent =
        TimeSpent { starting: 5.0, training: 6.0, recovering: 16.0, ..TimeSpent::default() };
    assert_eq!(keeper.spent(now + 12.0), spent);
    // A slow first step leaves the speed of the same ranks alone.
    keeper.note_step(&metrics(7), now + 30.0);
    assert_near(keeper.seconds_left(now + 30.0).unwrap(), 88.0);
}

#[test]
fn a_stall_that_ends_counts_as_recovering_and_hardly_moves_the_speed() {
    let (mut keeper, now) = trained(50);
    keeper.note_step(&metrics(51), now + 600.0);
    assert_near(keeper.spent(now + 600.0).recovering, 599.0);
    assert!(keeper.speed(now + 600.0).unwrap().step_seconds < 1.2);
}

#[test]
fn other_ranks_have_a_speed_of_their_own() {
    let (mut keeper, now) = trained(10);
    keeper.rest(Activity::Recovering, now);
    keeper.begin(10, now);
    for (step, seconds) in [(11, 9.0), (12, 11.0)] {
        keeper.note_step(&StepMetrics { world_size: 1, ..metrics(step) }, now + seconds);
    }
    assert_near(keeper.speed(now + 11.0).unwrap().step_seconds, 2.0);
}

#[test]
fn the_steps_of_orphans_add_their_time_and_tell_no_speed() {
    let mut keeper = Timekeeper::new(PLAN, TimeSpent { training: 7.0, ..TimeSpent::default() });
    for step in 8..=12 {
        // They evaluate for 6 s after step 10.
        keeper.note_step(
            &StepMetrics { time: 1e9 + (step + step / 11 * 6) as f64, ..metrics(step) },
            0.5,
        );
    }
    keeper.begin(12, 1.0);
    let spent =
        TimeSpent { starting: 1.0, training: 11.0, evaluating: 6.0, ..TimeSpent::default() };
    assert_eq!((keeper.spent(1.0), keeper.speed(1.0)), (spent, None));
}
