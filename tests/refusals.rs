//! Mistakes that are refused before step 1, with exit status 2, the cause and the fix.

mod support;

use std::net::TcpListener;

use support::{SMALL_BERT, Sandbox};

const ENDLESS: &str = "--num_train_steps 100000000";

#[test]
fn fewer_shards_than_ranks_is_refused_with_a_command_that_mends_it() {
    let sandbox = Sandbox::with_shards(2);
    let ended = sandbox
        .launch("--output_dir out --ranks 3")
        .refused(&["2 shards for 3 CPU ranks", "--input_file out-shards"]);
    assert!(ended.stderr.starts_with("Input Files must be sharded"), "{}", ended.stderr);
    assert!(!sandbox.path("out").exists());

    let fix = ended.stderr.lines().last().unwrap().trim().strip_prefix("shard-tool ").unwrap();
    sandbox.shard_tool(fix).succeeds();
    let job = "launch --input_file out-shards --bert_config_file bert.json --output_dir out --ranks 3 --num_train_steps 2";
    sandbox.coord(job).succeeds();
    assert_eq!(sandbox.read("out/final/vocab.txt"), sandbox.read("vocab.txt"));
}

#[test]
fn a_pattern_that_matches_no_file() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir out --input_file typo/*.tfrecord").refused(&["typo/*.tfrecord"]);
}

#[test]
fn a_hosts_file_that_is_missing_or_does_not_parse() {
    let sandbox = Sandbox::with_shards(1);
    let launch = || sandbox.launch("--output_dir out --nodes hosts.txt");
    launch().refused(&["cannot read the hosts file hosts.txt", "--nodes"]);
    sandbox.write("hosts.txt", "# ours\n127.0.0.1 slots=four\n");
    launch().refused(&["hosts.txt:2", "\"four\"", "slots=4"]);
    sandbox.write("hosts.txt", b"\xff\xfe\n\0a\0 \0b\0");
    launch().refused(&["hosts.txt:2", "\"b\""]);
    sandbox.write("hosts.txt", b"1\x002\x007\x00");
    launch().refused(&["hosts.txt", "UTF-16"]);
}

#[test]
fn hosts_that_do_not_answer_are_all_named() {
    let sandbox = Sandbox::with_shards(2);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    // The near end of a connection holds a port that nobody listens on, and that no other test can take.
    let closed = std::net::TcpStream::connect(silent.local_addr().unwrap()).unwrap();
    let ports = [silent.local_addr().unwrap().port(), closed.local_addr().unwrap().port()];
    sandbox.write("hosts.txt", ports.map(|port| format!("127.0.0.1 port={port}\n")).concat());
    let complaints = ports.map(|port| format!("127.0.0.1:{port}: the host does not answer"));
    sandbox.launch("--output_dir out --nodes hosts.txt").refused(&[
        &complaints[0],
        &complaints[1],
        "coord-worker",
    ]);
}

#[test]
fn flags_that_disagree_about_where_the_workers_are() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.write("hosts.txt", "127.0.0.1\n");
    let cases = [
        ("--ssh", "--ssh needs --nodes"),
        ("--min_hosts 2", "--min_hosts needs --discover"),
        ("--discover localhost --ranks 2", "--discover and --ranks"),
        ("--discover localhost:http", "expected a DNS name"),
        ("--nodes hosts.txt --slurm", "--nodes and --slurm"),
    ];
    for (flags, complaint) in cases {
        sandbox.launch(&format!("--output_dir out {flags}")).refused(&[complaint]);
        assert!(!sandbox.path("out").exists());
    }
}

#[test]
fn discovered_workers_that_are_away_are_no_refusal_since_kubernetes_would_not_retry_one() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("state", "--cpu-slots 2");
    let flags = format!("--output_dir out --discover 127.0.0.1:{}", worker.port);
    sandbox.launch(&flags).refused(&["shard"]);
    drop(worker);
    sandbox.launch(&flags).exits(1, &["are not ready", "does not answer"]);
}

#[test]
fn one_worker_under_two_names() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("state", "--cpu-slots 2");
    sandbox
        .write("hosts.txt", format!("{}\nlocalhost port={}\n", worker.hosts_line(), worker.port));
    sandbox.launch("--output_dir out --nodes hosts.txt").refused(&[
        &worker.name(),
        "localhost",
        "the same worker under two names",
    ]);
}

#[test]
fn a_busy_worker_and_a_folder_in_use_leave_the_running_job_alone() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("state", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut first =
        sandbox.start_launch(&format!("--output_dir first --nodes hosts.txt {ENDLESS}"));
    sandbox.await_steps(&mut first, "first", 1);

    sandbox.launch("--output_dir second --nodes hosts.txt").refused(&[
        &worker.name(),
        "busy with the job in",
        "/first",
        "coord stop",
    ]);
    sandbox
        .launch(&format!("--output_dir first {ENDLESS}"))
        .refused(&["another coordinator is using first", "coord stop first"]);

    sandbox.await_steps(&mut first, "first", sandbox.metrics("first").len() + 1);
    sandbox.coord("stop first").succeeds();
    first.wait().succeeds();
    sandbox.launch("--output_dir second --nodes hosts.txt --num_train_steps 1").succeeds();
}

#[test]
fn shards_that_the_model_cannot_take() {
    let sandbox = Sandbox::with_shards(1);
    let launch = || sandbox.launch("--output_dir out");
    sandbox.write(
        "bert.json",
        SMALL_BERT.replace("\"max_position_embeddings\": 32", "\"max_position_embeddings\": 24"),
    );
    launch().refused(&[".tfrecord", "32", "24", "max_position_embeddings"]);
    sandbox.write("bert.json", SMALL_BERT.replace("300", "120"));
    launch().refused(&[".tfrecord", "120", "vocab_size"]);

    // Google's script writes no manifest, so its shards are read through.
    sandbox.create_shards("--output_file google.tfrecord --dupe_factor 1");
    let google = "launch --input_file google.tfrecord --bert_config_file bert.json --output_dir out --num_train_steps 1";
    sandbox.coord(google).refused(&["google.tfrecord", "120", "vocab_size"]);
    sandbox.write("bert.json", SMALL_BERT);
    let whole = sandbox.read("google.tfrecord");
    sandbox.write("google.tfrecord", &whole[..whole.len() - 3]);
    sandbox.coord(google).refused(&["google.tfrecord", "offset"]);
    sandbox.write("google.tfrecord", whole);
    sandbox.coord(google).exits(0, &["without a tokenizer"]);
}

#[test]
fn flags_that_cannot_work() {
    let sandbox = Sandbox::with_shards(3);
    sandbox.write("other.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n");
    let cases: [(&str, &[&str]); 10] = [
        ("--max_seq_length 128", &["--max_seq_length is 128", "made with 32"]),
        ("--max_predictions_per_seq 20", &["is 20", "made with 5"]),
        ("--vocab_file other.txt", &["other.txt", "shards/vocab.txt"]),
        ("--do_lower_case=False", &["--do_lower_case=true"]),
        ("--ranks 3 --train_batch_size 2", &["--train_batch_size 2", "3 CPU ranks"]),
        ("--min-ranks 2", &["--min_ranks is 2"]),
        ("--device cuda", &["no GPU"]),
        ("--precision fp16", &["f32"]),
        ("--init_checkpoint nowhere", &["nowhere", "model.safetensors"]),
        ("--input_file sample.txt", &["sample.txt", "only shards"]),
    ];
    for (flags, phrases) in cases {
        sandbox.launch(&format!("--output_dir out {flags}")).refused(phrases);
        assert!(!sandbox.path("out").exists(), "{flags}");
    }
    sandbox.launch("--output_dir shards").refused(&["the same folder"]);
    sandbox.coord("status out").refused(&["out holds no job"]);
    sandbox.coord("stop out").refused(&["out holds no job"]);
}

#[test]
fn weights_of_another_shape() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.launch("--output_dir narrow --num_train_steps 1").succeeds();
    sandbox.write("bert.json", SMALL_BERT.replace("48", "64"));
    sandbox.launch("--output_dir wide --ranks 2 --init_checkpoint narrow/final").refused(&[
        "--init_checkpoint",
        "intermediate",
        "48",
        "64",
    ]);
    sandbox.launch("--output_dir wide --num_train_steps 1 --seed 9").succeeds();
}

#[test]
fn a_folder_that_holds_a_different_job_is_left_as_it_is() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.create_shards("--output_dir others --shards 2 --dupe_factor 2 --random_seed 1");
    sandbox.launch("--output_dir out --num_train_steps 2").succeeds();
    let contents = || {
        (
            sandbox.list("out"),
            ["job.json", "status.json", "metrics.jsonl"]
                .map(|name| sandbox.read(&format!("out/{name}"))),
        )
    };
    let before = contents();
    let cases = [
        ("--seed 7", "--seed is 12345, not 7"),
        ("--train_batch_size 8", "is 7, not 8"),
        ("--learning_rate 0.5", "0.001, not 0.5"),
    ];
    for (flags, difference) in cases {
        sandbox.launch(&format!("--output_dir out {flags}")).refused(&[
            "out holds a different job",
            difference,
            "--output_dir",
        ]);
    }
    let same_but_data = support::SMALL_JOB.replace("shards", "others");
    sandbox
        .coord(&format!("launch {same_but_data} --output_dir out"))
        .refused(&["different job", "its data"]);
    sandbox.write("bert.json", SMALL_BERT.replace("48", "64"));
    sandbox
        .launch("--output_dir out")
        .refused(&["different job", "intermediate_size is 48, not 64"]);
    assert_eq!(contents(), before);

    std::fs::create_dir(sandbox.path("foreign")).unwrap();
    sandbox.write("foreign/status.json", "{}");
    sandbox
        .launch("--output_dir foreign")
        .refused(&["foreign holds a different job", "status.json"]);
    std::fs::create_dir(sandbox.path("foreign/checkpoint-500")).unwrap();
    sandbox
        .launch("--output_dir foreign")
        .refused(&["foreign holds a different job", "checkpoint-500"]);
}

#[test]
fn raw_text_that_changed_is_a_different_job() {
    let sandbox = Sandbox::new();
    let job = "launch --input_file sample.txt --bert_config_file bert.json --output_dir out --dupe_factor 1 --num_train_steps";
    sandbox.coord(&format!("{job} 1")).succeeds();
    sandbox.coord(&format!("{job} 2")).exits(0, &["resuming"]);
    sandbox.write("sample.txt", [&sandbox.read("sample.txt")[..], b"One more line.\n"].concat());
    sandbox.coord(&format!("{job} 3")).refused(&["different job", "another text"]);
}

#[test]
fn weights_that_were_trained_with_another_tokenizer_or_head_count() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir first --num_train_steps 1").succeeds();
    let start = "--output_dir out --init_checkpoint first/final --num_train_steps 1";
    sandbox.write("bert.json", SMALL_BERT.replace("heads\": 2", "heads\": 4"));
    sandbox.launch(start).refused(&["num_attention_heads is 4, but 2"]);

    sandbox.write("bert.json", SMALL_BERT);
    sandbox.write("first/final/tokenizer_config.json", r#"{"do_lower_case": false}"#);
    sandbox.launch(start).refused(&["--do_lower_case=true", "tokenizer_config.json says false"]);

    std::fs::remove_file(sandbox.path("first/final/vocab.txt")).unwrap();
    sandbox
        .coord(&format!("launch --input_file sample.txt {start}"))
        .refused(&["holds no vocabulary", "--vocab_file"]);

    sandbox.create_shards("--output_file google.tfrecord --dupe_factor 1");
    sandbox.write("short.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n");
    sandbox
        .coord(&format!("launch --input_file google.tfrecord --vocab_file short.txt {start}"))
        .refused(&["token id", "short.txt has 6 tokens"]);
    std::fs::remove_file(sandbox.path("shards/vocab.txt")).unwrap();
    sandbox.launch("--output_dir out").refused(&["shards/vocab.txt", "is missing"]);
}
