//! Code, shards and checkpoints between hosts. Under `--copy`, the two workers share no files.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::sorted_lines;
use crate::support::{Sandbox, wait_until};

pub const APART: &str = "--nodes hosts.txt --nproc-per-node 1 --copy code";

pub fn with_code() -> Sandbox {
    let sandbox = Sandbox::new();
    for name in ["code/sub dir", "code/.git"] {
        fs::create_dir_all(sandbox.path(name)).unwrap();
    }
    sandbox.write("code/go", "#!/bin/sh\ncat 'sub dir/.模型'; ls -A; pwd > \"$1/folder-$RANK\"");
    fs::set_permissions(sandbox.path("code/go"), fs::Permissions::from_mode(0o755)).unwrap();
    sandbox.write("code/sub dir/.模型", "copied\n");
    sandbox.write("code/.git/HEAD", "");
    sandbox
}

#[test]
fn code_is_copied_to_each_host_for_as_long_as_the_run_lasts() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let line = format!("run {APART} --output_dir code/out ./go {}", sandbox.path("").display());
    let stdout = sandbox.coord(&line).succeeds().stdout;
    assert_eq!(sorted_lines(&stdout)[3..], ["[rank 1] copied", "[rank 1] go", "[rank 1] sub dir"]);
    for (mark, state) in [("folder-0", "a"), ("folder-1", "b")] {
        let folder = std::path::PathBuf::from(sandbox.await_mark(mark));
        assert!(
            folder.starts_with(sandbox.path(state).canonicalize().unwrap()) && !folder.exists()
        );
    }
}

#[test]
fn each_rank_gets_its_own_shards_and_they_are_dealt_again_without_a_host() {
    let sandbox = with_code();
    let [_first, second] = sandbox.two_workers();
    fs::create_dir(sandbox.path("data")).unwrap();
    (0..5).for_each(|number| sandbox.write(&format!("data/{number}.txt"), number.to_string()));
    let script = r#"[ "$COORD_SHARDS" = "$(paste -sd, "$COORD_SHARDS_FILE")" ] || exit 1
        here=$(ls "$(dirname "${COORD_SHARDS%%,*}")/.." | wc -l)
        mark $RANK-of-$WORLD_SIZE "$(cat $(cat "$COORD_SHARDS_FILE")), $here here"
        [ $WORLD_SIZE = 1 ] || idle"#;
    let flags = format!("{APART} --input_file data --nnodes 1:2 --max-restarts 1");
    let run = sandbox.start_script(&flags, script);
    assert_eq!(
        ["0-of-2", "1-of-2"].map(|it| sandbox.await_mark(it)),
        ["024, 3 here", "13, 2 here"]
    );
    drop(second);
    run.wait().succeeds();
    assert_eq!(sandbox.await_mark("0-of-1"), "01234, 5 here");

    let local = sandbox.start_script("--nproc-per-node 5 --input_file data", "cat $COORD_SHARDS");
    assert_eq!(sorted_lines(&local.wait().succeeds().stdout)[4], "[rank 4] 4");
}

