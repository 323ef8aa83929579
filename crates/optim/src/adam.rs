//! The rules that keep Adam's two moments.

use coord_compute::ops::{AdamUpdate, LambUpdate};

use crate::rule::{Arguments, Rule, Takes};

const MOMENTS: &[&str] = &["m", "v"];

pub static GOOGLE_ADAM: Rule = Rule {
    state: MOMENTS,
    takes: Takes::Neighbours,
    update: |backend, arguments| backend.adam_update(adam(arguments, 1.0)),
};

pub static UNI_CORE_ADAM: Rule = Rule {
    state: MOMENTS,
    takes: Takes::Neighbours,
    update: |backend, arguments| {
        let [first, second] = bias_corrections(arguments);
        backend.adam_update(adam(arguments, second.sqrt() / first))
    },
};

/// PyTorch's step is `(m / c₁) / (√(v / c₂) + ε)`, which is `(√c₂ / c₁) · m / (√v + ε·√c₂)`. So the
/// corrections `c` cost the device nothing.
pub static ADAMW: Rule = Rule {
    state: MOMENTS,
    takes: Takes::Neighbours,
    update: |backend, arguments| {
        let Arguments { spec, update, .. } = arguments;
        // The moments are weighted by the betas as `f32` holds them.
        let correction = |beta: f64| bias_correction((beta as f32).into(), update.number);
        let root = correction(spec.beta2).sqrt();
        let epsilon = ((spec.epsilon * root) as f32).max(f32::MIN_POSITIVE);
        let step_size = root / correction(spec.beta1);
        backend.adam_update(AdamUpdate { epsilon, ..adam(arguments, step_size) })
    },
};

pub static LAMB: Rule = Rule {
    state: MOMENTS,
    takes: Takes::One,
    update: |backend, arguments| {
        let corrections = bias_corrections(arguments).map(|correction| correction as f32);
        backend.lamb_update(LambUpdate { adam: adam(arguments, 1.0), corrections })
    },
};

fn bias_corrections(Arguments { spec, update, .. }: &Arguments<'_>) -> [f64; 2] {
    [spec.beta1, spec.beta2].map(|beta| bias_correction(beta, update.number))
}

fn bias_correction(beta: f64, updates: u64) -> f64 {
    // Not the system's `pow`, whose last bit may differ between the hosts of a job.
    1.0 - libm::pow(beta, updates as f64)
}

/// `step_size` corrects the size of the step, but not that of the decay.
fn adam<'a>(arguments: &'a Arguments<'_>, step_size: f64) -> AdamUpdate<'a> {
    AdamUpdate {
        parameters: &arguments.parameters,
        working: arguments.working.as_ref(),
        grads: &arguments.grads,
        first_moment: &arguments.state[0],
        second_moment: &arguments.state[1],
        grad_scale: arguments.grad_scale as f32,
        learning_rate: (arguments.update.learning_rate * step_size) as f32,
        beta1: arguments.spec.beta1 as f32,
        beta2: arguments.spec.beta2 as f32,
        epsilon: arguments.spec.epsilon as f32,
        weight_decay: (arguments.weight_decay / step_size) as f32,
    }
}
