//! The trainer's step on emulated GPUs.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use coord_collective::nccl::{self, Nccl};
use coord_collective::{Abort, Solo};
use coord_cuda::CudaBackend;
use coord_job::Precision::{self, Bf16, F32, Fp16};
use coord_job::{Job, LossScaling, OptimizerSpec, Schedule, StepMetrics};
use coord_trainer::{Requests, Trainer};

use crate::emulator::Fault;
use crate::ranks::{PATIENT, emulator, failure, from_rank_0, on_cards, on_ranks};
use crate::toy::{self, Blocks};

fn job(precision: Precision) -> Job {
    Job { precision, micro_batch: Some(2), ..toy::job(&[50], 8) }
}

/// Rank 0 starts with state.
fn trainer(job: &Job, rank: usize) -> Result<Trainer> {
    let backend = CudaBackend::with_precision(rank, job.precision)?;
    let mut trainer = Blocks::new(job).feed_on(job, backend)?;
    if rank == 0 {
        trainer.initialize(None)?;
    }
    Ok(trainer)
}

/// Joins one other rank, in a communicator that is told from others by its `name`.
fn join(trainer: &mut Trainer, rank: usize, name: &str, abort: &Abort) -> Result<()> {
    let backend = (trainer.backend() as &dyn std::any::Any).downcast_ref().unwrap();
    let id = from_rank_0(rank, name, nccl::unique_id)?;
    trainer.join(Box::new(Nccl::connect(backend, &id, rank, 2, PATIENT, abort.clone())?), 0)
}

fn pair(job: &Job, rank: usize, name: &str) -> Result<Trainer> {
    let mut trainer = trainer(job, rank)?;
    join(&mut trainer, rank, name, &Abort::default()).map(|()| trainer)
}

pub fn steps(trainer: &mut Trainer, count: usize) -> Result<Vec<StepMetrics>> {
    let mut step = || Ok(StepMetrics { time: 0.0, ..trainer.step(Requests::default())?.metrics });
    (0..count).map(|_| step()).collect()
}

#[track_caller]
pub fn assert_follows_the_reference(found: &[StepMetrics], job: &Job) -> Result<()> {
    let tolerance = if job.precision == F32 { 1e-4 } else { 2e-2 };
    let job = Job { precision: F32, ..job.clone() };
    let mut reference = Blocks::new(&job).feed(&job);
    reference.initialize(None)?;
    reference.join(Box::new(Solo), 0)?;
    for (found, expected) in found.iter().zip(steps(&mut reference, found.len())?) {
        assert_eq!((found.step, &found.batch_digest), (expected.step, &expected.batch_digest));
        let pairs = [(found.loss, expected.loss, 1.0), (found.grad_norm, expected.grad_norm, 4.0)];
        for (value, wanted, slack) in pairs {
            let error = (value.unwrap() / wanted.unwrap() - 1.0).abs();
            assert!(error < slack * tolerance, "{found:?} against {expected:?}");
        }
    }
    Ok(())
}

#[track_caller]
fn assert_replicas_agree(trainer: &mut Trainer, rank: usize, name: &str) -> Result<()> {
    let own = trainer.checksum()?.to_le_bytes().to_vec();
    assert_eq!(from_rank_0(rank, &format!("{name} checksum"), || Ok(own.clone()))?, own);
    Ok(())
}

#[test]
fn the_host_waits_for_the_device_once_a_step() {
    on_ranks(2, |rank| {
        let mut trainer = pair(&job(Fp16), rank, "id")?;
        for is_alone in [false, true] {
            if is_alone {
                trainer.join(Box::new(Solo), 0)?;
            }
            steps(&mut trainer, 1)?;
            let before = emulator().host_waits(rank as u8).len();
            let overflows: u32 = steps(&mut trainer, 3)?.iter().map(|it| it.overflows).sum();
            let waits = emulator().host_waits(rank as u8).split_off(before);
            assert_eq!((waits.len(), overflows), (3, 0), "{waits:?}");
        }
        Ok(())
    });
}

