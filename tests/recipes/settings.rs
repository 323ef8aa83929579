//! The `coord.toml` that a job saves.

use std::fs;

use crate::support::Sandbox;
use crate::{recipe, saved_settings, start, unicore};

/// Gives the settings of `job` back from another folder, for another number of ranks.
fn assert_repeats(sandbox: &Sandbox, job: &str) {
    fs::create_dir(sandbox.path("elsewhere")).unwrap();
    fs::copy(sandbox.path(job).join("coord.toml"), sandbox.path("elsewhere/coord.toml")).unwrap();
    let mut command =
        sandbox.command(env!("CARGO_BIN_EXE_coord"), "launch --output_dir again --ranks 1");
    command.current_dir(sandbox.path("elsewhere"));
    sandbox.spawn(command).wait().succeeds();

    assert_eq!(recipe(sandbox, "elsewhere/again"), recipe(sandbox, job));
    let [first, again] = [job, "elsewhere/again"].map(|job| {
        let mut settings = saved_settings(sandbox, job);
        settings.retain(|key, _| !["output_dir", "ranks", "first_ranks"].contains(&key));
        let digests = sandbox.metrics(job).into_iter().map(|mut line| line["batch_digest"].take());
        (settings, digests.collect::<Vec<_>>())
    });
    assert_eq!(first, again);
}

#[test]
fn nvidias_job_can_be_given_back() {
    let sandbox = Sandbox::with_shards(2);
    let flags = "--horovod --ranks 2 --num_accumulation_steps 2 --seed 18446744073709551615";
    sandbox.launch(&format!("{flags} --output_dir job --num_train_steps 3")).succeeds();
    assert_repeats(&sandbox, "job");
    sandbox.coord("launch --config job/coord.toml --num_train_steps 4").succeeds();
    assert_eq!(sandbox.metrics("job").len(), 4);
}

#[test]
fn uni_cores_job_can_be_given_back() {
    let sandbox = unicore::example_data();
    let flags = "--ranks 2 --max-update 3 --no-weight-decay-names a,b --mask-prob 0.2";
    start(&sandbox, &format!("{} {} {flags}", unicore::COMMAND, unicore::SMALL)).wait().succeeds();
    assert_repeats(&sandbox, "save");
}

#[test]
fn settings_of_format_version_1_are_read_and_newer_ones_refused() {
    let sandbox = Sandbox::with_shards(1);
    let stored = include_str!("../fixtures/settings-version-1/coord.toml");
    sandbox.write("coord.toml", stored);
    sandbox.coord("launch").succeeds();
    assert_eq!(recipe(&sandbox, "job")["optimizer"]["algorithm"], "lamb");
    sandbox.write("coord.toml", stored.replace("format_version = 1", "format_version = 2"));
    sandbox.coord("launch").refused(&["format version 2", "Upgrade"]);
}

#[test]
fn a_file_of_the_users_is_not_replaced() {
    let (sandbox, own) = (Sandbox::with_shards(1), "num_train_steps = 1 # mine\n");
    fs::create_dir(sandbox.path("job")).unwrap();
    sandbox.write("job/coord.toml", own);
    sandbox.launch("--config job/coord.toml --output_dir job").exits(0, &["is yours"]);
    assert_eq!(sandbox.read("job/coord.toml"), own.as_bytes());
}

#[test]
fn a_flag_without_effect_is_mentioned_or_refused() {
    let sandbox = Sandbox::with_shards(1);
    let launch =
        |more: &str| sandbox.launch(&format!("--output_dir job --num_train_steps 1 {more}"));
    launch("--task bert --mask-prob 0.5").refused(&["no setting mask_prob"]);
    launch("--task gpt2").refused(&["next token", "can see"]);
    launch("--split_sentences --do_eval=False --eval_file shards --eval_every_steps 1").exits(
        0,
        &["notice: --split_sentences", "notice: --eval_file", "notice: --eval_every_steps"],
    );
}
