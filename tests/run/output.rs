//! What the ranks print, and where it goes.

use std::io::Read;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::{Sandbox, send_signal, wait_until};

#[test]
fn lines_stay_whole_and_on_their_own_stream() {
    let sandbox = Sandbox::new();
    let script = r#"printf "half of $RANK, "; mark begun-$RANK; await begun-0; await begun-1
        echo "rest of $RANK"; seq 20000; printf 'bad \377\n\r1%%\r2%%\r3%%\nno end'; echo oops >&2"#;
    let ended = sandbox.start_script("--nproc-per-node 2", script).wait();
    let ended = ended.exits(0, &["[rank 0] oops\n", "[rank 1] oops\n"]);
    for rank in 0..2 {
        let mut expected = vec![format!("half of {rank}, rest of {rank}")];
        expected.extend((1..=20000).map(|number| number.to_string()));
        expected.extend(["bad \u{fffd}", "1%", "3%", "no end"].map(String::from));
        let prefix = format!("[rank {rank}] ");
        assert!(ended.stdout.lines().filter_map(|line| line.strip_prefix(&prefix)).eq(&expected));
        assert!(sandbox.logged(rank).iter().filter(|line| *line != "oops").eq(&expected));
    }
    assert!(
        sandbox.coord("logs out --rank 1").succeeds().stdout.contains("half of 1, rest of 1\n")
    );
}

#[test]
fn a_closed_stdout_loses_no_log_and_ends_no_rank() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.script_command("", "await closed; seq 50000");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(child.stdout.take());
    sandbox.write("closed", "");
    wait_until("the run's end", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
    assert_eq!(sandbox.logged(0).len(), 50000);
}

#[test]
fn a_stdout_that_nobody_reads_holds_back_a_flood_but_no_other_rank() {
    let sandbox = Sandbox::new();
    let script = "if [ $RANK = 0 ]; then head -c 30000000 /dev/zero | tr '\\0' x; mark flooded
        else await stalled; echo still here; await end; exit 7; fi";
    let mut command = sandbox.script_command("--nproc-per-node 2", script);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the flood", || !sandbox.logged(0).is_empty());
    sandbox.write("stalled", "");
    wait_until("the quiet rank's line", || sandbox.logged(1) == ["still here"]);
    let taken = sandbox.logged(0).concat().len();
    // Eight chunks may wait to be shown, and each may complete a line of 1 MiB.
    assert!(taken <= 8 << 20, "{taken} bytes");
    sandbox.write("end", "");
    wait_until("the failure", || sandbox.status("out")["state"] == "failed");
    assert!(!sandbox.path("flooded").exists());
    let mut shown = String::new();
    child.stdout.take().unwrap().read_to_string(&mut shown).unwrap();
    assert!(shown.contains("\n[rank 1] still here\n"), "{} bytes", shown.len());
    // While a rank is being ended, up to 16 MiB more may queue up.
    assert!(shown.len() < 22_000_000, "{} bytes", shown.len());
    assert_eq!(child.wait().unwrap().code(), Some(1));
}

#[test]
fn ranks_that_wait_for_unread_output_can_still_act_on_signals_and_save() {
    let sandbox = Sandbox::new();
    // A shell acts on a signal only once its command has ended, and these fill every pipe.
    let script = "flood() { head -c 4000000 /dev/zero | tr '\\0' x; echo; }
        trap 'flood; mark asked' USR1; trap 'flood; echo last words; mark saved; exit' TERM
        flood; idle";
    let mut command = sandbox.script_command("--grace_period 1h", script);
    let (unread, both) = std::io::pipe().unwrap();
    let mut child = command.stdout(both.try_clone().unwrap()).stderr(both).spawn().unwrap();
    wait_until("the flood", || !sandbox.logged(0).is_empty());
    send_signal(child.id(), Signal::USR1);
    sandbox.await_mark("asked");
    assert_eq!(sandbox.coord("stop out").succeeds().stdout, "stopped\n");
    drop(unread);
    wait_until("the run's end", || child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(sandbox.path("saved").exists());
    assert_eq!(sandbox.logged(0).concat().matches('x').count(), 12_000_000);
    assert_eq!(sandbox.logged(0).last().unwrap(), "last words");
}
