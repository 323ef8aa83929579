//! Jobs that run to their end, through the real programs.

mod exports;
mod support;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::process::Command;

use serde_json::Value;
use support::{SMALL_JOB, Sandbox, assert_same_run};

fn mean_loss(steps: &[Value]) -> f64 {
    steps.iter().map(|step| step["masked_lm_loss"].as_f64().unwrap()).sum::<f64>()
        / steps.len() as f64
}

/// `eval_results.txt`, which must have Google's keys in Google's order.
fn evaluation(sandbox: &Sandbox, job: &str) -> HashMap<String, f64> {
    let text = String::from_utf8(sandbox.read(&format!("{job}/eval_results.txt"))).unwrap();
    let lines: Vec<_> = text.lines().map(|line| line.split_once(" = ").unwrap()).collect();
    let keys = [
        "global_step",
        "loss",
        "masked_lm_accuracy",
        "masked_lm_loss",
        "next_sentence_accuracy",
        "next_sentence_loss",
    ];
    assert_eq!(lines.iter().map(|(key, _)| *key).collect::<Vec<_>>(), keys);
    lines.into_iter().map(|(key, value)| (key.into(), value.parse().unwrap())).collect()
}

#[test]
fn raw_chinese_text_becomes_a_model_with_its_tokenizer() {
    let sandbox = Sandbox::new();
    sandbox.write("语料 一.txt", include_str!("../samples/chinese.txt"));
    let ended = sandbox
        .coord(
            "launch --input_file 语料*.txt --output_dir 模型 --arch bert_tiny --max_seq_length 32 --train_batch_size 16 \
             --num_train_steps 60 --num_warmup_steps 5 --learning_rate 2e-3 --do_eval --max_eval_steps 4",
        )
        .exits(0, &["step 60/60", "tokens/s", "left"]);
    assert_eq!(ended.stdout, "模型/final\n");
    assert_eq!(
        sandbox.list("模型/final"),
        ["README.md", "config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt"]
    );

    let vocabulary = String::from_utf8(sandbox.read("模型/final/vocab.txt")).unwrap();
    let tokens: HashSet<_> = vocabulary.lines().collect();
    let han = include_str!("../samples/chinese.txt")
        .chars()
        .filter(|character| ('\u{4e00}'..='\u{9fff}').contains(character));
    assert!(han.clone().count() > 1000);
    assert!(han.into_iter().all(|character| tokens.contains(&*character.to_string())));

    let metrics = sandbox.metrics("模型");
    let uniform = (tokens.len() as f64).ln();
    assert!((mean_loss(&metrics[..1]) / uniform - 1.0).abs() < 0.02);
    assert!(mean_loss(&metrics[50..]) < 0.93 * uniform);

    assert_eq!(evaluation(&sandbox, "模型")["global_step"], 60.0);
    assert_eq!(sandbox.status("模型")["state"], "finished");
}

#[test]
fn gradients_in_bf16_round_nothing_else() {
    let sandbox = Sandbox::with_shards(3);
    let [exact, rounded] = ["f32", "bf16"].map(|wire| {
        let flags = format!("--output_dir {wire} --allreduce_precision {wire}");
        sandbox.launch(&format!("{flags} --ranks 2 --num_train_steps 8")).succeeds();
        sandbox.metrics(wire)
    });
    assert_eq!(rounded[0]["loss"], exact[0]["loss"]);
    assert_ne!(rounded[0]["grad_norm"], exact[0]["grad_norm"]);
    assert_same_run(&rounded, &exact, 1e-2);
}

#[test]
fn shared_memory_can_be_turned_off_and_changes_no_bit() {
    let sandbox = Sandbox::with_shards(3);
    let launch = |setting: &str| {
        let line =
            format!("launch {SMALL_JOB} --output_dir {setting} --ranks 3 --num_train_steps 4");
        let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), &line);
        command.env("COORD_SHARED_MEMORY", setting);
        sandbox.spawn(command).wait()
    };
    let [with, without] = ["1", "0"].map(|setting| {
        launch(setting).succeeds();
        sandbox.read(&format!("{setting}/final/model.safetensors"))
    });
    assert!(with == without);
    launch("off").refused(&["COORD_SHARED_MEMORY", "0 for TCP"]);
}

