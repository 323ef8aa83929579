//! What a program writes in its copy of the code comes home, however the run ends.

use std::fs;

use rustix::process::Signal;

use crate::STOPPED;
use crate::files::{APART, with_code};
use crate::support::{Sandbox, Worker, wait_until};

impl Sandbox {
    /// The files of jobs in a worker's state folder, from each job's own folder.
    fn left_on(&self, worker: &str) -> Vec<String> {
        let found =
            self.command("find", &format!("{worker}/jobs-1 -type f -printf %P\\n")).output();
        let found = String::from_utf8(found.unwrap().stdout).unwrap();
        let paths =
            found.lines().filter_map(|path| Some(path.split_once('/')?.1.replace("copy/_/_/", "")));
        let mut paths: Vec<_> = paths.filter(|path| path != "reports" && path != "owner").collect();
        paths.sort();
        paths
    }

    fn collect_leftovers(&self) {
        self.start_script("--nodes hosts.txt", "true").wait().succeeds();
    }
}

#[test]
fn new_and_changed_files_come_back_from_every_host() {
    let sandbox = with_code();
    let workers = sandbox.two_workers();
    let script = "mkdir -p model __pycache__; touch __pycache__/x; echo $RANK > model/part-$RANK
        echo $RANK > same; touch -d 2020-01-01 same
        [ $RANK = 0 ] || { echo more >> 'sub dir/.模型'; ln -s model latest; }";
    sandbox.start_script(APART, script).wait().exits(0, &["in out/output\n"]);
    assert_eq!(sandbox.list("out/output"), ["latest", "model", "same", "sub dir"]);
    let rival = format!("output.hosts/127.0.0.1_{}/same", workers[1].port);
    for (path, text) in [
        ("output/model/part-0", "0\n"),
        ("output/latest/part-1", "1\n"),
        ("output/sub dir/.模型", "copied\nmore\n"),
        ("output/same", "0\n"),
        (&rival, "1\n"),
    ] {
        assert_eq!(sandbox.text(&format!("out/{path}")), text);
    }
    assert_eq!(sandbox.text("code/sub dir/.模型"), "copied\n");
    assert!(sandbox.list("a/jobs-1").is_empty() && sandbox.list("b/jobs-1").is_empty());

    sandbox.start_script(APART, "[ $RANK = 1 ] || echo again > same").wait().succeeds();
    assert_eq!(sandbox.text("out/output/same"), "again\n");
    assert_eq!(sandbox.text("out/output.previous/same"), "0\n");
}

#[test]
fn they_come_back_after_a_failure_a_stop_and_a_second_ctrl_c() {
    let sandbox = with_code();
    let start = |script| sandbox.start_script("--copy code --grace_period 1h", script);
    start("echo 1 > failed; exit 3").wait().exits(1, &["exit status: 3"]);

    let run = start("trap 'echo 2 > stopped; exit' TERM; mark up; idle");
    sandbox.await_mark("up");
    run.signal(Signal::TERM);
    run.wait().exits(1, &[STOPPED]);

    let run = start("trap 'mark told' INT; echo 3 > killed; mark again; idle");
    for mark in ["again", "told"] {
        sandbox.await_mark(mark);
        run.signal(Signal::INT);
    }
    run.wait().exits(1, &[STOPPED]);
    let texts = ["failed", "stopped", "killed"].map(|it| sandbox.text(&format!("out/output/{it}")));
    assert_eq!(texts.concat(), "1\n2\n3\n");
    assert!(!sandbox.path("out/.coord-worker").exists());
}

#[test]
fn without_an_output_dir_they_come_to_a_new_folder_here() {
    let sandbox = with_code();
    for _ in 0..2 {
        let mut command = sandbox.coord_command("run --copy . -- sh -c");
        command.arg("ls > listed").current_dir(sandbox.path("code"));
        sandbox.spawn(command).wait().succeeds();
    }
    let runs = sandbox.list("code").into_iter().filter(|name| name.starts_with("coord-run-"));
    let listed: Vec<_> = runs.map(|it| sandbox.text(&format!("code/{it}/output/listed"))).collect();
    assert_eq!(listed, ["go\nlisted\nsub dir\n"; 2]);
}

