//! Numbers in and out of the formats that buffers hold.

use bytemuck::{cast_slice, pod_read_unaligned};
use coord_job::Precision;
use half::{bf16, f16};

use crate::Element;

/// Rounds to the nearest, ties to even.
pub fn encode(element: Element, values: &[f32]) -> Vec<u8> {
    match element {
        Element::Word => cast_slice(values).to_vec(),
        Element::Bf16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_ne_bytes()).collect(),
        Element::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_ne_bytes()).collect(),
    }
}

pub fn decode(element: Element, bytes: &[u8]) -> Vec<f32> {
    let value = |bytes| match element {
        Element::Word => pod_read_unaligned(bytes),
        Element::Bf16 => bf16::from_bits(pod_read_unaligned(bytes)).to_f32(),
        Element::F16 => f16::from_bits(pod_read_unaligned(bytes)).to_f32(),
    };
    bytes.chunks(element.bytes()).map(value).collect()
}

pub fn rounded(precision: Precision, values: &[f32]) -> Vec<f32> {
    decode(precision.into(), &encode(precision.into(), values))
}

/// The largest relative error of storing an `f32` in this precision.
pub fn rounding_error(precision: Precision) -> f64 {
    match precision {
        Precision::F32 => 0.0,
        Precision::Bf16 => f64::from(bf16::EPSILON) / 2.0,
        Precision::Fp16 => f64::from(f16::EPSILON) / 2.0,
    }
}
