use coord_job::ModelSpec;
use coord_model::api::{Example, Record, Task};
use coord_model::{Catalogue, Registry};
use serde_json::json;

use crate::rig::{assert_refused, from_json, task_with};

fn preset(arch: &str, vocab_size: usize) -> anyhow::Result<ModelSpec> {
    Catalogue(&Registry::builtin()).preset(arch, vocab_size, None)
}

#[test]
fn presets_have_as_many_parameters_as_hugging_face_counts() {
    for (arch, parameters) in
        [("bert_tiny", 4_433_468), ("bert_base", 110_106_428), ("bert_large", 336_226_108)]
    {
        let task = Registry::builtin().assemble(&preset(arch, 30522).unwrap()).unwrap();
        assert_eq!(task.parameter_count(), parameters, "{arch}");
    }
    assert_refused(preset("bert_huge", 100), &["bert_huge", "bert_tiny", "bert_large"]);
}

#[test]
fn each_format_keeps_its_own_gelu_and_defaults() {
    let google = from_json("{\"vocab_size\": 99, \"hidden_act\": \"gelu\", \"x\": 1}");
    let google = google.unwrap();
    let hugging_face = from_json(r#"{"model_type": "bert"}"#).unwrap();
    let telling = |spec: &ModelSpec| {
        json!(["hidden_act", "type_vocab_size", "vocab_size"].map(|key| &spec.config[key]))
    };
    assert_eq!(telling(&google), json!(["gelu_new", 16, 99]));
    assert_eq!(telling(&hugging_face), json!(["gelu", 2, 30522]));
    assert_eq!(telling(&preset("bert_mini", 7).unwrap()), json!(["gelu_new", 2, 7]));
    for spec in [google, hugging_face] {
        let exported = Registry::builtin().assemble(&spec).unwrap().exported_config;
        assert_eq!(from_json(&exported.to_string()).unwrap(), spec);
    }
}

#[test]
fn a_setting_that_cannot_be_honoured_is_refused_with_its_key_and_value() {
    for (key, value) in [
        ("model_type", json!("albert")),
        ("position_embedding_type", json!("relative_key")),
        ("tie_word_embeddings", json!(false)),
        ("is_decoder", json!(true)),
        ("embedding_size", json!(128)),
        ("hidden_act", json!("swish")),
        ("hidden_size", json!(770)),
        ("hidden_size", json!("768")),
        ("num_attention_heads", json!(0)),
        ("num_hidden_layers", json!(1_000_000)),
        ("vocab_size", json!(-1)),
        ("hidden_dropout_prob", json!(0.999_999_999_9)),
        ("layer_norm_eps", json!(0)),
    ] {
        let mut config = json!({"vocab_size": 99});
        config[key] = value.clone();
        assert_refused(from_json(&config.to_string()), &[key, &value.to_string()]);
    }
    assert_refused(from_json("{}"), &["vocab_size is missing"]);
    assert_refused(from_json("[]"), &["JSON object"]);
    assert_refused(from_json("{\n\"vocab_size\": 99,\n}"), &["line 3"]);
}

#[test]
fn the_registry_makes_what_was_registered_and_lists_it() {
    struct Mine;

    impl Task for Mine {
        fn example(&self, _: &mut Record<'_>, _: &mut Example) -> anyhow::Result<()> {
            Ok(())
        }
    }

    let spec = ModelSpec { task: "mine".into(), config: json!({"vocab_size": 40}) };
    let mut registry = Registry::builtin();
    assert_refused(registry.assemble(&spec), &["mine", "bert"]);
    registry.add_task("mine", |_| Ok(Mine));
    assert_eq!(
        registry.names(),
        [
            "bert",
            "gpt2",
            "llama",
            "mine",
            "mistral",
            "modernbert",
            "qwen2",
            "qwen3",
            "roberta",
            "unicore_bert",
            "xlm-roberta"
        ]
    );
    assert_eq!(registry.assemble(&spec).unwrap().exported_config["vocab_size"], 40);
}

#[test]
fn a_malformed_tokens_key_is_refused_even_if_no_part_reads_it() {
    let config = json!({"model_type": "gpt2", "tokens": 5});
    let spec = ModelSpec { task: "gpt2".into(), config };
    assert_refused(Registry::builtin().assemble(&spec), &["the key tokens is coord's own"]);
}

#[test]
fn weight_decay_spares_the_names_that_google_spares() {
    let task = task_with(json!({}));
    for tensor in task.layout.tensors() {
        let spared = tensor.name.contains("LayerNorm") || tensor.name.contains("bias");
        assert_eq!(tensor.range.start >= task.layout.decayed_len(), spared, "{}", tensor.name);
        let follows_query = tensor.name.contains(".key.") || tensor.name.contains(".value.");
        assert!(follows_query || tensor.range.start % 16 == 0, "{} is unaligned", tensor.name);
    }
}
