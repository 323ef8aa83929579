//! The reference's backward passes are the derivatives of its forward passes, by central
//! differences.

use coord_compute::ops::*;
use coord_compute::reference::Reference;
use coord_compute::{Backend, Buffer, Dropout, HostStorage};
use coord_job::random::derive;

fn buffer<T: bytemuck::Pod>(values: &[T]) -> Buffer {
    let buffer = HostStorage::allocate(values.len()).unwrap();
    buffer.host_write().unwrap().copy_from_slice(values);
    buffer
}

fn values(buffer: &Buffer) -> Vec<f32> {
    buffer.host_read().unwrap().to_vec()
}

fn zeros(len: usize) -> Buffer {
    HostStorage::allocate(len).unwrap()
}

fn random(seed: u64, len: usize) -> Buffer {
    let draw = |index| (derive(seed, index) % 2001) as f32 / 1000.0 - 1.0;
    buffer(&(0..len as u64).map(draw).collect::<Vec<_>>())
}

fn origins(rows: u32) -> Buffer {
    buffer(&(0..2 * rows).collect::<Vec<_>>())
}

fn tiles(starts: &[u32]) -> Buffer {
    buffer(&Sequences::tiles(starts).flatten().collect::<Vec<_>>())
}

/// A loss whose gradient with respect to `output` is `grad`.
fn projection(output: &Buffer, grad: &Buffer) -> f64 {
    values(output).into_iter().zip(values(grad)).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
}

#[track_caller]
fn assert_gradients(loss: impl Fn() -> f64, pairs: &[(&Buffer, &Buffer)]) {
    const STEP: f32 = 1.0 / 256.0;
    for (pair, (variable, grad)) in pairs.iter().enumerate() {
        let grad = values(grad);
        let largest = grad.iter().fold(0.0f32, |largest, grad| largest.max(grad.abs()));
        for (index, original) in values(variable).into_iter().enumerate() {
            let [above, below, _] = [STEP, -STEP, 0.0].map(|step| {
                variable.host_write().unwrap()[index] = original + step;
                loss()
            });
            let slope = (above - below) as f32 / (2.0 * STEP);
            let found = grad[index];
            assert!((slope - found).abs() < 5e-4 * largest, "{pair}[{index}]: {found} or {slope}");
        }
    }
}

#[test]
fn linear_gradients() {
    use Activation::*;
    let shape = LinearShape { rows: 3, inputs: 4, outputs: 6 };
    let input = &random(1, 12);
    let weight = &random(2, 24);
    let bias = &random(3, 6);
    let argument = &zeros(18);
    let plain = [None, Some(GeluErf), Some(GeluTanh), Some(Relu), Some(Tanh), Some(Silu)];
    let gates = [(Some(Silu), true), (Some(GeluErf), true)];
    for (activation, gated) in plain.map(|it| (it, false)).into_iter().chain(gates) {
        let output = &zeros(if gated { 9 } else { 18 });
        let grad = &random(4, output.len());
        let bias_grad = &zeros(6);
        let activation = activation.map(|activation| (activation, argument));
        let loss = || {
            let op = Linear { shape, input, weight, bias: Some(bias), activation, gated, output };
            Reference::default().linear(op).unwrap();
            projection(output, grad)
        };
        loss();
        let op = LinearBackward {
            shape,
            input,
            weight,
            activation,
            gated,
            output_grad: &buffer(&values(grad)),
            input_grad: &zeros(12),
            input_grad_store: Store::Overwrite,
            weight_grad: &zeros(24),
            bias_grad: Some(bias_grad),
            input_activation: None,
            input_bias_grad: None,
        };
        Reference::default().linear_backward(op).unwrap();
        let pairs = [(input, op.input_grad), (weight, op.weight_grad), (bias, bias_grad)];
        assert_gradients(loss, &pairs);
    }
}

#[test]
fn add_norm_gradients() {
    check_norm(NormKind::Layer);
    check_norm(NormKind::Rms);
}

fn check_norm(kind: NormKind) {
    let bias_grad = &zeros(6);
    let width = 6;
    let origins = &origins(3);
    let dropout = Some(Dropout { rate: 0.3, key: 9, origins });
    let input = &random(1, 18);
    let residual = &random(2, 18);
    let gain = &random(3, 6);
    let bias = &random(4, 6);
    let grad = &random(5, 18);
    let normalised = &zeros(18);
    let inverse_deviation = &zeros(3);
    let output = &zeros(18);
    let sum = &zeros(18);
    let sum_grad = &random(6, 18);
    let loss = || {
        normalised.host_write().unwrap().copy_from_slice(&values(input));
        let op = AddNorm {
            kind,
            width,
            epsilon: 0.01,
            input: normalised,
            dropout,
            residual: Some(residual),
            sum: Some(sum),
            gain,
            bias: Some(bias),
            inverse_deviation,
            output,
        };
        Reference::default().add_norm(op).unwrap();
        projection(output, grad) + projection(sum, sum_grad)
    };
    loss();
    let op = AddNormBackward {
        kind,
        width,
        normalised,
        inverse_deviation,
        dropout,
        gain,
        grad: &buffer(&values(grad)),
        sum_grad: Some(sum_grad),
        input_grad: &zeros(18),
        gain_grad: &zeros(6),
        bias_grad: Some(bias_grad),
        input_bias_grad: None,
    };
    Reference::default().add_norm_backward(op).unwrap();
    assert_gradients(loss, &[(input, op.input_grad), (residual, op.grad)]);
    assert_gradients(loss, &[(gain, op.gain_grad), (bias, bias_grad)]);
}

