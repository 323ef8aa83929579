//! Sharded state over NCCL.

use std::fs;

use anyhow::Result;
use coord_collective::nccl::{self, Nccl};
use coord_collective::{Abort, Collective, Solo};
use coord_cuda::CudaBackend;
use coord_job::Precision::{Bf16, F32, Fp16};
use coord_job::{
    Algorithm, Job, LossScaling, MemberId, Ownership, Resharding, StateVersion, StepMetrics,
    ZeroStage,
};
use coord_trainer::{Source, Trainer};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::emulator::Fault;
use crate::ranks::{PATIENT, emulator, from_rank_0, on_cards};
use crate::refusals::Machine;
use crate::step::{assert_follows_the_reference, steps};
use crate::support::{Sandbox, job, send_signal};
use crate::toy::{self, Blocks};

/// `rank` among `ranks`, in a communicator that is told from others by `name`.
fn join(job: &Job, [rank, ranks]: [usize; 2], copies: usize, name: &str) -> Result<Trainer> {
    let backend = CudaBackend::with_precision(rank, job.precision)?;
    let collective: Box<dyn Collective> = if ranks == 1 {
        Box::new(Solo)
    } else {
        let id = from_rank_0(rank, name, nccl::unique_id)?;
        let mut nccl = Nccl::connect(&backend, &id, rank, ranks, PATIENT, Abort::default())?;
        if job.allreduce_precision == Bf16 {
            nccl.prepare_rounding(&backend)?;
        }
        Box::new(nccl)
    };
    let mut trainer = Blocks::new(job).feed_on(job, backend)?;
    let pieces = trainer.pieces().count();
    let members = Vec::from_iter((0..ranks as u32).map(|slot| MemberId { host: 0, slot }));
    let resharding = Resharding {
        version: StateVersion { generation: 1, step: 0 },
        ownership: Ownership::new(&vec![1; pieces], &members, copies),
        senders: vec![None; pieces],
    };
    trainer.join_sharded(collective, 0, &resharding, Source::Start(None))?;
    Ok(trainer)
}

fn train(job: &Job, place: [usize; 2], copies: usize, name: &str) -> Result<Vec<StepMetrics>> {
    steps(&mut join(job, place, copies, name)?, 3)
}

#[test]
fn pieces_that_are_written_straight_from_the_card_are_those_of_a_copy_on_the_host() {
    on_cards(&[(0, 80), (1, 80)], &[], 2, |rank| {
        let job = Job { zero_stage: ZeroStage::Full, ..toy::job(&[50], 6) };
        for copies in [1, 2] {
            let mut trainer = join(&job, [rank, 2], copies, &copies.to_string())?;
            steps(&mut trainer, 3)?;
            let snapshot = trainer.snapshot()?;
            assert_eq!(snapshot.is_on_device(), copies == 1);
            trainer.write(&snapshot, &emulator().folder().join(format!("part-{copies}")))?;
            // The other rank has written too by the end of this.
            steps(&mut trainer, 1)?;
        }
        // A sum of two numbers has the same bits in either order.
        let weights =
            |copies| fs::read(emulator().folder().join(format!("part-{copies}/model.safetensors")));
        assert!(weights(1)? == weights(2)?);
        Ok(())
    });
}

fn on_one_to_five_cards(algorithm: Algorithm) {
    on_cards(&[(0, 80), (1, 80), (2, 80), (3, 80), (4, 80)], &[], 5, |rank| {
        let mut job = toy::job(&[50], 6);
        job.recipe.optimizer.algorithm = algorithm;
        job.recipe.optimizer.warmup_steps = 0;
        for ranks in rank + 1..=5 {
            for stage in [ZeroStage::Optimizer, ZeroStage::Full] {
                for copies in 1..=ranks.min(2) {
                    let sharded = Job { zero_stage: stage, ..job.clone() };
                    let found = train(
                        &sharded,
                        [rank, ranks],
                        copies,
                        &format!("{ranks}{stage:?}{copies}"),
                    )?;
                    assert_follows_the_reference(&found, &job)?;
                }
            }
        }
        Ok(())
    });
}

#[test]
fn adamw_follows_one_unsharded_rank() {
    on_one_to_five_cards(Algorithm::AdamW);
}

#[test]
fn lamb_follows_one_unsharded_rank() {
    on_one_to_five_cards(Algorithm::Lamb);
}

#[test]
fn muon_follows_one_unsharded_rank() {
    on_one_to_five_cards(Algorithm::Muon);
}

