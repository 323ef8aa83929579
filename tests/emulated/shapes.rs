//! Faults that show only at some shapes: cuBLASLt's known one, and those that a job's own check finds.

use anyhow::Result;
use coord_compute::ops::attention::Heads;
use coord_compute::ops::linear::Dense;
use coord_compute::ops::{Activation, LinearBackward, LinearShape, NormKind, Store};
use coord_compute::{Backend, Buffer, LayerShape, Limits};
use coord_cuda::CudaBackend;
use coord_job::Precision::{self, Bf16, F32, Fp16};

use crate::ranks::{emulator, on_cards};
use crate::refusals::Machine;
use crate::support::{SMALL_JOB, assert_same_run};

const LIMITS: Limits = Limits {
    rows: 12_000,
    width: 4096,
    sequences: 2,
    sequence_length: 512,
    heads: 2,
    head_size: 128,
    position_bias: true,
    classified_rows: 70,
    classes: 30_522,
};

fn ones(gpu: &mut CudaBackend, len: usize) -> Result<Buffer> {
    const ONE_IN_FP16: u16 = 0x3c00;
    let buffer = gpu.allocate_as(Fp16.into(), len)?;
    gpu.upload(bytemuck::cast_slice(&vec![ONE_IN_FP16; len]), &buffer)?;
    Ok(buffer)
}

#[test]
fn a_weight_gradient_sums_every_token_where_split_k_would_drop_some() {
    on_cards(&[(0, 90)], &[], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Fp16)?;
        gpu.reserve(&LIMITS)?;
        // On an H100, cuBLASLt splits 11,528 terms in 9 and sums 11,520 of them.
        for rows in 11_519..=11_530 {
            let op = LinearBackward {
                shape: LinearShape { rows, inputs: 8, outputs: 8 },
                input: &ones(gpu, 8 * rows)?,
                weight: &ones(gpu, 64)?,
                activation: None,
                gated: false,
                output_grad: &ones(gpu, 8 * rows)?,
                input_grad: &ones(gpu, 8 * rows)?,
                input_grad_store: Store::Overwrite,
                weight_grad: &gpu.allocate(64)?,
                bias_grad: None,
                input_activation: None,
                input_bias_grad: None,
            };
            gpu.linear_backward(op)?;
            let mut sums = [0_f32; 64];
            gpu.download(op.weight_grad, bytemuck::cast_slice_mut(&mut sums))?;
            assert_eq!(sums, [rows as f32; 64]);
        }
        // The first choice serves wherever it is right, and else the second. Both lose 1 or 2 terms.
        let split = |splits: u32| emulator().events(&format!("sum split in {splits}")).len();
        assert_eq!([split(9), split(3)], [4, 6]);
        Ok(())
    });
}

#[test]
fn a_job_has_the_same_gradient_on_a_card_where_split_k_would_drop_tokens() {
    let first_step = |architecture| {
        let machine = Machine::with(&[(0, architecture)]).set("COORD_TRY_KERNELS", "gelu,dgelu");
        let text = "--input_file sample.txt --vocab_file vocab.txt --dupe_factor 1";
        let records = "--max_seq_length 29 --max_predictions_per_seq 3 --output_dir short";
        machine.sandbox.shard_tool(&format!("create {text} {records} --shards 1")).succeeds();
        let job = "--input_file short --bert_config_file bert.json --train_batch_size 20";
        machine.coord(&format!("launch {job} --num_train_steps 1 --output_dir job")).succeeds();
        machine.sandbox.metrics("job").remove(0)
    };
    let whole = first_step(80);
    let split = first_step(90);
    // Nine whole blocks and four tokens more.
    assert_eq!(split["tokens"], 580);
    // A sum that is split differs in its last bits.
    let [split, whole] = [split, whole].map(|step| step["grad_norm"].as_f64().unwrap());
    assert!((split / whole - 1.0).abs() < 1e-7, "{split} against {whole}");
}