#[test]
fn muon_lamb_adamw_and_uni_cores_adam_follow_the_reference_with_the_same_bits_on_unlike_cards() {
    on_cards(&[(0, 80), (1, 90)], &[], 2, |rank| {
        let uni_core = OptimizerSpec::uni_core(1e-2, 2, Schedule::Constant);
        let adamw = OptimizerSpec {
            algorithm: coord_job::Algorithm::AdamW,
            schedule: Schedule::Wsd { floor: 0.1, decay_steps: 3 },
            ..OptimizerSpec::google(1e-2, 1)
        };
        let muon =
            OptimizerSpec { algorithm: coord_job::Algorithm::Muon, z_loss: 1e-2, ..adamw.clone() };
        for (name, precision, optimizer) in [
            ("muon", F32, muon.clone()),
            ("muon-16", Bf16, OptimizerSpec { learning_rate: 1e-3, ..muon }),
            ("adamw", F32, adamw),
            ("lamb", F32, OptimizerSpec::nvidia_lamb(5e-2, 1)),
            ("adam", Bf16, OptimizerSpec { weight_decay: 0.1, ..uni_core }),
        ] {
            let mut job = job(precision);
            job.recipe.optimizer = optimizer;
            let mut trainer = pair(&job, rank, name)?;
            assert_follows_the_reference(&steps(&mut trainer, 5)?, &job)?;
            assert_replicas_agree(&mut trainer, rank, name)?;
        }
        Ok(())
    });
}

/// On like cards, of which the second may run its check first.
fn muon_takes_batches(variables: &[(&str, &str)], checks: bool, expected: bool) {
    on_cards(&[(0, 80), (1, 80)], variables, 2, |rank| {
        let mut job = job(F32);
        job.recipe.optimizer = OptimizerSpec {
            algorithm: coord_job::Algorithm::Muon,
            ..OptimizerSpec::google(1e-2, 1)
        };
        let mut backend = CudaBackend::new(rank)?;
        if checks && rank == 1 {
            backend.check()?;
        }
        let mut trainer = Blocks::new(&job).feed_on(&job, backend)?;
        trainer.initialize(None)?;
        join(&mut trainer, rank, "id", &Abort::default())?;
        let counts = || {
            ["multiplied a batch", "launched portable_product"]
                .map(|it| emulator().events(it).len())
        };
        let [batches, portable] = counts();
        assert_follows_the_reference(&steps(&mut trainer, 3)?, &job)?;
        let [more_batches, more_portable] = counts();
        assert_eq!((more_batches > batches, more_portable), (expected, portable));
        assert_replicas_agree(&mut trainer, rank, "id")
    });
}

#[test]
fn muon_multiplies_matrices_of_one_shape_as_a_batch() {
    muon_takes_batches(&[], false, true);
}

#[test]
fn muon_multiplies_them_one_by_one_if_cublaslt_offers_no_algorithm() {
    muon_takes_batches(&[("COORD_EMULATOR_NO_BATCHES", "1")], false, false);
}

#[test]
fn no_rank_takes_batches_once_the_check_of_one_has_rejected_them() {
    muon_takes_batches(&[("COORD_EMULATOR_WRONG_BATCHES", "1")], true, false);
}

#[test]
fn an_overflow_repeats_the_step_and_the_scale_survives_a_checkpoint_and_a_join() {
    on_ranks(2, |rank| {
        let loss_scaling = LossScaling { initial: 2_f64.powi(21), window: 3 };
        let job = Job { loss_scaling, ..job(Fp16) };
        let mut trainer = pair(&job, rank, "first")?;
        let mut metrics = steps(&mut trainer, 2)?;
        let checkpoint = tempfile::tempdir()?;
        trainer.snapshot()?.write(checkpoint.path())?;
        metrics.extend(steps(&mut trainer, 6)?);
        assert_follows_the_reference(&metrics, &job)?;
        assert_replicas_agree(&mut trainer, rank, "first")?;

        // The scale of each step, before its own overflows.
        let tried = |it: &StepMetrics| it.loss_scale.unwrap() * f64::from(1 << it.overflows);
        assert!(metrics[0].overflows > 0 && tried(&metrics[0]) == loss_scaling.initial);
        let grows = |pair: &[StepMetrics]| tried(&pair[1]) == 2.0 * pair[0].loss_scale.unwrap();
        assert!(metrics.windows(2).any(grows), "{metrics:?}");

        if rank == 0 {
            trainer.restore(checkpoint.path())?;
        } else {
            trainer.forget();
        }
        join(&mut trainer, rank, "second", &Abort::default())?;
        assert_eq!(steps(&mut trainer, 6)?, metrics[2..]);
        Ok(())
    });
}

