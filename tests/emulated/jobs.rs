//! The real programs on emulated GPUs.

use crate::cluster::Cluster;
use crate::emulator::{Card, Emulator, uuid};
use crate::refusals::Machine;
use crate::support::{Ended, SMALL_JOB, Sandbox, Worker, assert_same_run};

/// The card that each rank joined NCCL on, as the stand-in saw it, and the cards that computed.
#[track_caller]
fn assert_ranks_ran_on(emulator: &Emulator, cards: &[u8]) {
    let joined = |(rank, &card)| format!("{rank} joined on {}", uuid(card));
    // An evaluation has a communicator of its own.
    let mut joins = emulator.events("rank ");
    joins.dedup();
    assert_eq!(joins, cards.iter().enumerate().map(joined).collect::<Vec<_>>());
    let mut used: Vec<_> = cards.iter().map(|&card| uuid(card)).collect();
    used.sort();
    assert_eq!(emulator.events("kernels ran on "), used);
}

#[test]
fn two_hosts_with_two_gpus_each_give_the_cpus_losses() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)], &[(2, 86), (3, 90)]]);
    let Cluster { sandbox, emulator, .. } = &cluster;
    let flags = "--precision f32 --num_train_steps 20 --do_eval --max_eval_steps 2";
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
    sandbox
        .launch("--output_dir next --nodes hosts.txt --num_train_steps 1 --precision f32")
        .succeeds();
    assert!(!compiled.is_empty());
    assert_eq!(emulator.events("compiled for "), compiled, "the workers keep compiled kernels");
}

#[test]
fn without_nccl_the_cards_meet_on_the_ring() {
    let machine = Machine::with(&[(0, 80), (1, 80)]).with_broken("libnccl").set("COORD_NCCL", 0);
    let Machine { sandbox, emulator, .. } = &machine;
    sandbox.launch("--output_dir cpu --num_train_steps 4").succeeds();
    for (job, flags, tolerance) in
        [("whole", "--precision f32", 1e-4), ("sharded", "--zero_stage 3 --state_copies 1", 3e-2)]
    {
        let line = format!("launch {SMALL_JOB} --output_dir {job} --num_train_steps 4 {flags}");
        machine.coord(&line).succeeds();
        assert_same_run(&sandbox.metrics(job), &sandbox.metrics("cpu"), tolerance);
    }
    let mut used = emulator.events("kernels ran on ");
    used.dedup();
    assert_eq!((used, emulator.events("rank ")), (vec![uuid(0), uuid(1)], vec![]));

    let other = Emulator::new();
    let with_nccl = Worker::start(other.on_host(sandbox.worker_command("a", ""), &[(2, 80)]));
    let mut without = other.on_host(sandbox.worker_command("b", ""), &[(3, 80)]);
    without.env("COORD_NCCL", "0");
    let without = Worker::start(without);
    sandbox.write_hosts(&[&with_nccl, &without]);
    sandbox
        .launch("--output_dir mixed --nodes hosts.txt --num_train_steps 1")
        .refused(&[&format!("uses NCCL and {} does not", without.name())]);
}

#[test]
fn a_launch_warns_once_that_unlike_cards_slow_muon_down() {
    for (second, warnings) in [(80, 0), (90, 1)] {
        let flags = "--output_dir job --num_train_steps 1 --optimizer muon";
        let ended = Machine::with(&[(0, 80), (1, second)])
            .coord(&format!("launch {SMALL_JOB} {flags}"))
            .succeeds();
        assert_eq!(ended.stderr.matches("slower matrix product").count(), warnings);
    }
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

/// A slip that leaves the numbers plausible: GELU's slope is off by a few percent.
fn with_a_wrong_kernel(cards: &[Card]) -> Machine {
    Machine::with(cards)
        .set("COORD_EMULATOR_REPLACE", "SQRT_TWO_OVER_PI * x, bell")
        .set("COORD_EMULATOR_WITH", "0.9f * SQRT_TWO_OVER_PI * x, bell")
}

#[test]
fn a_wrong_kernel_stops_the_job_before_step_1() {
    let phrases = ["Emulated sm_80", "before step 1", "linear_backward"];
    with_a_wrong_kernel(&[(0, 80)]).refuses("--precision f32", &phrases);
}

#[test]
fn check_gpu_tries_each_precision_of_each_gpu() {
    let machine = Machine::with(&[(0, 75), (1, 120)]);
    let stdout = machine.coord("check-gpu --depth quick").succeeds().stdout;
    let (turing, blackwell) = stdout.split_once(&format!("{}: Emulated sm_120", uuid(1))).unwrap();
    let passed = |text: &str| {
        ["f32", "bf16", "fp16"].map(|name| text.contains(&format!("ok      {name} attention")))
    };
    assert_eq!((passed(turing), passed(blackwell)), ([true, false, true], [true; 3]));
    machine.coord("check-gpu --precision bf16").refused(&["sm_75", "--precision fp16"]);
}

#[test]
fn check_gpu_goes_on_past_a_failure() {
    let ended =
        with_a_wrong_kernel(&[(0, 80), (1, 80)]).coord("check-gpu --precision f32 --depth quick");
    let stdout = ended.exits(1, &["2 of 2 GPUs failed"]).stdout;
    let (_, after) = stdout.rsplit_once("FAILED  f32 linear_backward").unwrap();
    assert!(after.contains("ok      f32 "), "{stdout}");
}

#[test]
fn the_launchs_nccl_settings_reach_the_ranks_unless_a_worker_has_its_own() {
    let own = |worker: &mut std::process::Command| _ = worker.env("NCCL_SOCKET_IFNAME", "ib0");
    let Cluster { sandbox, emulator, .. } =
        &Cluster::start_in(Sandbox::with_shards(2), &[&[(0, 80), (1, 80)]], own);
    let flags = "--output_dir out --nodes hosts.txt --num_train_steps 1 --precision f32";
    let mut launch = sandbox.command(
        env!("CARGO_BIN_EXE_coord"),
        &format!("launch {} {flags}", crate::support::SMALL_JOB),
    );
    launch.envs([("NCCL_SOCKET_IFNAME", "eth0"), ("NCCL_ALGO", "Tree"), ("NCCL_HOSTID", "laptop")]);
    sandbox.spawn(launch).wait().succeeds();
    let settings = emulator.events("setting ").join(" ");
    assert!(
        settings.contains("NCCL_ALGO=Tree") && settings.contains("NCCL_SOCKET_IFNAME=ib0"),
        "{settings}"
    );
    assert!(!settings.contains("laptop"), "{settings}");
}