#[test]
fn any_number_of_ranks_or_micro_batches_gives_the_same_run() {
    let sandbox = Sandbox::with_shards(3);
    sandbox.launch("--output_dir one --num_train_steps 20").succeeds();
    let expected = sandbox.metrics("one");
    let digests: HashSet<_> =
        expected.iter().map(|step| step["batch_digest"].as_str().unwrap()).collect();
    assert_eq!(digests.len(), 20);
    for (job, flags, world_size) in [
        ("two", "--ranks 2", 2),
        ("three", "--ranks=3", 3),
        ("pieces", "--ranks 2 --micro-batch-size 2", 2),
    ] {
        sandbox.launch(&format!("--output_dir {job} --num_train_steps 20 {flags}")).succeeds();
        assert_same_run(&sandbox.metrics(job), &expected, 1e-4);
        assert!(sandbox.metrics(job).iter().all(|step| step["world_size"] == world_size));
    }
    sandbox.launch("--output_dir reseeded --num_train_steps 1 --seed 2").succeeds();
    assert_ne!(sandbox.metrics("reseeded")[0]["batch_digest"], expected[0]["batch_digest"]);
}

#[test]
fn two_workers_train_with_no_shared_files() {
    let sandbox = Sandbox::with_shards(4);
    sandbox.coord("keys cluster").succeeds();
    // Relative paths mean nothing in the workers' working folder.
    fs::create_dir(sandbox.path("elsewhere")).unwrap();
    let workers = [("a", 2, "cluster"), ("b", 1, "cluster/worker")].map(|(name, slots, keys)| {
        let mut command =
            sandbox.worker_command(name, &format!("--cpu-slots {slots} --keys ../{keys}"));
        command.current_dir(sandbox.path("elsewhere"));
        support::Worker::start(command)
    });
    sandbox.write_hosts(&[&workers[0], &workers[1]]);
    let job = "--num_train_steps 12 --save_checkpoints_steps 5 --do_eval --max_eval_steps 3";
    sandbox
        .launch(&format!("--output_dir spread --nodes hosts.txt --keys cluster/coordinator {job}"))
        .succeeds();
    sandbox.launch(&format!("--output_dir local {job}")).succeeds();
    assert_same_run(&sandbox.metrics("spread"), &sandbox.metrics("local"), 1e-4);

    let status = sandbox.status("spread");
    let hosts: Vec<_> = status["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| rank["host"].as_str().unwrap())
        .collect();
    assert_eq!(hosts, [workers[0].name(), workers[0].name(), workers[1].name()]);
    assert_eq!((&status["state"], &status["step"]), (&"finished".into(), &12.into()));
    let expected = [
        ".coord-lock",
        ".coord-page",
        "checkpoint-10",
        "checkpoint-12",
        "checkpoint-5",
        "cluster.json",
        "coord.toml",
        "eval_results.txt",
        "evaluations.jsonl",
        "events.jsonl",
        "final",
        "input-files.json",
        "job.json",
        "logs",
        "metrics.jsonl",
        "status.json",
    ];
    assert_eq!(sandbox.list("spread"), expected);
    let events = sandbox.json_lines("spread/events.jsonl");
    let kinds: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    let count = |kind| kinds.iter().filter(|&&other| other == kind).count();
    assert_eq!((count("join"), count("checkpoint"), kinds.last()), (3, 3, Some(&"finished")));
    for name in ["a", "b"] {
        assert_eq!(
            sandbox.list(&format!("elsewhere/{name}")),
            ["block-cache", "jobs-1", "worker.lock"]
        );
        assert!(sandbox.list(&format!("elsewhere/{name}/jobs-1")).is_empty());
        assert!(!sandbox.list(&format!("elsewhere/{name}/block-cache")).is_empty());
    }

    // The workers are free again, and now serve the blocks from their caches.
    sandbox
        .launch(&format!("--output_dir again --nodes hosts.txt --keys cluster {job}"))
        .succeeds();
    assert_eq!(
        sandbox.read("again/final/model.safetensors"),
        sandbox.read("spread/final/model.safetensors")
    );
}

#[test]
fn a_host_is_sent_only_about_its_share_of_the_data() {
    let sandbox = Sandbox::with_shards(16);
    let workers = ["a", "b"].map(|name| sandbox.worker(name, "--cpu-slots 1"));
    sandbox.write_hosts(&[&workers[0], &workers[1]]);
    sandbox
        .launch("--output_dir out --nodes hosts.txt --train_batch_size 2 --num_train_steps 3")
        .succeeds();
    for name in ["a", "b"] {
        assert!((1..=9).contains(&sandbox.list(&format!("{name}/block-cache")).len()));
    }
}

#[test]
fn a_saved_model_is_a_starting_point_and_can_be_evaluated_alone() {
    let sandbox = Sandbox::with_shards(2);
    sandbox
        .launch("--output_dir first --num_train_steps 30 --do_eval --max_eval_steps 5")
        .succeeds();
    let evaluate = "launch --input_file shards --do_eval --max_eval_steps 5 --threads 1";
    sandbox
        .coord(&format!("{evaluate} --output_dir second --init_checkpoint first/final"))
        .succeeds();
    let trained = evaluation(&sandbox, "first");
    let assert_same_results = |job: &str, step: f64| {
        for (key, value) in evaluation(&sandbox, job) {
            let expected = if key == "global_step" { step } else { trained[&key] };
            assert!(
                (value - expected).abs() <= 1e-5 * expected,
                "{key}: {value} against {expected}"
            );
        }
    };
    assert_same_results("second", 0.0);
    assert!(!sandbox.path("second/final").exists());

    fs::remove_file(sandbox.path("first/eval_results.txt")).unwrap();
    sandbox
        .coord(&format!("{evaluate} --output_dir first --bert_config_file bert.json"))
        .succeeds();
    assert_same_results("first", 30.0);
    assert_eq!(sandbox.metrics("first").len(), 30);
}

#[test]
fn settings_may_stand_in_coord_toml_and_flags_win() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.coord(&format!("launch {SMALL_JOB} --output_dir flags --num_train_steps 3")).succeeds();
    sandbox.write(
        "coord.toml",
        "\u{feff}input_file = [\"shards/*.tfrecord\"]\r\noutput-dir = \"file\"\r\narch = \"bert_large\"\r\n\
         train_batch_size = 7\r\nlearning_rate = 1e-3\r\nnum_warmup_steps = 2\r\nnum_train_steps = 900\r\ndo_eval = false\r\n",
    );
    sandbox.coord("launch --num-train-steps=3 --bert_config_file bert.json").succeeds();
    assert_same_run(&sandbox.metrics("file"), &sandbox.metrics("flags"), 0.0);

    sandbox.write("coord.toml", "arch = \"bert_tiny\"\n\nbatch = 3\n");
    sandbox.coord("launch").refused(&["coord.toml:3", "batch is not a flag"]);
    sandbox.write("coord.toml", "seed = \"many\"\n");
    sandbox.coord("launch").refused(&["coord.toml:1", "many"]);
}