#[test]
fn checkpoints_are_gathered_from_all_hosts_and_offered_to_all() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --max-restarts 1");
    let script = "if [ $TORCHELASTIC_RESTART_COUNT = 0 ]; then
            mkdir saved/1; echo part $RANK > saved/1/$RANK; mark wrote-$RANK; await wrote-0
            await wrote-1; exit 1
        fi
        echo $(cat $COORD_CHECKPOINT_DIR/1/*); [ $RANK = 1 ] || { rm -r saved/1; echo new > saved/2; }";
    let stdout = sandbox.start_script(&flags, script).wait().succeeds().stdout;
    assert_eq!(sorted_lines(&stdout), ["[rank 0] part 0 part 1", "[rank 1] part 0 part 1"]);
    assert_eq!(sandbox.list("out/checkpoint"), ["2"]);
    assert_eq!(sandbox.list("out/checkpoint.previous/1"), ["0", "1"]);

    let stdout = sandbox.start_script(&flags, "cat saved/*").wait().succeeds().stdout;
    assert_eq!(sorted_lines(&stdout), ["[rank 0] new", "[rank 1] new"]);
}

#[test]
fn a_checkpoint_survives_its_host_and_one_half_written_is_not_taken() {
    let sandbox = with_code();
    let [first, _second] = sandbox.two_workers();
    let flags = format!(
        "{APART} --checkpoint_dir saved --collect_interval 20ms --nnodes 1:2 --max-restarts 1"
    );
    let script = "[ $WORLD_SIZE = 1 ] && exec cat saved/model; [ $RANK = 1 ] && idle
        exec 3> saved/log.txt; echo whole > saved/model; await collected
        exec 4> saved/model; echo half >&4; mark writing; idle";
    let run = sandbox.start_script(&flags, script);
    wait_until("the collection", || sandbox.path("out/checkpoint/model").exists());
    sandbox.write("collected", "");
    wait_until("the warning", || run.stderr().contains("not being collected: model is open"));
    drop(first);
    assert_eq!(run.wait().succeeds().stdout, "[rank 0] whole\n");
}

#[test]
fn a_shared_folder_keeps_what_is_newer_than_the_copy() {
    let sandbox = Sandbox::new();
    let _workers = sandbox.two_workers();
    let flags = "--nodes hosts.txt --nproc-per-node 1 --checkpoint_dir saved";
    sandbox.start_script(flags, "touch -d 2020-01-01 saved/model").wait().succeeds();
    sandbox.write("saved/model", "newer");
    sandbox.start_script(flags, "test -s saved/model").wait().succeeds();
    assert_eq!(["saved/model", "out/checkpoint/model"].map(|it| sandbox.text(it)), ["newer"; 2]);
}

#[test]
fn a_restart_keeps_each_hosts_own_files_its_links_and_its_removals() {
    let sandbox = with_code();
    let workers = sandbox.two_workers();
    let flags = format!("{APART} --checkpoint_dir saved --max-restarts 2 --collect_interval 1h");
    let script = "cd saved; case $TORCHELASTIC_RESTART_COUNT-$RANK in
            0-0) echo zero > state; mkdir 1; touch 1/m bad; ln -s 1 latest; await wrote; exit 1;;
            0-1) echo the other > state; mark wrote;;
            1-0) rm bad; exit 1;;
            2-*) echo $(cat state) $(readlink latest); [ $RANK = 1 ] || test ! -e bad;;
        esac";
    let ended = sandbox.start_script(&flags, script).wait().exits(0, &["state differs"]);
    assert_eq!(sorted_lines(&ended.stdout), ["[rank 0] zero 1", "[rank 1] the other 1"]);
    let rival = format!("out/checkpoint.hosts/127.0.0.1_{}/state", workers[1].port);
    assert_eq!(sandbox.text(&rival), "the other\n");
}

#[test]
fn neither_a_log_nor_a_users_own_folder_costs_a_checkpoint() {
    let sandbox = Sandbox::new();
    let run = |script| sandbox.start_script("--checkpoint_dir saved --collect_interval 1h", script);
    fs::create_dir_all(sandbox.path("out/checkpoint")).unwrap();
    run("true").wait().refused(&["out/checkpoint was not made by"]);
    fs::remove_dir(sandbox.path("out/checkpoint")).unwrap();
    for script in ["echo whole > saved/m", "echo torn > saved/m", "echo line > saved/train.log"] {
        run(script).wait().succeeds();
    }
    assert_eq!(sandbox.text("out/checkpoint.previous/m"), "whole\n");
    run("mv out/checkpoint/m best; touch saved/next").wait().succeeds();
    assert_eq!(sandbox.list("out/checkpoint"), ["next", "train.log"]);
}

#[test]
fn what_comes_of_a_private_input_is_private_and_the_program_keeps_its_umask() {
    let sandbox = with_code();
    let _workers = sandbox.two_workers();
    let umask = sandbox.command("sh", "-c umask").output().unwrap().stdout;
    let umask = String::from_utf8(umask).unwrap();
    sandbox.write("secret", "words");
    fs::set_permissions(sandbox.path("secret"), fs::Permissions::from_mode(0o600)).unwrap();
    for hosts in ["", "--nodes hosts.txt --nnodes 1 --nproc-per-node 1"] {
        let flags = format!("{hosts} --copy code --input_file secret --checkpoint_dir saved");
        let script = "touch vocab saved/model; chmod 755 vocab saved/model; umask";
        let ended = sandbox.start_script(&flags, script).wait().succeeds();
        assert_eq!(ended.stdout, format!("[rank 0] {umask}"));
        let mode = |name| {
            sandbox.path(format!("out/{name}")).metadata().unwrap().permissions().mode() & 0o777
        };
        let modes = ["", "output/vocab", "checkpoint/model", "logs/rank-0.log"].map(mode);
        assert_eq!(modes, [0o700, 0o700, 0o700, 0o600]);
        fs::remove_dir_all(sandbox.path("out")).unwrap();
    }
}
