//! A live job's folder is renamed, emptied or deleted, and its work is saved all the same.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::job::ENDLESS;
use crate::support::{Running, Sandbox, Worker, assert_same_run, wait_until};

/// From raw text, so that its shards lie in the folder too. The paths are absolute, and the worker
/// caches nothing.
struct Live {
    launch: Running,
    flags: String,
    _worker: Option<Worker>,
}

fn start(sandbox: &Sandbox, folder: &str, is_local: bool) -> Live {
    // A local job writes and reads directly, so this one covers streaming.
    let worker =
        (!is_local).then(|| sandbox.worker("worker", "--cpu_slots 1 --cache_gib 0 --stream_only"));
    worker.iter().for_each(|worker| sandbox.write_hosts(&[worker]));
    let flags = format!(
        "launch --input_file sample.txt --bert_config_file bert.json --train_batch_size 7 \
         --dupe_factor 2 --threads 1 {ENDLESS} {}",
        if is_local { "" } else { "--nodes hosts.txt" }
    );
    let path = sandbox.path(folder);
    let mut launch = sandbox.start_coord(&format!("{flags} --output_dir {}", path.display()));
    sandbox.await_steps(&mut launch, folder, 3);
    launch.signal(Signal::USR1);
    await_event(sandbox, &mut launch, folder, "checkpoint");
    Live { launch, flags, _worker: worker }
}

fn await_event(sandbox: &Sandbox, launch: &mut Running, folder: &str, kind: &str) {
    wait_until(kind, || {
        launch.assert_running();
        let events = sandbox.json_lines(&format!("{folder}/events.jsonl"));
        events.iter().any(|event| event["event"] == kind)
    });
}

/// The job may be writing into it meanwhile.
fn delete(sandbox: &Sandbox, folder: &str) {
    wait_until("the deletion", || fs::remove_dir_all(sandbox.path(folder)).is_ok());
}

fn contents(sandbox: &Sandbox, folder: &str) -> (Vec<String>, Vec<Value>, Vec<u8>) {
    let model = sandbox.read(&format!("{folder}/final/model.safetensors"));
    (sandbox.list(folder), sandbox.metrics(folder), model)
}

impl Live {
    /// Ctrl-C saves the last step in `folder`, from where the job goes on as if undisturbed.
    #[track_caller]
    fn saves_into(self, sandbox: &Sandbox, folder: impl FnOnce() -> String) {
        self.launch.signal(Signal::INT);
        self.launch.wait().succeeds();
        let folder = folder();
        let step = sandbox.metrics(&folder).len();
        assert_eq!(sandbox.status(&folder)["step"], step);
        let go_on = |folder: &str| {
            let end = step + 2;
            sandbox.coord(&format!("{} --output_dir {folder} --num_train_steps {end}", self.flags))
        };
        go_on(&folder).exits(0, &[&format!("resuming from {folder}/checkpoint-{step}")]);
        go_on("calm").succeeds();
        assert_same_run(&sandbox.metrics(&folder), &sandbox.metrics("calm"), 0.0);
    }
}

fn a_renamed_folder_is_followed(is_local: bool) {
    let sandbox = Sandbox::with_shards(1);
    let mut live = start(&sandbox, "runs/job", is_local);
    fs::rename(sandbox.path("runs/job"), sandbox.path("runs/first")).unwrap();
    sandbox.launch("--output_dir runs/job --num_train_steps 2 --seed 7").succeeds();
    let second = contents(&sandbox, "runs/job");
    await_event(&sandbox, &mut live.launch, "runs/first", "folder_moved");

    fs::rename(sandbox.path("runs"), sandbox.path("old")).unwrap();
    let steps = sandbox.metrics("old/first").len();
    sandbox.await_steps(&mut live.launch, "old/first", steps + 100);
    assert_eq!(sandbox.status("old/first")["state"], "running");
    live.saves_into(&sandbox, || "old/first".into());
    assert!(contents(&sandbox, "old/job") == second && !sandbox.path("runs").exists());
}

fn a_deleted_folder_is_made_again(is_local: bool) {
    let sandbox = Sandbox::new();
    let mut live = start(&sandbox, "runs/job", is_local);
    delete(&sandbox, "runs");
    // Its checkpoint is replaced unasked.
    await_event(&sandbox, &mut live.launch, "runs/job", "folder_restored");
    wait_until("a checkpoint", || {
        sandbox.list("runs/job").iter().any(|name| name.starts_with("checkpoint-"))
    });
    assert!(sandbox.path("runs/job/coord.toml").exists());
    // And Ctrl-C need not wait for that.
    delete(&sandbox, "runs/job");
    live.saves_into(&sandbox, || "runs/job".into());
}

fn a_deleted_folders_name_is_left_to_the_next_job(is_local: bool) {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir second --num_train_steps 2 --seed 7").succeeds();
    let second = contents(&sandbox, "second");
    let live = start(&sandbox, "job", is_local);
    live.launch.signal(Signal::STOP);
    delete(&sandbox, "job");
    fs::rename(sandbox.path("second"), sandbox.path("job")).unwrap();
    live.launch.signal(Signal::CONT);
    let beside = || sandbox.list(".").into_iter().find(|it| it.starts_with("job-recovered-"));
    live.saves_into(&sandbox, || beside().unwrap());
    assert!(contents(&sandbox, "job") == second);
}

#[test]
fn a_cluster_job_follows_its_folder() {
    a_renamed_folder_is_followed(false);
}

#[test]
fn a_cluster_job_makes_its_folder_again() {
    a_deleted_folder_is_made_again(false);
}

#[test]
fn a_cluster_job_keeps_out_of_its_successors_folder() {
    a_deleted_folders_name_is_left_to_the_next_job(false);
}

#[test]
fn a_local_job_follows_its_folder() {
    a_renamed_folder_is_followed(true);
}

#[test]
fn a_local_job_makes_its_folder_again() {
    a_deleted_folder_is_made_again(true);
}

#[test]
fn a_local_job_keeps_out_of_its_successors_folder() {
    a_deleted_folders_name_is_left_to_the_next_job(true);
}

#[test]
fn files_that_are_deleted_from_a_live_folder_come_back() {
    let sandbox = Sandbox::new();
    let mut live = start(&sandbox, "job", true);
    for name in ["job.json", "metrics.jsonl", ".coord-lock"] {
        fs::remove_file(sandbox.path("job").join(name)).unwrap();
    }
    await_event(&sandbox, &mut live.launch, "job", "folder_restored");
    live.saves_into(&sandbox, || "job".into());
}

#[test]
fn a_checkpoint_that_is_deleted_during_the_last_evaluation_is_saved_again() {
    let sandbox = Sandbox::with_shards(1);
    let mut launch = sandbox
        .start_launch("--output_dir out --num_train_steps 2 --do_eval --max_eval_steps 1000");
    await_event(&sandbox, &mut launch, "out", "checkpoint");
    fs::remove_dir_all(sandbox.path("out/checkpoint-2")).unwrap();
    launch.wait().succeeds();
    assert!(sandbox.path("out/final/model.safetensors").exists());
    assert_eq!(coord_checkpoint::verify(&sandbox.path("out/checkpoint-2")).unwrap(), 2);
}
