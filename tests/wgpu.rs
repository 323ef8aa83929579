//! The real programs on a wgpu adapter. Without a GPU, Mesa's lavapipe is one.
#![cfg(feature = "wgpu")]

mod support;

use rustix::process::Signal;
use serde_json::Value;
use support::job::Job;
use support::{SMALL_JOB, Sandbox, assert_same_run, send_signal};

/// Each offers the machine's adapter, so one GPU serves for two ranks.
fn two_workers(sandbox: &Sandbox) -> [support::Worker; 2] {
    let workers = ["a", "b"].map(|name| sandbox.worker(name, "--device wgpu"));
    sandbox
        .write("hosts.txt", workers.each_ref().map(|it| it.hosts_line() + " slots=1\n").concat());
    workers
}

#[test]
#[ignore = "it needs an adapter"]
fn bert_on_two_ranks_gives_the_cpus_run_though_one_is_killed() {
    let sandbox = Sandbox::with_shards(2);
    let _workers = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --device wgpu --min_ranks 2");
    let victim = job.trains_on(2, &[])[1];
    assert!(job.status()["ranks"][1]["device"].as_str().unwrap().starts_with("wgpu-"));
    send_signal(victim, Signal::KILL);
    job.trains_on(2, &[victim]);
    let metrics = job.stop();
    let steps = metrics.len().min(100);
    let flags = format!("--output_dir cpu {} --num_train_steps {steps}", support::job::ENDLESS);
    sandbox.launch(&flags).succeeds();
    assert_same_run(&metrics[..steps], &sandbox.metrics("cpu"), 1e-4);
    sandbox.launch(&format!("{flags} --nodes hosts.txt")).refused(&["To move it"]);
}

#[test]
#[ignore = "it needs an adapter"]
fn llama_on_two_sharded_ranks_gives_the_cpus_run_and_resumes_on_its_kind_of_device() {
    let sandbox = Sandbox::new();
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    let _workers = two_workers(&sandbox);
    let launch = |flags: &str| {
        sandbox.coord(&format!(
            "launch --input_file sample.txt --vocab_file vocab.txt --arch llama_tiny --optimizer muon \
             --model_changes {{\"hidden_size\":32,\"intermediate_size\":48}} --max_seq_length 80 --train_batch_size 3 \
             --learning_rate 3e-3 --lr_scheduler fixed --num_warmup_steps 0 --do_eval=false {flags}"
        ))
    };
    launch("--output_dir cpu --num_train_steps 6").succeeds();
    launch(
        "--output_dir gpu --num_train_steps 4 --nodes hosts.txt --zero_stage 3 --state_copies 1",
    )
    .succeeds();
    launch("--output_dir gpu --num_train_steps 6 --ranks 1")
        .exits(0, &["so far trained with --device wgpu"]);
    assert!(sandbox.status("gpu")["ranks"][0]["device"].as_str().unwrap().starts_with("wgpu-"));
    assert_eq!(sandbox.metrics("gpu")[3]["world_size"], 2);
    assert_same_run(&sandbox.metrics("gpu"), &sandbox.metrics("cpu"), 1e-4);
}

#[test]
#[ignore = "it needs an adapter"]
fn the_doctor_lists_adapters_and_software_is_taken_only_when_asked_for() {
    let sandbox = Sandbox::with_shards(2);
    let report: Value =
        serde_json::from_str(&sandbox.coord("doctor --json --timeout 60").stdout).unwrap();
    let adapters = report["hosts"][0]["adapters"].as_array().unwrap();
    let name = adapters[0]["name"].as_str().unwrap();
    assert!(sandbox.coord("doctor --timeout 60").stdout.contains(name));

    let dry_run = format!("launch {SMALL_JOB} --output_dir job --num_train_steps 1 --dry_run");
    sandbox
        .coord(&format!("{dry_run} --device wgpu --precision bf16"))
        .refused(&["f32 or fp16 only"]);
    if adapters.iter().all(|it| it["kind"] == "software") && report["hosts"][0]["gpus"][0].is_null()
    {
        let mut unasked = sandbox.command(env!("CARGO_BIN_EXE_coord"), &dry_run);
        unasked.env_remove("CUDA_VISIBLE_DEVICES");
        assert!(sandbox.spawn(unasked).wait().succeeds().stdout.contains("CPU, 1 thread"));
        let asked = sandbox.coord(&format!("{dry_run} --device wgpu --ranks 2"));
        assert_eq!(asked.exits(0, &["a software adapter"]).stdout.matches(name).count(), 2);
    }
}

#[test]
fn what_wgpu_cannot_do_is_refused() {
    let sandbox = Sandbox::with_shards(1);
    let launch = format!("launch {SMALL_JOB} --output_dir job --num_train_steps 1 --device wgpu");
    let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), &launch);
    command.env("WGPU_BACKEND", "noop");
    sandbox.spawn(command).wait().refused(&["--device wgpu finds no GPU", "mesa-vulkan-drivers"]);

    let worker = sandbox.worker("a", "--cpu_slots 1");
    sandbox.write_hosts(&[&worker]);
    sandbox
        .coord(&format!("{launch} --nodes hosts.txt"))
        .refused(&["coord-worker with --device wgpu"]);
    let both = sandbox.worker_command("b", "--device wgpu --cpu_slots 1");
    let mut without = sandbox.worker_command("c", "--device wgpu");
    without.env("WGPU_BACKEND", "noop");
    let without = support::Worker::start(without);
    sandbox.write_hosts(&[&without]);
    let report = sandbox.coord("doctor --nodes hosts.txt --timeout 60").exits(1, &[]).stdout;
    assert!(report.contains("mesa-vulkan-drivers") && !report.contains("--cpu_slots"), "{report}");
    sandbox.spawn(both).wait().refused(&["Give only one"]);
    sandbox.coord("run --device wgpu -- true").refused(&["is for `coord launch`"]);
}
