use coord_job::random::derive;
use serde_json::json;

use crate::rig::{Example, Rig, floats, task_with};

/// Records with padding, with a hole, with a position predicted twice, with the first token
/// predicted, with unequal weights, and with no prediction.
fn examples() -> Vec<Example> {
    let full = Example {
        ids: vec![1, 4, 4, 9, 0, 2],
        mask: vec![1; 6],
        positions: vec![0, 4, 4],
        labels: vec![6, 8, 3],
        weights: vec![0.5, 1.0, 2.0],
        next_sentence: vec![0],
        ..Example::default()
    };
    let holed = Example { mask: vec![1, 0, 1, 1, 0, 1], ..Example::default() };
    let unmasked = Example { mask: vec![1, 1, 0, 0, 0, 0], weights: vec![0.0; 3], ..full.clone() };
    vec![Example::default(), full, holed, unmasked]
}

fn norm(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn distance(left: &[f32], right: &[f32]) -> f64 {
    norm(left.iter().zip(right).map(|(left, right)| f64::from(left - right)))
}

fn length(values: &[f32]) -> f64 {
    norm(values.iter().map(|&value| value.into()))
}

#[test]
fn every_gradient_matches_finite_differences_with_dropout_on() {
    const NUDGE: f32 = 2e-3;
    let mut rig = Rig::new(task_with(json!({})), &examples());
    let values = rig.weights.values().clone();
    // Gains of 1 and biases of 0 would hide mistakes.
    for (value, index) in values.host_write::<f32>().unwrap().iter_mut().zip(0..) {
        *value += (derive(1, index) % 400) as f32 / 1000.0 - 0.2;
    }
    rig.train(0..4);
    let grads = floats(&rig.weights.grads());
    for tensor in rig.task.layout.tensors().to_vec() {
        let mut loss_with = |index: usize, value| {
            values.host_write::<f32>().unwrap()[index] = value;
            rig.train(0..4)
        };
        let slopes = tensor.range.clone().map(|index| {
            let value = values.host_read::<f32>().unwrap()[index];
            let rise = loss_with(index, value + NUDGE) - loss_with(index, value - NUDGE);
            values.host_write::<f32>().unwrap()[index] = value;
            rise as f32 / (2.0 * NUDGE)
        });
        let slopes = slopes.collect::<Vec<_>>();
        let grads = &grads[tensor.range.clone()];
        // The loss is rounded to f32, which leaves this much noise in the slopes.
        let noise = 1e-4 * (slopes.len() as f64).sqrt();
        let error = distance(&slopes, grads);
        let size = length(grads);
        assert!(error < 1e-3 * size + noise, "{}: off by {error} of {size}", tensor.name);
        // Softmax cancels the keys' bias; every other gradient must stand clear of the noise.
        assert!(size > 20.0 * noise || tensor.name.ends_with("key.bias"), "{}", tensor.name);
    }
}

#[test]
fn a_batch_in_pieces_gives_the_same_loss_and_gradients() {
    let [mut whole, mut pieces] = [(); 2].map(|()| Rig::new(task_with(json!({})), &examples()));
    let loss = whole.train(0..4);
    let summed: f64 = [0..1, 1..3, 3..4].into_iter().map(|records| pieces.train(records)).sum();
    assert!((summed - loss).abs() < 1e-6 * loss);
    let expected = floats(&whole.weights.grads());
    let found = floats(&pieces.weights.grads());
    assert!(distance(&expected, &found) < 1e-6 * length(&expected));
}

#[test]
fn each_dropout_rate_takes_effect_and_each_slot_has_its_own_masks() {
    let losses = |hidden: f64, attention: f64| {
        let rates =
            json!({"hidden_dropout_prob": hidden, "attention_probs_dropout_prob": attention});
        let mut rig = Rig::new(task_with(rates), &[Example::default(), Example::default()]);
        (rig.train(0..1), rig.train(1..2))
    };
    let (plain, again) = losses(0.0, 0.0);
    assert_eq!(plain, again);
    for (first, second) in [losses(0.3, 0.0), losses(0.0, 0.3)] {
        assert!(first != plain && second != plain && first != second);
    }
}

#[test]
fn gradients_reported_as_finished_do_not_change_again() {
    let mut rig = Rig::new(task_with(json!({})), &examples());
    let mut reported = Vec::new();
    rig.train_watched(0..4, |weights, parameter| {
        reported.push(floats(&weights.grads().prefix(weights.layout().range(parameter).end)));
    });
    assert_eq!(reported.len(), 2 * 4 + 2, "one for each dense layer");
    let grads = floats(&rig.weights.grads());
    assert!(reported.iter().all(|prefix| grads.starts_with(prefix)));
}
