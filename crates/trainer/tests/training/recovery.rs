//! What a job needs in order to go on when its ranks change.

use std::fs;

use coord_collective::{Collective, Solo};
use coord_job::RecordId;
use coord_job::{Job, OptimizerSpec};
use coord_trainer::{BadRecord, Requests};

use crate::rig::{Blocks, alone, job, record, saved, state, steps, train, trainers};
use crate::threads::on_each;

#[test]
fn ranks_that_hold_the_state_are_sent_nothing() {
    let job = job(&[50], 4);
    let mut ranks = trainers(&job, 3);
    train(&mut ranks, 0, 2);
    let joins_without_a_broadcast = |ranks: &mut [_]| {
        on_each(ranks, |trainer, mut collective| {
            collective.successes = 0;
            trainer.join(Box::new(collective), 1).is_ok()
        })
    };
    assert_eq!(joins_without_a_broadcast(&mut ranks), [true; 3]);
    ranks[2].forget();
    assert_eq!(ranks[2].completed_steps(), None);
    assert_eq!(joins_without_a_broadcast(&mut ranks), [false; 3]);
    assert_eq!(ranks[0].checksum().unwrap(), ranks[1].checksum().unwrap());
    assert_eq!(train(&mut ranks, 1, 2), train(&mut trainers(&job, 3), 0, 4)[2..]);
}

#[test]
fn a_rank_that_reached_the_same_step_apart_gets_the_sources_bits() {
    let mut ranks = trainers(&job(&[50], 4), 3);
    train(&mut ranks, 0, 1);
    train(&mut ranks[..2], 0, 3);
    train(&mut ranks[2..], 0, 3);
    let checksums = |ranks: &mut [coord_trainer::Trainer]| -> Vec<u64> {
        ranks.iter_mut().map(|rank| rank.checksum().unwrap()).collect()
    };
    let apart = checksums(&mut ranks);
    assert!(apart[0] == apart[1] && apart[0] != apart[2]);
    train(&mut ranks, 2, 0);
    assert_eq!(checksums(&mut ranks), [apart[2]; 3]);
}

#[test]
fn a_bad_record_fails_its_own_step_and_not_the_one_that_read_ahead() {
    const BAD: RecordId = RecordId { shard: 0, record: 17 };
    let job = job(&[40], 4);
    let damaged = || {
        let mut blocks = Blocks::new(&job);
        blocks.make_record = |id| if id == BAD { Vec::new() } else { record(id) };
        blocks.feed(&job)
    };
    let mut ranks = [damaged(), damaged()];
    let step = (1..=10).find(|&step| ranks[0].records_of(step).contains(&BAD)).unwrap();
    assert!(step > 1);
    ranks[0].initialize(None).unwrap();
    let outcomes = on_each(&mut ranks, |trainer, collective| {
        trainer.join(Box::new(collective), 0).unwrap();
        steps(trainer, step as usize - 1);
        let error = trainer.step(Requests::default()).unwrap_err();
        (error.downcast_ref() == Some(&BadRecord(BAD)), state(trainer))
    });
    assert_eq!(outcomes.iter().filter(|(names_it, _)| *names_it).count(), 1);
    let mut sound = trainers(&job, 2);
    train(&mut sound, 0, step as usize - 1);
    assert!(outcomes.iter().all(|(_, found)| *found == state(&mut sound[0])));
}

#[test]
fn one_ranks_vote_pauses_all() {
    let paused = on_each(&mut trainers(&job(&[50], 4), 2), |trainer, collective| {
        let votes = [false, collective.rank() == 1, false];
        trainer.join(Box::new(collective), 0).unwrap();
        votes.map(|pause| {
            trainer.step(Requests { pause, ..Requests::default() }).unwrap().agreed.pause
        })
    });
    assert_eq!(paused, [[false, true, false]; 2]);
}

#[test]
fn the_count_of_updates_travels_with_checkpoints_and_joins() {
    let mut job: Job = job(&[50], 4);
    job.recipe.optimizer = OptimizerSpec::nvidia_lamb(1e-2, 0);
    let mut first = alone(Blocks::new(&job).feed(&job));
    steps(&mut first, 3);
    let checkpoint = saved(&mut first);
    let resumed = || {
        let mut ranks = trainers(&job, 2);
        ranks[1].restore(checkpoint.path()).unwrap();
        train(&mut ranks, 1, 0);
        ranks[0].join(Box::new(Solo), 0).unwrap();
        steps(&mut ranks[0], 2)
    };
    let expected = steps(&mut first, 2);
    assert_eq!(resumed(), expected);

    let manifest = checkpoint.path().join("checkpoint.json");
    let text = fs::read_to_string(&manifest).unwrap();
    fs::write(manifest, text.replace("\"updates\": 3", "\"updates\": 1")).unwrap();
    assert_ne!(resumed()[1].loss, expected[1].loss);
}

#[test]
fn a_snapshot_keeps_its_step_while_later_ones_reuse_memory() {
    let job = job(&[50], 4);
    let mut trainer = alone(Blocks::new(&job).feed(&job));
    let expected = state(&mut trainer);
    let held = trainer.snapshot().unwrap();
    steps(&mut trainer, 2);
    assert!(state(&mut trainer) != expected);
    let dir = tempfile::tempdir().unwrap();
    held.write(dir.path()).unwrap();
    assert!(fs::read(dir.path().join("model.safetensors")).unwrap() == expected[0]);
}
