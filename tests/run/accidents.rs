//! Folders that are renamed, emptied or deleted while the program runs.

use std::fs;

use crate::files::with_code;
use crate::support::{Running, Sandbox, Worker, wait_until};

const SAVING: &str = "--checkpoint_dir saved --collect_interval 20ms";
const LISTED: &str = "--nodes hosts.txt --copy code";

impl Sandbox {
    /// With the state folder `a`.
    fn one_worker(&self) -> Worker {
        let worker = self.worker("a", "--cpu-slots 1");
        self.write_hosts(&[&worker]);
        worker
    }

    /// The program goes on with `rest` once its first save is home and `accident` has run.
    fn run_through(&self, flags: &str, accident: &str, rest: &str) -> Running {
        let script = format!(
            "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec cat saved/1 'sub dir/.模型' $COORD_SHARDS
            echo one > saved/1; await over; {rest}"
        );
        let run = self.start_script(&format!("{flags} {SAVING}"), &script);
        wait_until("the collection", || run.stderr().contains("collected 1 file"));
        let mut shell = self.command("sh", "-c");
        shell.arg(accident);
        wait_until(accident, || shell.status().unwrap().success());
        self.write("over", "");
        run
    }
}

#[test]
fn checkpoints_are_collected_from_a_folder_that_has_moved() {
    for (flags, accident, folder) in [
        ("--copy code", "mv out moved", "moved"),
        (LISTED, "mv a moved", "out"),
        ("--workdir code", "mv code moved", "out"),
    ] {
        let sandbox = with_code();
        let _worker = sandbox.one_worker();
        sandbox.run_through(flags, accident, "echo two > saved/2").wait().succeeds();
        assert_eq!(sandbox.list(&format!("{folder}/checkpoint")), ["1", "2"], "{accident}");
    }
}

#[test]
fn a_restart_finds_a_working_folder_that_has_moved() {
    let sandbox = with_code();
    let run = sandbox.run_through("--workdir code --max-restarts 1", "mv code moved", "exit 1");
    assert_eq!(run.wait().succeeds().stdout, "[rank 0] one\n[rank 0] copied\n");
}

#[test]
fn a_program_may_make_its_checkpoint_folder_anew_and_its_absence_removes_nothing() {
    for (rest, expected) in [
        ("rm -r saved; mkdir saved; touch saved/2", "2"),
        ("mv saved old; mkdir saved; touch saved/2", "2"),
        ("rm -r saved", "1"),
    ] {
        let sandbox = with_code();
        sandbox.run_through("--copy code", "true", rest).wait().succeeds();
        assert_eq!(sandbox.list("out/checkpoint"), [expected], "{rest}");
    }
}

#[test]
fn what_is_written_under_the_old_name_of_a_copy_is_collected() {
    let sandbox = with_code();
    let rest = "mkdir -p $COORD_CHECKPOINT_DIR; touch $COORD_CHECKPOINT_DIR/2 $PWD/result";
    sandbox.run_through("--copy code", "mv out moved", rest).wait().succeeds();
    assert_eq!(sandbox.list("moved/checkpoint"), ["1", "2"]);
    assert_eq!(sandbox.list("moved/output"), ["result"]);
}

#[test]
fn what_is_saved_under_the_old_name_of_a_users_folder_is_named() {
    let sandbox = with_code();
    let rest = "mkdir -p $COORD_CHECKPOINT_DIR; touch $COORD_CHECKPOINT_DIR/2";
    let run = sandbox.run_through("--workdir code", "mv code moved", rest);
    run.wait().exits(1, &["code/saved has files again"]);
    assert_eq!([sandbox.list("out/checkpoint"), sandbox.list("code/saved")], [["1"], ["2"]]);
}

