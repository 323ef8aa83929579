//! What happens to queries and keys before they meet: QK-norm, then the rotation.

use anyhow::Result;
use coord_compute::Buffer;
use coord_compute::ops::{Attention, AttentionBackward, NormKind};

use crate::Threads;
use crate::groups::{GROUPS, add_all, group_height};
use crate::matrix::Matrix;
use crate::normalise::{apply_gain, normalise, through_gain, through_normalisation};
use crate::scratch::Scratch;
use crate::simd::Simd;

pub fn scratch_len(head_size: usize) -> usize {
    GROUPS * 2 * head_size
}

pub fn forward(simd: impl Simd, threads: &mut Threads, op: Attention<'_>) -> Result<()> {
    if op.qk_norm.is_none() && op.rotary.is_none() {
        return Ok(());
    }
    let size = op.head_size;
    let heads = op.heads + op.key_value_heads;
    let width = op.qkv_width();
    let height = group_height(op.sequences.rows(), width);
    let mut qkv = op.qkv.host_write::<f32>()?;
    let table = op.rotary.map(Buffer::host_read).transpose()?;
    let table = table.as_deref().map(|table| Matrix::new(table, size));
    let gains = op.qk_norm.map(|norm| norm.gains.host_read()).transpose()?;
    let gains = Matrix::new(gains.as_deref().unwrap_or_default(), size);
    let epsilon = op.qk_norm.map_or(0.0, |norm| norm.epsilon);
    let mut normalised = op.qk_norm.map(|norm| norm.normalised.host_write::<f32>()).transpose()?;
    let mut deviations =
        op.qk_norm.map(|it| it.inverse_deviation.host_write::<f32>()).transpose()?;
    let mut saved =
        (normalised.as_deref_mut().unwrap_or_default().chunks_mut(height * heads * size))
            .zip(deviations.as_deref_mut().unwrap_or_default().chunks_mut(height * heads));

    let groups = qkv.chunks_mut(height * width).enumerate().map(|group| (group, saved.next()));
    threads.for_each(groups, |_, ((group, rows), mut saved)| {
        simd.vectorize(
            #[inline(always)]
            move || {
                for (row, values) in rows.chunks_exact_mut(width).enumerate() {
                    for (head, values) in values[..heads * size].chunks_exact_mut(size).enumerate()
                    {
                        if let Some((normalised, inverse_deviations)) = &mut saved {
                            let index = row * heads + head;
                            let normalised = &mut normalised[index * size..][..size];
                            normalised.copy_from_slice(values);
                            inverse_deviations[index] =
                                normalise(simd, NormKind::Rms, normalised, epsilon);
                            let gain = gains.row(usize::from(head >= op.heads));
                            apply_gain(simd, normalised, gain, None, values);
                        }
                        if let Some(table) = table {
                            rotate(simd, values, table.row(group * height + row), 1.0);
                        }
                    }
                }
            },
        );
    });
    Ok(())
}

pub fn backward(
    simd: impl Simd,
    threads: &mut Threads,
    scratch: &mut Scratch,
    op: AttentionBackward<'_>,
) -> Result<()> {
    let Attention { heads: query_heads, head_size: size, qk_norm, rotary, .. } = op.forward;
    if qk_norm.is_none() && rotary.is_none() {
        return Ok(());
    }
    let heads = query_heads + op.forward.key_value_heads;
    let width = op.forward.qkv_width();
    let rows = op.forward.sequences.rows();
    let height = group_height(rows, width);
    let sums_len = rows.div_ceil(height) * 2 * size;
    scratch.require("attention_backward", sums_len)?;
    let sums = &mut scratch.get()[..sums_len];
    let mut grads = op.qkv_grad.host_write::<f32>()?;
    let table = rotary.map(Buffer::host_read).transpose()?;
    let table = table.as_deref().map(|table| Matrix::new(table, size));
    let [gains, normalised, inverse_deviations] = [
        qk_norm.map(|norm| norm.gains.host_read::<f32>()).transpose()?,
        qk_norm.map(|norm| norm.normalised.host_read()).transpose()?,
        qk_norm.map(|norm| norm.inverse_deviation.host_read()).transpose()?,
    ];
    let gains = Matrix::new(gains.as_deref().unwrap_or_default(), size);
    let normalised = Matrix::new(normalised.as_deref().unwrap_or_default(), size);
    let inverse_deviations = inverse_deviations.as_deref();

    let groups = grads.chunks_mut(height * width).enumerate().zip(sums.chunks_mut(2 * size));
    threads.for_each(groups, |_, ((group, rows), sums)| {
        sums.fill(0.0);
        simd.vectorize(
            #[inline(always)]
            move || {
                for (row, grads) in (group * height..).zip(rows.chunks_exact_mut(width)) {
                    for (head, grad) in grads[..heads * size].chunks_exact_mut(size).enumerate() {
                        if let Some(table) = table {
                            rotate(simd, grad, table.row(row), -1.0);
                        }
                        if let Some(inverse_deviations) = inverse_deviations {
                            let index = row * heads + head;
                            let gain = usize::from(head >= query_heads);
                            let normalised = normalised.row(index);
                            let sums = &mut sums[gain * size..][..size];
                            through_gain(simd, grad, normalised, gains.row(gain), sums);
                            let deviation = inverse_deviations[index];
                            through_normalisation(simd, NormKind::Rms, grad, normalised, deviation);
                        }
                    }
                }
            },
        );
    });
    if let Some(gains_grad) = op.qk_gains_grad {
        add_all(&mut gains_grad.host_write()?, sums);
    }
    Ok(())
}

/// `angles` is a row of the rotary table. A `direction` of −1 carries a gradient back.
#[inline(always)]
fn rotate(simd: impl Simd, head: &mut [f32], angles: &[f32], direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cosines.len());
    for ((first, second), (&cosine, &sine)) in
        firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines))
    {
        let sine = direction * sine;
        let turned = simd.fma(*first, cosine, -*second * sine);
        *second = simd.fma(*second, cosine, *first * sine);
        *first = turned;
    }
}
