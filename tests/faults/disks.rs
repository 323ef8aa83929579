use std::fs;

use rustix::process::Signal;

use crate::support::Sandbox;
use crate::support::job::Job;

fn checkpoints(sandbox: &Sandbox) -> Vec<String> {
    sandbox.list("out").into_iter().filter(|name| name.starts_with("checkpoint-")).collect()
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

/// A file in the draft's place fails the write as a full disk would, which `tests/rigs` uses.
#[test]
fn a_checkpoint_that_cannot_be_written_is_warned_of_and_tried_again() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("a", "--cpu-slots 2");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    let obstacle = sandbox
        .path("a/jobs-1")
        .join(&sandbox.list("a/jobs-1")[0])
        .join(coord_job::draft_folder(pids[0]));
    fs::write(&obstacle, "").unwrap();
    job.launch().signal(Signal::USR1);
    job.await_event("checkpoint_failed", &["rank 0", "cannot write"]);
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.launch().stderr().contains("was not saved") && checkpoints(&sandbox).is_empty());
    fs::remove_file(obstacle).unwrap();
    job.await_event("checkpoint", &[]);
    job.stop();
}
