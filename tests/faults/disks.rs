use std::fs;

use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, send_signal};

fn checkpoints(sandbox: &Sandbox) -> Vec<String> {
    sandbox.list("out").into_iter().filter(|name| name.starts_with("checkpoint-")).collect()
}

/// A file in the draft's place fails this rank's writes on worker `a`, as a full disk would.
fn obstruct(sandbox: &Sandbox, pid: u32) -> std::path::PathBuf {
    let job = sandbox.path("a/jobs-1").join(&sandbox.list("a/jobs-1")[0]);
    let obstacle = job.join(coord_job::draft_folder(pid));
    fs::write(&obstacle, "").unwrap();
    obstacle
}

#[test]
fn only_the_newest_checkpoints_are_kept() {
    let sandbox = Sandbox::with_shards(1);
    let job = "--output_dir out --save_checkpoints_steps 2";
    sandbox.launch(&format!("{job} --num_train_steps 5")).succeeds();
    assert_eq!(checkpoints(&sandbox), ["checkpoint-2", "checkpoint-4", "checkpoint-5"]);
    sandbox.launch(&format!("{job} --num_train_steps 9 --keep_checkpoint_max 2")).succeeds();
    assert_eq!(checkpoints(&sandbox), ["checkpoint-8", "checkpoint-9"]);
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_warned_of_and_tried_again() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("a", "--cpu-slots 2");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    let obstacle = obstruct(&sandbox, pids[0]);
    job.launch().signal(Signal::USR1);
    job.await_event("checkpoint_failed", &["rank 0", "cannot write"]);
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.launch().stderr().contains("was not saved") && checkpoints(&sandbox).is_empty());
    fs::remove_file(obstacle).unwrap();
    job.await_event("checkpoint", &[]);
    job.stop();
}

#[test]
fn the_only_rank_with_the_weights_does_not_leave_until_they_are_saved() {
    let sandbox = Sandbox::with_shards(2);
    let [a, b] = ["a", "b"].map(|name| sandbox.worker(name, "--cpu-slots 1"));
    sandbox.write_hosts(&[&a]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(1, &[]);
    let obstacle = obstruct(&sandbox, pids[0]);
    sandbox.write_hosts(&[&b]);
    job.await_event("waiting", &["cannot be saved"]);
    fs::remove_file(obstacle).unwrap();
    job.trains_on(1, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("");
}

#[test]
fn a_lone_rank_goes_back_past_a_checkpoint_that_was_damaged_meanwhile_as_often_as_it_is_killed() {
    let sandbox = Sandbox::with_shards(1);
    let mut job = Job::start(&sandbox, "");
    let mut pids = job.trains_on(1, &[]);
    for count in [1, 2] {
        job.launch().signal(Signal::USR1);
        job.wait_for("a checkpoint", |job| job.events("checkpoint").len() == count);
    }
    let [whole, damaged] =
        [0, 1].map(|index| job.events("checkpoint")[index]["step"].as_u64().unwrap());
    sandbox.write(&format!("out/checkpoint-{damaged}/model.safetensors"), "");
    for _ in 0..4 {
        job.wait_for("a clean record", |job| job.step() > damaged + 25);
        send_signal(pids[0], Signal::KILL);
        pids = job.trains_on(1, &pids);
    }
    assert!(job.launch().stderr().contains(&format!("passing over out/checkpoint-{damaged}")));
    assert!(job.events("rewound").iter().map(|event| &event["step"]).eq(&[whole; 4]));
    job.ends_with_the_same_bits("");
}
