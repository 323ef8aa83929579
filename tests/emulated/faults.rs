//! Ranks and GPUs that fail while a job runs over NCCL.

use std::fs;
use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::emulator::Fault;
use crate::support::job::Job;
use crate::support::{Sandbox, send_signal};

const ON_GPUS: &str = "--nodes hosts.txt --precision f32";

#[test]
fn killed_and_frozen_ranks_are_replaced_with_the_same_bits() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)], &[(2, 80)]]);
    let flags = format!("{ON_GPUS} --min_ranks 3 --heartbeat_timeout 4");
    let mut job = Job::start(&cluster.sandbox, &flags);
    let mut pids = job.trains_on(3, &[]);
    for (rank, signal) in [(0, Signal::KILL), (2, Signal::STOP)] {
        send_signal(pids[rank], signal);
        pids = job.trains_on(3, &pids[rank..=rank]);
    }
    job.await_event("loss", &["rank 2", "no heartbeat"]);
    assert!(job.events("rewound").is_empty());
    job.ends_with_the_same_bits(ON_GPUS);
}

#[test]
fn a_rank_whose_gpu_is_lost_or_hangs_is_named_and_replaced() {
    let cluster = Cluster::start(&[&[(0, 80)], &[(1, 80)]]);
    let flags = format!("{ON_GPUS} --min_ranks 2 --heartbeat_timeout 3");
    let mut job = Job::start(&cluster.sandbox, &flags);
    let mut pids = job.trains_on(2, &[]);
    for (card, fault) in [(0, Fault::Lost), (1, Fault::Hung)] {
        let rank = usize::from(card);
        cluster.emulator.fail_once(card, fault);
        let now = job.trains_on(2, &pids[rank..=rank]);
        assert_eq!(now[1 - rank], pids[1 - rank], "{:?}", job.events("loss"));
        assert_eq!(job.events("loss").last().unwrap()["rank"], rank);
        pids = now;
    }
    // Within NCCL no rank can be told from another, and a new communicator is the cure.
    for (fault, phrase) in
        [(Fault::CutOff, "a collective failed"), (Fault::Absent, "no step has ended")]
    {
        cluster.emulator.fail_once(1, fault);
        job.await_event("disconnected", &[phrase]);
        assert_eq!(job.trains_on(2, &[]), pids);
    }
    job.ends_with_the_same_bits(ON_GPUS);
}

#[test]
fn a_lone_rank_can_be_joined_after_its_links_to_nvidias_libraries_are_removed() {
    // Only the driver is where the loader looks by itself.
    let (sandbox, libraries) = (Sandbox::with_shards(4), crate::emulator::libraries(13));
    let [driver, toolkit] = ["driver", "toolkit"].map(|name| sandbox.path(name));
    for folder in [&driver, &toolkit] {
        fs::create_dir(folder).unwrap();
    }
    symlink(libraries.join("libcuda.so.1"), driver.join("libcuda.so.1")).unwrap();
    symlink(&libraries, toolkit.join("lib64")).unwrap();
    let cluster = Cluster::start_in(sandbox, &[&[(0, 80)], &[(1, 80)]], |worker| {
        worker.env("LD_LIBRARY_PATH", &driver).env("CUDA_HOME", &toolkit);
    });
    cluster.sandbox.write_hosts(&[&cluster.workers[0]]);
    let mut job = Job::start(&cluster.sandbox, ON_GPUS);
    let first = job.trains_on(1, &[]);
    fs::remove_dir_all(cluster.sandbox.path("host-0/cuda")).unwrap();
    cluster.sandbox.write_hosts(&cluster.workers.iter().collect::<Vec<_>>());
    assert_eq!(job.trains_on(2, &[])[0], first[0]);
    job.stop();
}

#[test]
fn a_gpu_that_stays_lost_is_set_aside() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)]]);
    let mut job = Job::start(&cluster.sandbox, ON_GPUS);
    let pids = job.trains_on(2, &[]);
    cluster.emulator.fail(0, Fault::Lost);
    job.await_event("set_aside", &["3 failures"]);
    assert_eq!(job.trains_on(1, &[]), pids[1..]);
    job.ends_as_the_same_run();
}

#[test]
fn steps_that_outlast_the_heartbeat_timeout_are_left_alone() {
    let cluster = Cluster::start(&[&[(0, 80), (1, 80)]]);
    let slow =
        "--train_batch_size 128 --micro_batch_size 64 --heartbeat_timeout 1 --num_train_steps 3";
    cluster.sandbox.launch(&format!("--output_dir out {ON_GPUS} {slow}")).succeeds();
    let events = cluster.sandbox.json_lines("out/events.jsonl");
    let kinds: Vec<_> = events
        .iter()
        .map(|it| &it["event"])
        .filter(|kind| *kind != "slow" && *kind != "stalled")
        .collect();
    assert_eq!(kinds, ["join", "join", "checkpoint", "finished"]);
}
