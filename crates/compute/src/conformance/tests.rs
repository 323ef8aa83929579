//! The CPU backend under the suite, and under shapes that are large enough for threads to share.

use coord_job::Precision;

use super::cases::Data::Plain;
use super::cases::{Classifier, Heads, Norm, Table};
use super::*;
use crate::cpu::InstructionSet;
use crate::ops::Activation::GeluErf;
use crate::ops::{LinearShape, Store};

const LIMITS: Limits = Limits {
    rows: 801,
    width: 523,
    sequences: 3,
    sequence_length: 512,
    heads: 2,
    head_size: 20,
    classified_rows: 801,
    classes: 1100,
};

fn observe(set: InstructionSet, threads: usize, case: &Case) -> Vec<trial::Observed> {
    let mut backend = CpuBackend::with_instruction_set(threads, set).unwrap();
    backend.reserve(&LIMITS).unwrap();
    Trial::run(&mut backend, Placement::Unaligned, case).unwrap()
}

#[test]
fn every_instruction_set_conforms() {
    for set in InstructionSet::available() {
        println!("checking {set}");
        let mut backend = CpuBackend::with_instruction_set(2, set).unwrap();
        check(&mut backend, Depth::Quick).unwrap();
        check(&mut backend, Depth::Full).unwrap();
    }
}

#[test]
fn the_thread_count_does_not_change_the_bits() {
    let shape = LinearShape { rows: 301, inputs: 263, outputs: 523 };
    for case in [
        cases::gather_rows(801, 300, 50, Store::Add),
        cases::scatter_add_rows(801, 300, 50, Table::Gradient),
        cases::dropout(801, 300),
        cases::linear(shape, None, Plain),
        cases::linear(shape, Some(GeluErf), Plain),
        cases::linear_backward(shape, None, Store::Add, Plain),
        cases::linear_backward(shape, Some(GeluErf), Store::Overwrite, Plain),
        Norm::new(801, 300).forward(Plain),
        Norm::new(801, 300).backward(),
        Heads::new(2, 20).attend(&[133, 512, 40], Plain),
        Classifier::new(801, 35, 1100).classify(Plain),
    ] {
        let expected = Trial::run(&mut Reference::default(), Placement::Aligned, &case).unwrap();
        for set in InstructionSet::available() {
            let (alone, name) = (observe(set, 1, &case), || format!("{set}: {}", case.name));
            compare::agree(&expected, &alone, case.tolerance, Precision::F32)
                .with_context(name)
                .unwrap();
            for threads in [2, 7] {
                let shared = observe(set, threads, &case);
                compare::identical(&alone, &shared).with_context(name).unwrap();
            }
        }
    }
}

#[test]
fn replicas_agree_on_every_bit_of_a_sum_of_squares() {
    let values = crate::HostStorage::allocate(1_200_007).unwrap();
    for (index, value) in values.host_write::<f32>().unwrap().iter_mut().enumerate() {
        *value = (index as f32).sin();
    }
    let sum = |set, threads| {
        CpuBackend::with_instruction_set(threads, set).unwrap().sum_of_squares(&values).unwrap()
    };
    let sets = InstructionSet::available();
    let (first, expected) = (sum(sets[0], 1), Reference::default().sum_of_squares(&values));
    assert!((first / expected.unwrap() - 1.0).abs() < 1e-12);
    for set in sets {
        assert_eq!([sum(set, 1), sum(set, 3)], [first; 2], "{set}");
    }
}

#[test]
fn a_shape_beyond_the_reserved_limits_is_an_error() {
    let mut backend = CpuBackend::new(1).unwrap();
    backend.reserve(&LIMITS).unwrap();
    for case in
        [Heads::new(1, 2).attend(&[600], Plain), Classifier::new(384, 1, 1101).classify(Plain)]
    {
        let error = Trial::run(&mut backend, Placement::Aligned, &case).err().unwrap();
        assert!(error.to_string().contains("exceeds the reserved limits"), "{error}");
    }
}
