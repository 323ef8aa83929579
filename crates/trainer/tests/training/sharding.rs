//! Sharded ranks train the run of one that is not, and lose nothing wherever a collective breaks.

use std::fs::{self, File};

use coord_checkpoint::{Receipt, TENSOR_FILES};
use coord_collective::Collective;
use coord_job::{
    Algorithm, Job, MemberId, Ownership, PieceSet, Resharding, StateVersion, StepMetrics, ZeroStage,
};
use coord_trainer::{Backup, Requests, Source, Trainer};
use tempfile::{TempDir, tempdir};

use crate::rig::{
    Blocks, alone, assert_close, assert_same_run, hold_out, job, saved, state, steps,
};
use crate::threads::{Threads, on_each};

const STAGES: [ZeroStage; 2] = [ZeroStage::Optimizer, ZeroStage::Full];

fn ranks(job: &Job, zero_stage: ZeroStage, count: usize) -> Vec<Trainer> {
    let job = &Job { zero_stage, ..job.clone() };
    (0..count).map(|_| Blocks::new(job).feed(job)).collect()
}

/// As a coordinator would, with every rank on a host of its own. `can_read` says which pieces a
/// rank's source has.
fn resharding(
    ranks: &[Trainer],
    copies: usize,
    can_read: impl Fn(usize, usize) -> bool,
) -> Resharding {
    let count = ranks[0].pieces().count();
    let members = Vec::from_iter((0..ranks.len() as u32).map(|host| MemberId { host, slot: 0 }));
    let ownership = Ownership::new(&vec![1; count], &members, copies);
    let at_hand = ranks.iter().enumerate().map(|(rank, trainer)| {
        PieceSet::from_fn(count, |piece| trainer.pieces().contains(piece) || can_read(rank, piece))
    });
    let senders = ownership.senders(&Vec::from_iter(at_hand)).expect("a piece is lost");
    Resharding { version: StateVersion { generation: 0, step: 0 }, ownership, senders }
}

/// Joins them, and runs `work` on each. Only rank 0 can read `from`.
fn join<T: Send>(
    ranks: &mut [Trainer],
    copies: usize,
    from: Option<Source<'_>>,
    prepare: impl Fn(&mut Threads) + Sync,
    work: impl Fn(&mut Trainer) -> anyhow::Result<T> + Sync,
) -> Vec<Option<T>> {
    let resharding = &resharding(ranks, copies, |rank, _| rank == 0 && from.is_some());
    let source = ranks.iter().position(|it| it.completed_steps().is_some()).unwrap_or(0);
    on_each(ranks, |trainer, mut collective| {
        let from = from.filter(|_| collective.rank() == 0).unwrap_or(Source::Backups(&[]));
        prepare(&mut collective);
        let joined = trainer.join_sharded(Box::new(collective), source, resharding, from);
        joined.and_then(|()| work(trainer)).ok()
    })
}

fn train(
    ranks: &mut [Trainer],
    copies: usize,
    from: Option<Source<'_>>,
    count: usize,
) -> Vec<StepMetrics> {
    let mut reports = join(ranks, copies, from, |_| {}, |trainer| Ok(steps(trainer, count)));
    assert!(reports.iter().all(|report| *report == reports[0]), "the ranks differ");
    reports.remove(0).unwrap()
}

const SEED: Option<Source<'_>> = Some(Source::Start(None));

/// Each writes all that it holds, so copies that differ are found too.
fn checkpoint(ranks: &mut [Trainer]) -> TempDir {
    let dir = tempdir().unwrap();
    ranks.iter_mut().for_each(|it| it.snapshot().unwrap().write(dir.path()).unwrap());
    Receipt::of_folder(dir.path()).unwrap().complete(dir.path()).unwrap();
    coord_checkpoint::verify(dir.path()).unwrap();
    dir
}

fn tensors(dir: &TempDir) -> [Vec<u8>; 2] {
    TENSOR_FILES.map(|name| fs::read(dir.path().join(name)).unwrap())
}

