//! Accidents to a worker's state folder, also where that lies within the job's folder.

use std::fs::{self, File};
use std::path::Path;

use coord_job::StateVersion;
use rustix::process::Signal;

use crate::support::job::{ENDLESS, Job};
use crate::support::{Running, Sandbox, is_gone, send_signal, wait_until};

fn is_locked(state: &Path) -> bool {
    File::open(state.join("worker.lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
}

/// Programs write there meanwhile, so it may take several attempts.
fn remove(path: &Path) {
    wait_until("the removal", || fs::remove_dir_all(path).is_ok());
}

fn parent_of(pid: u32) -> u32 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(')').unwrap().1.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn events(sandbox: &Sandbox, job: &str, kind: &str) -> Vec<serde_json::Value> {
    let mut events = sandbox.json_lines(&format!("{job}/events.jsonl"));
    events.retain(|event| event["event"] == kind);
    events
}

/// Waits until a rank other than `without` has trained in the job's folder, and returns it.
fn await_rank(sandbox: &Sandbox, launch: &mut Running, job: &str, without: u32) -> u32 {
    let mut pid = 0;
    let mut since = 0;
    wait_until("a rank's steps", || {
        launch.assert_running();
        let status = fs::read(sandbox.path(job).join("status.json")).unwrap_or_default();
        let status: serde_json::Value = serde_json::from_slice(&status).unwrap_or_default();
        let now = status["ranks"][0]["pid"].as_u64().unwrap_or(0) as u32;
        let step = status["step"].as_u64().unwrap_or(0);
        if now != pid || step < since {
            pid = now;
            since = step;
        }
        pid != 0 && pid != without && step > since
    });
    pid
}

/// Ctrl-C must save the job's last step, which is returned.
fn interrupt(sandbox: &Sandbox, launch: Running, job: &str) -> u64 {
    launch.signal(Signal::INT);
    launch.wait().succeeds();
    let step = sandbox.status(job)["step"].as_u64().unwrap();
    let checkpoint = sandbox.path(job).join(format!("checkpoint-{step}"));
    assert_eq!(coord_checkpoint::verify(&checkpoint).unwrap(), step);
    assert!(!sandbox.path(job).join(".coord-worker").exists());
    step
}

#[test]
fn a_worker_goes_on_after_its_state_is_emptied_removed_or_renamed() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("disk/a", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    let mut pids = job.trains_on(1, &[]);
    let rename = |from, to| fs::rename(sandbox.path(from), sandbox.path(to)).unwrap();
    let empty = || {
        fs::remove_file(sandbox.path("disk/a/worker.lock")).unwrap();
        ["disk/a/jobs-1", "disk/a/block-cache"].iter().for_each(|it| remove(&sandbox.path(it)));
    };
    let accidents: [(&dyn Fn(), _); 4] = [
        (&empty, "disk/a"),
        (&|| remove(&sandbox.path("disk")), "disk/a"),
        (&|| rename("disk/a", "disk/b"), "disk/b"),
        (&|| rename("disk", "other"), "other/b"),
    ];
    for (count, (accident, state)) in (1..).zip(accidents) {
        accident();
        job.launch().signal(Signal::USR1);
        job.wait_for("a checkpoint", |job| job.events("checkpoint").len() == count);
        assert!(is_locked(&sandbox.path(state)));
        // The next rank needs that checkpoint sent to it, and blocks.
        job.wait_for("a clean record", |job| {
            job.step() > job.events("checkpoint")[count - 1]["step"].as_u64().unwrap() + 25
        });
        send_signal(pids[0], Signal::KILL);
        pids = job.trains_on(1, &pids);
        assert!(!sandbox.list(&format!("{state}/block-cache")).is_empty());
        let jobs = sandbox.path(state).join("jobs-1");
        let own = jobs.join(&sandbox.list(jobs.to_str().unwrap())[0]);
        job.wait_for("its reports", |_| own.join("reports").exists());
    }
    assert!(job.events("checkpoint_failed").is_empty() && !sandbox.path("disk").exists());
    remove(&sandbox.path("other"));
    job.ends_with_the_same_bits("");
}

#[test]
fn the_local_worker_follows_its_jobs_folder_through_restarts_and_the_launchs_death() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.coord("keys runs/keys").succeeds();
    let start = |parent: &str, name: &str| {
        sandbox
            .start_launch(&format!("{ENDLESS} --keys {parent}/keys --output_dir {parent}/{name}"))
    };
    let mut launch = start("runs", "job");
    let rank = await_rank(&sandbox, &mut launch, "runs/job", 0);
    fs::rename(sandbox.path("runs"), sandbox.path("moved")).unwrap();
    launch.signal(Signal::USR1);
    wait_until("a checkpoint", || !events(&sandbox, "moved/job", "checkpoint").is_empty());
    send_signal(parent_of(rank), Signal::KILL);
    let rank = await_rank(&sandbox, &mut launch, "moved/job", rank);

    fs::rename(sandbox.path("moved/job"), sandbox.path("moved/again")).unwrap();
    drop(launch);
    wait_until("the rank's end", || is_gone(rank));
    let left_at = sandbox.metrics("moved/again").len() as u64;
    let mut launch = start("moved", "again");
    await_rank(&sandbox, &mut launch, "moved/again", rank);
    let collected = &events(&sandbox, "moved/again", "checkpoint")[1];
    assert!(collected["reason"].as_str().unwrap().contains("on a host"));
    assert!(collected["step"].as_u64().unwrap() >= left_at);
    remove(&sandbox.path("moved/again/.coord-worker"));
    interrupt(&sandbox, launch, "moved/again");
    assert!(!sandbox.path("runs").exists() && !sandbox.path("moved/job").exists());
}

#[test]
fn a_local_job_whose_folder_is_deleted_saves_and_leaves_its_successor_alone() {
    let sandbox = Sandbox::with_shards(1);
    let start = |flags| sandbox.start_launch(&format!("{ENDLESS} --output_dir out {flags}"));
    let mut first = start("--heartbeat_timeout 1h");
    let rank = await_rank(&sandbox, &mut first, "out", 0);
    // The other job gets the name before this launch can take it back.
    first.signal(Signal::STOP);
    remove(&sandbox.path("out"));
    let mut second = start("--seed 7");
    let second_rank = await_rank(&sandbox, &mut second, "out", rank);
    first.signal(Signal::CONT);
    let recovered = || sandbox.list("").into_iter().find(|name| name.starts_with("out-"));
    wait_until("the first job's new folder", || recovered().is_some());
    assert!(interrupt(&sandbox, first, &recovered().unwrap()) > 0);
    assert_eq!(await_rank(&sandbox, &mut second, "out", 0), second_rank);
    assert_eq!(sandbox.list("out/.coord-worker/jobs-1").len(), 1);

    remove(&sandbox.path("out"));
    assert!(interrupt(&sandbox, second, "out") > 0);
}

#[test]
fn a_checkpoint_that_nobody_has_collected_is_named_to_the_next_job_and_stays() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("a", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(1, &[]);
    job.kill_coordinator();
    sandbox.coord("stop out").succeeds();
    let step = sandbox.status("out")["step"].clone();
    let id = sandbox.list("a/jobs-1").remove(0);
    let next = "--output_dir next --nodes hosts.txt --num_train_steps 2";
    let left = format!("has left its checkpoint of step {step} ");
    sandbox.launch(next).exits(0, &["/out on ", &left, &format!("a/jobs-1/{id}")]);
    job.launch_again("");
    assert_eq!(job.await_event("checkpoint", &["on a host"])["step"], step);
    assert!(!job.launch().stderr().contains("has left"));
    job.stop();
}

#[test]
fn what_orphans_print_reaches_the_launch_that_takes_them_over() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("a", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --save_checkpoints_steps 20");
    let rank = job.trains_on(1, &[])[0];
    job.kill_coordinator();
    let left_at = job.step();
    let id = sandbox.list("a/jobs-1").remove(0);
    wait_until("the orphan's checkpoint", || {
        let names = sandbox.list(&format!("a/jobs-1/{id}"));
        let version =
            |it: &String| StateVersion::of_folder(it).or(StateVersion::of_part_folder(it));
        names.iter().filter_map(version).any(|it| it.step > left_at + 60)
    });
    fs::write(format!("/proc/{rank}/fd/2"), "said while alone\n").unwrap();
    job.launch_again("");
    job.wait_for("that line", |job| job.launch().stderr().contains("said while alone"));
    job.stop();
}
