//! A rank that cannot write its checkpoint. `tests/rigs` fills real disks, also under sharded jobs.

use std::fs;

use rustix::process::Signal;

use crate::support::Sandbox;
use crate::support::job::Job;

/// A file in the draft's place fails this rank's writes, as a full disk would.
fn obstruct(sandbox: &Sandbox, worker: &str, pid: u32) -> std::path::PathBuf {
    let jobs = format!("{worker}/jobs-1");
    let job = sandbox.path(&jobs).join(&sandbox.list(&jobs)[0]);
    let obstacle = job.join(coord_job::draft_folder(pid));
    fs::write(&obstacle, "").unwrap();
    obstacle
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_warned_of_and_tried_again() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("a", "--cpu-slots 2");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    let obstacle = obstruct(&sandbox, "a", pids[0]);
    job.launch().signal(Signal::USR1);
    job.await_event("checkpoint_failed", &["rank 0", "cannot write"]);
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.launch().stderr().contains("was not saved"));
    assert!(!sandbox.list("out").iter().any(|name| name.starts_with("checkpoint-")));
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
    let obstacle = obstruct(&sandbox, "a", pids[0]);
    sandbox.write_hosts(&[&b]);
    job.await_event("waiting", &["cannot be saved"]);
    fs::remove_file(obstacle).unwrap();
    job.trains_on(1, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("");
}

#[test]
fn a_stop_of_orphans_that_cannot_save_fails() {
    let sandbox = Sandbox::with_shards(2);
    let workers = ["a", "b"].map(|name| sandbox.worker(name, "--cpu-slots 1"));
    sandbox.write_hosts(&workers.each_ref());
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    for (worker, pid) in ["a", "b"].into_iter().zip(job.trains_on(2, &[])) {
        obstruct(&sandbox, worker, pid);
    }
    job.kill_coordinator();
    sandbox.coord("stop out").exits(1, &["without a checkpoint", "could not be saved"]);
}
