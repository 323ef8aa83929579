//! A newcomer's mistakes are told in the newcomer's own paths, hosts and flags.

use std::fs;
use std::net::TcpListener;

use crate::support::{Ended, SMALL_BERT, SMALL_JOB, Sandbox, Worker};

/// What only a launch and its own workers know of.
const INTERNALS: [&str; 8] = [
    ".coord-",
    "jobs-1",
    "incoming-",
    "--cpu_slots",
    "--listen",
    "--state",
    "slot ",
    "on 127.0.0.1",
];

#[track_caller]
fn assert_plain(ended: Ended) {
    let text = ended.stdout + &ended.stderr;
    INTERNALS.iter().for_each(|word| assert!(!text.contains(word), "{word} is in:\n{text}"));
}

/// `line` may use `$coord`, `$launch` for a whole command, and `$text` for the flags beside raw text.
fn shell(sandbox: &Sandbox, line: &str) -> Ended {
    let (mut command, coord) = (sandbox.command("sh", "-c"), env!("CARGO_BIN_EXE_coord"));
    let launch = format!("{coord} launch {SMALL_JOB} --output_dir out --num_train_steps 1");
    command.arg(line).env("coord", coord).env("launch", launch);
    command.env("text", "--arch bert_tiny --output_dir out");
    sandbox.spawn(command).wait()
}

#[test]
fn bad_first_weights_are_reported_under_the_users_path() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.launch("--output_dir first --num_train_steps 1").succeeds();
    let weights = sandbox.read("first/final/model.safetensors");
    sandbox.write("renamed.safetensors", &weights);
    fs::create_dir(sandbox.path("cut")).unwrap();
    sandbox.write("cut/model.safetensors", &weights[..5000]);
    sandbox.write("wide.json", SMALL_BERT.replace("48", "64"));
    let roberta = "--arch roberta_tiny --input_file sample.txt --vocab_file vocab.txt";
    for (flags, phrase) in [
        ("cut", "cut/model.safetensors is not a whole"),
        ("first/final --bert_config_file wide.json", "of first/final/model.safetensors: its shape"),
        ("renamed.safetensors --bert_config_file wide.json --dry_run", "renamed.safetensors: its"),
    ] {
        let ended = sandbox.launch(&format!("--output_dir out --init_checkpoint {flags}"));
        assert_plain(ended.refused(&["--init_checkpoint", phrase]));
    }
    let line = format!("launch --output_dir out --init_checkpoint renamed.safetensors {roberta}");
    assert_plain(sandbox.coord(&line).refused(&["no tensor in ./renamed.safetensors belongs"]));

    // A worker that is sent a copy has no room for it.
    let mut worker = sandbox.command("sh", "-c");
    let flags = "--listen 127.0.0.1:0 --state_dir state --cpu_slots 1 --stream_only";
    worker.arg(format!("ulimit -f 60; trap '' XFSZ; exec \"$0\" {flags}"));
    worker.arg(env!("CARGO_BIN_EXE_coord-worker"));
    let worker = Worker::start(worker);
    sandbox.write_hosts(&[&worker]);
    let ended = shell(&sandbox, "$launch --nodes hosts.txt --init_checkpoint first/final");
    let mut ended = ended.exits(1, &["the worker's copy of model.safetensors in ", "/state: "]);
    // The user has named this host.
    ended.stderr = ended.stderr.replace(&worker.name(), "host");
    assert_plain(ended);
}

#[test]
fn a_local_job_names_this_machine_and_its_own_flags() {
    let sandbox = Sandbox::with_shards(2);
    let name = shell(&sandbox, "uname -n").succeeds().stdout.trim().to_owned();
    let ended = shell(&sandbox, "$launch --device cuda");
    let ended = ended.refused(&[&format!("{name}: --device cuda finds no GPU"), "--device cpu"]);
    // A machine that runs the tests may have cards, which they hide.
    let causes = ["no NVIDIA driver is loaded", "CUDA_VISIBLE_DEVICES=\"\" selects none"];
    assert!(causes.iter().any(|cause| ended.stderr.contains(cause)), "{}", ended.stderr);
    assert_plain(ended);

    for (line, phrase) in [
        ("COORD_CPU_ISA=other $launch", "COORD_CPU_ISA"),
        ("$launch --keys nowhere", "--keys nowhere holds no worker key"),
        (
            "ulimit -f 2; trap '' XFSZ; $coord launch --input_file sample.txt $text",
            "cannot write a temporary file in out: ",
        ),
        ("printf '' | $coord launch --input_file - $text", "standard input holds no text"),
        ("printf 'a \\377 b' | $coord launch --input_file /dev/stdin $text", "/dev/stdin: line 1"),
    ] {
        assert_plain(shell(&sandbox, line).refused(&[phrase]));
    }
    assert_plain(shell(&sandbox, "$launch").exits(0, &[&format!("rank 0 on {name} trains")]));
    assert_eq!(sandbox.status("out")["ranks"][0]["host"], name);
}

#[test]
fn a_worker_that_ssh_starts_names_no_flag_of_its_own() {
    let sandbox = Sandbox::with_shards(2);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    sandbox.write("hosts.txt", format!("127.0.0.1 port={}", taken.local_addr().unwrap().port()));
    // In place of ssh, a shell on this machine.
    let launch = "COORD_SSH='sh -c sh' $launch --ssh --nodes hosts.txt";
    assert_plain(shell(&sandbox, launch).refused(&["cannot listen on port", "another port="]));
    drop(taken);
    let ended = shell(&sandbox, &format!("{launch} --device cuda"));
    assert_plain(ended.refused(&["--device cuda finds no GPU, because"]));
}
