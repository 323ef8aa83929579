//! `coord plan` against what ranks really allocate.

use serde_json::{Value, json};

use crate::refusals::Machine;
use crate::support::SMALL_JOB;

const CARD_MIB: u64 = 47;

const BERT: &str = "--bert_config_file bert.json --max_seq_length 32 --max_predictions_per_seq 5";

fn machine() -> Machine {
    Machine::with(&[(0, 80)])
        .set("COORD_EMULATOR_MEMORY_MIB", CARD_MIB)
        .set("COORD_EMULATOR_RECORD_MEMORY", 1)
}

fn plan(machine: &Machine, model: &str, flags: &str) -> Value {
    let line = format!("plan {model} --memory {CARD_MIB}MiB --json {flags}");
    serde_json::from_str(&machine.coord(&line).succeeds().stdout).unwrap()
}

/// Trains a step, and holds what the card then has in use to the plan for the same flags.
#[track_caller]
fn assert_runs_as_planned(machine: &Machine, flags: &str) -> Value {
    let (plan, job) = (plan(machine, BERT, flags), flags.replace([' ', '-'], ""));
    let line = format!("launch {SMALL_JOB} {flags} --num_train_steps 1 --output_dir {job}");
    machine.coord(&line).succeeds();
    let used = machine.emulator.memory_in_use(0);
    let planned = plan["memory"]["allocated"].as_u64().unwrap();
    // cuBLASLt's workspace dwarfs so small a model, so the bound is on the activations.
    let activations = plan["memory"]["activations"].as_u64().unwrap();
    assert!(used.abs_diff(planned) < activations / 100, "{used} bytes are in use, against {plan}");
    plan
}

#[test]
fn the_largest_batch_runs_whole_and_a_larger_one_in_parts() {
    for flags in ["--precision f32", "--precision bf16 --recompute_activations --optimizer muon"] {
        let machine = machine();
        let largest = plan(&machine, BERT, flags)["max_batch_size"].as_u64().unwrap();
        let with_batch = |batch| format!("{flags} --train_batch_size {batch}");
        machine.refuses(
            &format!("{} --micro_batch_size {}", with_batch(largest + 1), largest + 1),
            &[&format!("--micro_batch_size to {largest},")],
        );
        for (batch, parts) in [(largest, 1), (largest + 1, 2)] {
            let plan = assert_runs_as_planned(&machine, &with_batch(batch));
            assert_eq!(plan["accumulation_steps"], parts);
        }
    }
}

#[test]
fn a_plan_counts_the_documents_and_masks_of_raw_text() {
    let machine = machine();
    for model_type in ["qwen3", "modernbert"] {
        let config = json!({
            "model_type": model_type, "vocab_size": 300, "hidden_size": 16, "intermediate_size": 24,
            "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 8, "pad_token_id": 0,
        });
        machine.sandbox.write("model.json", config.to_string());
        let model = "--model_config model.json --max_seq_length 64 --train_batch_size 8";
        let [apart, across] = ["", "--attend_across_documents"].map(|flag| {
            let job = format!(
                "--input_file sample.txt --num_train_steps 1 --output_dir {model_type}{flag}"
            );
            machine.coord(&format!("launch {model} {job} {flag}")).succeeds();
            let planned = plan(&machine, model, flag)["memory"]["allocated"].as_u64().unwrap();
            [planned, machine.emulator.memory_in_use(0)]
        });
        assert!(apart[0] > across[0], "{model_type}: documents take no memory");
        for [planned, used] in [apart, across] {
            let bound = (apart[0] - across[0]) / 2;
            assert!(
                used.abs_diff(planned) < bound,
                "{model_type}: {used} bytes, against {planned}"
            );
        }
    }
}
