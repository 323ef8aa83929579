//! The ledger lists what a card is really asked to do, and a job knows its card's peak.

use std::collections::BTreeMap;

use coord_cuda::KERNEL_TIMES_VARIABLE;
use serde_json::Value;

use crate::fast_paths::BERT;
use crate::refusals::Machine;
use crate::support::SMALL_JOB;

fn h100() -> Machine {
    let machine = Machine::with(&[(0, 90)]).set("COORD_EMULATOR_NAME", "NVIDIA H100 80GB HBM3");
    machine.sandbox.write("bert.json", BERT);
    machine.set("COORD_EMULATOR_MULTIPROCESSORS", 132)
}

#[test]
fn a_step_launches_the_kernels_of_its_ledger() {
    let machine = h100();
    let times = machine.sandbox.path("times");
    let machine = machine.set(KERNEL_TIMES_VARIABLE, times.display());
    let [shorter, longer] = [1, 2].map(|steps| {
        let flags = format!("--output_dir job-{steps} --num_train_steps {steps}");
        machine.coord(&format!("launch {SMALL_JOB} {flags}")).succeeds();
        let lines = machine.sandbox.json_lines("times").into_iter();
        BTreeMap::from_iter(
            lines.map(|it| (it["kernel"].to_string(), it["calls"].as_u64().unwrap())),
        )
    });
    let mut of_step = longer;
    of_step.iter_mut().for_each(|(kernel, calls)| *calls -= shorter[kernel]);
    of_step.retain(|_, calls| *calls > 0);

    let flags = "--model_config bert.json --max_seq_length 32 --train_batch_size 7";
    let plan = machine.coord(&format!("plan --card H100 --ledger --json {flags}")).succeeds();
    let plan: Value = serde_json::from_str(&plan.stdout).unwrap();
    let mut listed = BTreeMap::new();
    for part in plan["estimate"]["ledger"].as_object().unwrap().values() {
        let kernels = part.as_array().unwrap().iter().map(|entry| entry["kernel"].to_string());
        kernels.for_each(|kernel| *listed.entry(kernel).or_insert(0) += 1);
    }
    assert_eq!(listed, of_step);
    assert!(listed.contains_key(r#""fused_query_grad_tall_64""#), "{listed:?}");
}

#[test]
fn a_job_shows_its_share_of_the_peak_only_on_a_card_that_is_known() {
    let launch = |machine: Machine| {
        let ended =
            machine.coord(&format!("launch {SMALL_JOB} --output_dir job --num_train_steps 1"));
        (ended.succeeds().stderr, machine.sandbox.metrics("job").remove(0))
    };
    let (stderr, step) = launch(h100());
    let peak = step["model_flops_per_second"].as_f64().unwrap() / step["mfu"].as_f64().unwrap();
    assert!((peak / 989.4e12 - 1.0).abs() < 1e-6, "{step}");
    assert!(stderr.contains("FLOP/s (0% of peak)"), "{stderr}");

    // Such as a MIG slice.
    let (stderr, step) = launch(h100().set("COORD_EMULATOR_MULTIPROCESSORS", 60));
    assert!(step["mfu"].is_null() && step["model_flops_per_second"].as_f64() > Some(0.0));
    assert!(stderr.contains("FLOP/s") && !stderr.contains("of peak"), "{stderr}");
}
