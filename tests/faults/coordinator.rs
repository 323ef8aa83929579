use std::fs;
use std::path::PathBuf;

use coord_job::StateVersion;
use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, Worker, is_gone, is_sharded, send_signal, wait_until};

fn two_workers(sandbox: &Sandbox) -> [Worker; 2] {
    let workers = ["a", "b"].map(|name| sandbox.worker(name, "--cpu-slots 1"));
    sandbox.write_hosts(&workers.each_ref());
    workers
}

fn job_folder(sandbox: &Sandbox, worker: &str) -> PathBuf {
    let jobs = format!("{worker}/jobs-1");
    sandbox.path(&jobs).join(&sandbox.list(&jobs)[0])
}

/// The newest checkpoint that a worker holds, and its step.
fn held_by(sandbox: &Sandbox, worker: &str) -> Option<(u64, PathBuf)> {
    let entries = fs::read_dir(job_folder(sandbox, worker)).unwrap().flatten();
    let of_folder =
        if is_sharded() { StateVersion::of_part_folder } else { StateVersion::of_folder };
    let step = |name: std::ffi::OsString| Some(of_folder(name.to_str()?)?.step);
    entries.filter_map(|entry| Some((step(entry.file_name())?, entry.path()))).max()
}

/// Orphans train only as far as their data has come.
fn await_cached_data(job: &mut Job<'_>, sandbox: &Sandbox) {
    job.wait_for("full caches", |_| {
        ["a", "b"].iter().all(|it| sandbox.list(&format!("{it}/block-cache")).len() >= 2)
    });
}

