use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, Worker, is_gone, send_signal, wait_until};

fn workers<const N: usize>(sandbox: &Sandbox, names: [&str; N]) -> [Worker; N] {
    let workers = names.map(|name| sandbox.worker(name, "--cpu-slots 1"));
    sandbox.write_hosts(&workers.each_ref());
    workers
}

fn restart(sandbox: &Sandbox, name: &str, port: u16) -> Worker {
    sandbox.worker(name, &format!("--cpu-slots 1 --listen 127.0.0.1:{port}"))
}

#[test]
fn hosts_die_down_to_the_fewest_ranks_and_come_back() {
    let sandbox = Sandbox::with_shards(3);
    let [a, b, c] = workers(&sandbox, ["a", "b", "c"]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --min_ranks 2");
    let pids = job.trains_on(3, &[]);
    let (name, ports) = (a.name(), [a.port, b.port]);
    drop(a);
    job.await_event("loss", &["rank 0", &name, "worker is gone"]);
    assert_eq!(job.trains_on(2, &[]), pids[1..]);

    drop(b);
    job.await_event("waiting", &["1 of the 2 ranks"]);
    assert_eq!(job.await_event("checkpoint", &["too few ranks"])["step"], job.step());
    job.wait_for("the status", |_| sandbox.status("out")["state"] == "waiting");

    let _back = [restart(&sandbox, "a", ports[0]), restart(&sandbox, "b", ports[1])];
    assert_eq!(job.trains_on(3, &[])[2], pids[2]);
    assert!(job.events("rewound").is_empty());
    job.ends_as_the_same_run();
    assert!(sandbox.list("c/jobs-1").is_empty() && !is_gone(c.pid()));
}

#[test]
fn a_host_that_goes_silent_is_left_behind_and_joins_again() {
    let sandbox = Sandbox::with_shards(2);
    let [_a, b] = workers(&sandbox, ["a", "b"]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --heartbeat_timeout 3");
    let pids = job.trains_on(2, &[]);
    let signal_host = |signal| [b.pid(), pids[1]].map(|pid| send_signal(pid, signal));
    signal_host(Signal::STOP);
    job.await_event("loss", &[&b.name(), "silent for 3s"]);
    job.trains_on(1, &[]);
    signal_host(Signal::CONT);
    job.trains_on(2, &[]);
    job.ends_as_the_same_run();
}

#[test]
fn the_hosts_file_adds_and_removes_hosts_but_never_more_ranks_than_shards() {
    let sandbox = Sandbox::with_shards(2);
    let [a, b, c] = workers(&sandbox, ["a", "b", "c"]);
    sandbox.write_hosts(&[&a]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let first = job.trains_on(1, &[]);
    sandbox.write("hosts.txt", "a line that makes no sense");
    job.wait_for("a warning", |job| job.launch().stderr().contains("the job keeps its hosts"));
    sandbox.write_hosts(&[&a, &b, &c]);
    assert_eq!(job.trains_on(2, &[])[0], first[0]);

    sandbox.write_hosts(&[&b, &c]);
    job.await_event("leave", &[&a.name(), "taken out of the hosts file"]);
    job.trains_on(2, &first);
    assert!(job.events("loss").is_empty());
    assert!(sandbox.metrics("out").iter().all(|step| step["world_size"].as_u64() <= Some(2)));
    job.ends_as_the_same_run();
}

#[test]
fn a_worker_that_is_stopped_leaves_between_steps_and_the_last_one_saves() {
    let sandbox = Sandbox::with_shards(2);
    let [a, b] = workers(&sandbox, ["a", "b"]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    let port = a.port;
    assert_eq!(a.stop(), Some(0));
    assert_eq!(job.trains_on(1, &[]), pids[1..]);
    assert_eq!(b.stop(), Some(0));
    job.await_event("waiting", &["0 of the 1 ranks"]);
    assert_eq!(job.await_event("checkpoint", &[])["step"], job.step());

    let _back = restart(&sandbox, "a", port);
    job.trains_on(1, &pids);
    assert_eq!(job.events("leave").len(), 2);
    assert!(job.events("loss").is_empty() && job.events("rewound").is_empty());
    job.ends_as_the_same_run();
}

#[test]
fn a_stop_that_is_sent_to_every_process_at_once_loses_no_step() {
    let sandbox = Sandbox::with_shards(2);
    let [a, b] = workers(&sandbox, ["a", "b"]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let pids = job.trains_on(2, &[]);
    for signal in [Signal::USR1, Signal::TERM] {
        pids.iter().chain(&[a.pid(), b.pid()]).for_each(|&pid| send_signal(pid, signal));
        job.launch().signal(signal);
    }
    job.take_launch().wait().succeeds();
    wait_until("the workers' end", || is_gone(a.pid()) && is_gone(b.pid()));
    let saved = sandbox.path(format!("out/checkpoint-{}", job.step()));
    assert_eq!(coord_checkpoint::verify(&saved).unwrap(), job.step());
}

#[test]
fn the_worker_of_a_launch_without_hosts_is_restarted() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2");
    let pids = job.trains_on(2, &[]);
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pids[0])).unwrap();
    let worker = stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap();
    send_signal(worker.parse().unwrap(), Signal::KILL);
    job.trains_on(2, &pids);
    job.ends_as_the_same_run();
}
