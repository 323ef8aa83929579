//! Signals, and that nothing outlives a run.

use rustix::process::Signal;

use crate::STOPPED;
use crate::support::{Sandbox, is_gone, send_signal, wait_until};

/// Leaves a child, and a daemon in a session of its own without our variables. Both ignore SIGTERM.
const FAMILY: &str = r#"
stubborn='trap "" TERM; echo $$ > $0.new; mv $0.new $0; while [ -e $0 ]; do sleep 0.05; done'
sh -c "$stubborn" "$SANDBOX/child" &
(setsid env $CLEAN sh -c "$stubborn" "$SANDBOX/daemon" > /dev/null 2>&1 &)
await child; await daemon; mark reaper $PPID; mark rank
"#;

fn family(sandbox: &Sandbox) -> [u32; 4] {
    ["rank", "child", "daemon", "reaper"].map(|name| sandbox.await_pid(name))
}

#[test]
fn what_a_rank_leaves_behind_ends_before_the_run() {
    let sandbox = Sandbox::new();
    sandbox.start_script("", &format!("CLEAN=-i{FAMILY}")).wait().succeeds();
    assert!(family(&sandbox).into_iter().all(is_gone));
}

#[test]
fn nothing_outlives_a_killed_worker() {
    let sandbox = Sandbox::new();
    let worker = sandbox.worker("a", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let run = sandbox.start_script("--nodes hosts.txt", &format!("CLEAN=-i{FAMILY}idle"));
    let (family, name) = (family(&sandbox), worker.name());
    drop(worker);
    run.wait().exits(1, &[&format!("was lost with {name}")]);
    wait_until("the family's end", || family.into_iter().all(is_gone));
}

#[test]
fn nothing_outlives_a_killed_coordinator_and_the_worker_is_free_again() {
    for flags in ["", "--nodes hosts.txt"] {
        let sandbox = Sandbox::new();
        let worker = sandbox.worker("a", "--cpu-slots 1");
        sandbox.write_hosts(&[&worker]);
        let script = format!("CLEAN=-i{FAMILY}trap 'mark told' TERM; mark up; idle");
        let run = sandbox.start_script(&format!("{flags} --grace_period 2s"), &script);
        let family = family(&sandbox);
        sandbox.await_mark("up");
        drop(run);
        wait_until("the worker to notice", || sandbox.path("told").exists() || is_gone(family[0]));
        sandbox.start_script(flags, "true").wait().succeeds();
        assert!(family.into_iter().all(is_gone));
    }
}

#[test]
fn a_rank_has_its_grace_to_save_after_the_coordinators_death() {
    let sandbox = Sandbox::new();
    let script = "trap 'sleep 4; touch saved; exit' TERM; mark rank; idle";
    let run = sandbox.start_script("--max-restarts 1", script);
    let pid = sandbox.await_pid("rank");
    drop(run);
    sandbox.start_script("", "test -e saved").wait().succeeds();
    assert!(is_gone(pid));
}

#[test]
fn nothing_outlives_a_killed_reaper() {
    let sandbox = Sandbox::new();
    let run = sandbox.start_script("", &format!("{FAMILY}idle"));
    let family = family(&sandbox);
    send_signal(family[3], Signal::KILL);
    run.wait().exits(1, &["the process that watched it ended with signal: 9"]);
    wait_until("the family's end", || family.into_iter().all(is_gone));
}

#[test]
fn signals_are_passed_on_as_they_came() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::QUIT, "QUIT")] {
        let sandbox = Sandbox::new();
        let script = format!(
            "ulimit -c 0; trap 'mark usr1' USR1; trap 'mark usr2' USR2
            trap 'sleep 0.2; echo saved; exit 1' {name}; mark up; idle"
        );
        let run = sandbox.start_script("--max-restarts 1 --grace_period 5m", &script);
        sandbox.await_mark("up");
        for (signal, mark) in [(Signal::USR1, "usr1"), (Signal::USR2, "usr2")] {
            run.signal(signal);
            sandbox.await_mark(mark);
        }
        run.signal(signal);
        assert_eq!(run.wait().exits(1, &[STOPPED]).stdout, "[rank 0] saved\n");
        assert_eq!(sandbox.status("out")["state"], "stopped");
    }
}

#[test]
fn the_child_of_a_shell_that_dies_at_once_keeps_its_grace() {
    let sandbox = Sandbox::new();
    let script = "(trap 'sleep 2.5; echo saved; exit' TERM; mark up; idle); true";
    let run = sandbox.start_script("--grace_period 5m", script);
    sandbox.await_mark("up");
    sandbox.coord("stop out").succeeds();
    assert_eq!(run.wait().exits(1, &[STOPPED]).stdout, "[rank 0] saved\n");
}

#[test]
fn status_shows_the_ranks_and_stop_kills_them_after_the_grace() {
    let sandbox = Sandbox::new();
    let run = sandbox.start_script("--grace_period 200ms", "trap '' TERM; mark rank; idle");
    let pid = sandbox.await_pid("rank");
    wait_until("the status", || sandbox.status("out")["ranks"][0]["pid"] == pid);
    assert_eq!(sandbox.status("out")["state"], "running");
    assert!(sandbox.coord("stop out").succeeds().stdout.starts_with("stopped"));
    assert!(is_gone(pid));
    run.wait().exits(1, &["killing the ranks"]);
}

#[test]
fn a_second_ctrl_c_does_not_wait_for_the_grace() {
    let sandbox = Sandbox::new();
    let run = sandbox.start_script("--grace_period 1h", "trap 'mark told' INT; mark rank; idle");
    let pid = sandbox.await_pid("rank");
    run.signal(Signal::INT);
    sandbox.await_mark("told");
    run.signal(Signal::INT);
    run.wait().exits(1, &[STOPPED]);
    assert!(is_gone(pid));
}
