use coord_compute::conformance::{Depth, run};
use coord_compute::cpu::{CpuBackend, InstructionSet};

#[test]
fn every_instruction_set_conforms() {
    for set in InstructionSet::available() {
        for threads in [1, 3] {
            let mut backend = CpuBackend::with_instruction_set(threads, set).unwrap();
            let mut failures = run(&mut backend, Depth::Full);
            failures.retain(|outcome| outcome.result.is_err());
            assert!(failures.is_empty(), "{set} on {threads} threads: {failures:#?}");
        }
    }
}