#[test]
fn orphans_train_on_and_the_same_command_takes_them_over_with_every_metric() {
    let sandbox = Sandbox::with_shards(2);
    let _workers = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --save_checkpoints_steps 50");
    let pids = job.trains_on(2, &[]);
    await_cached_data(&mut job, &sandbox);
    job.kill_coordinator();
    let left_at = job.step();
    assert_eq!(sandbox.status("out")["state"], "failed");
    wait_until("the orphans' steps", || {
        held_by(&sandbox, "a").is_some_and(|(step, _)| step > left_at + 100)
    });
    sandbox.launch("--output_dir other --nodes hosts.txt").refused(&[
        "busy",
        "for their coordinator",
        "coord stop",
    ]);

    job.launch_again("");
    job.wait_for("the orphans' metrics", |job| job.step() > left_at + 100);
    assert_eq!(job.trains_on(2, &[]), pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn orphans_that_nobody_comes_for_save_and_exit() {
    let sandbox = Sandbox::with_shards(2);
    let _workers = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --orphan-timeout 300ms");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    wait_until("the orphans' end", || pids.iter().copied().all(is_gone));
    let (saved, _) =
        ["a", "b"].map(|worker| held_by(&sandbox, worker).unwrap()).into_iter().max().unwrap();
    assert!(saved >= job.step());

    job.launch_again("");
    assert_eq!(job.await_event("checkpoint", &["on a host"])["step"], saved);
    job.trains_on(2, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 2");
    assert!(sandbox.list("a/jobs-1").is_empty() && sandbox.list("b/jobs-1").is_empty());
}

#[test]
fn orphans_are_ended_by_coord_stop_or_by_a_launch_with_other_settings() {
    let sandbox = Sandbox::with_shards(2);
    let _workers = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    assert!(sandbox.coord("stop out").succeeds().stdout.starts_with("stopped"));
    assert!(pids.iter().copied().all(is_gone));

    job.launch_again("");
    let pids = job.trains_on(2, &pids);
    job.kill_coordinator();
    job.launch_again("--num_train_steps 200000000");
    job.trains_on(2, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn after_every_process_dies_the_newest_whole_checkpoint_of_any_host_is_resumed() {
    let sandbox = Sandbox::with_shards(2);
    let workers = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(2, &[]);
    await_cached_data(&mut job, &sandbox);
    job.kill_coordinator();
    sandbox.coord("stop out").succeeds();
    drop(workers);
    let (whole, folder) = held_by(&sandbox, "b").unwrap();
    fs::remove_dir_all(held_by(&sandbox, "a").unwrap().1).unwrap();
    // Host a seems to hold a newer one, of which the power cut has left only a part.
    let newer = StateVersion { generation: 1, step: whole + 1 };
    let name = if is_sharded() { newer.part_folder() } else { newer.folder() };
    let damaged = job_folder(&sandbox, "a").join(name);
    fs::create_dir(&damaged).unwrap();
    for file in fs::read_dir(folder).unwrap().flatten() {
        let bytes = fs::read(file.path()).unwrap();
        let is_large = file.path().extension().unwrap() == "safetensors";
        fs::write(damaged.join(file.file_name()), if is_large { &bytes[..4000] } else { &bytes })
            .unwrap();
    }

    let workers = two_workers(&sandbox);
    job.launch_again("");
    job.await_event(
        "checkpoint_failed",
        &["passing over", &workers[0].name(), if is_sharded() { "cut short" } else { "damaged" }],
    );
    assert_eq!(job.await_event("checkpoint", &["on a host"])["step"], whole);
    job.wait_for("new steps", |job| job.step() > whole + 5);
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn a_launch_goes_on_without_a_host_that_died_with_the_coordinator() {
    let sandbox = Sandbox::with_shards(2);
    let [_a, b] = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    drop(b);
    job.launch_again("");
    assert_eq!(job.trains_on(1, &[]), pids[..1]);
    assert!(job.launch().stderr().contains("The job goes on without it"));
    job.ends_as_the_same_run();
}

#[test]
fn a_launch_without_hosts_leaves_no_process_and_loses_no_step_when_it_is_killed() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    wait_until("the ranks' end", || pids.iter().copied().all(is_gone));
    let left_at = job.step();
    job.launch_again("");
    assert!(job.await_event("checkpoint", &[])["step"].as_u64() >= Some(left_at));
    job.trains_on(2, &pids);
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn a_coordinator_that_was_only_paused_finds_its_ranks_again() {
    let sandbox = Sandbox::with_shards(2);
    let _workers = two_workers(&sandbox);
    let flags = "--nodes hosts.txt --min_ranks 2 --heartbeat_timeout 3 --orphan_timeout 0";
    let mut job = Job::start(&sandbox, flags);
    let pids = job.trains_on(2, &[]);
    job.launch().signal(Signal::STOP);
    wait_until("the lease's end", || pids.iter().copied().all(is_gone));
    send_signal(job.launch().pid(), Signal::CONT);
    job.trains_on(2, &pids);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits("--ranks 2");
}

#[test]
fn the_newest_checkpoint_is_collected_from_a_host_that_comes_late_or_is_no_longer_listed() {
    let sandbox = Sandbox::with_shards(2);
    let [a, b] = two_workers(&sandbox);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --heartbeat_timeout 1h");
    let pids = job.trains_on(2, &[]);
    job.kill_coordinator();
    sandbox.coord("stop out").succeeds();
    fs::remove_dir_all(job_folder(&sandbox, "b")).unwrap();
    let (saved, _) = held_by(&sandbox, "a").unwrap();
    let port = a.port;
    drop(a);
    job.launch_again("");
    job.await_event("waiting", &["newest weights"]);
    let _a = sandbox.worker("a", &format!("--cpu-slots 1 --listen 127.0.0.1:{port}"));
    assert_eq!(job.await_event("checkpoint", &["on a host"])["step"], saved);
    let pids = job.trains_on(2, &pids);

    job.kill_coordinator();
    let c = sandbox.worker("c", "--cpu-slots 1");
    sandbox.write_hosts(&[&c]);
    job.launch_again("");
    job.trains_on(1, &pids);
    assert!(pids.into_iter().all(is_gone) && !is_gone(b.pid()));
    assert!(job.events("rewound").iter().all(|event| event["step"] == saved));
    job.ends_as_the_same_run();
}