#[test]
fn bf16_on_the_cpu_stays_near_f32_and_a_resumed_job_keeps_it() {
    let sandbox = Sandbox::with_shards(1);
    for steps in [3, 6] {
        sandbox.launch(&format!("--output_dir f32 --num_train_steps {steps}")).succeeds();
    }
    sandbox.launch("--output_dir bf16 --num_train_steps 3 --precision bf16").exits(0, &[", bf16"]);
    sandbox.launch("--output_dir bf16 --num_train_steps 6").exits(0, &[", bf16", "goes on in it"]);
    let (exact, rounded) = (sandbox.metrics("f32"), sandbox.metrics("bf16"));
    assert_same_run(&rounded, &exact, 1e-2);
    assert_ne!(rounded[0]["grad_norm"], exact[0]["grad_norm"]);
}

#[test]
fn the_default_thread_count_keeps_to_the_processors_that_are_allowed() {
    let sandbox = Sandbox::with_shards(1);
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let first_number_of = |field| {
        let rest = status.split_once(field).unwrap().1.trim_start();
        rest.split(|c: char| !c.is_ascii_digit()).next().unwrap()
    };
    // Only this thread is bound, and the launch inherits that.
    let words = ["-pc", first_number_of("Cpus_allowed_list:"), first_number_of("\nPid:")];
    assert!(Command::new("taskset").args(words).output().unwrap().status.success());
    let flags = SMALL_JOB.replace("--threads 1", "--output_dir job --num_train_steps 1");
    sandbox.coord(&format!("launch {flags}")).exits(0, &[", 1 thread)"]);
}
