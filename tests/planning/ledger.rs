//! `coord plan --card`: the ledger of a step at production shapes, and the estimate that it gives.
//! These times are computed, not measured, so they are the same on every machine.

use serde_json::Value;

use crate::support::Sandbox;

const BERT_BASE: &str = "--arch bert_base --max_seq_length 128 --train_batch_size 256";
/// The fast paths that the release lacks.
const NEWER_PATHS: [&str; 4] = ["merged_sums", "bias_sums", "dgelu", "tall_warps"];

struct Estimate(Value);

impl Estimate {
    /// On an H100, with the fast paths `off`.
    fn without(off: &str, flags: &str) -> Self {
        let sandbox = Sandbox::new();
        let line = format!("plan --card H100 --ledger --json {flags}");
        let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), &line);
        command.env("COORD_PLAIN_KERNELS", off);
        let plan: Value =
            serde_json::from_str(&sandbox.spawn(command).wait().succeeds().stdout).unwrap();
        Self(plan["estimate"].clone())
    }

    fn of(flags: &str) -> Self {
        Self::without("", flags)
    }

    fn number(&self, key: &str) -> f64 {
        self.0[key].as_f64().unwrap()
    }

    /// The launches whose names hold one of `parts`, and the sum of their `key`.
    fn total(&self, parts: &[&str], key: &str) -> (usize, f64) {
        let entries =
            self.0["ledger"].as_object().unwrap().values().flat_map(|it| it.as_array().unwrap());
        let is_chosen = |entry: &&Value| {
            parts.iter().any(|part| entry["kernel"].as_str().unwrap().contains(part))
        };
        entries
            .filter(is_chosen)
            .fold((0, 0.0), |(count, sum), it| (count + 1, sum + it[key].as_f64().unwrap()))
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!((found / expected - 1.0).abs() <= tolerance, "{found} is not {expected}");
}

/// The launches and the time of each group were counted apart, from the release's machine code.
/// Three of the ledger's constants are fitted to the two totals, so those only hold the fit.
#[test]
fn without_the_newer_paths_the_ledger_is_that_of_the_release() {
    let release = Estimate::without(&NEWER_PATHS.join(","), BERT_BASE);
    for (kernels, launches, milliseconds) in [
        (&["matmul"][..], 171, 26.5),
        (&["_64"], 36, 4.4),
        (&["norm"], 52, 3.5),
        (&["activation_backward"], 14, 2.5),
        (&["sum_columns"], 40, 1.3),
    ] {
        let (count, seconds) = release.total(kernels, "seconds");
        assert_eq!(count, launches, "{kernels:?}");
        assert_near(1e3 * seconds, milliseconds, 0.06);
    }
    assert_eq!([&["partial_sums"], &[""]].map(|it| release.total(it, "seconds").0), [110, 461]);
    assert_near(release.number("step_seconds"), 43.6e-3, 0.002);
    let longer = "--arch bert_base --max_seq_length 512 --train_batch_size 64";
    assert_near(
        Estimate::without(&NEWER_PATHS.join(","), longer).number("step_seconds"),
        50e-3,
        0.01,
    );
}

#[test]
fn bert_base_takes_under_39_ms_and_each_newer_path_saves_some() {
    let seconds = Estimate::of(BERT_BASE).number("step_seconds");
    assert!(seconds < 39e-3, "{seconds}");
    for path in NEWER_PATHS {
        assert!(Estimate::without(path, BERT_BASE).number("step_seconds") > seconds, "{path}");
    }
}

