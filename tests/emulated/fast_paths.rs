//! Each fast path can be turned off alone: by its name, or by the check before step 1.

use anyhow::Result;
use coord_compute::Backend;
use coord_compute::conformance::{self, Depth};
use coord_cuda::{CudaBackend, PLAIN_KERNELS_VARIABLE, TRY_KERNELS_VARIABLE};
use coord_job::Precision::Bf16;

use crate::ranks::{emulator, on_cards};
use crate::refusals::Machine;
use crate::support::{SMALL_JOB, assert_same_run};

/// One layer, whose one head has 64 columns.
pub const BERT: &str = r#"{"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 1, "intermediate_size": 32, "max_position_embeddings": 32,
    "hidden_act": "gelu_new"}"#;

/// The quick suite passes, and takes cuBLASLt's GELU and DGELU only as `expected`.
fn applies_gelu(architecture: u32, variables: &[(&str, &str)], expected: &[&str]) {
    on_cards(&[(0, architecture)], variables, 1, |_| -> Result<()> {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        conformance::check_some(gpu, |case| case.starts_with("linear"))?;
        let mut applied = emulator().events("applied ");
        applied.dedup();
        assert_eq!(applied, expected);
        Ok(())
    });
}

#[test]
fn hopper_fuses_gelu_both_ways() {
    applies_gelu(90, &[], &["DGELU", "GELU"]);
}

#[test]
fn an_older_card_fuses_no_gelu() {
    applies_gelu(89, &[], &[]);
}

#[test]
fn an_older_card_can_be_asked_to_try() {
    applies_gelu(80, &[(TRY_KERNELS_VARIABLE, "dgelu")], &["DGELU"]);
}

#[test]
fn hopper_can_be_asked_not_to() {
    applies_gelu(90, &[(PLAIN_KERNELS_VARIABLE, "gelu")], &["DGELU"]);
}

#[test]
fn the_suite_passes_with_some_paths_off() {
    on_cards(&[(0, 90)], &[(PLAIN_KERNELS_VARIABLE, "tall_warps, merged_sums")], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        conformance::check(gpu, Depth::Quick)?;
        gpu.wait()?;
        let launched = emulator().events("launched ");
        let has = |kernel: &str| launched.contains(&kernel.into());
        assert!(has("fused_key_value_grad_64") && has("add_partial_sums"), "{launched:?}");
        assert!(!has("fused_key_value_grad_tall_64") && !has("fused_partial_sums"), "{launched:?}");
        Ok(())
    });
}

#[test]
fn an_unknown_path_is_refused_with_the_names() {
    let machine = Machine::with(&[(0, 80)]).set(PLAIN_KERNELS_VARIABLE, "dgelu,tall");
    machine.refuses("", &[PLAIN_KERNELS_VARIABLE, r#"no fast path is named "tall""#, "tall_warps"]);
}

/// The job loses that path and no other, and trains as the CPU does.
fn gives_way(machine: Machine, path: &str) {
    machine.sandbox.write("bert.json", BERT);
    let launch = |flags: &str| {
        machine.coord(&format!("launch {SMALL_JOB} --num_train_steps 2 {flags}")).succeeds()
    };
    let stderr = launch("--output_dir gpu").stderr;
    let lost: Vec<_> = stderr.split("plain kernels in place of ").skip(1).collect();
    assert!(lost.len() == 1 && lost[0].starts_with(path), "{stderr}");
    launch("--output_dir cpu --device cpu");
    let [gpu, cpu] = ["gpu", "cpu"].map(|job| machine.sandbox.metrics(job));
    assert_same_run(&gpu, &cpu, 2e-2);
    let ratio = gpu[0]["grad_norm"].as_f64().unwrap() / cpu[0]["grad_norm"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 2e-2, "{ratio}");
}

fn with_mistake(right: &str, wrong: &str) -> Machine {
    Machine::with(&[(0, 90)]).set("COORD_EMULATOR_REPLACE", right).set("COORD_EMULATOR_WITH", wrong)
}

#[test]
fn wrong_merged_sums_give_way() {
    gives_way(
        with_mistake("totals.second : totals.third", "totals.first : totals.third"),
        "merged sums",
    );
}

#[test]
fn wrong_tall_warps_give_way() {
    gives_way(with_mistake("row + MMA_ROWS * m]", "row]"), "attention's warps of 32 rows");
}

#[test]
fn wrong_bias_sums_give_way() {
    gives_way(
        with_mistake("narrow_pair(1.0f, 1.0f)", "narrow_pair(1.0f, 0.0f)"),
        "fused bias sums",
    );
}

#[test]
fn a_wrong_gelu_gives_way() {
    gives_way(Machine::with(&[(0, 90)]).set("COORD_EMULATOR_WRONG_GELU", 1), "cuBLASLt's GELU");
}

#[test]
fn a_wrong_dgelu_gives_way() {
    gives_way(Machine::with(&[(0, 90)]).set("COORD_EMULATOR_WRONG_DGELU", 1), "cuBLASLt's DGELU");
}

#[test]
fn wrong_batched_products_give_way() {
    let machine = Machine::with(&[(0, 90)]).set("COORD_EMULATOR_WRONG_BATCHES", 1);
    gives_way(machine, "Muon's batched products");
}
