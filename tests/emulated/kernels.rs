//! The kernels in each precision, the choice between fast and plain ones, and the copies.

use std::fs;

use anyhow::{Context, Result};
use coord_compute::conformance::{self, Depth, REFERENCE};
use coord_compute::ops::attention::Heads;
use coord_compute::ops::{Linear, LinearShape};
use coord_compute::{Backend, Buffer, LayerShape, Limits};
use coord_cuda::{CudaBackend, KERNEL_TIMES_VARIABLE, PLAIN_KERNELS_VARIABLE};
use coord_job::Precision::{self, Bf16, F32, Fp16};

use crate::ranks::{emulator, failure, on_cards, on_ranks};

fn assert_conforms(gpu: &mut CudaBackend, depth: Depth) {
    let mut outcomes = conformance::run(gpu, depth);
    outcomes.retain(|outcome| outcome.result.is_err());
    let lines: Vec<_> = outcomes.into_iter().map(|it| (it.case, failure(it.result))).collect();
    assert!(lines.is_empty(), "{lines:#?}");
}

/// The kernels that have run so far.
fn launched() -> Vec<String> {
    let mut names = emulator().events("launched ");
    names.dedup();
    names
}

/// The whole suite passes, and holds no kernel that the check before step 1 leaves out.
fn conforms_on(architecture: u32, precision: Precision) {
    on_cards(&[(0, architecture)], &[], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, precision)?;
        gpu.check()?;
        let checked = launched();
        let rows = if architecture < 80 { "" } else { "tall_" };
        assert_eq!(checked.contains(&format!("fused_key_value_grad_{rows}64")), precision != F32);
        assert_conforms(gpu, Depth::Full);
        assert_eq!(launched(), checked);
        // A new backend has turned no fast path off.
        assert_conforms(&mut CudaBackend::with_precision(0, precision)?, Depth::Quick);
        Ok(())
    });
}

#[test]
fn every_operation_agrees_with_the_reference_in_f32() {
    conforms_on(80, F32);
}

#[test]
fn every_operation_agrees_with_the_reference_in_bf16() {
    conforms_on(90, Bf16);
}

#[test]
fn every_operation_agrees_with_the_reference_in_fp16_on_turing() {
    conforms_on(75, Fp16);
}

/// Its warps have 16 rows, as Turing's, but it copies tiles in the background, as Hopper does.
#[test]
fn attention_agrees_with_the_reference_on_a_consumer_card() {
    on_cards(&[(0, 89)], &[], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        let chosen = |case: &str| case.starts_with("attention") && case.contains("size: 64,");
        let outcomes = conformance::run_against(REFERENCE, gpu, Depth::Full, chosen, &mut |_| {});
        outcomes.into_iter().try_for_each(|it| it.result.context(it.case))?;
        assert!(launched().contains(&"fused_key_value_grad_64".into()), "{:?}", launched());
        Ok(())
    });
}

/// Such a card has too little shared memory to load one tile while it computes another.
#[test]
fn heads_of_128_span_several_tiles_on_a_card_with_less_shared_memory() {
    on_cards(&[(0, 86)], &[], 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        let limits = Limits {
            rows: 150,
            width: 512,
            sequences: 2,
            sequence_length: 140,
            heads: 2,
            head_size: 128,
            position_bias: false,
            classified_rows: 1,
            classes: 1,
        };
        gpu.reserve(&limits)?;
        gpu.check_layers(&[LayerShape::Attention { heads: Heads::llama(2, 1, 128), length: 140 }])?;
        assert!(!launched().contains(&"attention".into()), "{:?}", launched());
        Ok(())
    });
}

#[test]
fn fp16_works_on_ampere_and_without_epilogues() {
    on_cards(&[(0, 80)], &[("COORD_EMULATOR_NO_EPILOGUES", "1")], 1, |_| {
        conformance::check(&mut CudaBackend::with_precision(0, Fp16)?, Depth::Quick)
    });
}

