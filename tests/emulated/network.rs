//! Gradients in `bf16` over NCCL, and what a launch says of the network.

use anyhow::Result;
use coord_collective::nccl::{self, Nccl};
use coord_collective::{Abort, Collective, Exchange};
use coord_compute::Backend;
use coord_cuda::CudaBackend;
use coord_job::Precision;

use crate::ranks::{PATIENT, from_rank_0, on_cards};
use crate::refusals::Machine;
use crate::support::{SMALL_JOB, assert_same_run};

/// Rank r gives `len` times 1 + 2⁻¹⁰ + r, which `bf16` cannot hold.
fn sums_to(variables: &[(&str, &str)], len: usize, expected: f32) {
    on_cards(&[(0, 70), (1, 80)], variables, 2, |rank| -> Result<()> {
        let gpu = &mut CudaBackend::new(rank)?;
        let id = from_rank_0(rank, "id", nccl::unique_id)?;
        let mut nccl = Nccl::connect(gpu, &id, rank, 2, PATIENT, Abort::default())?;
        nccl.prepare_rounding(gpu)?;
        let own = 1.0 + 2_f32.powi(-10) + rank as f32;
        let buffer = gpu.allocate(len + 8)?;
        let mut values = vec![own; buffer.len()];
        gpu.upload(bytemuck::cast_slice(&values), &buffer)?;
        nccl.start(Exchange::AllReduce(Precision::Bf16), &buffer.prefix(len))?;
        nccl.wait()?;
        gpu.download(&buffer, bytemuck::cast_slice_mut(&mut values))?;
        assert!(values[..len].iter().all(|&sum| sum == expected), "{:?}", &values[..9]);
        assert_eq!(values[len..], [own; 8]);
        Ok(())
    });
}

#[test]
fn a_sum_that_is_longer_than_a_bucket_is_rounded_whole() {
    sums_to(&[], (8 << 20) + 11, 3.0);
}

#[test]
fn gradients_travel_in_f32_if_the_rounding_fails_its_check() {
    let mistake =
        [("COORD_EMULATOR_REPLACE", "bits + 0x7fff +"), ("COORD_EMULATOR_WITH", "bits +")];
    sums_to(&mistake, 11, 3.0 + 2_f32.powi(-9));
}

#[test]
fn a_job_sums_every_gradient_in_bf16_and_says_what_the_network_takes() {
    let machine = Machine::with(&[(0, 80), (1, 80)]);
    let launch = |flags: &str| {
        machine.coord(&format!("launch {SMALL_JOB} --num_train_steps 6 {flags}")).succeeds().stderr
    };
    launch("--output_dir cpu --device cpu");
    let stderr = launch("--output_dir gpu --precision f32 --allreduce_precision bf16");
    assert_same_run(&machine.sandbox.metrics("gpu"), &machine.sandbox.metrics("cpu"), 1e-2);
    assert_eq!(stderr.matches("the network takes ").count(), 1, "{stderr}");

    let weights = machine.sandbox.read("gpu/checkpoint-6/model.safetensors").len() / 4;
    let counts = machine.emulator.events("summed in bf16: ");
    let summed: usize = counts.iter().map(|count| count.parse::<usize>().unwrap()).sum();
    let share = summed as f64 / (2 * 6 * weights) as f64;
    assert!((0.9..1.05).contains(&share), "{share}");
}
