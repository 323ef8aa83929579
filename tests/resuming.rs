//! Jobs that are stopped or fail, and go on from their checkpoints.

mod support;

use std::fs;

use rustix::process::Signal;
use serde_json::Value;
use support::{Sandbox, assert_same_run, is_gone, wait_until};

/// No test lets this finish. The rate does not depend on the step count, so a job can be stopped at
/// any step and then given an end just after it.
const ENDLESS: &str =
    "--num_train_steps 100000000 --lr_scheduler fixed --num_warmup_steps 100 --learning_rate 1e-3";

fn last_step(sandbox: &Sandbox, job: &str) -> usize {
    sandbox.status(job)["step"].as_u64().unwrap() as usize
}

#[test]
fn stopping_and_resuming_gives_the_bits_of_not_stopping() {
    let sandbox = Sandbox::with_shards(3);
    let mut launch = sandbox.start_launch(&format!("--output_dir paused --ranks 3 {ENDLESS}"));
    let pids = sandbox.await_steps(&mut launch, "paused", 5);
    assert_eq!(sandbox.status("paused")["state"], "running");
    let stop = sandbox.coord("stop paused").succeeds();
    launch.wait().succeeds();
    let stopped_at = last_step(&sandbox, "paused");
    assert_eq!(stop.stdout, format!("stopped at step {stopped_at}\n"));
    assert_eq!(sandbox.metrics("paused").len(), stopped_at);
    assert!(!sandbox.path("paused/final").exists());
    assert!(pids.into_iter().all(is_gone));

    let end = stopped_at + 10;
    for job in ["paused", "straight"] {
        sandbox
            .launch(&format!("--output_dir {job} --ranks 3 {ENDLESS} --num_train_steps {end}"))
            .succeeds();
    }
    assert_same_run(&sandbox.metrics("paused"), &sandbox.metrics("straight"), 0.0);
    for file in ["final/model.safetensors", &format!("checkpoint-{end}/optimizer.safetensors")] {
        assert!(
            sandbox.read(&format!("paused/{file}")) == sandbox.read(&format!("straight/{file}")),
            "{file}"
        );
    }
}

#[test]
fn a_job_resumes_on_other_ranks_from_its_newest_whole_checkpoint() {
    let sandbox = Sandbox::with_shards(3);
    let job = "--output_dir out --num_train_steps 20 --save_checkpoints_steps 8";
    sandbox.launch(&format!("{job} --ranks 2")).succeeds();
    let undisturbed = sandbox.metrics("out");
    fs::remove_dir_all(sandbox.path("out/checkpoint-20")).unwrap();
    let mut moments = sandbox.read("out/checkpoint-16/optimizer.safetensors");
    *moments.last_mut().unwrap() ^= 1;
    sandbox.write("out/checkpoint-16/optimizer.safetensors", moments);

    sandbox
        .launch(&format!("{job} --ranks 3"))
        .exits(0, &["passing over out/checkpoint-16", "resuming from out/checkpoint-8"]);
    let resumed = sandbox.metrics("out");
    assert_same_run(&resumed, &undisturbed, 1e-4);
    assert_eq!((&resumed[7]["world_size"], &resumed[8]["world_size"]), (&2.into(), &3.into()));
    assert_eq!(coord_checkpoint::verify(&sandbox.path("out/checkpoint-16")).unwrap(), 16);

    assert!(sandbox.path("out/passed-over-checkpoint-16/model.safetensors").exists());

    sandbox.launch(job).exits(0, &["resuming from out/checkpoint-20"]);
    assert_eq!(sandbox.metrics("out"), resumed);
    sandbox
        .launch(&format!("{job} --num_train_steps 10"))
        .refused(&["checkpoint-20 is past --num_train_steps 10"]);
}

#[test]
fn signals_save_and_stop() {
    let sandbox = Sandbox::with_shards(2);
    for (job, signal) in [("interrupted", Signal::INT), ("terminated", Signal::TERM)] {
        let mut launch = sandbox.start_launch(&format!(
            "--output_dir {job} --ranks 2 {ENDLESS} --save_checkpoints_steps 100000000"
        ));
        sandbox.await_steps(&mut launch, job, 1);
        launch.signal(Signal::USR1);
        wait_until("a checkpoint", || {
            sandbox.list(job).iter().any(|name| name.starts_with("checkpoint-"))
        });
        let steps = sandbox.metrics(job).len();
        sandbox.await_steps(&mut launch, job, steps + 2);
        launch.signal(signal);
        launch.wait().succeeds();
        assert_eq!(sandbox.status(job)["state"], "stopped");
        let step = last_step(&sandbox, job);
        assert_eq!(
            coord_checkpoint::verify(&sandbox.path(format!("{job}/checkpoint-{step}"))).unwrap(),
            step as u64
        );
    }
}

#[test]
fn a_damaged_record_met_later_stops_the_job_and_spares_the_checkpoint() {
    let sandbox = Sandbox::with_shards(16);
    let job = "--output_dir out --train_batch_size 1 --save_checkpoints_steps 20";
    sandbox.launch(&format!("{job} --num_train_steps 2")).succeeds();

    // Shards with a manifest are not read before they are needed, which for this one is some time.
    let name = "shards/shard-00007.tfrecord";
    let mut shard = sandbox.read(name);
    let second_record = u64::from_le_bytes(shard[..8].try_into().unwrap()) as usize + 16;
    shard[second_record + 20] ^= 1;
    sandbox.write(name, shard);

    let ended = sandbox.launch(&format!("{job} --num_train_steps 5000"));
    ended.exits(1, &[&format!("{name}: byte offset {second_record}")]);
    assert!(sandbox.metrics("out").len() > 2);
    assert_eq!(sandbox.status("out")["state"], "failed");
    for name in sandbox.list("out").into_iter().filter(|name| name.starts_with("checkpoint-")) {
        coord_checkpoint::verify(&sandbox.path("out").join(name)).unwrap();
    }
}

