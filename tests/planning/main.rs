//! What the programs say before a job and of its steps: `plan`, `--dry_run` and `--profile`.

mod ledger;
#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use support::{Sandbox, assert_same_run};

fn plan(flags: &str) -> Value {
    let ended = Sandbox::new().coord(&format!("plan --json {flags}")).succeeds();
    serde_json::from_str(&ended.stdout).unwrap()
}

fn largest(flags: &str) -> u64 {
    plan(flags)["max_batch_size"].as_u64().unwrap()
}

#[test]
fn twelve_gigabytes_hold_twice_googles_batch_in_every_precision() {
    // The table in the README of Google's BERT: base, then large, at lengths 64 to 512.
    let googles: [u64; 12] = [64, 32, 16, 14, 12, 6, 12, 6, 2, 1, 0, 0];
    for precision in ["f32", "bf16", "fp16"] {
        let table = plan(&format!("--table --memory 12GB --precision {precision}"));
        assert_eq!(table.as_array().unwrap().len(), googles.len());
        for (cell, googles) in table.as_array().unwrap().iter().zip(googles) {
            assert!(cell["max_batch_size"].as_u64().unwrap() >= 2 * googles.max(1), "{cell}");
        }
        let alone = "--arch bert_large --max_seq_length 320 --memory 12GB";
        assert_eq!(
            table[9]["max_batch_size"],
            largest(&format!("{alone} --precision {precision}"))
        );
    }
}

#[test]
fn llama_8b_fits_eight_small_cards_and_eight_large_ones_twice() {
    for optimizer in ["adamw", "muon"] {
        let model =
            format!("--arch llama_8b --gpus 8 --recompute_activations --optimizer {optimizer}");
        let small = plan(&format!("{model} --memory 24GiB --max_seq_length 2048"));
        assert!(
            small["fits"] == true && small["zero_stage"] == 3 && small["state_copies"] == 1,
            "{small}"
        );
        let large = plan(&format!("{model} --memory 80GiB --max_seq_length 8192"));
        assert!(large["fits"] == true && large["state_copies"] == 2, "{large}");
    }
    // An eighth of 16 bytes for each of 8,030,261,248 parameters, and one table in bf16 and in f32.
    let small = plan(
        "--arch llama_8b --gpus 8 --recompute_activations --optimizer adamw --memory 24GiB --max_seq_length 2048",
    );
    let state: u64 = ["weights", "gradients", "optimizer"]
        .iter()
        .map(|it| small["memory"][it].as_u64().unwrap())
        .sum();
    let least = 2 * 8_030_261_248 + 6 * 128_256 * 4096;
    assert!((least..least + least / 50).contains(&state), "{state}");
}

#[test]
fn auto_shards_nothing_that_fits_and_prefers_two_copies_to_a_lower_stage() {
    let choice = |flags: &str| {
        let line =
            format!("plan --arch llama_1b --optimizer adamw --max_seq_length 512 --json {flags}");
        let plan: Value = serde_json::from_str(&Sandbox::new().coord(&line).stdout).unwrap();
        format!("{} {} {}", plan["fits"], plan["zero_stage"], plan["state_copies"])
    };
    assert_eq!(choice("--gpus 8 --memory 40GiB"), "true 0 8");
    assert_eq!(choice("--gpus 8 --memory 24GiB"), "true 1 2");
    assert_eq!(choice("--gpus 8 --memory 14GiB"), "true 3 2");
    assert_eq!(choice("--gpus 8 --memory 14GiB --state_copies 1"), "true 1 1");
    assert_eq!(choice("--gpus 8 --memory 9GiB"), "true 3 1");
    assert_eq!(choice("--gpus 8 --memory 24GiB --zero_stage 0"), "false 0 8");
    assert_eq!(choice("--gpus 1 --memory 14GiB"), "false 0 1");
    let ended =
        Sandbox::new().coord("plan --arch llama_1b --gpus 8 --hosts 2 --memory 16GiB").succeeds();
    assert!(
        ended.stdout.contains("losing a rank or a host costs at most one step"),
        "{}",
        ended.stdout
    );
}

#[test]
fn a_plan_accounts_for_the_weights_the_batch_and_the_shards() {
    let base = "--arch bert_base --max_seq_length 512 --memory 12GiB";
    let plan = plan(&format!("{base} --precision f32 --gpus 3 --train_batch_size 1000"));
    let number = |pointer: &str| plan.pointer(pointer).unwrap().as_u64().unwrap();
    // As `transformers` counts those of BertForPreTraining.
    assert_eq!(number("/parameters"), 110_106_428);
    let state = ["weights", "gradients", "optimizer"].map(|it| number(&format!("/memory/{it}")));
    assert!(state.iter().sum::<u64>().abs_diff(16 * 110_106_428) < 16_000);
    let (micro_batch, parts) = (number("/micro_batch_size"), number("/accumulation_steps"));
    assert!(micro_batch <= number("/max_batch_size") && micro_batch * parts >= 334);
    assert!(number("/max_batch_size") * (parts - 1) < 334);
    assert_eq!((number("/min_shards"), number("/memory/card")), (3, 12 << 30));
    assert!(largest(&format!("{base} --recompute_activations")) > 3 * largest(base));
}

