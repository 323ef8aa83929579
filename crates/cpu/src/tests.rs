//! The CPU backend under the suite, and under shapes that are large enough for threads to share.

use anyhow::Context;
use coord_compute::case::Data::Plain;
use coord_compute::case::{Case, Observed, Placement, Trial};
use coord_compute::conformance::{Depth, check, compare};
use coord_compute::ops::Activation::GeluErf;
use coord_compute::ops::attention::Heads;
use coord_compute::ops::classify::Classifier;
use coord_compute::ops::linear::Dense;
use coord_compute::ops::norm::Norm;
use coord_compute::ops::scatter::Table;
use coord_compute::ops::*;
use coord_compute::reference::Reference;
use coord_compute::{Backend, Buffer, Dropout, HostStorage, Limits};
use coord_job::Precision;

use crate::{CpuBackend, InstructionSet};

const LIMITS: Limits = Limits {
    rows: 1700,
    width: 523,
    sequences: 3,
    sequence_length: 1100,
    heads: 4,
    head_size: 20,
    position_bias: true,
    classified_rows: 801,
    classes: 1100,
};

fn buffer<T: bytemuck::Pod>(values: &[T]) -> Buffer {
    let buffer = HostStorage::allocate(values.len()).unwrap();
    buffer.host_write().unwrap().copy_from_slice(values);
    buffer
}

fn zeros(len: usize) -> Buffer {
    HostStorage::allocate(len).unwrap()
}

fn cpu(set: InstructionSet, precision: Precision, threads: usize) -> CpuBackend {
    CpuBackend::with_instruction_set(threads, set).unwrap().in_precision(precision).unwrap()
}

fn every_variant() -> impl Iterator<Item = (InstructionSet, Precision)> {
    let both = |set| [(set, Precision::F32), (set, Precision::Bf16)];
    InstructionSet::available().into_iter().flat_map(both)
}

fn observe(mut backend: CpuBackend, case: &Case) -> Vec<Observed> {
    backend.reserve(&LIMITS).unwrap();
    Trial::run(&mut backend, Placement::Unaligned, case).unwrap()
}

#[test]
fn every_instruction_set_conforms() {
    for (set, precision) in every_variant() {
        let mut backend = cpu(set, precision, 2);
        println!("checking {}", backend.description());
        check(&mut backend, Depth::Quick).unwrap();
        check(&mut backend, Depth::Full).unwrap();
    }
}

#[test]
fn the_thread_count_does_not_change_the_bits() {
    let shape = LinearShape { rows: 301, inputs: 263, outputs: 523 };
    for case in [
        gather::gather_rows(801, 300, 50, Store::Add),
        scatter::scatter_add_rows(801, 300, 50, Table::Parameter),
        dropout::dropout(801, 300),
        Dense::from(shape).forward(Plain),
        Dense::from(shape).activated(GeluErf).forward(Plain),
        Dense::from(shape).backward(Store::Add, Plain),
        Dense::from(shape).activated(GeluErf).backward(Store::Overwrite, Plain),
        Dense::new(301, 63, 522).gated(GeluErf).forward(Plain),
        Dense::new(301, 63, 522).gated(GeluErf).backward(Store::Add, Plain),
        Norm::new(801, 300).forward(Plain),
        Norm::new(801, 300).backward(),
        Heads::new(2, 20).attend(&[133, 512, 40], Plain),
        Heads::llama(2, 1, 20).normed().window(150).attend(&[133, 512, 40], Plain),
        // These are long enough for several blocks of keys, and several rounds of the backward pass.
        Heads::llama(4, 2, 6).attend(&[3, 1100, 513], Plain),
        Heads::llama(1, 1, 6).window(520).attend(&[1100], Plain),
        Heads::new(2, 7).grouped(1).biased(32, 40).attend(&[1030, 70], Plain),
        Heads::new(2, 18).rotated().window(65).attend(&[1100, 600], Plain),
        Dense::new(1, 263, 2099).forward(Plain),
        Dense::new(4, 263, 2098).gated(GeluErf).forward(Plain),
        Classifier::new(801, 35, 1100).classify(Plain),
    ] {
        let expected = Trial::run(&mut Reference::default(), Placement::Aligned, &case).unwrap();
        for set in InstructionSet::available() {
            let alone = observe(cpu(set, Precision::F32, 1), &case);
            let name = || format!("{set}: {}", case.name);
            compare::agree(&expected, &alone, case.tolerance, Precision::F32)
                .with_context(name)
                .unwrap();
            for threads in [2, 7] {
                let shared = observe(cpu(set, Precision::F32, threads), &case);
                compare::identical(&alone, &shared).with_context(name).unwrap();
            }
        }
    }
}

