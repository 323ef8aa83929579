//! A save that a rank did not complete never takes the place of the last whole one.

use std::io::{Cursor, Write};

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::files::{APART, with_code};
use crate::support::{Running, Sandbox, wait_until};

const AT_REST: &str = "--checkpoint_dir saved --collect_interval 1h";

#[test]
fn a_restart_gets_the_last_whole_save_and_the_torn_one_is_set_aside() {
    let sandbox = with_code();
    let workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --collect_interval 20ms --max-restarts 1");
    let script = "cd saved; [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec echo $(cat model step)
        [ $RANK = 1 ] && idle; echo whole > model; echo 1 > step; await collected
        exec 4> model; echo 2 > step; echo longer but torn >&4; kill -9 $$";
    let run = sandbox.start_script(&flags, script);
    wait_until("the collection", || sandbox.path("out/checkpoint/step").exists());
    sandbox.write("collected", "");
    let ended = run.wait().exits(0, &["may have ended while it wrote"]);
    assert_eq!(crate::sorted_lines(&ended.stdout), ["[rank 0] whole 1", "[rank 1] whole 1"]);
    assert_eq!(sandbox.text("out/checkpoint/model"), "whole\n");
    let torn = format!("out/checkpoint.torn/127.0.0.1_{}/model", workers[0].port);
    assert_eq!(sandbox.text(&torn), "longer but torn\n");
}

#[test]
fn each_sign_of_a_torn_file_is_seen_and_a_whole_save_before_a_failure_counts() {
    let sandbox = Sandbox::new();
    let run = |script: &str| {
        sandbox.start_script(&format!("--nproc-per-node 2 {AT_REST}"), script).wait()
    };
    run("[ $RANK = 1 ] || { echo whole > saved/model; echo '[1, 2]' > saved/state.json; }")
        .succeeds();
    let first_only = "[ $RANK = 1 ] && idle; cd saved;";
    for script in [
        format!("{first_only} echo half > model; exit 1"),
        format!("{first_only} echo '[1, 2, 3,' > state.json; exit 1"),
        format!("{first_only} mkdir 2; echo {{}} > 2/a.json; printf 'PK\\3\\4..' > 2/b.pt; exit 1"),
        "[ $RANK = 1 ] && await open && exit 1; exec 4> saved/new; echo x >&4; mark open; idle"
            .into(),
    ] {
        run(&script).exits(1, &["checkpoint.torn"]);
        for folder in ["saved", "out/checkpoint"] {
            assert_eq!(sandbox.list(folder), ["model", "state.json"], "{script}");
            let texts = ["model", "state.json"].map(|it| sandbox.text(&format!("{folder}/{it}")));
            assert_eq!(texts.concat(), "whole\n[1, 2]\n", "{script}");
        }
    }
    run(&format!("{first_only} echo newer > model; echo [] > state.json; exit 1")).exits(1, &[]);
    run(&format!("{first_only} echo 7 > state.json; kill -9 $$")).exits(1, &[]);
    let texts = ["model", "state.json"].map(|it| sandbox.text(&format!("out/checkpoint/{it}")));
    assert_eq!(texts.concat(), "newer\n7\n");
}

#[test]
fn a_save_that_the_coordinators_death_cut_short_is_not_taken_by_the_next_run() {
    let sandbox = with_code();
    let flags = format!("--copy code {AT_REST}");
    sandbox.start_script(&flags, "echo whole > saved/model").wait().succeeds();
    let run = sandbox.start_script(&flags, "echo half > saved/model; mark up; idle");
    sandbox.await_mark("up");
    drop(run);
    let ended = sandbox.start_script(&flags, "cat saved/model").wait();
    assert_eq!(ended.exits(0, &["checkpoint.torn"]).stdout, "[rank 0] whole\n");
}

#[test]
fn a_torn_file_does_not_replace_the_result_of_an_earlier_run() {
    let sandbox = with_code();
    sandbox.start_script("--copy code", "echo whole > model").wait().succeeds();
    sandbox.start_script("--copy code", "echo half > model; kill -9 $$").wait().exits(1, &[]);
    assert_eq!(sandbox.text("out/output/model"), "whole\n");
    assert_eq!(sandbox.text("out/output.torn/model"), "half\n");
}

#[test]
fn a_hosts_file_is_kept_when_another_host_later_writes_its_path() {
    let sandbox = with_code();
    let workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --collect_interval 20ms");
    let script = "[ $RANK = 0 ] && await collected; echo of $RANK > saved/state";
    let run = sandbox.start_script(&flags, script);
    wait_until("the collection", || sandbox.path("out/checkpoint/state").exists());
    sandbox.write("collected", "");
    run.wait().succeeds();
    let rival = format!("out/checkpoint.hosts/127.0.0.1_{}/state", workers[1].port);
    assert_eq!(["out/checkpoint/state", &rival].map(|it| sandbox.text(it)), ["of 0\n", "of 1\n"]);
}

