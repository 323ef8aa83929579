use std::time::Duration;

use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, is_gone, send_signal, wait_until};

#[test]
fn a_killed_rank_is_restarted_and_gets_its_state_from_a_peer() {
    let sandbox = Sandbox::with_shards(3);
    let mut job = Job::start(&sandbox, "--ranks 3 --min_ranks 3");
    let mut pids = job.trains_on(3, &[]);
    for (rank, signal) in [(0, Signal::KILL), (2, Signal::ABORT), (1, Signal::TERM)] {
        send_signal(pids[rank], signal);
        let now = job.trains_on(3, &pids[rank..=rank]);
        assert_eq!(now.iter().filter(|pid| pids.contains(pid)).count(), 2);
        pids = now;
    }
    assert_eq!(job.await_event("loss", &["rank 0 on ", "SIGKILL"])["rank"], 0);
    job.await_event("leave", &["rank 1", "SIGTERM"]);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 3");
}

#[test]
fn a_rank_that_keeps_failing_is_set_aside_with_its_last_output() {
    let sandbox = Sandbox::with_shards(2);
    // The second worker's executable is replaced, once it runs, by one that only complains.
    let program = sandbox.path("worker-copy");
    let mut copy = sandbox.command("cp", env!("CARGO_BIN_EXE_coord-worker"));
    copy.arg(&program);
    sandbox.spawn(copy).wait().succeeds();
    let flags = "--listen 127.0.0.1:0 --state-dir b --cpu-slots 1";
    let workers = [
        sandbox.worker("a", "--cpu-slots 1"),
        crate::support::Worker::start(sandbox.command(program.to_str().unwrap(), flags)),
    ];
    let script = "#!/bin/sh\necho the fan has stopped >&2\nexit 3\n";
    let mut replace = sandbox.command("sh", "-c");
    replace
        .arg("rm worker-copy && printf \"$0\" > 'worker-copy (deleted)' && chmod +x worker-copy*")
        .arg(script);
    sandbox.spawn(replace).wait().succeeds();
    sandbox.write_hosts(&[&workers[0], &workers[1]]);

    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.await_event(
        "set_aside",
        &[&workers[1].name(), "3 failures", "exit status: 3", "the fan has stopped"],
    );
    job.trains_on(1, &[]);
    job.ends_with_the_same_bits("");

    sandbox.write_hosts(&[&workers[1]]);
    sandbox
        .launch("--output_dir alone --nodes hosts.txt")
        .exits(1, &["no rank is left", "the fan has stopped"]);
}

#[test]
fn a_frozen_rank_is_named_and_replaced() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2 --min_ranks 2 --heartbeat_timeout 3");
    let pids = job.trains_on(2, &[]);
    send_signal(pids[1], Signal::STOP);
    job.await_event("loss", &["rank 1 on", "no heartbeat for 3s"]);
    job.trains_on(2, &pids[1..]);
    assert!(is_gone(pids[1]));
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn a_slow_rank_is_reported_and_left_alive() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2 --train_batch_size 64");
    let pids = job.trains_on(2, &[]);
    job.wait_for("the slow rank's name", |job| {
        // These pauses are the fault, not a wait.
        send_signal(pids[1], Signal::STOP);
        std::thread::sleep(Duration::from_millis(100));
        send_signal(pids[1], Signal::CONT);
        let is_marked = job.status()["ranks"][1]["straggler"] == true;
        is_marked && job.events("slow").iter().any(|event| event["rank"] == 1)
    });
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.events("loss").is_empty());
    job.stop();
}

#[test]
fn when_every_rank_dies_the_job_goes_back_to_its_checkpoint() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2 --min_ranks 2");
    job.trains_on(2, &[]);
    job.launch().signal(Signal::USR1);
    let saved = job.await_event("checkpoint", &["a request"])["step"].clone();
    let pids = job.trains_on(2, &[]);
    for signal in [Signal::STOP, Signal::KILL] {
        pids.iter().for_each(|&pid| send_signal(pid, signal));
    }
    assert_eq!(job.await_event("rewound", &[])["step"], saved);
    job.trains_on(2, &pids);
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_a_checkpoint() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2 --heartbeat_timeout 1h");
    let pids = job.trains_on(2, &[]);
    send_signal(pids[0], Signal::STOP);
    job.launch().signal(Signal::INT);
    wait_until("the first Ctrl-C", || job.launch().stderr().contains("stopping after this step"));
    job.launch().signal(Signal::INT);
    job.take_launch().wait().exits(1, &["without waiting for a checkpoint"]);
    assert!(pids.into_iter().all(is_gone));
}
