//! Holds hand-written gradients to central differences.

use anyhow::{Result, ensure};
use coord_job::random::derive;

use super::{Layer, Loss};

const NUDGE: f32 = 1.0 / 128.0;
/// Relative to the gradient's length. Differences in `f32` are good to about a tenth of it.
const TOLERANCE: f64 = 5e-3;
const TRIALS: u64 = 3;

/// Checks a layer's backward pass against its forward pass, on random rows of `input_width`
/// numbers from −1 to 1, with parameters within 0.5 of their initial value. The error names the
/// worst element. A kink, such as ReLU's, within 0.008 of a point tried can fail a right layer.
pub fn check_layer(layer: &dyn Layer, input_width: usize) -> Result<()> {
    let outputs = layer.output_width(input_width);
    let count = layer.parameter_count(input_width);
    for trial in 0..TRIALS {
        let random = |stream, len| uniform(derive(trial, stream), len);
        let input = random(0, input_width);
        let output_grad = random(1, outputs);
        let earlier = random(2, count);
        let parameters: Vec<f32> =
            random(3, count).iter().map(|offset| layer.initial_value() + offset / 2.0).collect();
        let mut input_grad = vec![0.0; input_width];
        let mut sums = earlier.clone();
        layer.backward(&parameters, &input, &output_grad, &mut input_grad, &mut sums);
        let added: Vec<f32> = sums.iter().zip(earlier).map(|(sum, before)| sum - before).collect();
        let projection = |parameters: &[f32], input: &[f32]| {
            let mut output = vec![0.0; outputs];
            layer.forward(parameters, input, &mut output);
            output.iter().zip(&output_grad).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
        };
        compare("input_grad", &input, &input_grad, |input| projection(&parameters, input))?;
        let name = "what is added to parameter_grads";
        compare(name, &parameters, &added, |parameters| projection(parameters, &input))?;
    }
    Ok(())
}

/// Checks a loss's gradient likewise, on `classes` random logits from −3 to 3.
pub fn check_loss(loss: &dyn Loss, classes: usize) -> Result<()> {
    ensure!(classes > 0, "a loss needs at least one class");
    for trial in 0..TRIALS {
        let logits: Vec<f32> = uniform(trial, classes).iter().map(|logit| 3.0 * logit).collect();
        let label = derive(trial, 0) as usize % classes;
        let mut grads = vec![0.0; classes];
        loss.compute(&logits, label, &mut grads);
        compare("grads", &logits, &grads, |logits| {
            loss.compute(logits, label, &mut vec![0.0; classes]).into()
        })?;
    }
    Ok(())
}

fn uniform(key: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| f32::from(derive(key, index) as i16) / 32768.0).collect()
}

fn compare(name: &str, at: &[f32], grads: &[f32], function: impl Fn(&[f32]) -> f64) -> Result<()> {
    let mut point = at.to_vec();
    let slope = |index: usize| {
        let [above, below] = [NUDGE, -NUDGE].map(|nudge| {
            point[index] = at[index] + nudge;
            function(&point)
        });
        point[index] = at[index];
        (above - below) / f64::from(2.0 * NUDGE)
    };
    let slopes: Vec<f64> = (0..at.len()).map(slope).collect();
    let error = |index: usize| (slopes[index] - f64::from(grads[index])).abs();
    let Some(worst) = (0..at.len()).max_by(|&a, &b| error(a).total_cmp(&error(b))) else {
        return Ok(());
    };
    let length = slopes.iter().map(|slope| slope * slope).sum::<f64>().sqrt();
    let rounding = function(at).abs() * f64::from(f32::EPSILON / NUDGE);
    ensure!(
        error(worst) <= TOLERANCE * length + rounding,
        "{name} is {} at index {worst}, where the slope is {:.6}",
        grads[worst],
        slopes[worst]
    );
    Ok(())
}
