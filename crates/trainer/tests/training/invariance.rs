//! The same run however it is divided. Dropout is on throughout.

use std::collections::BTreeSet;

use coord_collective::Collective;
use coord_cpu::{CpuBackend, InstructionSet};
use coord_job::{Algorithm, Job};
use coord_trainer::Requests;

use crate::rig::{Blocks, alone, assert_same_run, job, saved, state, steps, train, trainers};
use crate::threads::on_each;

#[test]
fn ranks_and_micro_batches_do_not_change_the_run() {
    let job = job(&[40, 3, 17], 7);
    let expected = train(&mut trainers(&job, 1), 0, 20);
    assert_eq!(expected.iter().map(|it| &it.batch_digest).collect::<BTreeSet<_>>().len(), 20);
    for (ranks, micro_batch) in [(1, Some(1)), (1, Some(3)), (2, None), (3, Some(2)), (8, None)] {
        let found = train(&mut trainers(&Job { micro_batch, ..job.clone() }, ranks), 0, 20);
        assert_same_run(&found, &expected);
        assert_eq!(found[0].world_size as usize, ranks);
    }
}

#[test]
fn the_cpu_backend_gives_the_run_of_the_reference() {
    let job = job(&[40, 3, 17], 7);
    let expected = train(&mut trainers(&job, 1), 0, 10);
    for micro_batch in [None, Some(1)] {
        let job = Job { micro_batch, ..job.clone() };
        let trainer = Blocks::new(&job).feed_on(&job, CpuBackend::new(2).unwrap()).unwrap();
        assert_same_run(&steps(&mut alone(trainer), 10), &expected);
    }
}

/// Some sets fuse each multiplication with its sum, and the portable one does not.
#[test]
fn muon_leaves_the_same_bits_on_ranks_with_unlike_processors() {
    let mut job = job(&[40, 3, 17], 7);
    job.recipe.optimizer.algorithm = Algorithm::Muon;
    let expected = train(&mut trainers(&job, 1), 0, 6);
    let sets = InstructionSet::available();
    for pair in [[sets[0]; 2], [sets[0], sets[sets.len() - 1]]] {
        let backends = pair
            .into_iter()
            .zip(1..)
            .map(|(set, threads)| CpuBackend::with_instruction_set(threads, set));
        let mut ranks: Vec<_> =
            backends.map(|it| Blocks::new(&job).feed_on(&job, it.unwrap()).unwrap()).collect();
        ranks[0].initialize(None).unwrap();
        assert_same_run(&train(&mut ranks, 0, 6), &expected);
    }
}

#[test]
fn a_batch_may_be_larger_than_the_data() {
    let job = job(&[2, 1], 8);
    assert_same_run(&train(&mut trainers(&job, 3), 0, 3), &train(&mut trainers(&job, 1), 0, 3));
}

#[test]
fn a_resumed_run_has_the_same_bits() {
    let job = job(&[300, 21], 5);
    let mut unbroken = trainers(&job, 2);
    let expected = train(&mut unbroken, 0, 9);
    let mut stopped = trainers(&job, 2);
    train(&mut stopped, 0, 4);
    let checkpoint = saved(&mut stopped[0]);

    let mut resumed = [(); 2].map(|()| Blocks::new(&job).feed(&job));
    assert_eq!(resumed[1].completed_steps(), None);
    resumed[1].restore(checkpoint.path()).unwrap();
    assert_eq!(train(&mut resumed, 1, 5), expected[4..]);
    assert!(state(&mut resumed[0]) == state(&mut unbroken[0]));
}

#[test]
fn ranks_may_come_and_go() {
    let job = job(&[600, 300], 6);
    let mut ranks = trainers(&job, 3);
    let mut found = train(&mut ranks[..2], 0, 4);
    found.extend(train(&mut ranks[1..2], 0, 4));
    found.extend(train(&mut ranks, 1, 4));
    assert_same_run(&found, &train(&mut trainers(&job, 1), 0, 12));
}

#[test]
fn the_seed_decides_the_weights_and_each_step_has_its_own_dropout() {
    // One record and no updates leave nothing else to differ.
    let mut job = job(&[1], 1);
    job.recipe.optimizer.learning_rate = 0.0;
    let mut first = trainers(&job, 1);
    let metrics = train(&mut first, 0, 2);
    assert_eq!(metrics[0].batch_digest, metrics[1].batch_digest);
    assert_ne!(metrics[0].loss, metrics[1].loss);
    let weights = |job: &Job| state(&mut trainers(job, 1)[0])[0].clone();
    assert!(weights(&job) == state(&mut first[0])[0]);
    job.recipe.seed += 1;
    assert!(weights(&job) != state(&mut first[0])[0]);
}

#[test]
fn a_request_of_any_rank_is_agreed_by_all() {
    let agreed = on_each(&mut trainers(&job(&[9], 3), 3), |trainer, collective| {
        let rank = collective.rank();
        trainer.join(Box::new(collective), 0).unwrap();
        [(rank == 1, false), (false, false), (false, rank > 0)]
            .map(|(checkpoint, pause)| {
                trainer.step(Requests { checkpoint, pause, backup: false }).unwrap().agreed
            })
            .map(|agreed| (agreed.checkpoint, agreed.pause))
    });
    assert_eq!(agreed, [[(true, false), (false, false), (false, true)]; 3]);
}