#[test]
fn every_stage_and_number_of_copies_gives_the_run_of_one_unsharded_rank() {
    for algorithm in [Algorithm::AdamW, Algorithm::Lamb, Algorithm::Muon] {
        let mut job = Job { steps: 6, micro_batch: Some(2), ..job(&[40, 3, 17], 7) };
        job.recipe.optimizer.algorithm = algorithm;
        let expected = steps(&mut alone(Blocks::new(&job).feed(&job)), 6);
        for count in 1..=5 {
            for (stage, copies) in STAGES.into_iter().flat_map(|stage| [(stage, 1), (stage, 2)]) {
                job.recompute_activations = count % 2 == 1;
                let ranks = &mut ranks(&job, stage, count);
                assert_same_run(&train(ranks, copies, SEED, 6), &expected);
                let held: usize = ranks.iter().map(|it| it.pieces().iter().count()).sum();
                assert_eq!(held, copies.min(count) * ranks[0].pieces().count());
                checkpoint(ranks);
            }
        }
    }
}

#[test]
fn first_weights_and_checkpoints_have_the_bytes_of_an_unsharded_ranks() {
    let job = job(&[40], 4);
    let whole = &mut alone(Blocks::new(&job).feed(&job));
    let sharded = &mut ranks(&job, ZeroStage::Full, 3);
    train(sharded, 1, SEED, 0);
    assert!(tensors(&checkpoint(sharded)) == state(whole));

    steps(whole, 3);
    let (dir, expected) = (saved(whole), state(whole));
    let resumed = &mut ranks(&job, ZeroStage::Optimizer, 4);
    train(resumed, 2, Some(Source::Checkpoint(dir.path())), 0);
    assert!(tensors(&checkpoint(resumed)) == expected);

    let started = &mut ranks(&job, ZeroStage::Full, 2);
    train(started, 1, Some(Source::Start(Some(dir.path()))), 0);
    assert!(tensors(&checkpoint(started))[0] == expected[0]);
    assert_same_run(&train(resumed, 2, None, 3), &steps(whole, 3));
}

#[test]
fn ranks_with_unequal_shares_evaluate_as_one_does() {
    let mut job = Job { micro_batch: Some(3), ..job(&[40], 5) };
    hold_out(&mut job, &[9, 5]);
    let evaluation = job.evaluation.as_ref().unwrap();
    let run = |trainer: &mut Trainer| {
        steps(trainer, 2);
        Ok((trainer.evaluate(evaluation)?, steps(trainer, 2)))
    };
    let (scores, later) = run(&mut alone(Blocks::new(&job).feed(&job))).unwrap();
    for stage in STAGES {
        for result in join(&mut ranks(&job, stage, 5), 1, SEED, |_| {}, run) {
            let (found, found_later) = result.unwrap();
            scores.iter().for_each(|(name, &score)| assert_close(found[name], score));
            assert_same_run(&found_later, &later);
        }
    }
}

/// Breaks rank `victim`'s collective at each of its last waits of a step in turn, and loses `lost`.
#[test]
fn wherever_a_step_breaks_the_survivors_have_every_piece_of_one_step() {
    let job = job(&[40], 6);
    let expected = steps(&mut alone(Blocks::new(&job).feed(&job)), 5);
    let mut finished_alone = 0;
    for stage in STAGES {
        for sums in 0..8 {
            let mut ranks = ranks(&job, stage, 3);
            train(&mut ranks, 2, SEED, 1);
            // The join takes the first six sums.
            let break_one =
                |it: &mut Threads| it.sums = if it.rank() == 1 { 6 + sums } else { usize::MAX };
            join(&mut ranks, 2, None, break_one, |it| {
                (0..2).try_for_each(|_| it.step(Requests::default()).map(drop))
            });
            ranks.remove(2 * (sums % 2));
            let newest = ranks.iter().filter_map(Trainer::completed_steps).max().unwrap();
            for trainer in ranks.iter_mut().filter(|it| it.completed_steps() < Some(newest)) {
                assert_eq!(trainer.finish_step().unwrap().step, newest);
                finished_alone += 1;
            }
            let rest = &expected[newest as usize..];
            assert_same_run(&train(&mut ranks, 2, None, rest.len()), rest);
            checkpoint(&mut ranks);
        }
    }
    assert!(finished_alone >= 4, "{finished_alone}");
}