#[test]
fn after_the_coordinators_death_a_worker_keeps_them_alone_for_the_next_run() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --collect_interval 1h");
    let script = "echo $RANK > result-$RANK; echo step $RANK > saved/$RANK; mark up-$RANK; idle";
    let run = sandbox.start_script(&flags, script);
    _ = ["up-0", "up-1"].map(|name| sandbox.await_mark(name));
    drop(run);
    wait_until("the code to go", || sandbox.left_on("b") == ["code/result-1", "code/saved/1"]);

    sandbox.coord("run --nodes hosts.txt --copy code --output_dir other true").succeeds();
    assert!(!sandbox.path("other/output").exists());
    let ended = sandbox.start_script(&flags, "[ $RANK = 1 ] || cat saved/*").wait().succeeds();
    assert_eq!(ended.stdout, "[rank 0] step 0\n[rank 0] step 1\n");
    assert_eq!(sandbox.list("out/output"), ["result-0", "result-1"]);
    assert!(sandbox.list("a/jobs-1").is_empty() && sandbox.list("b/jobs-1").is_empty());
}

#[test]
fn they_outlast_a_killed_worker_and_one_that_is_stopped_gives_them_up_first() {
    let sandbox = with_code();
    let [first, second] = sandbox.two_workers();
    let script = "echo $RANK > result-$RANK; mark up-$RANK; idle";
    let run = sandbox.start_script(APART, script);
    _ = ["up-0", "up-1"].map(|name| sandbox.await_mark(name));
    let name = second.name();
    drop(second);
    run.wait().exits(1, &[&format!("wrote on {name} is still in the worker's state folder")]);
    assert_eq!(sandbox.list("out/output"), ["result-0"]);

    let second = sandbox.worker("b", "--cpu-slots 1");
    assert_eq!(sandbox.left_on("b"), ["code/result-1"]);
    sandbox.write_hosts(&[&first, &second]);
    sandbox.collect_leftovers();
    assert_eq!(sandbox.text("out/output/result-1"), "1\n");

    let script = "[ $WORLD_SIZE = 1 ] && exit; echo > later-$RANK; mark again-$RANK; idle";
    let run = sandbox.start_script(&format!("{APART} --nnodes 1:2 --max-restarts 1"), script);
    _ = ["again-0", "again-1"].map(|name| sandbox.await_mark(name));
    Worker::stop(second);
    run.wait().succeeds();
    assert_eq!(sandbox.list("out/output"), ["later-0", "later-1", "result-0", "result-1"]);
}

#[test]
fn a_run_that_cannot_store_them_fails_and_leaves_them_on_the_host() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let script =
        r#"[ $RANK = 1 ] || { echo 1 > result; cd "$SANDBOX/out"; touch output output.hosts; }"#;
    sandbox.start_script(APART, script).wait().exits(1, &["cannot put result", "is still in"]);
    assert_eq!(sandbox.status("out")["state"], "failed");
    assert_eq!(sandbox.left_on("a"), ["code/result"]);
    fs::remove_file(sandbox.path("out/output")).unwrap();
    sandbox.collect_leftovers();
    assert_eq!(sandbox.text("out/output/result"), "1\n");
}

#[test]
fn only_the_latest_runs_keep_their_temporary_logs() {
    let sandbox = Sandbox::new();
    sandbox.start_script("", "true").wait().succeeds();
    for number in 0..24 {
        let folder = format!("coord-run-old{number:02}");
        fs::create_dir(sandbox.path(&folder)).unwrap();
        sandbox.write(&format!("{folder}/status.json"), sandbox.read("out/status.json"));
        (number == 0).then(|| sandbox.write(&format!("{folder}/notes"), ""));
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(number);
        fs::File::open(sandbox.path(&folder)).unwrap().set_modified(time).unwrap();
    }
    sandbox.spawn(sandbox.coord_command("run true")).wait().succeeds();
    let is_gone = |number: &u64| !sandbox.path(format!("coord-run-old{number:02}")).exists();
    assert!((0..24).filter(is_gone).eq(1..4));
}

#[test]
fn the_worker_that_a_run_starts_for_itself_keeps_them_too() {
    let sandbox = with_code();
    let script = r#"echo 1 > result; cd "$SANDBOX/out"; touch output output.hosts"#;
    sandbox.start_script("--copy code", script).wait().exits(1, &["is still in"]);
    fs::remove_file(sandbox.path("out/output")).unwrap();
    sandbox.start_script("", "true").wait().succeeds();
    assert_eq!(sandbox.text("out/output/result"), "1\n");
}

