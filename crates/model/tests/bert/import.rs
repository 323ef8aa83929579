use coord_checkpoint::{Checkpoint, Progress, Tensor};
use coord_compute::reference::Reference;
use coord_job::OrRefuse;
use coord_model::{ImportReport, InitialWeights, check_importable};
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
        counters: None,
        algorithms: Default::default(),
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
    let report =
        InitialWeights::open(&rig.task, 3, Some(dir.path()))?.fill(backend, &rig.weights)?;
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
    for tensor in rig.task.layout.tensors() {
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

type Stored = Vec<(String, Vec<usize>, f32)>;

/// Every tensor of the model under the name that `rename` gives it, each with a value of its own.
fn whole(rename: impl Fn(&str) -> String) -> Stored {
    let task = task_with(json!({}));
    let tensors = task.layout.tensors().iter().zip(1_u8..);
    tensors.map(|(it, value)| (rename(&it.name), it.shape.clone(), value.into())).collect()
}

fn with(mut stored: Stored, name: &str, shape: &[usize]) -> Stored {
    stored.push((name.into(), shape.into(), 1.0));
    stored
}

fn checked(stored: &Stored) -> anyhow::Result<(Vec<f32>, ImportReport)> {
    let tensors = stored.iter().map(|(name, shape, value)| (&name[..], &shape[..], *value));
    let dir = folder(&tensors.collect::<Vec<_>>());
    check_importable(&task_with(json!({})), &dir.path().join("model.safetensors")).or_refuse()?;
    import(&dir).map(|(rig, report)| (floats(rig.weights.values()), report))
}

#[test]
fn the_names_that_wrappers_and_nvidia_give_find_the_same_weights() {
    let expected = checked(&whole(str::to_owned)).unwrap();
    assert_eq!(expected.1, ImportReport::default());
    let renamings: [&dyn Fn(&str) -> String; 8] = [
        &|name| format!("_orig_mod.{name}"),
        &|name| format!("module._orig_mod.module.{name}"),
        &|name| format!("_forward_module.my_net._fsdp_wrapped_module.{name}"),
        &|name| format!("bert.{name}"),
        &|name| name.replace(".1.", ".1._checkpoint_wrapped_module._orig_mod."),
        &|name| format!("model.{}", name.replace("bert.", "backbone.")),
        &|name| name.replace("bert.", "encoder."),
        &|name| name.replace("diate.dense", "diate.dense_act").replace("r.dense", "r.dense_act"),
    ];
    for rename in renamings {
        assert_eq!(checked(&whole(rename)).unwrap(), expected, "{}", rename("bert.pooler"));
    }
    let another = whole(|name| name.replace("bert.", "roberta.").replace("cls.", "lm_head."));
    assert_refused(checked(&another), &["no tensor", "roberta.embeddings"]);
    let both = [whole(|name| format!("model.{name}")), whole(|name| format!("ema.{name}"))];
    assert_refused(checked(&both.concat()), &["two models", "\"ema.\" and \"model.\""]);
}

#[test]
fn only_a_head_may_be_missing() {
    let all = whole(str::to_owned);
    for (index, (name, ..)) in all.iter().enumerate() {
        let result = checked(&[&all[..index], &all[index + 1..]].concat());
        if name.starts_with("bert.embeddings.") || name.starts_with("bert.encoder.") {
            assert_refused(result, &["lacks tensors of the model's body", name]);
        } else {
            assert_eq!(result.unwrap().1.missing, [name.as_str()]);
        }
    }
}

#[test]
fn only_what_leaves_the_results_alone_may_be_unused() {
    for (prefix, body) in [("", "bert."), ("", ""), ("net.", "bert."), ("net.", "")] {
        let all = whole(|name| format!("{prefix}{}", name.replace("bert.", body)));
        for name in ["classifier.weight", "qa_outputs.bias", "my_head.dense.weight"] {
            let name = format!("{prefix}{name}");
            assert_eq!(checked(&with(all.clone(), &name, &[2])).unwrap().1.unused, [name]);
        }
        for name in [
            "bert.encoder.layer.2.output.dense.weight",
            "bert.encoder.layer.0.attention.self.distance_embedding.weight",
            "bert.embeddings_project.weight",
            "cls.predictions.transform.gate.weight",
        ] {
            let name = format!("{prefix}{}", name.replace("bert.", body));
            assert_refused(checked(&with(all.clone(), &name, &[2])), &["leave out", &name]);
        }
    }
    let all = whole(|name| format!("net.{name}"));
    checked(&with(all.clone(), "loss.weight", &[2])).unwrap();
    for name in ["net.bert.encoder.layer.0.output.dense.lora_A.weight", "prompt_encoder.weight"] {
        assert_refused(checked(&with(all.clone(), name, &[2])), &["merge_and_unload", name]);
    }
}

#[test]
fn a_tied_tensor_may_be_stored_twice_if_the_copies_agree() {
    let mut tied = with(whole(str::to_owned), "cls.predictions.decoder.weight", &[11, 6]);
    assert_eq!(checked(&tied).unwrap(), checked(&whole(str::to_owned)).unwrap());
    tied.last_mut().unwrap().2 = 1.5;
    assert_refused(checked(&tied), &["decoder.weight differs from bert.embeddings.word_"]);
}

#[test]
fn a_padded_vocabulary_is_refused_with_the_setting_that_fits_it() {
    let mut padded = whole(str::to_owned);
    padded[0].1 = vec![16, 6];
    assert_refused(checked(&padded), &["vocab_size is 11", r#"'{"vocab_size": 16}'"#]);
}
