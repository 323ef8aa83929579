//! Activations and gates over runs of elements. All must be inlined into [`Simd::vectorize`].

use coord_compute::ops::Activation;

use crate::math;
use crate::simd::Simd;

/// Compiles `$body` once for each activation, so that its loops hold no choice.
macro_rules! with_function {
    ($activation:expr, |$function:ident| $body:expr) => {
        with_function!($activation, $function, $body,
            GeluErf => gelu_erf, GeluTanh => gelu_tanh, Relu => relu, Tanh => tanh, Silu => silu)
    };
    ($activation:expr, $function:ident, $body:expr, $($variant:ident => $name:ident),*) => {
        match $activation {
            $(Activation::$variant => {
                let $function = math::$name;
                $body
            })*
        }
    };
}

#[inline(always)]
pub fn activate(simd: impl Simd, activation: Activation, arguments: &[f32], output: &mut [f32]) {
    with_function!(activation, |function| {
        for (output, &argument) in output.iter_mut().zip(arguments) {
            *output = function(simd, argument).value;
        }
    });
}

#[inline(always)]
pub fn through_activation(
    simd: impl Simd,
    activation: Activation,
    arguments: &[f32],
    grads: &mut [f32],
) {
    with_function!(activation, |function| {
        for (grad, &argument) in grads.iter_mut().zip(arguments) {
            *grad *= function(simd, argument).slope;
        }
    });
}

/// Replaces one row of a gate's `arguments` with their gradients, given those of its output.
#[inline(always)]
pub fn through_gate(simd: impl Simd, activation: Activation, arguments: &mut [f32], grads: &[f32]) {
    let (gates, values) = arguments.split_at_mut(grads.len());
    with_function!(activation, |function| {
        for ((gate, value), grad) in gates.iter_mut().zip(values).zip(grads) {
            let point = function(simd, *gate);
            *gate = grad * *value * point.slope;
            *value = grad * point.value;
        }
    });
}
