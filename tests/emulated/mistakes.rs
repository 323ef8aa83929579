//! Mistakes that are planted in the real kernels and host code each make a check fail.

use anyhow::Result;
use coord_compute::conformance::{self, Depth};
use coord_cuda::CudaBackend;
use coord_job::Precision;

use crate::cluster::Cluster;
use crate::ranks::{emulator, on_cards};
use crate::support::Sandbox;

/// Runs the check before step 1 in `bf16`, with `right` replaced by `wrong` in the kernels' source,
/// and gives `judge` the names of the cases that fail.
fn with_mistake(right: &str, wrong: &str, judge: fn(&[String])) {
    let mistake = [("COORD_EMULATOR_REPLACE", right), ("COORD_EMULATOR_WITH", wrong)];
    on_cards(&[(0, 80)], &mistake, 1, |_| -> Result<()> {
        let gpu = &mut CudaBackend::with_precision(0, Precision::Bf16)?;
        let outcomes = conformance::run(gpu, Depth::Quick).into_iter();
        let failed: Vec<_> = outcomes.filter(|it| it.result.is_err()).map(|it| it.case).collect();
        assert!(!failed.is_empty(), "the mistake went unnoticed");
        judge(&failed);
        Ok(())
    });
}

fn only_attention_fails(failed: &[String]) {
    assert!(failed.iter().all(|case| case.starts_with("attention")), "{failed:?}");
}

#[test]
fn a_dropped_barrier_is_noticed() {
    with_mistake("#endif\n    __syncthreads();", "#endif", only_attention_fails);
}

#[test]
fn a_dropped_wait_for_copies_is_noticed() {
    with_mistake("    ptx::cp_async_wait_all();", "", only_attention_fails);
}

#[test]
fn a_wrong_transpose_is_noticed() {
    with_mistake("m8n8.x4.trans.shared", "m8n8.x4.shared", only_attention_fails);
}

#[test]
fn an_overrun_is_noticed() {
    with_mistake("scalar_t rows[TILE][D + WIDE]", "scalar_t rows[TILE + 1][D + WIDE]", |_| {
        assert!(emulator().events("trap in ")[0].starts_with("fused_attention"));
    });
}

#[test]
fn a_missing_wait_between_streams_is_noticed() {
    let cluster = Cluster::start_in(Sandbox::with_shards(2), &[&[(0, 80), (1, 80)]], |worker| {
        worker.env("COORD_EMULATOR_DROP", "cuStreamWaitEvent");
    });
    let sandbox = &cluster.sandbox;
    let flags = "--num_train_steps 3 --precision f32";
    sandbox.launch(&format!("--output_dir cpu {flags}")).succeeds();
    sandbox.launch(&format!("--output_dir gpu --nodes hosts.txt {flags}"));
    let norm = |step: &serde_json::Value| step["grad_norm"].as_f64().unwrap_or(0.0);
    let steps = sandbox.metrics("gpu").into_iter().zip(sandbox.metrics("cpu"));
    let worst = steps.map(|(gpu, cpu)| (norm(&gpu) / norm(&cpu) - 1.0).abs()).fold(0.0, f64::max);
    assert!(worst > 0.1, "{worst}");
}