#[test]
fn a_fast_kernel_that_disagrees_gives_way_to_the_plain_one() {
    let mistake = [
        ("COORD_EMULATOR_REPLACE", "ptx::ldmatrix_x4_trans(right"),
        ("COORD_EMULATOR_WITH", "ptx::ldmatrix_x4(right"),
    ];
    on_cards(&[(0, 80)], &mistake, 1, |_| {
        let gpu = &mut CudaBackend::with_precision(0, Bf16)?;
        assert!(failure(conformance::check(gpu, Depth::Quick)).contains("first attention"));
        gpu.check()?;
        conformance::check(gpu, Depth::Quick)
    });
}

#[test]
fn the_fast_paths_can_be_turned_off() {
    on_cards(&[(0, 80)], &[(PLAIN_KERNELS_VARIABLE, "1")], 1, |_| {
        CudaBackend::with_precision(0, Bf16)?.check()?;
        assert!(launched().contains(&"attention".into()));
        assert!(!launched().iter().any(|kernel| kernel.starts_with("fused_")));
        Ok(())
    });
}

#[test]
fn a_card_too_old_for_the_backend_or_the_precision_is_told_what_to_use() {
    on_cards(&[(0, 52), (1, 61), (2, 75)], &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")], 1, |_| {
        assert!(failure(CudaBackend::new(0)).contains("(sm_52) is too old: use a card of"));
        assert!(failure(CudaBackend::with_precision(1, Fp16)).ends_with("use --precision f32"));
        assert!(failure(CudaBackend::with_precision(2, Bf16)).ends_with("use --precision fp16"));
        Ok(())
    });
}

#[test]
fn batches_of_about_the_same_size_share_an_algorithm() {
    on_ranks(1, |_| {
        let gpu = &mut CudaBackend::new(0)?;
        let [input, weight, bias, output]: [Buffer; 4] =
            [8 * 1024, 64, 8, 8 * 1024].map(|len| gpu.allocate(len).unwrap());
        for rows in 961..=1024 {
            gpu.linear(Linear {
                shape: LinearShape { rows, inputs: 8, outputs: 8 },
                input: &input.prefix(8 * rows),
                weight: &weight,
                bias: Some(&bias),
                activation: None,
                gated: false,
                output: &output.prefix(8 * rows),
            })?;
        }
        assert_eq!(emulator().events("heuristic asked").len(), 1);
        Ok(())
    });
}

#[test]
fn uploads_do_not_wait_and_survive_the_ring_coming_round() {
    on_ranks(1, |_| {
        let gpu = &mut CudaBackend::new(0)?;
        let sent: Vec<u32> = (0..10_000_000).collect();
        let buffer = gpu.allocate(sent.len())?;
        let mut upload = |range: std::ops::Range<usize>| -> Result<()> {
            gpu.upload(bytemuck::cast_slice(&sent[range.clone()]), &buffer.slice(range))
        };
        let waits = emulator().host_waits(0);
        (0..20).try_for_each(|part| upload(part * 100_001..(part + 1) * 100_001))?;
        assert_eq!(emulator().host_waits(0), waits);
        upload(2_000_020..sent.len())?;
        let mut received = vec![0_u32; sent.len()];
        gpu.download(&buffer, bytemuck::cast_slice_mut(&mut received))?;
        assert!(received == sent);
        Ok(())
    });
}

#[test]
fn kernel_times_count_each_launch_since_the_last_reservation() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("times");
    on_cards(&[(0, 80)], &[(KERNEL_TIMES_VARIABLE, file.to_str().unwrap())], 1, |_| {
        let gpu = &mut CudaBackend::new(0)?;
        for _ in 0..2 {
            conformance::check(gpu, Depth::Quick)?;
            let text = fs::read_to_string(std::env::var(KERNEL_TIMES_VARIABLE)?)?;
            let line = text.lines().find(|line| line.contains("\"dropout_rows\"")).unwrap();
            let times: serde_json::Value = serde_json::from_str(line)?;
            assert_eq!(times["calls"], 2);
            assert!(times["milliseconds"].as_f64().unwrap() > 0.0);
            assert!(text.contains("\"matmul_weight_grad\""));
        }
        Ok(())
    });
}