#[test]
fn a_plan_says_when_nothing_fits_and_refuses_what_makes_no_sense() {
    let sandbox = Sandbox::new();
    let plan = |flags: &str| sandbox.coord(&format!("plan {flags}"));
    let stdout = plan("--arch bert_large --memory 4GiB --train_batch_size 8")
        .refused(&["nothing fits"])
        .stdout;
    assert!(stdout.contains("Not even one record fits") && stdout.contains("lacking"), "{stdout}");
    let large = plan("--arch llama_8b --memory 80GiB --gpus 8 --zero_stage 0 --json");
    let large: Value =
        serde_json::from_str(&large.refused(&["state alone do not fit"]).stdout).unwrap();
    // As Meta's model card counts them.
    assert!(large["parameters"] == 8_030_261_248_u64 && large["max_batch_size"] == 0, "{large}");
    let long = "--arch llama_1b --memory 40GiB --max_seq_length 32768";
    let stdout = plan(long).refused(&[]).stdout;
    assert!(
        stdout.contains("Try --recompute_activations") && !stdout.contains("alone"),
        "{stdout}"
    );
    plan(&format!("{long} --recompute_activations --optimizer lamb")).succeeds();
    plan("--table --memory 1GiB").succeeds();
    plan("--memory 12GiB").refused(&["--arch", "--table"]);
    for (flags, phrase) in [
        ("--memory 12", "a unit"),
        ("--memory 0GB", "above 0"),
        ("--memory 1e99GB", "16TiB"),
        ("--memory 1GB --max_seq_length 513", "512 positions"),
        ("--memory 1GB --max_seq_length 32769", "32768"),
        ("--memory 1GB --max_predictions_per_seq 129", "128 tokens"),
        ("--memory 1GB --gpus 9 --train_batch_size 8", "9 GPUs"),
    ] {
        plan(&format!("--arch bert_base {flags}")).refused(&[phrase]);
    }
}

#[test]
fn memory_is_linear_in_the_length() {
    let long =
        r#"--model_changes {"max_position_embeddings":32768} --memory 80GiB --train_batch_size 1"#;
    for arch in ["llama_mini", "modernbert_tiny"] {
        let [short, long] = [8192, 32_768].map(|length| {
            let memory =
                &plan(&format!("--arch {arch} {long} --max_seq_length {length}"))["memory"];
            memory["activations"].as_f64().unwrap() + memory["scratch"].as_f64().unwrap()
        });
        assert!(long < 4.01 * short, "{arch}: {long} against {short}");
    }
}

#[test]
fn a_launch_refuses_a_model_that_the_machine_cannot_hold_before_it_reads_the_text() {
    let sandbox = Sandbox::new();
    let huge = r#"{"num_hidden_layers":1024,"hidden_size":16384,"intermediate_size":65536}"#;
    let line = format!(
        "launch --input_file sample.txt --arch llama_8b --model_changes {huge} --output_dir job"
    );
    for flags in ["--ranks 2", "--dry_run"] {
        sandbox
            .coord(&format!("{line} {flags}"))
            .refused(&["state alone do not fit", "this machine"]);
        assert!(!sandbox.path("job/shards").exists());
    }
}

#[test]
fn a_profile_and_recomputation_change_no_bit_and_the_profile_names_each_kind_of_work() {
    let sandbox = Sandbox::with_shards(2);
    let flags = "--ranks 2 --num_train_steps 4";
    sandbox.launch(&format!("{flags} --output_dir plain")).succeeds();
    sandbox.launch(&format!("{flags} --output_dir job --profile --recompute_activations")).exits(
        0,
        &["over 3 steps", "input", "attention backward", "all reduce wait", "optimizer", "100.0%"],
    );
    let (plain, profiled) = (sandbox.metrics("plain"), sandbox.metrics("job"));
    assert_same_run(&profiled, &plain, 0.0);
    let weights = |job| sandbox.read(&format!("{job}/final/model.safetensors"));
    assert!(weights("job") == weights("plain"));
    assert!(plain.iter().chain(&profiled[..1]).all(|line| line.get("profile").is_none()));
    for line in &profiled[1..] {
        let has = |work: &str| line["profile"][work].as_f64().is_some_and(|seconds| seconds > 0.0);
        assert!(has("dense_forward") && has("recomputation") && !has("own_layers"), "{line}");
    }
}

#[test]
fn a_dry_run_shows_the_ranks_and_shards_and_leaves_nothing() {
    let sandbox = Sandbox::with_shards(3);
    let workers = [sandbox.worker("a", "--cpu-slots 2"), sandbox.worker("b", "--cpu-slots 1")];
    sandbox.write_hosts(&[&workers[0], &workers[1]]);
    let flags = "--nodes hosts.txt --output_dir job --num_train_steps 1";
    let shown =
        sandbox.launch(&format!("{flags} --dry-run --tensorboard_logdir charts")).succeeds();
    let rows: Vec<Vec<_>> =
        shown.stdout.lines().map(|it| it.split_whitespace().collect()).collect();
    for (rank, (worker, batch)) in [(0, "2"), (0, "2"), (1, "3")].into_iter().enumerate() {
        assert_eq!(
            rows[1 + rank][..4],
            [&rank.to_string(), &workers[worker].name(), batch, "CPU,"]
        );
    }
    assert_eq!(
        rows.iter().filter(|row| row.len() == 2 && row[1].ends_with(".tfrecord")).count(),
        3
    );
    assert!(!sandbox.path("job").exists() && !sandbox.path("charts").exists());

    sandbox.launch(flags).succeeds();
    let before = (sandbox.list("job"), sandbox.status("job"));
    sandbox.launch(&format!("{flags} --dry-run")).succeeds();
    sandbox.launch(&format!("{flags} --dry-run --seed 1")).refused(&["different job"]);
    assert_eq!((sandbox.list("job"), sandbox.status("job")), before);

    sandbox.launch("--output_dir new --ranks 4 --dry-run").refused(&["3 shards for 4"]);
    let text =
        sandbox.coord("launch --input_file sample.txt -a bert_tiny --output_dir new --dry-run");
    assert!(text.succeeds().stdout.contains("1 file of text") && !sandbox.path("new").exists());
}
