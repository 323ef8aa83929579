//! Llama and its relatives, and ModernBERT, on an emulated GPU, and what a job says of plain kernels.

use coord_compute::Limits;
use coord_cuda::{KERNEL_TIMES_VARIABLE, PLAIN_KERNELS_VARIABLE, planned_scratch_bytes};
use coord_job::Precision::Bf16;
use serde_json::{Value, json};

use crate::refusals::Machine;
use crate::support::{SMALL_JOB, assert_same_run};

/// The kernels that a fast path stands in for.
const PLAIN: [&str; 6] = [
    "add_partial_sums",
    "attention",
    "attention_query_grad",
    "attention_key_value_grad",
    "add_norm",
    "add_norm_backward",
];

/// Trains one layer on packed documents, on the CPU and on the card in each precision. In 16 bits
/// its steps must take the `fast` kernels, and no plain one.
fn trains_as_on_the_cpu(arch: &str, mut changes: Value, fast: &[&str]) {
    let machine = Machine::with(&[(0, 80)]);
    let times = machine.sandbox.path("times.jsonl");
    let machine = machine.set(KERNEL_TIMES_VARIABLE, times.display());
    let sandbox = &machine.sandbox;
    let text = String::from_utf8(sandbox.read("sample.txt")).unwrap();
    let mut words = text.split_whitespace();
    let document = |count| words.by_ref().take(count).collect::<Vec<_>>().join(" ") + "\n\n";
    sandbox
        .write("text.txt", [1, 5, 30, 2].repeat(6).into_iter().map(document).collect::<String>());
    sandbox.shard_tool("vocab sample.txt --kind bpe --size 300 --output_file bpe.json").succeeds();
    let tokenizer = if arch.starts_with("modernbert") { "vocab.txt" } else { "bpe.json" };
    // Weights this large make attention sharp, so that a wrong mask or angle moves the gradient.
    let sizes = json!({"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 1, "initializer_range": 0.15});
    for (key, value) in sizes.as_object().unwrap() {
        changes.as_object_mut().unwrap().entry(key).or_insert(value.clone());
    }
    let run = |device: &str, precision: &str| {
        let job = format!("{device}-{precision}");
        let line = format!(
            "launch --input_file text.txt --tokenizer {tokenizer} --max_seq_length 80 --arch {arch} \
             --model_changes {changes} --train_batch_size 1 --learning_rate 1e-3 --threads 1 \
             --num_warmup_steps 0 --num_train_steps 2 --device {device} --precision {precision} \
             --output_dir {job}"
        );
        (machine.coord(&line).succeeds().stderr, sandbox.metrics(&job))
    };
    let (_, expected) = run("cpu", "f32");
    for (precision, tolerance) in [("f32", 1e-4), ("bf16", 2e-2), ("fp16", 4e-3)] {
        let (stderr, metrics) = run("cuda", precision);
        assert_same_run(&metrics, &expected, tolerance);
        let kernels = sandbox.json_lines("times.jsonl");
        let took = |kernel: &&str| kernels.iter().any(|line| line["kernel"] == *kernel);
        if precision == "f32" {
            assert_said_once(
                &stderr,
                &["the precision is f32; tensor cores take --precision bf16"],
            );
        } else {
            assert!(fast.iter().all(took) && !PLAIN.iter().any(took), "{kernels:?}");
            assert_said_once(&stderr, &[]);
        }
    }
}

/// The job has warned of plain kernels for these causes, and for no other.
#[track_caller]
fn assert_said_once(stderr: &str, causes: &[&str]) {
    assert_eq!(stderr.matches("plain kernels").count(), causes.len(), "{stderr}");
    assert!(causes.iter().all(|cause| stderr.contains(cause)), "{stderr}");
}

#[test]
fn llama_with_biases() {
    let changes = json!({
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "mlp_bias": true,
        "attention_bias": true, "pad_token_id": 0,
    });
    trains_as_on_the_cpu("llama_tiny", changes, &["fused_key_value_grad_tall_64", "gate_backward"]);
}

#[test]
fn mistral_with_a_window_and_long_norms() {
    let changes = json!({
        "model_type": "mistral", "hidden_size": 1032, "num_attention_heads": 1, "head_dim": 64,
        "num_key_value_heads": 1, "sliding_window": 9, "initializer_range": 0.04,
    });
    let fast = ["fused_attention_tall_64", "fused_long_add_norm", "fused_long_add_norm_backward"];
    trains_as_on_the_cpu("llama_tiny", changes, &fast);
}

#[test]
fn qwen2() {
    let changes = json!({
        "model_type": "qwen2", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    });
    trains_as_on_the_cpu("llama_tiny", changes, &["fused_key_value_grad_32", "prepare_heads"]);
}

#[test]
fn qwen3() {
    let changes = json!({"model_type": "qwen3", "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1});
    trains_as_on_the_cpu("llama_tiny", changes, &["fused_key_value_grad_128", "qk_norm_backward"]);
}

#[test]
fn modernbert() {
    let changes = json!({"num_attention_heads": 1, "num_hidden_layers": 2, "local_attention": 16});
    trains_as_on_the_cpu("modernbert_tiny", changes, &["fused_attention_tall_64", "bias_gate"]);
}

#[test]
fn each_cause_of_plain_kernels_is_said_once_for_all_ranks_and_layers() {
    let machine = Machine::with(&[(0, 80), (1, 80), (2, 70)]).set("COORD_EMULATOR_NO_EPILOGUES", 1);
    machine.sandbox.create_shards("--output_dir shards --overwrite --shards 3 --dupe_factor 1");
    let line = format!(
        r#"launch {SMALL_JOB} --num_train_steps 1 --output_dir job --model_changes {{"intermediate_size":20}}"#
    );
    let stderr = machine.coord(&line).succeeds().stderr;
    let causes = [
        "(sm_80), attention runs on plain kernels, which are much slower, because the head size is 16",
        "(sm_70), attention runs on plain kernels, which are much slower, because the card is older",
        "(sm_80), layers of width 20",
        "(sm_70), layers of width 20",
    ];
    assert_said_once(&stderr, &causes);
    assert_eq!(stderr.matches("because cuBLASLt has no algorithm").count(), 2, "{stderr}");
}

#[test]
fn a_job_says_that_the_fast_paths_were_turned_off() {
    let machine = Machine::with(&[(0, 80)]).set(PLAIN_KERNELS_VARIABLE, 1);
    let line = format!("launch {SMALL_JOB} --num_train_steps 1 --output_dir job");
    assert_said_once(&machine.coord(&line).succeeds().stderr, &["COORD_PLAIN_KERNELS is set"]);
}

/// Of Llama 3 8B with mmBERT's vocabulary, where every token may be a document.
fn limits(rows: usize) -> Limits {
    Limits {
        rows,
        width: 28_672,
        sequences: rows,
        sequence_length: rows,
        heads: 32,
        head_size: 128,
        position_bias: false,
        classified_rows: rows,
        classes: 256_000,
    }
}

#[test]
fn scratch_is_linear_in_the_length_and_holds_few_logits() {
    let [half, whole] = [16_384, 32_768].map(|rows| planned_scratch_bytes(Bf16, &limits(rows)));
    let all_logits = 32_768 * 256_000 * 2;
    assert!(whole < all_logits / 14, "{whole}");
    assert!(whole - half < 16_384 * 2048, "{half} {whole}");
}
