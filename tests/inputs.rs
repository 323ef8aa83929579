//! Which files a launch trains on and evaluates, at first and when it resumes.

mod support;

use std::fs;

use serde_json::Value;
use support::{Ended, Sandbox, assert_same_run};

const JOB: &str = "--bert_config_file bert.json --vocab_file vocab.txt --max_seq_length 32 \
    --train_batch_size 4 --threads 1 --lr_scheduler fixed --num_warmup_steps 0";

/// Each of `names` gets another part of the sample.
fn sandbox_with(names: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with_shards(3);
    let sample = String::from_utf8(sandbox.read("sample.txt")).unwrap();
    let lines: Vec<_> = sample.lines().filter(|line| !line.is_empty()).collect();
    for (name, lines) in names.iter().zip(lines.chunks(6)) {
        fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
        sandbox.write(name, format!("{}\n\n{}\n", lines[..3].join("\n"), lines[3..].join("\n")));
    }
    sandbox
}

fn launch(sandbox: &Sandbox, inputs: &str, job: &str, steps: usize) -> Ended {
    sandbox.coord(&format!(
        "launch {JOB} --input_file {inputs} --output_dir {job} --num_train_steps {steps}"
    ))
}

fn resume(sandbox: &Sandbox, job: &str, steps: usize) -> Ended {
    sandbox.coord(&format!("launch --output_dir {job} --num_train_steps {steps}"))
}

#[track_caller]
fn assert_same_job(sandbox: &Sandbox, job: &str, expected: &str) {
    assert_same_run(&sandbox.metrics(job), &sandbox.metrics(expected), 0.0);
}

fn score(sandbox: &Sandbox, job: &str) -> Value {
    sandbox.json_lines(&format!("{job}/evaluations.jsonl")).pop().unwrap()["loss"].take()
}

#[test]
fn a_data_sets_validation_split_is_evaluated() {
    let sandbox = sandbox_with(&["d/data/train.txt", "d/data/dev.txt", "d/data/test.txt"]);
    sandbox.write("d/README.md", "---\nlicense: mit\n---\nA card.\n");
    launch(&sandbox, "d/data/train.txt --eval_file d/data/dev.txt", "named", 2).succeeds();
    let line = "d: reading train (data/train.txt); evaluating on validation (data/dev.txt); \
        leaving out test (data/test.txt), metadata (README.md)";
    launch(&sandbox, "d", "job", 1).exits(0, &[line]);
    // A new job would be refused now.
    sandbox.write("d/data/train-2.txt.part", "");
    resume(&sandbox, "job", 2).succeeds();
    assert_same_job(&sandbox, "job", "named");
    assert_eq!(score(&sandbox, "job"), score(&sandbox, "named"));
    fs::remove_file(sandbox.path("d/data/train-2.txt.part")).unwrap();

    launch(&sandbox, "d --eval_file d", "both", 2).succeeds();
    assert_eq!(score(&sandbox, "both"), score(&sandbox, "named"));
    launch(&sandbox, "d --do_eval=False", "quiet", 1).exits(0, &["leaving out validation"]);
    assert!(!sandbox.path("quiet/evaluations.jsonl").exists());
    sandbox.coord(&format!("launch {JOB} --input_file d --output_dir job --do_eval")).succeeds();
    assert_eq!(score(&sandbox, "job"), score(&sandbox, "named"));
}

#[test]
fn the_held_out_file_and_the_jobs_folder_are_not_trained_on() {
    let sandbox = sandbox_with(&["d/a/1.txt", "d/a/2.txt", "d/a/3.txt"]);
    std::os::unix::fs::symlink("d/a/2.txt", sandbox.path("link.txt")).unwrap();
    launch(&sandbox, "d/a/1.txt,d/a/3.txt", "named", 1).succeeds();
    for (number, inputs) in
        ["d", "d/**/*", "d/a/1.txt d/a/2.txt d/a/3.txt", "d/a/[1].txt d/a/2.txt,d/a/3.txt"]
            .iter()
            .enumerate()
    {
        let job = format!("d/job-{number}");
        fs::create_dir(sandbox.path(&job)).unwrap();
        sandbox.write(&format!("{job}/launch.log"), "Its own log.\n");
        launch(&sandbox, &format!("{inputs} --eval_file link.txt"), &job, 1)
            .exits(0, &["leaving out what --eval_file names"]);
        assert_same_job(&sandbox, &job, "named");
    }
    launch(&sandbox, "d/a --eval_file d/a/*", "none", 1).refused(&["none is left to train on"]);

    let shards = "shards/shard-00000.tfrecord,shards/shard-00002.tfrecord";
    launch(&sandbox, shards, "two", 1).succeeds();
    launch(&sandbox, "shards --eval_file ./shards/*1.tfrecord", "rest", 1).succeeds();
    assert_same_job(&sandbox, "rest", "two");
}