/// The shares are those of docs/gpu.md, with BERT's where it names none. 640 TFLOP/s is the ledger's rate for products.
#[test]
fn production_shapes_take_no_plain_path_and_keep_the_card_busy() {
    for (model, length, batch, share_of_products) in [
        ("bert_base", 128, 256, 0.57),
        ("bert_base", 512, 64, 0.57),
        ("bert_large", 128, 256, 0.57),
        ("bert_large", 512, 64, 0.57),
        ("modernbert_base", 1024, 32, 0.57),
        ("llama_135m", 2048, 16, 0.57),
        ("llama_1b", 2048, 8, 0.7),
        ("qwen3_600m", 2048, 16, 0.57),
    ] {
        let flags = format!("--arch {model} --max_seq_length {length} --train_batch_size {batch}");
        let estimate = Estimate::of(&format!("{flags} --optimizer adamw"));
        assert_eq!(estimate.0["plain_kernels"], Value::Array(vec![]), "{flags}");
        assert!(estimate.number("idle_share") < 0.015, "{flags}");
        let share = estimate.number("model_flops_per_second") / 640e12;
        assert!(share > share_of_products, "{flags}: {share}");
    }
}

#[test]
fn qwens_shape_is_estimated_above_llmqs_published_speed() {
    let job = "--arch qwen2_500m --max_seq_length 1024 --train_batch_size 512 --optimizer adamw";
    assert!(Estimate::of(job).number("tokens_per_second") > 150e3);
}

#[test]
fn muon_adds_under_a_tenth_to_a_small_llamas_step_with_the_same_arithmetic() {
    let job = "--arch llama_135m --max_seq_length 2048 --train_batch_size 16";
    let adamw = Estimate::of(&format!("{job} --optimizer adamw")).number("step_seconds");
    let [batched, singly] = ["", "batched_products"].map(|off| Estimate::without(off, job));
    assert!(batched.number("step_seconds") < 1.1 * adamw);
    assert!(singly.number("step_seconds") > 1.15 * adamw);
    // Each of 30 layers has seven matrices, and each of five iterations three products.
    let flops = |short: f64, long: f64| 2.0 * short * short * (long + short + long);
    let of_layer =
        2.0 * flops(576.0, 576.0) + 2.0 * flops(192.0, 576.0) + 3.0 * flops(576.0, 1536.0);
    for estimate in [&batched, &singly] {
        assert_near(estimate.total(&["matmul_muon"], "flops").1, 30.0 * 5.0 * of_layer, 1e-9);
    }
    assert_eq!(singly.total(&["matmul_muon"], "flops").0, 30 * 7 * 15);
}

#[test]
fn plain_paths_and_idle_grids_are_flagged() {
    let flags = "--arch bert_base --max_seq_length 128 --train_batch_size 1 --precision f32";
    let text =
        Sandbox::new().coord(&format!("plan --card 4090 --ledger {flags}")).succeeds().stdout;
    assert!(text.contains("an estimate for 1 × RTX 4090, not a measurement"), "{text}");
    assert!(text.contains("note: attention runs on plain kernels"), "{text}");
    // Two tiles of 64 rows in each of 12 heads, on 128 multiprocessors.
    let line = text.lines().find(|line| line.trim().starts_with("attention_query_grad")).unwrap();
    assert!(line.contains("2 × 12 × 1") && line.ends_with("idle  plain"), "{line}");
    assert!(Estimate::of(flags).number("idle_share") > 0.3);
}

#[test]
fn the_products_are_the_models_flops_and_recomputation_adds_only_to_the_ledger() {
    let [plain, recomputing] =
        ["", "--recompute_activations"].map(|flag| Estimate::of(&format!("{BERT_BASE} {flag}")));
    let model_flops =
        |it: &Estimate| it.number("model_flops_per_second") * it.number("step_seconds");
    let products = |it: &Estimate| it.total(&["matmul"], "flops").1;
    // Twelve layers, in which 32,768 queries meet 128 keys and values of 768 columns.
    let attention = 6.0 * 12.0 * 32_768.0 * 128.0 * 2.0 * 768.0;
    assert_near(model_flops(&plain), products(&plain) + attention, 1e-9);
    assert_near(model_flops(&recomputing), model_flops(&plain), 1e-9);
    assert!(products(&recomputing) > 1.15 * products(&plain));
    // Both gradients compute the scores again, so there are nine products in place of six.
    assert_near(plain.total(&["_64"], "flops").1, 1.5 * attention, 1e-9);
    // Adam reads and writes four numbers of `f32`, and writes one of 16 bits.
    assert_near(plain.total(&["adam"], "bytes").1, 34.0 * 110_106_428.0, 1e-4);
}