#[test]
fn they_follow_a_folder_that_is_moved_and_one_that_is_deleted_is_made_again() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --collect_interval 20ms");
    for (mark, folder) in [("moved", "moved"), ("deleted", "out")] {
        let script = format!(
            "[ $RANK = 1 ] || {{ echo 1 > saved/model; echo 2 > result; await {mark}.done; }}"
        );
        let run = sandbox.start_script(&flags, &script);
        wait_until("the collection", || run.stderr().contains("collected 1 file"));
        match mark {
            "moved" => fs::rename(sandbox.path("out"), sandbox.path(folder)).unwrap(),
            _ => wait_until("the deletion", || fs::remove_dir_all(sandbox.path("out")).is_ok()),
        }
        sandbox.write(&format!("{mark}.done"), "");
        let stderr = run.wait().succeeds().stderr;
        let texts =
            ["checkpoint/model", "output/result"].map(|it| sandbox.text(&format!("{folder}/{it}")));
        assert_eq!(texts.concat(), "1\n2\n", "{stderr}");
        assert_eq!(sandbox.status(folder)["state"], "finished");
    }
}

#[test]
fn files_beside_the_copy_come_back_too() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir ../saved --collect_interval 1h");
    let script = "mkdir ../results; echo $RANK | tee ../results/$RANK > ../saved/$RANK";
    sandbox.start_script(&flags, script).wait().succeeds();
    assert_eq!(sandbox.list("out/output/_parent"), ["results"]);
    assert_eq!(sandbox.list("out/output/_parent/results"), ["0", "1"]);
    assert_eq!(sandbox.list("out/checkpoint"), ["0", "1"]);
    assert!(sandbox.list("a/jobs-1").is_empty() && sandbox.list("b/jobs-1").is_empty());

    let run = sandbox.start_script(APART, "echo late > ../late; mark up-$RANK; idle");
    _ = ["up-0", "up-1"].map(|name| sandbox.await_mark(name));
    drop(run);
    wait_until("the code to go", || sandbox.left_on("a") == ["late"]);
    sandbox.collect_leftovers();
    assert_eq!(sandbox.text("out/output/_parent/late"), "late\n");
}

#[test]
fn no_name_is_the_workers_in_the_three_folders_above_the_copy() {
    let sandbox = with_code();
    let script = "for up in .. ../.. ../../..; do for name in owner rank-0 reports shards; do
            mkdir $up/$name && echo $up > $up/$name/file
        done; done";
    sandbox.start_script("--copy code", script).wait().succeeds();
    for up in ["..", "../..", "../../.."] {
        for name in ["owner", "rank-0", "reports", "shards"] {
            let path = format!("out/output/{}/{name}/file", up.replace("..", "_parent"));
            assert_eq!(sandbox.text(&path).trim(), up);
        }
    }
}

#[test]
fn a_name_that_cannot_travel_stays_on_its_host_and_holds_no_other_back() {
    for folder in [".", "saved"] {
        let sandbox = with_code();
        let _workers = sandbox.two_workers();
        let script =
            format!("[ $RANK = 1 ] || touch result saved/model {folder}/$(printf 'caf\\351')");
        let run = sandbox.start_script(&format!("{APART} --checkpoint_dir saved"), &script);
        run.wait().exits(1, &["caf\u{fffd} is not UTF-8"]);
        assert_eq!(sandbox.list("out/output"), ["result"]);
        assert_eq!(sandbox.list("out/checkpoint"), ["model"]);
        let left = sandbox.command("find", "a/jobs-1 -name caf* -printf found").output();
        assert_eq!(left.unwrap().stdout, b"found");
    }
}

#[test]
fn the_folders_of_earlier_runs_are_not_copied() {
    let sandbox = with_code();
    sandbox.coord("run --copy code --output_dir code/first touch weights").succeeds();
    sandbox.coord("run --output_dir code/second true").succeeds();
    let ended = sandbox.start_script("--copy code", "ls").wait().succeeds();
    assert_eq!(ended.stdout, "[rank 0] go\n[rank 0] sub dir\n");
}

#[test]
fn the_temporary_folder_of_a_killed_run_goes_like_any_other() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.coord_command("run -- sh -c");
    command.arg("while [ -e sample.txt ]; do sleep 0.05; done");
    let run = sandbox.spawn(command);
    let find = || sandbox.list("").into_iter().find(|name| name.starts_with("coord-run-"));
    wait_until("the start", || {
        find().is_some_and(|it| sandbox.path(format!("{it}/status.json")).exists())
    });
    let killed = find().unwrap();
    drop(run);
    let state = sandbox.path(format!("{killed}/.coord-worker"));
    wait_until("the worker's end", || !coord_worker::is_in_use(&state));
    for number in 0..20 {
        let folder = format!("coord-run-new{number}");
        fs::create_dir(sandbox.path(&folder)).unwrap();
        let status = sandbox.read(&format!("{killed}/status.json"));
        sandbox.write(&format!("{folder}/status.json"), status);
    }
    fs::File::open(sandbox.path(&killed)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    sandbox.spawn(sandbox.coord_command("run true")).wait().succeeds();
    assert!(!sandbox.path(killed).exists());
}
