//! cuBLASLt's algorithms are timed once, and a job keeps its choice. The emulated Hopper offers two
//! for a sum of over 576 terms: the first splits it in 9, and the second in 3.

use std::fs;

use anyhow::Result;
use coord_compute::ops::LinearShape;
use coord_compute::ops::linear::Dense;
use coord_compute::{Backend, LayerShape, Limits};
use coord_cuda::{CudaBackend, PLAIN_KERNELS_VARIABLE};
use coord_job::Algorithms;
use coord_job::Precision::Bf16;
use serde_json::Value;

use crate::ranks::{emulator, on_cards};
use crate::refusals::Machine;

const SLOW: &str = "COORD_EMULATOR_SLOW_SPLITS";
/// The rate does not depend on the job's length.
const JOB: &str = "launch --input_file shards --bert_config_file bert.json --lr_scheduler fixed \
                   --num_warmup_steps 0 --learning_rate 1e-3";

fn hopper(cards: u8, slow_splits: u32) -> Machine {
    let machine = Machine::with(&Vec::from_iter((0..cards).map(|card| (card, 90))));
    let config = r#"{"vocab_size": 300, "hidden_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 1, "intermediate_size": 8, "max_position_embeddings": 32}"#;
    machine.sandbox.write("bert.json", config);
    machine.set(SLOW, slow_splits)
}

/// Returns the optimizer's state, in which a gradient's last bit shows, and the candidates chosen.
fn train(machine: &Machine, job: &str, steps: u32, batch: u32) -> (Vec<u8>, Vec<u64>) {
    let flags = format!("--output_dir {job} --num_train_steps {steps} --train_batch_size {batch}");
    machine.coord(&format!("{JOB} {flags}")).succeeds();
    let read = |file| machine.sandbox.read(&format!("{job}/checkpoint-{steps}/{file}"));
    let manifest: Value = serde_json::from_slice(&read("checkpoint.json")).unwrap();
    let choices = manifest["algorithms"].as_array().into_iter().flatten();
    (read("optimizer.safetensors"), choices.map(|it| it["candidate"].as_u64().unwrap()).collect())
}

#[test]
fn a_resumed_job_keeps_its_choice_and_its_bits_where_another_algorithm_is_now_faster() {
    let machine = hopper(1, 9);
    let (whole, candidates) = train(&machine, "whole", 2, 22);
    assert!(candidates.contains(&1), "{candidates:?}");

    // A second job on the host takes the times of the first.
    let machine = machine.set(SLOW, 3);
    assert_eq!(train(&machine, "resumed", 1, 22).1, candidates);
    fs::remove_dir_all(machine.sandbox.path("cache")).unwrap();
    let (resumed, kept) = train(&machine, "resumed", 2, 22);
    assert!(resumed == whole && kept == candidates, "{kept:?}");

    let (other, candidates) = train(&machine, "other", 2, 22);
    assert!(other != whole && !candidates.contains(&1), "{candidates:?}");
}

#[test]
fn the_choices_of_all_ranks_are_stored_once_for_each_kind_of_card() {
    let alone = train(&hopper(1, 9), "job", 1, 22).1;
    let cards = [(0, 90), (1, 100)];
    let machine = Machine::with(&cards).set(SLOW, 9);
    machine.sandbox.write("bert.json", hopper(0, 0).sandbox.read("bert.json"));
    assert_eq!(train(&machine, "job", 1, 44).1, alone.repeat(2));
    assert_eq!(train(&hopper(2, 9), "job", 1, 44).1, alone);
}

const LIMITS: Limits = Limits {
    rows: 704,
    width: 8,
    sequences: 1,
    sequence_length: 1,
    heads: 1,
    head_size: 8,
    position_bias: false,
    classified_rows: 1,
    classes: 1,
};

/// Returns whether a product took the second algorithm after the check.
fn takes_the_second_algorithm() -> Result<bool> {
    let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
    let layer = |rows| [LayerShape::Linear(Dense::new(rows, 8, 8))];
    gpu.reserve(&LIMITS)?;
    let timed = gpu.tune(&layer(704), &Algorithms::default())?;
    gpu.use_algorithms(&timed);
    gpu.check_layers(&layer(704))?;
    let splits_in_3 = || emulator().events("sum split in 3").len();
    let before = splits_in_3();
    // A batch with padding has fewer tokens than were timed. Neither algorithm loses any of these.
    gpu.check_layers(&layer(690))?;
    Ok(splits_in_3() > before)
}

fn with_variables(variables: &[(&str, &str)], expected: bool) {
    on_cards(&[(0, 90)], variables, 1, |_| {
        assert_eq!(takes_the_second_algorithm()?, expected);
        Ok(())
    });
}

#[test]
fn the_faster_algorithm_serves_smaller_batches_too() {
    with_variables(&[(SLOW, "9")], true);
}

#[test]
fn a_faster_algorithm_that_is_wrong_gives_way_to_the_heuristics_first() {
    with_variables(&[(SLOW, "9"), ("COORD_EMULATOR_WRONG_SPLITS", "3")], false);
}

#[test]
fn tuning_can_be_turned_off() {
    with_variables(&[(SLOW, "9"), (PLAIN_KERNELS_VARIABLE, "tuning")], false);
}

/// The candidates that are chosen for `layer`, on a card with only so many words free.
fn candidates(gpu: &mut CudaBackend, layer: LayerShape, free_words: usize) -> Result<Vec<u64>> {
    let spare = gpu.allocate(free_words)?;
    let ballast: Vec<_> = (0..28).rev().filter_map(|power| gpu.allocate(1 << power).ok()).collect();
    drop(spare);
    let timed = serde_json::to_value(gpu.tune(&[layer], &Algorithms::default())?)?;
    drop(ballast);
    Ok(timed.as_array().unwrap().iter().map(|it| it["candidate"].as_u64().unwrap()).collect())
}

#[test]
fn no_algorithm_is_chosen_that_the_check_would_not_see() {
    on_cards(&[(0, 90)], &[(SLOW, "9"), ("COORD_EMULATOR_MEMORY_MIB", "64")], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        gpu.reserve(&Limits { classified_rows: 704, classes: 72, ..LIMITS })?;
        let classes =
            |outputs| LayerShape::Classifier(LinearShape { rows: 704, inputs: 8, outputs });
        assert!(candidates(gpu, classes(64), 1 << 20)?.contains(&1));
        // These logits have gaps between their rows.
        assert!(candidates(gpu, classes(72), 1 << 20)?.is_empty());

        // Each of its products takes about 11,400 words.
        let layer = LayerShape::Linear(Dense::new(704, 16, 16));
        // What the host has kept of a job with less room, or with more, makes no difference.
        assert_eq!(candidates(gpu, layer, 25_000)?, [0; 3]);
        assert!(candidates(gpu, layer, 40_000)?.contains(&1));
        assert_eq!(candidates(gpu, layer, 25_000)?, [0; 3]);
        Ok(())
    });
}
