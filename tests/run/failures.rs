//! Who is blamed for a failure, and what is started again.

use rustix::process::Signal;

use crate::sorted_lines;
use crate::support::{Sandbox, Worker, is_gone, send_signal, wait_until};

const ONE_RANK_EACH: &str = "--nodes hosts.txt --nproc-per-node 1";

#[test]
fn the_first_failure_is_shown_even_if_its_news_comes_last() {
    let sandbox = Sandbox::new();
    let workers = sandbox.two_workers();
    let script =
        "mark pid-$RANK; await fail-$RANK; echo words of $RANK; [ $RANK = 0 ] || kill -9 $$
        exit 1";
    let run = sandbox.start_script(&format!("{ONE_RANK_EACH} --heartbeat_timeout 5m"), script);
    let pids = ["pid-0", "pid-1"].map(|name| sandbox.await_pid(name));
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pids[1])).unwrap();
    let reaper = stat.split(' ').nth(3).unwrap().parse().unwrap();
    // Long enough for a few readings of the clocks, and far longer than their round trips.
    let pause = || std::thread::sleep(std::time::Duration::from_secs(2));
    pause();
    send_signal(workers[1].pid(), Signal::STOP);
    sandbox.write("fail-1", "");
    wait_until("the first failure", || is_gone(reaper));
    pause();
    sandbox.write("fail-0", "");
    let log = sandbox.path("out/logs/coordinator.log");
    wait_until("the second", || {
        std::fs::read_to_string(&log).unwrap_or_default().contains("rank 0 has ended")
    });
    send_signal(workers[1].pid(), Signal::CONT);
    let account = format!(
        "rank 1 on {} failed first (signal: 9 (SIGKILL)). Its last lines:\n    words of 1",
        workers[1].name()
    );
    assert!(run.wait().exits(1, &[]).stderr.ends_with(&format!("{account}\n")));
    assert_eq!(sandbox.status("out")["error"], account);
}

#[test]
fn ranks_that_were_told_to_end_are_not_blamed_and_a_wrong_spelling_is_explained() {
    let sandbox = Sandbox::new();
    let script = "if [ $RANK = 0 ]; then trap 'exit 9' TERM; mark ready; idle; fi; await ready
        printf 'train.py: error: unrecognized arguments: --local-rank=1' >&2; exit 2";
    sandbox
        .start_script("--nproc-per-node 2", script)
        .wait()
        .exits(1, &["rank 1 on ", "failed first (exit status: 2)", "--local_rank_arg local_rank"]);
}

#[test]
fn a_failure_restarts_every_rank_until_the_restarts_are_used_up() {
    let sandbox = Sandbox::new();
    let _workers = sandbox.two_workers();
    let script =
        "n=$TORCHELASTIC_RESTART_COUNT; echo $n of $TORCHELASTIC_MAX_RESTARTS; mark $n-$RANK
        [ $n = 2 ] && exit; [ $RANK = 0 ] && idle; await $n-0; exit 5";
    let run =
        |most| sandbox.start_script(&format!("{ONE_RANK_EACH} --max-restarts {most}"), script);
    run(3).wait().exits(0, &["restart 2 of at most 3", "exit status: 5"]);
    assert_eq!(sandbox.logged(0), ["0 of 3", "1 of 3", "2 of 3"]);
    assert_eq!(sandbox.status("out")["restarts"], 2);
    run(1).wait().exits(1, &["rank 1 on", "1 of 1"]);
    assert_eq!(sandbox.logged(1)[3..], ["0 of 1", "1 of 1"]);
}

#[test]
fn a_dead_host_is_left_out_where_nnodes_allows() {
    let sandbox = Sandbox::new();
    let [first, second] = sandbox.two_workers();
    let name = first.name();
    let script = "mark up-$RANK; [ $WORLD_SIZE = 2 ] && idle; echo alone";
    let flags = format!("{ONE_RANK_EACH} --max-restarts 1 --nnodes 1:2");
    let run = sandbox.start_script(&flags, script);
    for name in ["up-0", "up-1"] {
        sandbox.await_mark(name);
    }
    drop(first);
    let ended = run.wait().exits(0, &[&format!("rank 0 was lost with {name}")]);
    assert_eq!(ended.stdout, "[rank 0] alone\n");
    assert_eq!(sandbox.status("out")["ranks"][0]["host"], second.name());
    sandbox.start_script(&flags, script).wait().exits(0, &[&format!("starting without {name}")]);
    sandbox.start_script(ONE_RANK_EACH, script).wait().refused(&[&name]);
}

#[test]
fn a_restart_waits_for_a_host_that_it_needs_but_not_for_ever() {
    let sandbox = Sandbox::new();
    let [_first, second] = sandbox.two_workers();
    let port = second.port;
    let script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec echo $WORLD_SIZE
        trap 'mark saved-$RANK; exit' TERM; mark up-$RANK; idle";
    let run = sandbox
        .start_script(&format!("{ONE_RANK_EACH} --max-restarts 1 --join_timeout 5m"), script);
    for name in ["up-0", "up-1"] {
        sandbox.await_mark(name);
    }
    assert_eq!(second.stop(), Some(0));
    assert!(sandbox.path("saved-1").exists());
    wait_until("the run to wait", || sandbox.status("out")["state"] == "waiting");
    let again = sandbox.worker_command("b", &format!("--cpu-slots 1 --listen 127.0.0.1:{port}"));
    let second = Worker::start(again);
    let ended = run.wait().exits(0, &["its worker was told to stop"]);
    assert_eq!(sorted_lines(&ended.stdout), ["[rank 0] 2", "[rank 1] 2"]);

    let flags = format!("{ONE_RANK_EACH} --max-restarts 1 --join_timeout 0");
    let run = sandbox.start_script(&flags, "mark again-$RANK; idle");
    sandbox.await_mark("again-1");
    drop(second);
    run.wait().exits(1, &["only 1 of the 2 hosts", "--nnodes MIN:MAX"]);
}

#[test]
fn silence_is_a_failure_if_a_deadline_is_given() {
    let sandbox = Sandbox::new();
    let ended = sandbox.start_script("--silence_timeout 300ms", "idle").wait();
    ended.exits(1, &["no rank has printed for 300ms", "rank 0 on"]);
}

#[test]
fn a_peers_complaint_gives_way_to_a_rank_that_is_slow_to_exit() {
    let sandbox = Sandbox::new();
    let script = "echo 'Traceback (most recent call last):'
        if [ $RANK = 1 ]; then echo 'download: Connection reset by peer'; idle; fi
        await seen; echo '[gloo/pair.cc:534] Connection closed by peer'; exit 1";
    let run = sandbox.start_script("--nproc-per-node 2", script);
    wait_until("the exception", || sandbox.logged(1).len() == 2);
    sandbox.write("seen", "");
    run.wait().exits(1, &["rank 1 on ", "failed first (an exception)"]);
}

#[test]
fn a_host_that_can_no_longer_run_the_program_is_left_out() {
    let sandbox = Sandbox::new();
    let _workers = sandbox.two_workers();
    std::fs::create_dir(sandbox.path("code")).unwrap();
    sandbox.write("code/go.sh", "[ $RANK = 0 ] && exec echo $WORLD_SIZE; rm go.sh; exit 1");
    let line =
        format!("run {ONE_RANK_EACH} --nnodes 1:2 --max-restarts 1 --copy code --output_dir out");
    let ended = sandbox.coord(&format!("{line} sh go.sh"));
    assert!(
        ended.exits(0, &["starting without", "go.sh does not exist"]).stdout.ends_with("] 1\n")
    );
}