#[test]
fn long_bf16_products_are_right_and_have_the_same_bits_for_any_thread_count() {
    let shape = LinearShape { rows: 531, inputs: 263, outputs: 523 };
    for case in [
        Dense::new(shape.rows, 523, 263).forward(Plain),
        Dense::from(shape).backward(Store::Add, Plain),
    ] {
        let reference = &mut Reference::default();
        let expected =
            Trial::run_for(Precision::Bf16, reference, Placement::Aligned, &case).unwrap();
        for set in InstructionSet::available() {
            let [alone, shared] = [1, 3].map(|it| observe(cpu(set, Precision::Bf16, it), &case));
            // The factors are bf16 numbers already, so nothing but the sums is rounded.
            compare::agree(&expected, &alone, case.tolerance, Precision::F32)
                .and_then(|()| compare::identical(&alone, &shared))
                .with_context(|| set.to_string())
                .unwrap();
        }
    }
}

#[test]
fn bf16_rounds_both_factors_of_a_product_and_not_its_sum() {
    // Above 256, bf16 has only the even numbers, and a tie goes to the multiple of four.
    let input = &buffer(&[257f32, 2.0, 1.0]);
    let weight = &buffer(&[1f32, 259.0, 1.0]);
    let shape = LinearShape { rows: 1, inputs: 3, outputs: 1 };
    let output = &zeros(1);
    let op = Linear { shape, input, weight, bias: None, activation: None, gated: false, output };
    for (set, precision) in every_variant() {
        cpu(set, precision, 1).linear(op).unwrap();
        let expected = if precision == Precision::Bf16 { 256 + 520 + 1 } else { 257 + 518 + 1 };
        assert_eq!(*output.host_read::<f32>().unwrap(), [expected as f32], "{set}");
    }
}

#[test]
fn replicas_agree_on_every_bit_of_a_sum_of_squares() {
    let values = HostStorage::allocate(1_200_007).unwrap();
    for (index, value) in values.host_write::<f32>().unwrap().iter_mut().enumerate() {
        *value = (index as f32).sin();
    }
    let sum = |set, threads| {
        CpuBackend::with_instruction_set(threads, set).unwrap().sum_of_squares(&values).unwrap()
    };
    let sets = InstructionSet::available();
    let first = sum(sets[0], 1);
    let expected = Reference::default().sum_of_squares(&values);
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
        [Heads::new(1, 21).attend(&[6], Plain), Classifier::new(384, 1, 1105).classify(Plain)]
    {
        let error = Trial::run(&mut backend, Placement::Aligned, &case).err().unwrap();
        assert!(error.to_string().contains("exceeds the reserved limits"), "{error}");
    }
}

#[test]
fn bad_arguments_are_errors_that_name_the_operation() {
    let backends: [Box<dyn Backend>; 2] =
        [Box::new(Reference::default()), Box::new(CpuBackend::new(1).unwrap())];
    for mut backend in backends {
        let table = &zeros(6);
        let indices = &buffer(&[0u32, 2]);
        let rows = &zeros(6);
        let gather = GatherRows { width: 3, table, indices, output: rows, store: Store::Add };
        let scatter = ScatterAddRows { width: 3, input: rows, indices, padding: None, table };
        let starts = [0, 1, 1];
        let attention = Attention {
            heads: 1,
            head_size: 2,
            sequences: Sequences { starts: &starts, device_tiles: &zeros(3) },
            key_value_heads: 1,
            window: None,
            qk_norm: None,
            rotary: None,
            causal: false,
            position_bias: None,
            qkv: table,
            dropout: None,
            log_sum_exp: &zeros(1),
            output: &zeros(2),
        };
        let certain = Dropout { rate: 1.0, key: 0, origins: &buffer(&[0u32, 1, 2, 3]) };
        for (result, expected) in [
            (backend.gather_rows(gather), "gather_rows: index 2 of row 1 is not below 2"),
            (backend.scatter_add_rows(scatter), "scatter_add_rows: index 2 of row 1"),
            (backend.gather_rows(GatherRows { width: 2, ..gather }), "output has 6 elements"),
            (backend.gather_rows(GatherRows { width: 0, ..gather }), "not whole rows of 0"),
            (backend.attention(attention), "attention: the starts"),
            (backend.dropout(rows, 3, certain), "dropout rate 1 is not between"),
            (backend.upload(&[0; 23], rows), "cannot copy 23 bytes as 6 elements"),
        ] {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