#[test]
fn a_restart_gets_code_shards_and_checkpoint_again_after_the_state_was_emptied() {
    for (flags, accident) in [(LISTED, "rm -r a/*"), ("--copy code", "rm -r out/.coord-worker")] {
        let sandbox = with_code();
        let _worker = sandbox.one_worker();
        sandbox.write("shard", "data\n");
        let flags = format!("{flags} --input_file shard --max-restarts 1");
        let rest = "mkdir -p $COORD_CHECKPOINT_DIR; touch $COORD_CHECKPOINT_DIR/2";
        let ended = sandbox.run_through(&flags, accident, rest).wait().succeeds();
        assert_eq!(ended.stdout, "[rank 0] one\n[rank 0] copied\n[rank 0] data\n");
        assert_eq!(sandbox.text("out/checkpoint/1"), "one\n");
    }
}

#[test]
fn a_run_whose_results_were_deleted_has_not_finished() {
    for (flags, folder) in [(LISTED, "a"), ("--copy code", "out")] {
        let sandbox = with_code();
        let _worker = sandbox.one_worker();
        let run = sandbox.start_script(flags, "echo 1 > result; mark up; await over");
        sandbox.await_mark("up");
        wait_until("the deletion", || fs::remove_dir_all(sandbox.path(folder)).is_ok());
        sandbox.write("over", "");
        let ended = run.wait().exits(1, &["was deleted, with what the program had written"]);
        assert!(!ended.stderr.contains("is still in"), "{}", ended.stderr);
    }
}

#[test]
fn a_program_outlives_the_folder_of_its_run() {
    let sandbox = with_code();
    let flags = "--workdir code --heartbeat_timeout 5s";
    let run = sandbox.run_through(flags, "rm -r out", "echo on; await back; touch saved/2");
    wait_until("the folder's return", || sandbox.path("out/status.json").exists());
    sandbox.write("back", "");
    run.wait().succeeds();
    assert_eq!(sandbox.list("out/checkpoint"), ["1", "2"]);
}

#[test]
fn of_two_files_under_the_old_and_the_new_name_the_newer_counts_and_the_other_is_kept() {
    let sandbox = with_code();
    let rest = "mkdir -p $COORD_CHECKPOINT_DIR
        echo old | tee $COORD_CHECKPOINT_DIR/1 > result; touch -d 2020-01-01 $COORD_CHECKPOINT_DIR/1 result
        echo new | tee saved/1 > $PWD/result";
    sandbox.run_through("--copy code", "mv out moved", rest).wait().succeeds();
    for (newer, older) in [("checkpoint/1", "saved/1"), ("output/result", "result")] {
        assert_eq!(sandbox.text(&format!("moved/{newer}")), "new\n");
        assert_eq!(sandbox.text(&format!("moved/output/_parent/_displaced/{older}")), "old\n");
    }
}

#[test]
fn a_checkpoint_is_collected_again_after_the_runs_folder_was_emptied() {
    for accident in ["rm -r out/*", "rm out/checkpoint/*"] {
        let sandbox = with_code();
        let _worker = sandbox.one_worker();
        sandbox.run_through(LISTED, accident, "true").wait().succeeds();
        assert_eq!(sandbox.text("out/checkpoint/1"), "one\n", "{accident}");
    }
}

#[test]
fn a_checkpoint_folder_beside_the_working_folder_does_not_move_with_it() {
    let sandbox = with_code();
    fs::create_dir_all(sandbox.path("archive/saved")).unwrap();
    sandbox.write("archive/saved/foreign", "");
    let flags = "--workdir code --checkpoint_dir ../saved --collect_interval 20ms";
    let script = "mv ../code ../archive; touch $COORD_CHECKPOINT_DIR/model";
    sandbox.start_script(flags, script).wait().succeeds();
    assert_eq!(sandbox.list("out/checkpoint"), ["model"]);
}

#[test]
fn a_worker_lets_go_of_the_working_folder_after_the_run() {
    let sandbox = with_code();
    let worker = sandbox.one_worker();
    sandbox.start_script("--nodes hosts.txt --workdir code", "true").wait().succeeds();
    wait_until("the folder to be closed", || {
        let open = fs::read_dir(format!("/proc/{}/fd", worker.pid())).unwrap().flatten();
        !open.filter_map(|it| it.path().read_link().ok()).any(|it| it.ends_with("code"))
    });
}