#[test]
fn a_whole_record_that_makes_no_sense_is_named_too() {
    let sandbox = Sandbox::new();
    let mut shard = Vec::new();
    let mut offset = 0;
    for masked_position in [1, 2, 3] {
        offset = shard.len();
        let mut record = coord_records::example::Builder::new();
        record
            .int64s("input_ids", &[2, 9, 3, 0])
            .int64s("input_mask", &[1, 1, 1, 0])
            .int64s("segment_ids", &[0; 4]);
        record.int64s("masked_lm_positions", &[masked_position]).int64s("masked_lm_ids", &[9]);
        record.floats("masked_lm_weights", &[1.0]).int64s("next_sentence_labels", &[0]);
        coord_records::Writer::new(&mut shard).write(&record.finish()).unwrap();
    }
    sandbox.write("odd.tfrecord", shard);
    let ended = sandbox
        .coord("launch --input_file odd.tfrecord --bert_config_file bert.json --output_dir out");
    ended.exits(1, &[&format!("odd.tfrecord: byte offset {offset}: masked_lm_positions holds 3")]);
}

/// A job stopped at step 2, and in `continued/` what its release went on to compute.
fn stored_job(version: u32) -> Sandbox {
    let sandbox = Sandbox::new();
    let mut copy = sandbox.command("cp", "-R");
    let root = env!("CARGO_MANIFEST_DIR");
    copy.arg(format!("{root}/tests/fixtures/job-version-{version}/.")).arg(".");
    sandbox.spawn(copy).wait().succeeds();
    assert_eq!(sandbox.status("job")["step"], 2);
    sandbox
}

#[test]
fn job_folders_of_format_versions_2_and_3_resume() {
    // The release that stored version 2 evaluated the first records.
    for (version, flags) in [(2, "--eval_order sequential"), (3, "")] {
        let sandbox = stored_job(version);
        let field = |file: &str, key: &str| {
            serde_json::from_slice::<Value>(&sandbox.read(file)).unwrap()[key].take()
        };
        let (name, id) = (field("job/cluster.json", "job"), field("job/job.json", "id"));
        sandbox
            .coord(&format!("launch --config job/coord.toml --num_train_steps 4 {flags}"))
            .exits(0, &["resuming from job/checkpoint-2"]);
        assert_same_run(&sandbox.metrics("job"), &sandbox.metrics("continued"), 1e-4);
        assert_eq!(field("job/cluster.json", "job"), name);
        assert_eq!(field("job/checkpoint-4/checkpoint.json", "job") == id, version == 3);

        let [ours, stored] =
            ["job", "continued"].map(|job| sandbox.json_lines(&format!("{job}/evaluations.jsonl")));
        assert_eq!((ours.len(), stored.len()), (2, 2));
        for (ours, stored) in ours.iter().zip(&stored) {
            let ratio = ours["loss"].as_f64().unwrap() / stored["loss"].as_f64().unwrap();
            assert!((ratio - 1.0).abs() < 1e-4, "{ours} against {stored}");
        }
    }
}

#[test]
fn a_job_folder_of_format_version_1_resumes() {
    let sandbox = stored_job(1);
    sandbox.coord("launch --num_train_steps 4").exits(0, &["resuming from job/checkpoint-2"]);
    assert_same_run(&sandbox.metrics("job"), &sandbox.metrics("continued"), 1e-4);
}

#[test]
fn a_folder_without_a_whole_checkpoint_is_not_trained_over() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir out --num_train_steps 3").succeeds();
    let model = sandbox.read("out/final/model.safetensors");
    let again =
        || sandbox.launch("--output_dir out --num_train_steps 4").refused(&["no whole checkpoint"]);
    sandbox.write("out/checkpoint-3/config.json", "{}");
    again();
    fs::remove_dir_all(sandbox.path("out/checkpoint-3")).unwrap();
    again();
    assert_eq!(sandbox.read("out/final/model.safetensors"), model);
    assert_eq!(
        (sandbox.metrics("out").len(), &sandbox.status("out")["state"]),
        (3, &"finished".into())
    );
}

#[test]
fn a_stop_waits_neither_for_a_host_nor_for_an_evaluation() {
    let sandbox = Sandbox::with_shards(2);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.write("hosts.txt", format!("127.0.0.1 port={}", silent.local_addr().unwrap().port()));
    let launch = sandbox.start_launch("--output_dir early --nodes hosts.txt");
    let _dialled = silent.accept().unwrap();
    launch.signal(Signal::TERM);
    launch.wait().exits(0, &["stopped before training began"]);
    assert_eq!(sandbox.status("early")["state"], "stopped");

    let launch = sandbox.start_launch(
        "--output_dir late --ranks 2 --num_train_steps 2 --do_eval --max_eval_steps 1000000000 \
         --eval_order sequential",
    );
    wait_until("the last checkpoint", || sandbox.path("late/checkpoint-2").exists());
    assert_eq!(sandbox.coord("stop late").succeeds().stdout, "stopped at step 2\n");
    launch.wait().succeeds();
}

#[test]
fn a_job_that_has_diverged_fails() {
    let sandbox = Sandbox::with_shards(2);
    let ended =
        sandbox.launch("--output_dir out --ranks 2 --learning_rate 1e30 --num_train_steps 100000");
    let metrics = sandbox.metrics("out");
    let first = metrics.iter().find(|step| step["skipped"] == true).unwrap();
    assert!(first["grad_norm"].is_null());
    ended.exits(1, &[&format!("has not been finite since step {}", first["step"])]);
    assert!(!sandbox.path("out/final").exists());
}
