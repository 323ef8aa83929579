use std::fs;
use std::time::Duration;

use anyhow::Result;
use coord_collective::{Collective, Exchange, Mark, Solo};
use coord_compute::Buffer;
use coord_compute::reference::Reference;
use coord_job::{Job, Precision, Refusal};
use coord_trainer::Requests;

use crate::rig::{Blocks, alone, hold_out, job, saved, state, steps, train, trainers};
use crate::threads::on_each;

#[test]
fn a_job_that_cannot_run_is_refused_before_it_starts() {
    let check = |change: fn(&mut Job), expected: &str| {
        let mut job = job(&[50], 4);
        change(&mut job);
        let error = Blocks::new(&job).feed_on(&job, Reference::default()).err().unwrap();
        assert!(error.is::<Refusal>() && error.to_string().contains(expected), "{error}");
    };
    check(|job| job.recipe.global_batch = 0, "--train_batch_size");
    check(|job| job.recipe.data.shards[0].records = 0, "no records");
    check(|job| job.recipe.data.features.clear(), "lack input_ids");
    check(|job| job.evaluation = Some(crate::rig::first_batches(job, 8, 0)), "--max_eval_steps");
    check(|job| job.precision = Precision::Bf16, "--precision f32");
    check(|job| hold_out(job, &[0]), "held-out shards hold no records");
    let lacking_features = |job: &mut Job| {
        hold_out(job, &[5]);
        job.evaluation.as_mut().unwrap().held_out.as_mut().unwrap().features.clear();
    };
    check(lacking_features, "in the held-out shards");
}

#[test]
fn a_rank_that_missed_the_end_of_an_all_reduce_catches_up_to_the_same_bits() {
    let job = job(&[50], 4);
    let mut ranks = trainers(&job, 2);
    let outcomes = on_each(&mut ranks, |trainer, mut collective| {
        if collective.rank() == 0 {
            // The weights' broadcast and two steps.
            collective.successes = 3;
        }
        trainer.join(Box::new(collective), 0).unwrap();
        steps(trainer, 2);
        let before = state(trainer);
        let failed = trainer.step(Requests::default()).is_err();
        if failed {
            assert!(trainer.step(Requests::default()).unwrap_err().to_string().contains("join"));
        }
        (failed, state(trainer) == before, trainer.completed_steps())
    });
    assert_eq!(outcomes, [(true, true, Some(2)), (false, false, Some(3))]);
    assert_eq!(train(&mut ranks, 1, 3), train(&mut trainers(&job, 2), 0, 6)[3..]);
}

#[test]
fn a_broken_transfer_leaves_state_only_where_it_was_the_sources_already() {
    let mut ranks = trainers(&job(&[50], 4), 3);
    train(&mut ranks, 0, 2);
    train(&mut ranks[..2], 0, 1);
    let steps = on_each(&mut ranks, |trainer, mut collective| {
        collective.successes = 1;
        trainer.join(Box::new(collective), 0).unwrap_err();
        trainer.completed_steps()
    });
    assert_eq!(steps, [Some(3), Some(3), None]);
    assert!(ranks[2].snapshot().is_err());
    let errors = on_each(&mut ranks, |trainer, collective| {
        trainer.join(Box::new(collective), 2).unwrap_err().to_string()
    });
    assert!(errors.iter().all(|error| error.contains("rank 2") && error.contains("has none")));
}

#[test]
fn starting_over_forgets_the_moments() {
    let job = job(&[50], 4);
    let mut ranks = trainers(&job, 2);
    let expected = train(&mut ranks, 0, 3);
    ranks[0].initialize(None).unwrap();
    assert_eq!(train(&mut ranks, 0, 3), expected);
}

#[test]
fn all_ranks_skip_a_step_whose_gradient_is_not_finite() {
    let job = job(&[50], 4);
    let mut ranks = trainers(&job, 2);
    let outcomes = on_each(&mut ranks, |trainer, collective| {
        trainer.join(Box::new(Poisoned { inner: collective, steps: 0 }), 0).unwrap();
        steps(trainer, 2);
        let before = state(trainer);
        let skipped = steps(trainer, 1).remove(0);
        assert!(state(trainer) == before);
        (skipped, steps(trainer, 1).remove(0))
    });
    assert_eq!(outcomes[0], outcomes[1]);
    let (skipped, next) = &outcomes[0];
    assert_eq!((skipped.step, skipped.skipped, skipped.grad_norm), (3, true, None));
    assert_eq!((next.step, next.skipped), (4, false));
    assert_eq!(next.batch_digest, train(&mut trainers(&job, 1), 0, 4)[3].batch_digest);
}

/// Puts a NaN into the third step's gradients on rank 1.
struct Poisoned<C> {
    inner: C,
    steps: usize,
}

impl<C: Collective> Collective for Poisoned<C> {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn world_size(&self) -> usize {
        self.inner.world_size()
    }

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        if (self.rank(), self.steps) == (1, 2) {
            values.host_write::<f32>()?[0] = f32::NAN;
        }
        self.inner.start(exchange, values)
    }

    fn mark(&mut self) -> Result<Mark> {
        self.inner.mark()
    }

    fn wait_for(&mut self, mark: Mark) -> Result<Duration> {
        self.inner.wait_for(mark)
    }

    fn wait(&mut self) -> Result<()> {
        self.steps += 1;
        self.inner.wait()
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        self.inner.sum_counters(counters)
    }

    fn broadcast(&mut self, values: &Buffer, root: usize) -> Result<()> {
        self.inner.broadcast(values, root)
    }
}

#[test]
fn a_checkpoint_that_cannot_be_resumed_leaves_the_state_alone() {
    let job = job(&[50], 4);
    let mut trainer = alone(Blocks::new(&job).feed(&job));
    let checkpoint = saved(&mut trainer);
    steps(&mut trainer, 1);
    let weights = checkpoint.path().join("model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(weights, bytes).unwrap();
    assert!(trainer.restore(checkpoint.path()).unwrap_err().to_string().contains("damaged"));

    let manifest = checkpoint.path().join("checkpoint.json");
    let text = fs::read_to_string(&manifest).unwrap();
    fs::write(manifest, text.replace("\"order_version\": 1", "\"order_version\": 2")).unwrap();
    let error = trainer.restore(checkpoint.path()).unwrap_err();
    assert!(error.is::<Refusal>() && error.to_string().contains("version 2 of the data order"));

    trainer.join(Box::new(Solo), 0).unwrap();
    assert_eq!(steps(&mut trainer, 1)[0].step, 2);
}
