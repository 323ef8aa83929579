//! The real programs on emulated GPUs.

use std::path::Path;

use crate::cluster::Cluster;
use crate::emulator::{Emulator, libraries, uuid};
use crate::support::{Ended, SMALL_JOB, Sandbox, Worker, assert_same_run};

const COORD: &str = env!("CARGO_BIN_EXE_coord");

/// A slip that leaves the numbers plausible: GELU's slope is off by a few percent.
const WRONG_KERNEL: [(&str, &str); 2] = [
    ("COORD_EMULATOR_REPLACE", "fmaf(0.5f * SQRT_TWO_OVER_PI * x"),
    ("COORD_EMULATOR_WITH", "fmaf(0.6f * SQRT_TWO_OVER_PI * x"),
];

/// The card that each rank joined NCCL on, as the stand-in saw it, and the cards that computed.
#[track_caller]
fn assert_ranks_ran_on(emulator: &Emulator, cards: &[u8]) {
    let joined = |(rank, &card)| format!("{rank} joined on {}", uuid(card));
    assert_eq!(emulator.events("rank "), cards.iter().enumerate().map(joined).collect::<Vec<_>>());
    let mut used: Vec<_> = cards.iter().map(|&card| uuid(card)).collect();
    used.sort();
    assert_eq!(emulator.events("kernels ran on "), used);
}

#[test]
fn two_hosts_with_two_gpus_each_give_the_cpus_losses() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)], &[(2, 86), (3, 90)]]);
    let Cluster { sandbox, emulator, .. } = &cluster;
    let flags = "--num_train_steps 20 --do_eval --max_eval_steps 2";
    sandbox.launch(&format!("--output_dir cpu {flags}")).succeeds();
    sandbox.launch(&format!("--output_dir gpu --nodes hosts.txt {flags}")).succeeds();

    assert_same_run(&sandbox.metrics("gpu"), &sandbox.metrics("cpu"), 1e-4);
    assert_ranks_ran_on(emulator, &[0, 1, 2, 3]);
    let results = |job| -> Vec<f64> {
        let text = String::from_utf8(sandbox.read(&format!("{job}/eval_results.txt"))).unwrap();
        text.lines().map(|line| line.split_once(" = ").unwrap().1.parse().unwrap()).collect()
    };
    assert_eq!(results("gpu").len(), 6);
    for (found, expected) in results("gpu").into_iter().zip(results("cpu")) {
        assert!((found - expected).abs() <= 1e-4 * expected, "{found} against {expected}");
    }

    let compiled = emulator.events("compiled for ");
    sandbox.launch("--output_dir next --nodes hosts.txt --num_train_steps 1").succeeds();
    assert!(!compiled.is_empty());
    assert_eq!(emulator.events("compiled for "), compiled, "the workers keep compiled kernels");
}

/// Launches one step on a worker that has three cards and inherited `visible`.
fn launch_inheriting(visible: &str, last_architecture: u32) -> (Emulator, Ended) {
    let (sandbox, emulator) = (Sandbox::with_shards(3), Emulator::new());
    let cards = [(0, 80), (1, 80), (2, last_architecture)];
    let mut command = emulator.on_host(sandbox.worker_command("a", ""), &cards);
    command.env("CUDA_VISIBLE_DEVICES", visible);
    let worker = Worker::start(command);
    sandbox.write_hosts(&[&worker]);
    let flags = "--output_dir job --nodes hosts.txt --device cuda --num_train_steps 1";
    (emulator, sandbox.launch(flags))
}

#[test]
fn a_worker_keeps_to_the_gpus_that_it_inherited() {
    let by_name = format!("{},{}", uuid(1), &uuid(0)[..8]);
    // In the last, CUDA numbers the faster card first although it is last on the bus.
    for (visible, architecture, cards) in
        [("2,0,7,1", 80, [2, 0]), (&by_name, 80, [1, 0]), ("0,1", 90, [2, 0])]
    {
        let (emulator, ended) = launch_inheriting(visible, architecture);
        ended.succeeds();
        assert_ranks_ran_on(&emulator, &cards);
    }
    let (emulator, ended) = launch_inheriting("", 80);
    ended.refused(&["GPU"]);
    assert_ranks_ran_on(&emulator, &[]);
}

fn launch_locally(cards: &[(u8, u32)], variables: &[(&str, &str)]) -> (Sandbox, Ended) {
    let (sandbox, emulator) = (Sandbox::with_shards(1), Emulator::new());
    let line = format!("launch {SMALL_JOB} --output_dir job --num_train_steps 2");
    let mut command = emulator.on_host(sandbox.command(COORD, &line), cards);
    command.envs(variables.iter().copied());
    let ended = sandbox.spawn(command).wait();
    (sandbox, ended)
}

#[test]
fn a_wrong_kernel_stops_the_job_before_step_1() {
    let (sandbox, ended) = launch_locally(&[(0, 80)], &WRONG_KERNEL);
    ended.refused(&["Emulated sm_80", "before step 1", "linear_backward"]);
    assert!(sandbox.metrics("job").is_empty());
}

#[test]
fn a_gpu_that_cannot_be_used_is_never_replaced_by_the_cpu() {
    let cuda_13 = libraries(13).display().to_string();
    let too_new = [("LD_LIBRARY_PATH", cuda_13.as_str()), ("COORD_EMULATOR_NVRTC", "13")];
    for (architecture, variables, cause) in [
        (80, &[("COORD_EMULATOR_DRIVER_MISMATCH", "1")][..], "driver/library version mismatch"),
        (80, &[("CUDA_VISIBLE_DEVICES", "0,0")], "twice"),
        (70, &too_new, "those of CUDA 12"),
    ] {
        let (sandbox, ended) = launch_locally(&[(0, architecture)], variables);
        ended.refused(&[cause]);
        assert!(sandbox.metrics("job").is_empty());
    }
}

fn gpu_check(cards: &[(u8, u32)], variables: &[(&str, &str)]) -> Ended {
    let (sandbox, emulator) = (Sandbox::new(), Emulator::new());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/bench/gpu-check");
    let mut command = emulator.on_host(sandbox.command(script, ""), cards);
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    let flags = "--bert_config_file bert.json --vocab_file vocab.txt --max_seq_length 32 \
        --dupe_factor 1 --train_batch_size 4 --num_train_steps 3";
    command.arg(Path::new(COORD).parent().unwrap()).args(flags.split_whitespace());
    command.envs(variables.iter().copied()).env("TMPDIR", sandbox.path(""));
    sandbox.spawn(command).wait()
}

#[test]
fn the_gpu_check_passes_on_every_gpu() {
    let stdout = gpu_check(&[(0, 75), (1, 120)], &[]).succeeds().stdout;
    for phrase in [
        &format!("{}: Emulated sm_75", uuid(0)),
        &format!("{}: Emulated sm_120", uuid(1)),
        "ok      attention",
        "ok      all GPUs give the CPU's losses",
    ] {
        assert!(stdout.contains(phrase), "{phrase:?} is not in:\n{stdout}");
    }
}

#[test]
fn the_gpu_check_goes_on_past_a_failure() {
    let stdout = gpu_check(&[(0, 80)], &WRONG_KERNEL).exits(1, &["1 of 1 GPUs failed"]).stdout;
    for phrase in [
        "FAILED  linear_backward",
        "FAILED  every operation agrees",
        "ok      the CPU trains",
        "FAILED  one GPU gives the CPU's losses",
        "skipped NCCL",
    ] {
        assert!(stdout.contains(phrase), "{phrase:?} is not in:\n{stdout}");
    }
}
