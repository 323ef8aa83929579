//! These need an adapter. Without a GPU, Mesa's lavapipe is one.

use bytemuck::{cast_slice, cast_slice_mut};
use coord_compute::case::{Case, Data, Placement, Trial};
use coord_compute::conformance::{self, Depth, compare};
use coord_compute::ops::attention::Heads;
use coord_compute::ops::classify::Classifier;
use coord_compute::ops::linear::Dense;
use coord_compute::ops::scatter::{Table, scatter_add_rows};
use coord_compute::ops::{Activation, AdamUpdate, LambUpdate, Store, gather};
use coord_compute::reference::Reference;
use coord_compute::{Backend, Buffer, Element, Limits};
use coord_job::random::derive;
use coord_job::{Adapter, Precision};
use wgpu::{DeviceDescriptor, Features};

use crate::{WgpuBackend, adapters};

const LIMITS: Limits = Limits {
    rows: 9000,
    width: 1024,
    sequences: 2,
    sequence_length: 9000,
    heads: 2,
    head_size: 200,
    position_bias: true,
    classified_rows: 40,
    classes: 70_000,
};

fn open(precision: Precision, restrict: impl FnOnce(&mut DeviceDescriptor<'_>)) -> WgpuBackend {
    let gpu = Adapter::asked_for(&adapters(), 1).pop().expect("install mesa-vulkan-drivers");
    let mut backend = WgpuBackend::open_with(&gpu.uuid, precision, restrict).unwrap();
    backend.reserve(&LIMITS).unwrap();
    backend
}

fn agree(backend: &mut WgpuBackend, cases: impl IntoIterator<Item = Case>) {
    let precision = backend.precision();
    for case in cases {
        let reference = &mut Reference::default();
        let expected = Trial::run_for(precision, reference, Placement::Aligned, &case).unwrap();
        Trial::run(backend, Placement::Unaligned, &case)
            .and_then(|found| compare::agree(&expected, &found, case.tolerance, precision))
            .unwrap_or_else(|error| panic!("{}: {error:#}", case.name));
    }
}

fn on_device(backend: &mut dyn Backend, values: &[f32]) -> Buffer {
    let buffer = backend.allocate(values.len()).unwrap();
    backend.upload(cast_slice(values), &buffer).unwrap();
    buffer
}

fn on_host(backend: &mut dyn Backend, buffer: &Buffer) -> Vec<f32> {
    let mut values = vec![0.0; buffer.len()];
    backend.download(buffer, cast_slice_mut(&mut values)).unwrap();
    values
}

#[test]
#[ignore = "it needs an adapter"]
fn the_full_suite_passes_in_f32() {
    let mut backend = open(Precision::F32, |_| {});
    // Heads that take several workgroups, and a product deeper than lavapipe's loops may run.
    let wide = Heads::llama(2, 1, 200).normed().biased(8, 20).attend(&[70, 3], Data::Plain);
    agree(&mut backend, [wide, Classifier::new(2, 3, 70_000).classify(Data::Plain)]);
    conformance::check(&mut backend, Depth::Full).unwrap();

    // Work that is cut for the watchdog.
    backend.gpu().queue.most_work = 1 << 19;
    let layer = Dense::new(90, 101, 300).activated(Activation::GeluErf).after(Activation::Silu);
    let heads = Heads::llama(2, 1, 8).biased(8, 20).attend(&[140, 3], Data::Plain);
    agree(
        &mut backend,
        [layer.forward(Data::Plain), layer.backward(Store::Overwrite, Data::Plain), heads],
    );
    backend.gpu().queue.most_work = 1 << 15;
    conformance::check_some(&mut backend, |case| case.contains("_update")).unwrap();
}

/// With what the other suite does not take: no subgroups, large tiles, and a grid of many rows.
#[test]
#[ignore = "it needs an adapter"]
fn the_full_suite_passes_in_fp16() {
    let mut backend = open(Precision::Fp16, |wanted| {
        wanted.required_features.remove(Features::SUBGROUP);
        wanted.required_limits.max_compute_workgroups_per_dimension = 100;
    });
    backend.gpu().fewest_large_tiles = 0;
    conformance::check(&mut backend, Depth::Full).unwrap();
}

#[test]
#[ignore = "it needs an adapter"]
fn tables_may_be_larger_than_a_binding_and_allocations_than_a_buffer() {
    let mut backend = open(Precision::F32, |wanted| {
        wanted.required_limits.max_storage_buffer_binding_size = 256 << 10;
        wanted.required_limits.max_buffer_size = 2 << 20;
    });
    backend.reserve(&Limits { rows: 64, classes: 5000, ..LIMITS }).unwrap();
    let layer = Dense::new(9, 301, 700).activated(Activation::GeluErf).after(Activation::Silu);
    agree(
        &mut backend,
        [
            gather::gather_rows(50, 41, 9000, Store::Overwrite),
            scatter_add_rows(500, 41, 9000, Table::Padded),
            layer.forward(Data::Plain),
            layer.backward(Store::Overwrite, Data::Plain),
            Classifier::new(40, 33, 5000).classify(Data::Plain),
        ],
    );

    let len = 1_300_001;
    let whole = backend
        .allocate_matrices(Element::Word, len, &[300_000..700_000, 700_000..1_200_000])
        .unwrap();
    let values: Vec<f32> = (0..len).map(|it| (it % 1009) as f32).collect();
    backend.upload(cast_slice(&values), &whole).unwrap();
    backend.zero(&whole.slice(299_999..700_001)).unwrap();
    let mut expected = values;
    expected[299_999..700_001].fill(0.0);
    assert!(on_host(&mut backend, &whole) == expected);
    let squares: f64 = expected.iter().map(|&it| f64::from(it * it)).sum();
    assert_eq!(backend.sum_of_squares(&whole).unwrap(), squares);
}

/// The conformance cases have ordinary numbers. These have any exponent, subnormal ones too.
#[test]
#[ignore = "it needs an adapter"]
fn updates_have_the_bits_of_the_hosts_arithmetic() {
    let numbers = |seed, exponents: u32, sign: u32| -> Vec<f32> {
        let number = |index| {
            let bits = derive(seed, index);
            let digits = bits as u32 & (sign << 31 | 0x7f_ffff) & !0 << ((bits >> 32) % 24);
            f32::from_bits(digits | ((bits >> 40) as u32 % exponents) << 23)
        };
        (0..50_000).map(number).collect()
    };
    let run = |backend: &mut dyn Backend, exponents, is_lamb| {
        let buffers = [(1, 1), (2, 1), (3, 1), (4, 0)]
            .map(|(seed, sign)| on_device(backend, &numbers(seed, exponents, sign)));
        let [parameters, grads, first_moment, second_moment] = &buffers;
        let adam = AdamUpdate {
            parameters,
            working: None,
            grads,
            first_moment,
            second_moment,
            grad_scale: 0.37,
            learning_rate: 0.03,
            beta1: 0.9,
            beta2: 0.999,
            epsilon: 1e-30,
            weight_decay: 0.1,
        };
        match is_lamb {
            true => backend.lamb_update(LambUpdate { adam, corrections: [0.271, 0.003] }),
            false => backend.adam_update(adam),
        }
        .unwrap();
        let values = buffers.iter().flat_map(|it| on_host(backend, it));
        Vec::from_iter(values.map(|it| if it.is_nan() { 1 } else { it.to_bits() }))
    };
    let backend = &mut open(Precision::F32, |_| {});
    for (exponents, is_lamb) in [(3, false), (255, false), (3, true), (140, true)] {
        let expected = run(&mut Reference::default(), exponents, is_lamb);
        let found = run(backend, exponents, is_lamb);
        let wrong =
            expected.iter().zip(&found).enumerate().find(|(_, (left, right))| left != right);
        assert_eq!(wrong, None, "{exponents} exponents");
    }
}

#[test]
#[ignore = "it needs an adapter"]
fn many_operations_are_one_submission_and_make_nothing_new() {
    let backend = &mut open(Precision::F32, |_| {});
    let [from, to] = &[1.0, 0.0].map(|value| on_device(backend, &[value; 1000]));
    let mut step = |len: usize| {
        for _ in 0..100 {
            let (from, to) = (&from.slice(len..2 * len), &to.prefix(len));
            backend
                .copy_values(coord_compute::ops::CopyValues { from, to, store: Store::Add })
                .unwrap();
        }
        let sum = backend.sum_of_squares(to).unwrap();
        let gpu = backend.gpu();
        (sum, gpu.queue.submissions(), gpu.bindings.group_count())
    };
    let (first, second) = (step(300), step(400));
    assert_eq!((first.0, second.0), (300.0 * 1e4, 300.0 * 4e4 + 100.0 * 1e4));
    assert_eq!((second.1, second.2), (first.1 + 1, first.2));
}

#[test]
#[ignore = "it needs an adapter"]
fn a_lost_device_is_an_error_from_then_on() {
    let backend = &mut open(Precision::F32, |_| {});
    let values = on_device(backend, &[3.0, 4.0]);
    assert_eq!(backend.sum_of_squares(&values).unwrap(), 25.0);
    backend.gpu().device.destroy();
    assert!(backend.sum_of_squares(&values).is_err());
    let error = backend.zero(&values).unwrap_err();
    assert!(error.to_string().starts_with("the GPU"), "{error}");
}

#[test]
#[ignore = "it needs an adapter"]
fn a_pass_that_never_ran_is_noticed_without_a_word_from_the_driver() {
    let backend = &mut open(Precision::F32, |_| {});
    let values = on_device(backend, &[3.0, 4.0]);
    backend.gpu().queue.passes += 1;
    let error = backend.sum_of_squares(&values).unwrap_err();
    assert!(error.to_string().contains("work undone"), "{error}");
}