#[test]
fn a_job_on_text_goes_on_with_the_files_that_it_began_with() {
    let sandbox = sandbox_with(&["d/b.txt", "d/c.txt", "new.txt"]);
    launch(&sandbox, "d", "straight", 4).succeeds();
    launch(&sandbox, "d/*.txt", "job", 1).succeeds();
    fs::rename(sandbox.path("new.txt"), sandbox.path("d/a.txt")).unwrap();
    let said = ["resuming", "the 2 files that it began with, and does not use d/a.txt"];
    launch(&sandbox, "d/*.txt", "job", 2).exits(0, &said);
    // As a shell hands the glob on. The shards are made again, as on another machine.
    fs::remove_dir_all(sandbox.path("job/shards")).unwrap();
    launch(&sandbox, "d/a.txt d/b.txt d/c.txt", "job", 3).exits(0, &said);
    fs::rename(sandbox.path("d/b.txt"), sandbox.path("d/z.txt")).unwrap();
    launch(&sandbox, "d", "job", 4).exits(0, &["resuming", "d/a.txt"]);
    assert_same_job(&sandbox, "job", "straight");

    launch(&sandbox, "d,sample.txt", "job", 5).refused(&["different job", "another text"]);
    sandbox.write("d/c.txt", "Another text.\n");
    resume(&sandbox, "job", 5).refused(&["d/c.txt has changed"]);
    fs::remove_file(sandbox.path("d/c.txt")).unwrap();
    resume(&sandbox, "job", 5).refused(&["d/c.txt is missing"]);
}

#[test]
fn a_jobs_saved_settings_name_the_files_that_were_typed() {
    let sandbox = sandbox_with(&["p/a1.txt", "p/a2.txt", "p/README.md", "new.txt"]);
    for (job, inputs) in [("words", "p/a1.txt p/a2.txt"), ("list", "p/a1.txt,p/README.md")] {
        launch(&sandbox, inputs, job, 1).succeeds();
        sandbox.write("p/a3.txt", sandbox.read("new.txt"));
        sandbox.coord(&format!("launch --config {job}/coord.toml --output_dir {job}-2")).succeeds();
        assert_same_job(&sandbox, &format!("{job}-2"), job);
    }
}

#[test]
fn a_job_on_shards_goes_on_with_those_that_it_began_with() {
    let sandbox = Sandbox::with_shards(3);
    launch(&sandbox, "shards", "straight", 3).succeeds();
    launch(&sandbox, "shards", "job", 1).succeeds();
    sandbox.create_shards("--output_file shards/new.tfrecord --dupe_factor 1");
    sandbox.write("shards/cut.tfrecord", &sandbox.read("shards/new.tfrecord")[..100]);
    resume(&sandbox, "job", 2).exits(0, &["does not use", "shards/new.tfrecord"]);
    // An earlier release kept no names.
    fs::remove_file(sandbox.path("job/input-files.json")).unwrap();
    launch(&sandbox, "shards", "job", 3).exits(0, &["does not use", "shards/new.tfrecord"]);
    assert_same_job(&sandbox, "job", "straight");

    let shard = "shards/shard-00001.tfrecord";
    sandbox.write(shard, sandbox.read("shards/new.tfrecord"));
    resume(&sandbox, "job", 4).refused(&["shard-00001.tfrecord has changed"]);
    fs::remove_file(sandbox.path(shard)).unwrap();
    resume(&sandbox, "job", 4).refused(&["shard-00001.tfrecord is missing"]);
}

#[test]
fn a_job_of_an_earlier_release_keeps_files_that_a_new_one_leaves_out() {
    let files = ["d/README.md", "d/train.txt", "d/valid.txt"];
    let sandbox = sandbox_with(&files);
    launch(&sandbox, &files.join(","), "straight", 2).succeeds();
    launch(&sandbox, &files.join(","), "job", 1).succeeds();
    fs::remove_file(sandbox.path("job/input-files.json")).unwrap();
    let valid = sandbox.read("d/valid.txt");
    sandbox.write("d/valid.txt", "Another text.\n");
    launch(&sandbox, "d", "job", 2).refused(&["file 3 of its 3", "like d/valid.txt"]);
    sandbox.write("d/valid.txt", valid);
    launch(&sandbox, "d", "job", 2).exits(0, &["resuming", "training on d/README.md, d/valid.txt"]);
    assert_same_job(&sandbox, "job", "straight");
    assert!(!sandbox.path("job/evaluations.jsonl").exists());
}

#[test]
fn a_listing_of_format_version_1_names_the_jobs_files() {
    let sandbox = Sandbox::with_shards(2);
    launch(&sandbox, "shards", "job", 1).succeeds();
    sandbox.write("job/input-files.json", include_str!("fixtures/input-files-version-1.json"));
    fs::remove_file(sandbox.path("shards/shard-00001.tfrecord")).unwrap();
    resume(&sandbox, "job", 2).refused(&["/moved/second.tfrecord is missing"]);
}

#[test]
fn text_flags_need_one_file_to_apply_to_and_skipping_is_said_once() {
    let sandbox = sandbox_with(&["a.txt"]);
    launch(&sandbox, "a.txt --text_field body", "job", 1).refused(&["--text_field", "a.txt"]);
    let row = serde_json::json!({ "body": String::from_utf8(sandbox.read("a.txt")).unwrap() });
    sandbox.write("b.jsonl", format!("{row}\n{{\"body\n{row}\n"));
    let ended = sandbox.coord(
        "launch --arch bert_tiny --input_file b.jsonl --eval_file a.txt --text_field body \
         --skip_bad_lines --output_dir job --num_train_steps 1 --train_batch_size 4 --threads 1",
    );
    let log = ended.succeeds().stderr;
    assert_eq!(log.matches("skipped 1 bad line: b.jsonl: line 2").count(), 1, "{log}");
    resume(&sandbox, "job", 2).succeeds();
}