#[test]
fn attention_gradients() {
    let bias = PositionBias { table: &random(3, 3 * 2), buckets: &buffer(&[2u32, 0, 1, 1, 0]) };
    for causal in [false, true] {
        check_attention(causal, None);
        check_attention(causal, Some(bias));
    }
}

fn check_attention(causal: bool, position_bias: Option<PositionBias<'_>>) {
    let starts = [0, 4, 5, 7];
    let forward = Attention {
        heads: 2,
        key_value_heads: 2,
        head_size: 3,
        sequences: Sequences { starts: &starts, device_tiles: &tiles(&starts) },
        causal,
        window: None,
        qk_norm: None,
        rotary: None,
        position_bias,
        qkv: &random(1, 7 * 18),
        dropout: Some(Dropout { rate: 0.3, key: 9, origins: &origins(7) }),
        log_sum_exp: &zeros(2 * 7),
        output: &zeros(7 * 6),
    };
    let output_grad = &random(2, 7 * 6);
    let qkv_grad = &zeros(7 * 18);
    let loss = || {
        Reference::default().attention(forward).unwrap();
        projection(forward.output, output_grad)
    };
    loss();
    let table_grad = &zeros(3 * 2);
    let position_bias_grad = position_bias.map(|_| table_grad);
    let op = AttentionBackward {
        forward,
        output_grad,
        qkv_grad,
        position_bias_grad,
        qk_gains_grad: None,
        qkv_bias_grad: None,
    };
    Reference::default().attention_backward(op).unwrap();
    assert_gradients(loss, &[(forward.qkv, qkv_grad)]);
    if let Some(bias) = position_bias {
        assert_gradients(loss, &[(bias.table, table_grad)]);
    }
}

#[test]
fn grouped_normed_and_rotated_attention_gradients() {
    let starts = [0, 5, 7];
    let qkv = &random(1, 7 * 32);
    let gains = &random(3, 2 * 4);
    let forward = Attention {
        heads: 4,
        key_value_heads: 2,
        head_size: 4,
        sequences: Sequences { starts: &starts, device_tiles: &tiles(&starts) },
        causal: false,
        window: Some(3),
        position_bias: None,
        qk_norm: Some(QkNorm {
            epsilon: 0.1,
            gains,
            normalised: &zeros(7 * 24),
            inverse_deviation: &zeros(7 * 6),
        }),
        rotary: Some(&random(4, 7 * 4)),
        qkv: &zeros(qkv.len()),
        dropout: Some(Dropout { rate: 0.3, key: 9, origins: &origins(7) }),
        log_sum_exp: &zeros(4 * 7),
        output: &zeros(7 * 16),
    };
    let output_grad = &random(2, 7 * 16);
    let loss = || {
        forward.qkv.host_write().unwrap().copy_from_slice(&values(qkv));
        Reference::default().attention(forward).unwrap();
        projection(forward.output, output_grad)
    };
    loss();
    let qkv_grad = &zeros(qkv.len());
    let gains_grad = &zeros(gains.len());
    let op = AttentionBackward {
        forward,
        output_grad,
        qkv_grad,
        position_bias_grad: None,
        qk_gains_grad: Some(gains_grad),
        qkv_bias_grad: None,
    };
    Reference::default().attention_backward(op).unwrap();
    assert_gradients(loss, &[(qkv, qkv_grad), (gains, gains_grad)]);
}

#[test]
fn classify_gradients() {
    let input_grad = &zeros(12);
    let weight_grad = &zeros(20);
    let bias_grad = &zeros(5);
    let op = Classify {
        shape: LinearShape { rows: 3, inputs: 4, outputs: 5 },
        input: &random(1, 12),
        weight: &random(2, 20),
        bias: Some(&random(3, 5)),
        labels: &buffer(&[4u32, 0, 4]),
        row_weights: &buffer(&[1.0f32, 0.5, 2.0]),
        totals: &zeros(2),
        grads: Some(ClassifyGrads {
            scale: 0.25,
            z_loss: 0.0,
            input_grad,
            weight_grad,
            bias_grad: Some(bias_grad),
        }),
    };
    Reference::default().classify(op).unwrap();
    let loss = || {
        let totals = &zeros(2);
        Reference::default().classify(Classify { totals, grads: None, ..op }).unwrap();
        0.25 * f64::from(values(totals)[0])
    };
    assert_gradients(loss, &[(op.input, input_grad), (op.weight, weight_grad)]);
    assert_gradients(loss, &[(op.bias.unwrap(), bias_grad)]);
}
