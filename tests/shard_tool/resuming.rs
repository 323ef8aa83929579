//! `create` goes on from where it was stopped. A limit on the size of files stops it at a fixed point.

use std::fs;

use crate::rig::{CREATE, Folder};

/// Runs `create` until one of its files reaches about `mebibytes`. It is then killed, or, if the
/// signal is ignored, its write fails as on a full disk.
fn interrupt(folder: &Folder, create: &str, mebibytes: usize, is_killed: bool) {
    let trap = if is_killed { "ulimit -c 0" } else { "trap '' XFSZ" };
    let line = format!("{trap}; ulimit -f {}; exec $0 {create} --output_dir out", mebibytes * 2048);
    let output = folder.shell(&line);
    assert_eq!(output.status.code(), (!is_killed).then_some(1), "{output:?}");
    assert!(!folder.path("out").exists());
}

#[track_caller]
fn assert_finishes(folder: &Folder, create: &str, message: &str) {
    folder.expect(&format!("{create} --output_dir out"), 0, message);
    assert!(folder.files("out") == folder.files("whole"));
    assert!(!folder.path(".out.partial").exists());
    fs::remove_dir_all(folder.path("out")).unwrap();
}

#[test]
fn a_run_killed_while_tokenizing_resumes_to_the_same_shards() {
    let folder = Folder::new();
    folder.write("text.txt", (folder.read("text.txt") + "\n").repeat(800));
    let create = format!("{CREATE} --shards 3 --layout packed");
    folder.ok(&format!("{create} --output_dir whole"));
    interrupt(&folder, &create, 2, true);
    assert_finishes(&folder, &create, "sentences and written 0 records");
}

#[test]
fn a_run_that_fails_while_writing_resumes_unless_anything_has_changed() {
    let folder = Folder::new();
    let create = format!("{CREATE} --shards 2 --dupe_factor 400 --max_seq_length 2048");
    folder.ok(&format!("{create} --output_dir whole"));
    interrupt(&folder, &create, 5, false);
    let resumed = folder.run(&format!("{create} --output_dir out"), 2);
    let said = String::from_utf8_lossy(&resumed.stderr);
    assert!(said.contains("resuming") && !said.contains("written 0 records"), "{said}");
    assert!(folder.files("out") == folder.files("whole"));
    fs::remove_dir_all(folder.path("out")).unwrap();

    interrupt(&folder, &format!("{create} --random_seed 1"), 5, true);
    assert_finishes(&folder, &create, "starting afresh");

    // Written again with its size and time kept, as by `cp -p`.
    interrupt(&folder, &create, 5, true);
    assert!(folder.shell("cp -p text.txt copy && cp -p copy text.txt").status.success());
    assert_finishes(&folder, &create, "starting afresh");

    // What a power cut may leave.
    interrupt(&folder, &create, 5, true);
    folder.write(".out.partial/shard-00001.tfrecord", "");
    assert_finishes(&folder, &create, "");
}
