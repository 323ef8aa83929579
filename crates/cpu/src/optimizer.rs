//! The passes over all parameters. Nothing here is fused or depends on the width of a vector, so
//! replicas get the same bits on any instruction set.

use anyhow::Result;
use coord_compute::ops::{AdamUpdate, LambUpdate};
use coord_compute::{Buffer, Element};

use super::rows::{GROUPS, group_height};
use super::scratch::Threads;
use super::simd::{LINE, Simd};

/// The elements in one task.
fn run_len(len: usize) -> usize {
    group_height(len.div_ceil(LINE), LINE) * LINE
}

pub fn zero(threads: &mut Threads, buffer: &Buffer) -> Result<()> {
    let mut values = buffer.host_write::<f32>()?;
    threads.for_each(values.chunks_mut(run_len(buffer.len())), |_, run| run.fill(0.0));
    Ok(())
}

pub fn sum_of_squares(simd: impl Simd, threads: &mut Threads, values: &Buffer) -> Result<f64> {
    let (values, mut sums) = (values.host_read::<f32>()?, [0.0; GROUPS]);
    threads.for_each(values.chunks(run_len(values.len())).zip(&mut sums), |_, (run, sum)| {
        *sum = simd.vectorize(
            #[inline(always)]
            move || sum_run(run),
        );
    });
    Ok(sums.iter().sum())
}

#[inline(always)]
fn sum_run(values: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value) * f64::from(value);
    let (lines, rest) = values.as_chunks::<LINE>();
    let mut sums = [0.0; LINE];
    for line in lines {
        for lane in 0..LINE {
            sums[lane] += square(line[lane]);
        }
    }
    sums.into_iter().chain(rest.iter().copied().map(square)).sum()
}

pub fn adam_update(simd: impl Simd, threads: &mut Threads, op: AdamUpdate<'_>) -> Result<()> {
    op.validate(Element::Word)?;
    let (mut parameters, mut grads) = (op.parameters.host_write()?, op.grads.host_write()?);
    let (mut first, mut second) = (op.first_moment.host_write()?, op.second_moment.host_write()?);
    let len = run_len(parameters.len());
    let moments = first.chunks_mut(len).zip(second.chunks_mut(len));
    let runs = parameters.chunks_mut(len).zip(grads.chunks_mut(len)).zip(moments);
    threads.for_each(runs, |_, ((p, grads), (m, v))| {
        simd.vectorize(
            #[inline(always)]
            move || update_run(op, p, grads, m, v),
        );
    });
    Ok(())
}

#[inline(always)]
fn update_run(op: AdamUpdate<'_>, p: &mut [f32], grads: &mut [f32], m: &mut [f32], v: &mut [f32]) {
    for (((p, grad), m), v) in p.iter_mut().zip(grads).zip(m).zip(v) {
        absorb(op, std::mem::take(grad), m, v);
        *p -= op.learning_rate * direction(op, *p, *m, *v);
    }
}

#[inline(always)]
fn absorb(op: AdamUpdate<'_>, grad: f32, m: &mut f32, v: &mut f32) {
    let g = grad * op.grad_scale;
    *m = op.beta1 * *m + (1.0 - op.beta1) * g;
    *v = op.beta2 * *v + (1.0 - op.beta2) * (g * g);
}

#[inline(always)]
fn direction(op: AdamUpdate<'_>, p: f32, m: f32, v: f32) -> f32 {
    m / (v.sqrt() + op.epsilon) + op.weight_decay * p
}

/// Between its two passes, the gradients' memory holds the directions.
pub fn lamb_update(simd: impl Simd, threads: &mut Threads, op: LambUpdate<'_>) -> Result<()> {
    let adam = op.adam;
    adam.validate(Element::Word)?;
    let (mut parameters, mut grads) = (adam.parameters.host_write()?, adam.grads.host_write()?);
    let mut first = adam.first_moment.host_write()?;
    let mut second = adam.second_moment.host_write()?;
    let (len, mut squares) = (run_len(parameters.len()), [[0.0; 2]; GROUPS]);
    let moments = first.chunks_mut(len).zip(second.chunks_mut(len));
    let runs = parameters.chunks(len).zip(grads.chunks_mut(len)).zip(moments).zip(&mut squares);
    threads.for_each(runs, |_, (((p, grads), (m, v)), squares)| {
        *squares = simd.vectorize(
            #[inline(always)]
            move || direct_run(op, p, grads, m, v),
        );
    });
    let total = |which: usize| squares.iter().map(|squares| squares[which]).sum();
    let rate = op.rate(total(0), total(1));
    threads.for_each(
        parameters.chunks_mut(len).zip(grads.chunks_mut(len)),
        |_, (p, directions)| {
            p.iter_mut().zip(directions).for_each(|(p, u)| *p -= rate * std::mem::take(u));
        },
    );
    Ok(())
}

/// Returns the sums of the squares of the parameters and of the directions.
#[inline(always)]
fn direct_run(
    op: LambUpdate<'_>,
    p: &[f32],
    grads: &mut [f32],
    m: &mut [f32],
    v: &mut [f32],
) -> [f64; 2] {
    let LambUpdate { adam, corrections: [first, second] } = op;
    for (((p, grad), m), v) in p.iter().zip(&mut *grads).zip(m).zip(v) {
        absorb(adam, *grad, m, v);
        *grad = direction(adam, *p, *m / first, *v / second);
    }
    [sum_run(p), sum_run(grads)]
}