#[test]
fn a_slow_network_shows_in_the_days() {
    let job = "--arch bert_base --max_seq_length 128 --gpus 16 --num_train_tokens 10B";
    let with = |flags: &str| Estimate::of(&format!("{job} {flags}"));
    let alone = with("--train_batch_size 4096");
    let slow = with("--train_batch_size 4096 --network_gbit 10");
    // A ring sends 15/16 of 440 MB twice, and the backward pass hides two thirds of a step of it.
    let waiting = 2.0 * 15.0 / 16.0 * 440.4e6 / 1.25e9 - 2.0 / 3.0 * 37e-3;
    assert_near(slow.number("step_seconds"), alone.number("step_seconds") + waiting, 0.005);
    assert_near(
        slow.number("days"),
        10e9 / (4096.0 * 128.0) * slow.number("step_seconds") / 86_400.0,
        1e-9,
    );
    let rounded = with("--train_batch_size 4096 --network_gbit 10 --allreduce_precision bf16");
    assert_near(rounded.number("days"), slow.number("days") / 2.0, 0.03);
}

#[test]
fn the_batch_that_is_named_hides_the_network() {
    for (job, batch) in [
        // The next batches are cut into smaller micro-batches, which overlap less.
        ("--arch llama_135m --gpus 8 --network_gbit 40", 256),
        // Each record takes less time in a larger micro-batch.
        ("--arch bert_base --max_seq_length 128 --gpus 8 --network_gbit 10", 256),
    ] {
        let line = format!("plan --card H100 {job} --train_batch_size {batch}");
        let text = Sandbox::new().coord(&line).succeeds().stdout;
        let advice = text.split("In a new job, ").nth(1).unwrap().split(" would").next().unwrap();
        let share = Estimate::of(&format!("{job} {advice}")).number("network_share");
        assert!((0.08..=0.1).contains(&share), "{job}: {share}");
    }
    let line = "plan --card H100 --arch bert_base --gpus 8 --network_gbit 0.001";
    assert!(Sandbox::new().coord(line).succeeds().stdout.contains("No batch would"));
}

#[test]
fn cards_are_known_by_the_drivers_names_and_others_are_refused() {
    for (name, expected) in [
        ("NVIDIA H100 80GB HBM3", Some("H100")),
        ("NVIDIA H100 PCIe", Some("H100 PCIe")),
        ("NVIDIA A100-SXM4-40GB", Some("A100 40GB")),
        ("NVIDIA A100 80GB PCIe", Some("A100")),
        ("NVIDIA A10", Some("A10")),
        ("rtx4090", Some("RTX 4090")),
        ("Tesla V100-PCIE-32GB", Some("V100 PCIe")),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA A10G", None),
        ("NVIDIA H20-3e", None),
        ("A100-40G", Some("A100 40GB")),
    ] {
        assert_eq!(coord_cuda::Card::named(name).ok().map(|card| card.name), expected);
    }
    let memory = |name| coord_cuda::Card::named(name).unwrap().memory_bytes() >> 20;
    assert_eq!(["Tesla V100-SXM2-16GB", "NVIDIA H100 80GB HBM3"].map(memory), [16_384, 81_559]);
    let plan = |flags: &str| Sandbox::new().coord(&format!("plan --arch bert_base {flags}"));
    plan("--card H1000").refused(&["--card", r#""H1000" is not known"#, "H100, "]);
    plan("--card T4 --precision bf16").refused(&["T4", "--precision fp16"]);
    plan("--card T4 --network_gbit 10").refused(&["--network_gbit", "--gpus"]);
    plan("--memory 24GiB --ledger").refused(&["--card"]);
    assert!(plan("--card T4").succeeds().stdout.contains("parameters in fp16"));
}
