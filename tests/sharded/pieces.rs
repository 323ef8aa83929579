//! Failures that take pieces of the state along.

use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, Worker, is_gone, send_signal, wait_until};

fn workers<const N: usize>(sandbox: &Sandbox, slots: [u32; N]) -> [Worker; N] {
    let workers = std::array::from_fn(|at| {
        sandbox.worker(&format!("w{at}"), &format!("--cpu-slots {}", slots[at]))
    });
    sandbox.write_hosts(&workers.each_ref());
    workers
}

fn kill_together(pids: &[u32]) {
    for signal in [Signal::STOP, Signal::KILL] {
        pids.iter().for_each(|&pid| send_signal(pid, signal));
    }
}

/// The job has no checkpoint, so without a backup it would go back to step 0.
#[track_caller]
fn assert_never_back_to_the_start(job: &Job<'_>) {
    assert!(
        job.events("rewound").iter().all(|event| event["step"] != 0),
        "{:?}",
        job.events("rewound")
    );
}

#[test]
fn losing_both_holders_of_a_piece_goes_back_to_the_checkpoint() {
    let sandbox = Sandbox::with_shards(4);
    let flags = "--ranks 4 --min_ranks 4";
    let mut job = Job::start(&sandbox, flags);
    job.trains_on(4, &[]);
    job.launch().signal(Signal::USR1);
    let saved = job.await_event("checkpoint", &["a request"])["step"].clone();
    let pids = job.trains_on(4, &[]);
    kill_together(&pids[..3]);
    assert_eq!(job.await_event("rewound", &[])["step"], saved);
    assert_eq!(job.trains_on(4, &pids[..3])[3], pids[3]);
    job.ends_with_the_same_bits(flags);
}

#[test]
fn with_two_copies_a_host_of_several_ranks_costs_no_more_than_a_step() {
    let sandbox = Sandbox::with_shards(5);
    let [a, _b, _c] = workers(&sandbox, [2, 2, 1]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(5, &[]);
    drop(a);
    assert_eq!(job.trains_on(3, &[]), pids[2..]);
    assert!(job.events("rewound").is_empty());
    job.ends_as_the_same_run();
}

#[test]
fn with_one_copy_the_workers_backup_outlives_any_or_all_of_its_ranks() {
    let sandbox = Sandbox::with_shards(3);
    for stage in [1, 3] {
        let flags = format!("--ranks 3 --min_ranks 3 --zero_stage {stage} --state_copies 1");
        let mut job = Job::start(&sandbox, &flags);
        let mut pids = job.trains_on(3, &[]);
        for victims in [1..2, 0..3] {
            kill_together(&pids[victims.clone()]);
            pids = job.trains_on(3, &pids[victims]);
        }
        assert_never_back_to_the_start(&job);
        job.ends_with_the_same_bits(&flags);
        ["out", "calm"].iter().for_each(|it| std::fs::remove_dir_all(sandbox.path(it)).unwrap());
    }
}

#[test]
fn with_one_copy_a_host_that_leaves_costs_nothing_and_one_that_dies_goes_back_to_the_backup() {
    let sandbox = Sandbox::with_shards(4);
    let [a, b, _c] = workers(&sandbox, [1, 2, 1]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --state_copies 1");
    job.trains_on(4, &[]);
    assert_eq!(a.stop(), Some(0));
    job.trains_on(3, &[]);
    assert!(job.events("rewound").is_empty() && job.events("checkpoint").is_empty());
    drop(b);
    job.trains_on(1, &[]);
    assert_never_back_to_the_start(&job);
    job.ends_as_the_same_run();
}

#[test]
fn a_state_that_is_left_only_in_backups_is_saved_when_too_few_ranks_remain() {
    let sandbox = Sandbox::with_shards(2);
    let [a, _b] = workers(&sandbox, [1, 1]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --state_copies 1 --min_ranks 2");
    job.trains_on(2, &[]);
    drop(a);
    let saved = job.await_event("checkpoint", &["too few ranks"])["step"].as_u64().unwrap();
    assert!((1..=job.step()).contains(&saved));
    job.kill_coordinator();
    let _new = workers(&sandbox, [2]);
    job.launch_again("");
    job.trains_on(2, &[]);
    assert_never_back_to_the_start(&job);
    job.ends_as_the_same_run();
}

#[test]
fn the_parts_that_orphans_leave_on_several_hosts_resume_a_job_that_is_not_sharded() {
    let sandbox = Sandbox::with_shards(3);
    let _workers = workers(&sandbox, [2, 1]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --state_copies 1 --orphan_timeout 300ms");
    let pids = job.trains_on(3, &[]);
    job.kill_coordinator();
    wait_until("the orphans' end", || pids.iter().copied().all(is_gone));
    let left_at = job.step();

    job.launch_again("--zero_stage 0");
    assert!(job.await_event("checkpoint", &["on a host"])["step"].as_u64() >= Some(left_at));
    job.trains_on(3, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_as_the_same_run();
    assert!(sandbox.list("w0/jobs-1").is_empty() && sandbox.list("w1/jobs-1").is_empty());
}