#[test]
fn a_torn_file_is_not_collected_while_its_rank_lives_on() {
    let sandbox = Sandbox::new();
    let script = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec cat saved/s.json
        echo [1] > saved/s.json; await collected; echo [1, > saved/s.json; await seen; exit 1";
    let flags = "--checkpoint_dir saved --collect_interval 20ms --max-restarts 1";
    let run = sandbox.start_script(flags, script);
    wait_until("the collection", || sandbox.path("out/checkpoint/s.json").exists());
    sandbox.write("collected", "");
    wait_until("a verdict", || {
        run.stderr().contains("s.json looks torn")
            || run.stderr().matches("collected 1").count() > 1
    });
    sandbox.write("seen", "");
    assert_eq!(run.wait().succeeds().stdout, "[rank 0] [1]\n");
}

#[test]
fn a_file_that_only_looks_torn_does_not_stop_the_collection_for_good() {
    let sandbox = Sandbox::new();
    let script = "n=0; until [ -e out/checkpoint/1 ]; do
            n=$((n + 1)); mkdir saved/$n; echo [ > saved/$n/open.json
            for _ in $(seq 30); do [ -e out/checkpoint/1 ] || sleep 0.05; done
        done
        mkdir saved/last; echo [ > saved/last/open.json; exit 1";
    let run = sandbox.start_script("--checkpoint_dir saved --collect_interval 20ms", script);
    run.wait().exits(1, &["exit status: 1"]);
    assert!(sandbox.path("out/checkpoint/last/open.json").exists());
}

/// The comment stands for what compression adds or saves.
fn archive(content: usize, comment: usize) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(vec![]));
    writer.start_file("data", SimpleFileOptions::default()).unwrap();
    writer.write_all(&vec![1; content]).unwrap();
    writer.set_comment("x".repeat(comment)).unwrap();
    writer.finish().unwrap().into_inner()
}

impl Sandbox {
    /// The test saves in its place, and ends it with `over`.
    fn start_failing_program(&self) -> Running {
        let flags = "--checkpoint_dir saved --collect_interval 20ms";
        let run = self.start_script(flags, "mark up; await over; exit 1");
        self.await_mark("up");
        run
    }

    fn save(&self, name: &str, bytes: &[u8]) {
        self.write("draft", bytes);
        std::fs::rename(self.path("draft"), self.path(format!("saved/{name}"))).unwrap();
    }

    fn has_collected(&self, name: &str, bytes: &[u8]) -> bool {
        std::fs::read(self.path(format!("out/checkpoint/{name}"))).is_ok_and(|it| it == bytes)
    }

    fn save_and_await(&self, name: &str, bytes: &[u8]) {
        self.save(name, bytes);
        wait_until(name, || self.has_collected(name, bytes));
    }
}

#[test]
fn an_empty_marker_and_an_archive_that_compresses_better_are_collected_at_once() {
    let sandbox = Sandbox::new();
    let _run = sandbox.start_failing_program();
    sandbox.save_and_await("model.npz", &archive(10_000, 2_000));
    sandbox.save_and_await("model.npz", &archive(10_000, 0));
    sandbox.save_and_await("done.json", b"");
}

#[test]
fn an_archive_that_stays_smaller_is_meant_so() {
    let sandbox = Sandbox::new();
    let run = sandbox.start_failing_program();
    sandbox.save_and_await("model.pt", &archive(10_000, 0));
    sandbox.save("model.pt", &archive(9_000, 0));
    wait_until("the doubt", || run.stderr().contains("model.pt looks torn"));
    sandbox.save_and_await("model.pt", &archive(9_001, 0));
}

#[test]
fn later_saves_of_other_files_do_not_make_a_torn_one_whole() {
    let whole = archive(10_000, 0);
    for torn in [&whole[..3_000], &archive(3_000, 0)] {
        let sandbox = Sandbox::new();
        let run = sandbox.start_failing_program();
        sandbox.save_and_await("model.pt", &whole);
        sandbox.save("model.pt", torn);
        // A heartbeat that is too quick would overtake every round.
        let mut beats = (0..).map(|tick: u32| tick.is_multiple_of(100).then(|| tick.to_string()));
        wait_until("the collection to go on", || {
            beats.next().flatten().inspect(|beat| sandbox.save("beat", beat.as_bytes()));
            sandbox.path("out/checkpoint/beat").exists()
        });
        sandbox.save_and_await("beat", b"last");
        sandbox.write("over", "");
        run.wait().exits(1, &["goes on without it", "checkpoint.torn"]);
        assert!(sandbox.has_collected("model.pt", &whole));
        assert_eq!(sandbox.read("saved/model.pt"), whole);
    }
}