#[test]
fn wherever_a_transfer_breaks_no_piece_is_lost() {
    let job = job(&[40], 6);
    let mut all = ranks(&job, ZeroStage::Full, 5);
    train(&mut all[..2], 1, SEED, 2);
    let before = tensors(&checkpoint(&mut all[..2]));
    let mut attempts = 0;
    for successes in (0..).step_by(2) {
        attempts += 1;
        let break_one = |it: &mut Threads| {
            it.successes = if it.rank() == attempts % 5 { successes } else { usize::MAX }
        };
        if join(&mut all, 1, None, break_one, |_| Ok(())).iter().all(Option::is_some) {
            break;
        }
    }
    assert!(attempts > 5, "{attempts}");
    assert!(tensors(&checkpoint(&mut all)) == before);
}

#[test]
fn backups_give_a_step_back_after_any_host_is_lost_and_can_be_saved() {
    let job = job(&[40], 6);
    let expected = steps(&mut alone(Blocks::new(&job).feed(&job)), 6);
    for (stage, lost) in STAGES.into_iter().flat_map(|stage| [(stage, 0), (stage, 2)]) {
        let dir = tempdir().unwrap();
        let mut ranks = ranks(&job, stage, 3);
        let first = &resharding(&ranks, 1, |_, _| true);
        let mut backups = on_each(&mut ranks, |trainer, collective| {
            let rank = collective.rank();
            let path = dir.path().join(rank.to_string());
            trainer.join_sharded(Box::new(collective), 0, first, Source::Start(None)).unwrap();
            steps(trainer, 2);
            assert!(
                !trainer
                    .back_up(File::create(&path).ok().filter(|_| rank > 0), &mut |_| panic!())
                    .unwrap()
            );
            assert!(
                trainer.back_up(File::create(&path).ok(), &mut |it| assert!(it.is_ok())).unwrap()
            );
            assert_same_run(&steps(trainer, 2), &expected[2..4]);
            trainer.forget();
            [Backup { path, pieces: first.ownership.backed_up_by(rank) }]
        });
        ranks.remove(lost);
        backups.remove(lost);

        let written = tempdir().unwrap();
        for (trainer, own) in ranks.iter_mut().zip(&backups) {
            trainer
                .snapshot_of(&own[0].pieces, &trainer.pieces(), own)
                .unwrap()
                .write(written.path())
                .unwrap();
        }
        let second = &resharding(&ranks, 1, |rank, piece| backups[rank][0].pieces.contains(piece));
        on_each(&mut ranks, |trainer, collective| {
            let own = Source::Backups(&backups[collective.rank()]);
            trainer.join_sharded(Box::new(collective), 1, second, own).unwrap();
        });
        assert!(tensors(&checkpoint(&mut ranks)) == tensors(&written));
        assert_same_run(&train(&mut ranks, 1, None, 4), &expected[2..]);
    }
}

#[test]
fn a_part_keeps_its_step_while_training_goes_on_past_a_writer_that_stands_still() {
    let job = job(&[40], 6);
    let mut ranks = ranks(&job, ZeroStage::Full, 3);
    train(&mut ranks, 1, SEED, 2);
    let expected = tensors(&checkpoint(&mut ranks));
    let snapshots: Vec<_> = ranks.iter_mut().map(|it| it.snapshot().unwrap()).collect();
    train(&mut ranks[..], 2, None, 3);
    let dir = tempdir().unwrap();
    snapshots.iter().for_each(|it| it.write(dir.path()).unwrap());
    assert!(tensors(&dir) == expected && tensors(&checkpoint(&mut ranks)) != expected);
}