#[test]
fn sixteen_bits_follow_it_too_through_overflows_and_rounded_sums() {
    on_cards(&[(0, 80), (1, 90), (2, 80)], &[], 3, |rank| {
        let job = Job { micro_batch: Some(2), ..toy::job(&[50], 7) };
        let loss_scaling = LossScaling { initial: (1 << 22) as f64, ..LossScaling::default() };
        let cases = [
            (Bf16, Bf16, ZeroStage::Full, 1),
            (Fp16, F32, ZeroStage::Full, 2),
            (Fp16, Bf16, ZeroStage::Optimizer, 1),
        ];
        for (index, (precision, allreduce_precision, zero_stage, copies)) in
            cases.into_iter().enumerate()
        {
            let job = Job { precision, allreduce_precision, loss_scaling, ..job.clone() };
            let found =
                train(&Job { zero_stage, ..job.clone() }, [rank, 3], copies, &index.to_string())?;
            assert_eq!(found[0].overflows > 0, precision == Fp16);
            assert_follows_the_reference(&found, &Job { allreduce_precision: F32, ..job })?;
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_is_killed_or_whose_gpu_is_lost_or_hangs_gets_its_pieces_back() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)], &[(2, 80)]]);
    let flags =
        "--nodes hosts.txt --precision f32 --zero_stage 3 --min_ranks 3 --heartbeat_timeout 4";
    let mut job = job::Job::start(&cluster.sandbox, flags);
    let mut pids = job.trains_on(3, &[]);
    for (rank, fault) in [(2, None), (0, Some(Fault::Lost)), (1, Some(Fault::Hung))] {
        match fault {
            Some(fault) => cluster.emulator.fail_once(rank as u8, fault),
            None => send_signal(pids[rank], Signal::KILL),
        }
        pids = job.trains_on(3, &pids[rank..=rank]);
        assert_eq!(job.events("loss").last().unwrap()["rank"], rank);
    }
    assert!(job.events("loss").len() == 3 && job.events("rewound").is_empty());
    job.ends_with_the_same_bits(flags);
}

/// Its state takes 21 MiB with AdamW in bf16.
fn write_model(sandbox: &Sandbox) -> &'static str {
    let config = json!({
        "model_type": "llama", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 256,
        "num_hidden_layers": 7, "num_attention_heads": 2, "num_key_value_heads": 1,
        "tie_word_embeddings": false,
    });
    sandbox.write("model.json", config.to_string());
    "--model_config model.json --max_seq_length 8 --train_batch_size 4 --optimizer adamw --recompute_activations"
}

/// The smallest card, in MiB, on which `coord plan` takes these sizes of shards.
fn card_for(sandbox: &Sandbox, model: &str, flags: &str) -> (u64, Value) {
    let plan = |size: u64| {
        let ended = sandbox.coord(&format!("plan {model} --memory {size}MiB --json {flags}"));
        serde_json::from_str::<Value>(&ended.stdout).unwrap()
    };
    let allocated = plan(1000)["memory"]["allocated"].as_u64().unwrap();
    let size = (allocated * 4 / 3).div_ceil(1 << 20);
    (size, plan(size))
}

#[test]
fn a_launch_shards_as_little_as_fits_and_takes_the_memory_that_was_planned() {
    for (stage, copies) in [(1, 2), (3, 2), (3, 1)] {
        let machine = Machine::with(&[(0, 80), (1, 80), (2, 80), (3, 80)]);
        let model = write_model(&machine.sandbox);
        let wish = format!("--gpus 4 --zero_stage {stage} --state_copies {copies}");
        let (size, plan) = card_for(&machine.sandbox, model, &wish);
        let machine =
            machine.set("COORD_EMULATOR_MEMORY_MIB", size).set("COORD_EMULATOR_RECORD_MEMORY", 1);
        let launch =
            format!("launch --input_file sample.txt {model} --num_train_steps 1 --output_dir out");
        machine.coord(&format!("{launch} --zero_stage 0")).refused(&["MiB"]);
        let said = format!("(stage {stage}), with {}", ["one copy", "two copies"][copies - 1]);
        machine.coord(&launch).exits(0, &[&said]);

        let used = (0..4).map(|card| machine.emulator.memory_in_use(card)).max().unwrap();
        let [planned, scratch] =
            ["allocated", "scratch"].map(|it| plan["memory"][it].as_u64().unwrap());
        // cuBLASLt's workspace dwarfs so small a model, so the bound is on the rest.
        assert!(used.abs_diff(planned) < (planned - scratch) / 50, "{used} bytes, against {plan}");
    }
}

#[test]
fn ranks_that_cannot_hold_two_copies_hold_one_and_then_save_and_wait() {
    let sandbox = Sandbox::new();
    let model = write_model(&sandbox);
    let (size, _) = card_for(&sandbox, model, "--gpus 4 --hosts 4 --zero_stage 3 --state_copies 2");
    let mut cluster =
        Cluster::start_in(sandbox, &[&[(0, 80)], &[(1, 80)], &[(2, 80)], &[(3, 80)]], |worker| {
            worker.env("COORD_EMULATOR_MEMORY_MIB", size.to_string());
        });
    let flags = format!(
        "launch --nodes hosts.txt --input_file sample.txt {model} --output_dir out {}",
        job::ENDLESS
    );
    let (sandbox, workers) = (&cluster.sandbox, &mut cluster.workers);
    let mut launch = sandbox.start_coord(&flags);
    let mut await_line = |phrase: &str| {
        crate::support::wait_until(phrase, || {
            launch.assert_running();
            launch.stderr().contains(phrase)
        })
    };
    await_line("step 1/");
    workers.pop();
    await_line("These ranks hold one copy");
    sandbox.write_hosts(&[&workers[0]]);
    await_line("does not fit the 1 rank");
    let last = sandbox.metrics("out").len() as u64;
    assert_eq!(
        coord_checkpoint::verify(&sandbox.path(format!("out/checkpoint-{last}"))).unwrap(),
        last
    );
}
