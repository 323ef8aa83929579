//! A job's checkpoints, ranks and records are its own, whatever is copied or damaged around it.

use std::fs;

use serde_json::Value;

use crate::support::job::Job;
use crate::support::{Sandbox, assert_same_run, is_gone};

fn copy(sandbox: &Sandbox, from: &str, to: &str) {
    // A live job's scratch files come and go under `cp`, which then fails but has copied the rest.
    sandbox.spawn(sandbox.command("cp", &format!("-R {from} {to}"))).wait();
    assert!(sandbox.path(to).exists());
}

fn edit_json(sandbox: &Sandbox, name: &str, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&sandbox.read(name)).unwrap();
    change(&mut value);
    sandbox.write(name, value.to_string());
}

#[test]
fn another_jobs_checkpoint_is_neither_resumed_nor_removed() {
    let sandbox = Sandbox::with_shards(1);
    // Not even one with the same settings, since it may have started from other weights.
    sandbox.launch("--output_dir other --num_train_steps 9 --save_checkpoints_steps 2").succeeds();
    sandbox.launch("--output_dir out --num_train_steps 5").succeeds();
    copy(&sandbox, "other/checkpoint-2", "out/checkpoint-2");
    copy(&sandbox, "other/checkpoint-9", "out/checkpoint-9");
    let longer = "--output_dir out --num_train_steps 12 --keep_checkpoint_max 1";
    sandbox.launch(longer).refused(&["out/checkpoint-9 was saved by another job"]);
    assert_eq!(sandbox.metrics("out").len(), 5);

    for (job, weights) in [("a", "out"), ("b", "out/checkpoint-5")] {
        let flags = format!("--output_dir {job} --num_train_steps 1 --init_checkpoint {weights}");
        sandbox.launch(&flags).succeeds();
    }
    assert_same_run(&sandbox.metrics("a"), &sandbox.metrics("b"), 0.0);

    fs::remove_dir_all(sandbox.path("out/checkpoint-9")).unwrap();
    sandbox.launch(longer).exits(0, &["resuming from out/checkpoint-5"]);
    assert!(
        sandbox.path("out/checkpoint-2").exists() && !sandbox.path("out/checkpoint-5").exists()
    );
}

#[test]
fn a_damaged_tokenizer_is_a_damaged_checkpoint() {
    let sandbox = Sandbox::with_shards(1);
    let job = "--output_dir out --num_train_steps 4 --save_checkpoints_steps 2";
    sandbox.launch(job).succeeds();
    let manifest: Value =
        serde_json::from_slice(&sandbox.read("out/checkpoint-4/checkpoint.json")).unwrap();
    let mut names = sandbox.list("out/checkpoint-4");
    names.retain(|name| manifest["files"].get(name).is_none());
    assert_eq!(names, ["checkpoint.json"]);

    sandbox.write("out/checkpoint-4/vocab.txt", sandbox.read("vocab.txt").to_ascii_uppercase());
    sandbox.launch(job).exits(0, &["vocab.txt is damaged", "resuming from out/checkpoint-2"]);
    assert_eq!(sandbox.read("out/checkpoint-4/vocab.txt"), sandbox.read("vocab.txt"));
}

#[test]
fn a_copy_of_a_folder_leaves_the_originals_ranks_alone() {
    let sandbox = Sandbox::with_shards(2);
    let workers = ["one", "two"].map(|name| sandbox.worker(name, "--cpu_slots 1"));
    sandbox.write_hosts(&workers.each_ref());
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    copy(&sandbox, "out", "copy");
    copy(&sandbox, "out", "second");
    sandbox.coord("stop copy").exits(0, &["copy is a copy of", "left alone"]);
    // As `cp -al` makes one.
    fs::create_dir(sandbox.path("linked")).unwrap();
    for name in [".coord-lock", "cluster.json", "job.json", "status.json"] {
        fs::hard_link(sandbox.path("out").join(name), sandbox.path("linked").join(name)).unwrap();
    }
    sandbox.coord("stop linked").refused(&["linked is a copy of", "left alone"]);

    // As on another machine under the same path, where only the workers can tell.
    copy(&sandbox, "out", "far");
    edit_json(&sandbox, "far/cluster.json", |record| record["written_in"] = Value::Null);
    sandbox.coord("stop far").exits(1, &["they belong to the job in", "which is running"]);
    assert_eq!(job.trains_on(2, &[]), pids);

    job.kill_coordinator();
    sandbox.coord("stop copy").succeeds();
    let flags = format!("--output_dir copy --nodes hosts.txt {}", crate::support::job::ENDLESS);
    sandbox.launch(&flags).refused(&["the worker is busy"]);
    assert!(!pids.iter().copied().any(is_gone));

    // The original is the same folder under any name.
    fs::rename(sandbox.path("out"), sandbox.path("renamed")).unwrap();
    sandbox.coord("stop copy").exits(0, &["left alone"]);
    sandbox.coord("stop second").exits(0, &["left alone"]);
    sandbox.launch(&flags.replace("copy", "second")).refused(&["the worker is busy"]);
    sandbox.coord("stop renamed").exits(0, &["is saved on its hosts"]);
    assert!(pids.into_iter().all(is_gone));
}

#[test]
fn a_damaged_or_deleted_cluster_record_is_made_again_and_costs_no_step() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("one", "--cpu_slots 2");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    sandbox.write("out/cluster.json", &sandbox.read("out/cluster.json")[..20]);
    sandbox.coord("stop out").exits(1, &["out/cluster.json is damaged", "`coord launch` again"]);
    job.launch_again("");
    assert_eq!(job.trains_on(2, &[]), pids);
    job.kill_coordinator();
    fs::remove_file(sandbox.path("out/cluster.json")).unwrap();
    job.launch_again("");
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn steps_that_the_metrics_have_lost_are_named() {
    let sandbox = Sandbox::with_shards(1);
    let keep_lines = |keep: &dyn Fn(u64) -> bool| {
        let kept =
            sandbox.metrics("out").into_iter().filter(|it| keep(it["step"].as_u64().unwrap()));
        sandbox.write("out/metrics.jsonl", kept.map(|it| format!("{it}\n")).collect::<String>());
    };
    let told = || {
        let events = sandbox.json_lines("out/events.jsonl");
        events.iter().filter(|event| event["event"] == "metrics_missing").count()
    };
    sandbox.launch("--output_dir out --num_train_steps 6").succeeds();
    sandbox.launch("--output_dir out --num_train_steps 8").succeeds();
    assert_eq!(told(), 0);
    keep_lines(&|step| step <= 3);
    let longer = |steps| sandbox.launch(&format!("--output_dir out --num_train_steps {steps}"));
    longer(10).exits(0, &["out/metrics.jsonl has lost steps 4 to 8"]);
    assert_eq!(told(), 1);
    keep_lines(&|step| step != 2);
    longer(11).exits(0, &["has lost 6 of the steps up to 10"]);
}
