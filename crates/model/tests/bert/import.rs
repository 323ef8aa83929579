use coord_checkpoint::{Checkpoint, Progress, Tensor};
use coord_compute::reference::Reference;
use coord_model::{ImportReport, initialize};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::rig::{Rig, assert_refused, floats, task_with};

/// Each tensor is filled with one value.
fn folder(tensors: &[(&str, &[usize], f32)]) -> TempDir {
    let filled: Vec<_> =
        tensors.iter().map(|(_, shape, value)| vec![*value; shape.iter().product()]).collect();
    let weights = tensors.iter().zip(&filled);
    let weights = weights.map(|(&(name, shape, _), values)| Tensor {
        name: name.into(),
        shape,
        values,
        transposed: false,
    });
    let checkpoint = Checkpoint {
        progress: Progress { step: 0, order_version: 1 },
        config: &json!({}),
        weights: weights.collect(),
        optimizer: Vec::new(),
    };
    let dir = tempdir().unwrap();
    checkpoint.write(dir.path()).unwrap();
    dir
}

fn import(dir: &TempDir) -> anyhow::Result<(Rig, ImportReport)> {
    let rig = Rig::new(task_with(json!({})), &[]);
    let backend = &mut Reference::default();
    let report = initialize(backend, &*rig.task, &rig.weights, 3, Some(dir.path()))?;
    Ok((rig, report))
}

#[test]
fn tensors_are_found_under_other_spellings_and_the_rest_come_from_the_seed() {
    let dir = folder(&[
        ("cls.predictions.decoder.weight", &[11, 6], 9.0),
        ("bert.embeddings.word_embeddings.weight", &[11, 6], 2.0),
        ("bert.embeddings.LayerNorm.gamma", &[6], 3.0),
        ("embeddings.LayerNorm.beta", &[6], 4.0),
        ("encoder.layer.1.attention.self.key.weight", &[6, 6], 5.0),
        ("cls.predictions.decoder.bias", &[11], 6.0),
        ("bert.embeddings.position_ids", &[1, 7], 0.0),
        ("classifier.weight", &[2, 6], 0.0),
    ]);
    let imported = [
        ("bert.embeddings.word_embeddings.weight", 2.0),
        ("bert.embeddings.LayerNorm.weight", 3.0),
        ("bert.embeddings.LayerNorm.bias", 4.0),
        ("bert.encoder.layer.1.attention.self.key.weight", 5.0),
        ("cls.predictions.bias", 6.0),
    ];
    let (rig, report) = import(&dir).unwrap();
    let mut expected = floats(Rig::new(task_with(json!({})), &[]).weights.values());
    let mut missing = Vec::new();
    for tensor in rig.task.layout().tensors() {
        match imported.iter().find(|(name, _)| *name == tensor.name) {
            Some((_, value)) => expected[tensor.range.clone()].fill(*value),
            None => missing.push(tensor.name.clone()),
        }
    }
    assert_eq!(floats(rig.weights.values()), expected);
    assert_eq!(report, ImportReport { missing, unused: vec!["classifier.weight".into()] });
}

#[test]
fn weights_of_another_model_are_refused() {
    let wider = folder(&[("bert.pooler.dense.weight", &[8, 8], 0.0)]);
    assert_refused(import(&wider), &["bert.pooler.dense.weight", "[8, 8]", "[6, 6]"]);
    assert_refused(import(&folder(&[("wte.weight", &[4, 4], 0.0)])), &["no tensor", "wte.weight"]);
    assert_refused(import(&tempdir().unwrap()), &["model.safetensors does not exist"]);
}