fn layers_pass_on_their_fast_paths(precision: Precision) {
    on_cards(&[(0, 90)], &[], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, precision)?;
        gpu.reserve(&LIMITS)?;
        let linear = LinearShape { rows: 600, inputs: 40, outputs: 1024 };
        let length = if precision == F32 { 70 } else { 512 };
        gpu.check_layers(&[
            LayerShape::Linear(Dense::from(linear).activated(Activation::GeluTanh)),
            LayerShape::Linear(Dense::new(1, 1, 1)),
            LayerShape::Norm { kind: NormKind::Layer, biased: true, width: 1024 },
            LayerShape::Linear(Dense::new(70, 24, 2080).unbiased().gated(Activation::Silu)),
            LayerShape::Linear(Dense::new(3, 40_000, 16).gated(Activation::GeluErf)),
            LayerShape::Norm { kind: NormKind::Rms, biased: false, width: 4096 },
            LayerShape::Attention { heads: Heads::llama(2, 1, 128).normed(), length: 70 },
            LayerShape::Attention { heads: Heads::new(2, 64).causal(), length },
            LayerShape::Attention { heads: Heads::new(1, 64).biased(32, 70), length: 70 },
            LayerShape::Classifier(LinearShape { rows: 9, inputs: 16, outputs: 30_522 }),
        ])?;
        let launched = emulator().events("launched ");
        assert_eq!(launched.contains(&"attention".into()), precision == F32, "{launched:?}");
        assert!(!launched.contains(&"add_norm".into()), "{launched:?}");
        Ok(())
    });
}

#[test]
fn large_layers_pass_their_check_in_f32() {
    layers_pass_on_their_fast_paths(F32);
}

#[test]
fn large_layers_pass_their_check_in_bf16() {
    layers_pass_on_their_fast_paths(Bf16);
}

#[test]
fn large_layers_pass_their_check_in_fp16() {
    layers_pass_on_their_fast_paths(Fp16);
}

#[test]
fn a_weight_that_does_not_fit_twice_is_checked_in_part() {
    on_cards(&[(0, 80)], &[("COORD_EMULATOR_MEMORY_MIB", "128")], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        gpu.reserve(&Limits { rows: 1, ..LIMITS })?;
        // With its gradient, it takes 99 MiB.
        gpu.check_layers(&[LayerShape::Linear(Dense::new(1, 4096, 4224).unbiased())])
    });
}

#[test]
fn a_product_that_loses_one_token_of_a_full_batch_stops_the_job() {
    // 16 records of 32 tokens. Every other sum of the job, and of the quick suite, is shorter.
    let machine = Machine::with(&[(0, 80)]).set("COORD_EMULATOR_DEEPEST_SUM", 511);
    let phrases = ["Emulated sm_80", "this job's shapes", "linear rows=512", "weight_grad"];
    machine.refuses("--precision bf16 --train_batch_size 16", &phrases);
}

#[test]
fn a_fast_kernel_that_fails_beyond_its_second_head_gives_way_to_the_plain_one() {
    let machine = Machine::with(&[(0, 80)])
        .set("COORD_EMULATOR_REPLACE", "stages[lead].first, share.queries(qkv, share.head)")
        .set("COORD_EMULATOR_WITH", "stages[lead].first, share.queries(qkv, share.head % 2)");
    let config = r#"{"vocab_size": 300, "hidden_size": 96, "num_hidden_layers": 1,
        "num_attention_heads": 3, "intermediate_size": 32, "max_position_embeddings": 32}"#;
    machine.sandbox.write("bert.json", config);
    let launch = |flags: &str| {
        machine.coord(&format!("launch {SMALL_JOB} --num_train_steps 2 {flags}")).succeeds()
    };
    let stderr = launch("--output_dir gpu --precision fp16").stderr;
    assert!(stderr.contains("in place of fused attention: attention lengths=[3, 32]"), "{stderr}");
    launch("--output_dir cpu --device cpu");
    assert_same_run(&machine.sandbox.metrics("gpu"), &machine.sandbox.metrics("cpu"), 2e-2);
}

#[test]
fn check_gpu_names_each_case_as_it_starts_and_checks_each_instruction_set() {
    let line = "check-gpu --device cpu --depth quick";
    let stdout = crate::support::Sandbox::new().coord(line).succeeds().stdout;
    for set in coord_cpu::InstructionSet::available() {
        for precision in [F32, Bf16] {
            let case = format!("{set} {precision} memory len=7");
            assert!(stdout.contains(&format!("running {case}\nok      {case}\n")), "{stdout}");
        }
    }
}