#[test]
fn a_loss_that_is_not_finite_is_a_skip_and_no_overflow() {
    on_ranks(1, |rank| {
        let mut job = job(Fp16);
        job.recipe.optimizer = OptimizerSpec::google(1e6, 0);
        let mut trainer = trainer(&job, rank)?;
        trainer.join(Box::new(Solo), 0)?;
        let first = steps(&mut trainer, 1)?.remove(0);
        let before = trainer.checksum()?;
        for step in steps(&mut trainer, 2)? {
            assert_eq!(
                (step.skipped, step.overflows, step.loss_scale),
                (true, 0, first.loss_scale)
            );
        }
        assert!(!first.skipped && trainer.checksum()? == before);
        Ok(())
    });
}

/// Runs `work`, and triggers `abort` from another thread once `is_stuck`.
fn aborting<T>(abort: &Abort, is_stuck: impl Fn() -> bool + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        scope.spawn(move || {
            while !is_stuck() && !abort.is_triggered() {
                thread::sleep(Duration::from_millis(2));
            }
            abort.trigger();
        });
        let result = work();
        abort.trigger();
        result
    })
}

#[test]
fn a_step_that_is_aborted_or_cut_off_changes_nothing_and_training_goes_on() {
    on_ranks(2, |rank| {
        let job = job(Bf16);
        let mut undisturbed = pair(&job, rank, "undisturbed")?;
        let expected = steps(&mut undisturbed, 4)?;
        let mut trainer = trainer(&job, rank)?;
        let mut found = Vec::new();
        for fault in [Fault::Absent, Fault::CutOff] {
            let abort = Abort::default();
            join(&mut trainer, rank, &format!("{fault:?}"), &abort)?;
            found.extend(steps(&mut trainer, 1)?);
            let before = (trainer.completed_steps(), trainer.checksum()?);
            let armed = format!("armed {fault:?}");
            from_rank_0(1 - rank, &armed, || {
                emulator().fail_once(1, fault);
                Ok(Vec::new())
            })?;
            // A cut link is reported. Only an abort ends the wait for a rank that is absent.
            let is_stuck = || matches!(fault, Fault::Absent) && emulator().has_struck(1, fault);
            let error = failure(aborting(&abort, is_stuck, || steps(&mut trainer, 1)));
            assert!(error.contains("abort") || error.contains("collective failed"), "{error}");
            trainer.leave();
            trainer.settle()?;
            assert_eq!((trainer.completed_steps(), trainer.checksum()?), before);
        }
        join(&mut trainer, rank, "mended", &Abort::default())?;
        found.extend(steps(&mut trainer, 2)?);
        assert_eq!((found, trainer.checksum()?), (expected, undisturbed.checksum()?));
        Ok(())
    });
}

#[test]
fn a_step_that_a_peers_abort_has_garbled_is_not_taken() {
    on_cards(&[(0, 80), (1, 80)], &[("COORD_EMULATOR_ABORT_GARBLES", "1")], 2, |rank| {
        let mut trainer = pair(&job(F32), rank, "id")?;
        steps(&mut trainer, 1)?;
        let before = (trainer.completed_steps(), trainer.checksum()?);
        from_rank_0(1 - rank, "armed", || {
            emulator().fail_once(1, Fault::CutOff);
            Ok(Vec::new())
        })?;
        let error = failure(steps(&mut trainer, 1));
        assert!(error.contains(["another rank aborted", "a collective failed"][rank]), "{error}");
        assert_eq!((trainer.completed_steps(), trainer.checksum()?), before);
        Ok(())
    });
}

#[test]
fn a_wait_for_a_rank_that_never_joins_can_be_aborted() {
    on_ranks(2, |rank| {
        let mut trainer = trainer(&job(F32), rank)?;
        if rank == 0 {
            let abort = Abort::default();
            let has_begun = || emulator().folder().join("lonely").exists();
            let joined = aborting(&abort, has_begun, || join(&mut trainer, 0, "lonely", &abort));
            assert!(failure(joined).contains("aborted"));
        }
        join(&mut trainer, rank, "second", &Abort::default())?;
        assert_follows_the_reference(&steps(&mut trainer, 1)?, &job(F32))
    });
}
