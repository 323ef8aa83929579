use coord_checkpoint::{Checkpoint, Progress, Tensor};
use coord_job::{OrRefuse, SpecialIds, TokenFormat};
use coord_model::{Catalogue, Choices, Registry, check_importable, positions};
use serde_json::{Value, json};

use crate::rig::{Rig, SPECIALS, assert_refused, features, format, task};

fn rig(changes: Value) -> Rig {
    Rig::new(task(&Registry::builtin(), changes, Choices::default()).unwrap())
}

/// With every option on that has arithmetic of its own.
fn modern() -> [Value; 3] {
    [
        json!({
            "model_type": "llama", "head_dim": 4, "num_key_value_heads": 1, "mlp_bias": true,
            "attention_dropout": 0.2,
        }),
        json!({
            "model_type": "qwen3", "head_dim": 4, "num_key_value_heads": 2, "attention_bias": true,
            "use_sliding_window": true, "sliding_window": 3, "max_window_layers": 1,
            "tie_word_embeddings": true,
        }),
        json!({
            "model_type": "modernbert", "hidden_size": 8, "local_attention": 4, "mlp_dropout": 0.2,
            "embedding_dropout": 0.1, "attention_dropout": 0.1,
        }),
    ]
}

#[test]
fn gradients_match_finite_differences() {
    rig(json!({"model_type": "roberta"})).assert_gradients();
    rig(json!({"model_type": "gpt2"})).assert_gradients();
    for config in modern() {
        rig(config).assert_gradients();
    }
    for post_ln in [true, false] {
        let model_type = "unicore_bert";
        let rate = 0.6;
        rig(json!({"model_type": model_type, "post_ln": post_ln, "mask_prob": rate, "activation_dropout": 0.2}))
            .assert_gradients();
    }
}

#[test]
fn recomputation_takes_less_memory_for_the_same_bits() {
    for (model, post_ln) in
        [("bert", true), ("gpt2", false), ("unicore_bert", true), ("unicore_bert", false)]
    {
        rig(json!({
            "model_type": model, "num_hidden_layers": 4, "post_ln": post_ln, "mask_prob": 0.6,
            "activation_dropout": 0.2,
        }))
        .assert_recomputes_alike();
    }
    for mut config in modern() {
        config["num_hidden_layers"] = 4.into();
        rig(config).assert_recomputes_alike();
    }
}

#[test]
fn every_dropout_rate_takes_effect() {
    let shared = ["hidden_dropout_prob", "attention_probs_dropout_prob"];
    for (model, own) in
        [("gpt2", &["embd_pdrop"][..]), ("unicore_bert", &["emb_dropout", "activation_dropout"])]
    {
        let loss =
            |key: &str| rig(json!({"model_type": model, "mask_prob": 0.6, key: 0.3})).train();
        for key in shared.iter().chain(own) {
            assert_ne!(loss(key), loss("no_such_rate"), "{model}: {key}");
        }
    }
}

#[test]
fn presets_have_as_many_parameters_as_their_own_libraries_count() {
    let registry = Registry::builtin();
    for (arch, words, parameters, longest) in [
        ("roberta_base", 50265, 124_697_433, 512),
        ("roberta_large", 50265, 355_412_057, 512),
        ("gpt2", 50257, 124_439_808, 1024),
        ("gpt2_medium", 50257, 354_823_168, 1024),
        ("gpt2_xl", 50257, 1_557_611_200, 1024),
        ("xlm_roberta_base", 250_002, 278_295_186, 512),
        ("llama_135m", 49_152, 134_515_008, 8192),
        ("llama_1b", 128_256, 1_235_814_400, 131_072),
        ("llama_8b", 128_256, 8_030_261_248, 8192),
        ("mistral_7b", 32_000, 7_241_732_096, 32_768),
        ("qwen2_500m", 151_936, 494_032_768, 32_768),
        ("qwen3_600m", 151_936, 596_049_920, 40_960),
        ("modernbert_base", 50_368, 149_655_232, 8192),
        ("modernbert_large", 50_368, 395_881_664, 8192),
        ("unicore_bert_base", 30522, 109_513_146, 512),
    ] {
        let spec = Catalogue(&registry).preset(arch, words, Some(SPECIALS)).unwrap();
        assert_eq!(registry.assemble(&spec).unwrap().parameter_count(), parameters, "{arch}");
        assert_eq!(positions(&spec).unwrap(), longest, "{arch}");
        let exported = registry.assemble(&spec).unwrap().exported_config;
        assert_eq!(Catalogue(&registry).parse(&exported.to_string()).unwrap(), spec, "{arch}");
    }
}

#[test]
fn settings_and_data_that_cannot_be_honoured_are_refused() {
    let registry = Registry::builtin();
    let make = |changes| task(&registry, changes, Choices::default());
    for (model, key, value) in [
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("gpt2", "n_embd", json!(7)),
        ("gpt2", "activation_function", json!("swish")),
        ("roberta", "pad_token_id", json!(0)),
        ("roberta", "pad_token_id", json!(8)),
        ("unicore_bert", "post_ln", json!("no")),
        ("unicore_bert", "random_token_prob", json!(0.95)),
    ] {
        assert_refused(make(json!({"model_type": model, key: value})), &[key, &value.to_string()]);
    }
    let roberta = json!({"model_type": "roberta"});
    assert_refused(
        make(roberta.clone()).unwrap().check_data(&features(8)),
        &["8 tokens", "7 positions"],
    );
    let unmasked =
        TokenFormat { specials: SpecialIds { mask: None, ..SPECIALS }, ..format(11, 0.1) };
    let changes = json!({"post_ln": false}).as_object().unwrap().clone();
    for (choices, words) in [
        (Choices { tokens: Some(unmasked), ..Choices::default() }, &["no [MASK]"][..]),
        (Choices { task: Some("t5".into()), ..Choices::default() }, &["t5", "gpt2"]),
        (Choices { loss: Some("hinge".into()), ..Choices::default() }, &["hinge", "cross_entropy"]),
        (Choices { changes, ..Choices::default() }, &["no setting post_ln"]),
    ] {
        assert_refused(task(&registry, roberta.clone(), choices), words);
    }
    let mut masked = features(7);
    masked.insert("masked_lm_positions".into(), masked["input_ids"]);
    assert_refused(
        make(json!({"model_type": "gpt2"})).unwrap().check_data(&masked),
        &["masked for BERT"],
    );
}

#[test]
fn a_key_of_a_modern_model_that_would_change_its_results_is_refused_by_name() {
    let make = |model: &str, key: &str, value: Value| {
        let mut config = json!({"model_type": model, "hidden_size": 8, "num_key_value_heads": 2});
        config[key] = value;
        task(&Registry::builtin(), config, Choices::default())
    };
    let sliding = json!(["sliding_attention", "full_attention"]);
    let linear = json!({"rope_type": "linear", "factor": 2});
    for (model, key, value, word) in [
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("llama", "rope_parameters", json!({"rope_type": "longrope"}), "longrope"),
        (
            "llama",
            "rope_parameters",
            json!({"partial_rotary_factor": 0.5}),
            "partial_rotary_factor",
        ),
        (
            "llama",
            "rope_scaling",
            json!({"rope_type": "llama3", "factor": 8}),
            "low_freq_factor is missing",
        ),
        ("llama", "rope_scaling", json!({"factor": 4, "ropetype": "yarn"}), "needs a rope_type"),
        ("modernbert", "rope_parameters", linear.clone(), "beside its layer types"),
        ("llama", "partial_rotary_factor", json!(0.5), "0.5"),
        ("llama", "quantization_config", json!({"bits": 4}), "quantized"),
        ("llama", "is_causal", json!(false), "false"),
        ("llama", "hidden_act", json!("relu2"), "relu2"),
        ("llama", "num_key_value_heads", json!(3), "not a multiple"),
        ("llama", "head_dim", json!(5), "even"),
        ("llama", "pad_token_id", json!(11), "vocab_size is 11"),
        ("mistral", "layer_types", sliding.clone(), "Ministral"),
        ("qwen2", "layer_types", sliding, "use_sliding_window"),
        ("qwen3", "layer_types", json!(["linear_attention", "full_attention"]), "linear_attention"),
        ("qwen3", "rope_parameters", json!({"full_attention": linear}), "full_attention"),
        ("modernbert", "rope_parameters", json!({"full_attention": linear}), "differently"),
        ("modernbert", "initializer_cutoff_factor", json!(3), "only 2"),
    ] {
        assert_refused(make(model, key, value), &[key, word]);
    }
    for model in ["llama", "modernbert"] {
        let short = make(model, "max_position_embeddings", json!(6)).unwrap();
        assert_refused(short.check_data(&features(7)), &["7 tokens", "6 positions"]);
    }
}

#[test]
fn both_spellings_of_a_configuration_give_one_model() {
    let registry = Registry::builtin();
    let parse = |config: Value| Catalogue(&registry).parse(&config.to_string()).unwrap();
    let scaling = json!({"type": "linear", "factor": 2});
    let parameters = json!({"rope_type": "linear", "factor": 2, "rope_theta": 500});
    let old = parse(json!({"model_type": "qwen2", "rope_theta": 500, "rope_scaling": scaling}));
    assert_eq!(
        old,
        parse(json!({"model_type": "qwen2", "rope_theta": 7, "rope_parameters": parameters}))
    );
    assert_eq!(old.config["rope_theta"], 500.0);

    let old = json!({
        "model_type": "modernbert", "num_hidden_layers": 3, "global_attn_every_n_layers": 2,
        "global_rope_theta": 500, "local_rope_theta": 50,
    });
    let new = json!({
        "model_type": "modernbert", "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {"full_attention": {"rope_theta": 500}, "sliding_attention": {"rope_theta": 50}},
    });
    assert_eq!(parse(old), parse(new));
}

#[test]
fn nanogpts_transposed_weights_are_refused_by_their_cause() {
    let task =
        task(&Registry::builtin(), json!({"model_type": "gpt2"}), Choices::default()).unwrap();
    let fused = task.layout.tensors().iter().find(|it| it.name.ends_with("c_attn.weight")).unwrap();
    let (shape, values) = (&[fused.shape[1], fused.shape[0]], &vec![0.0; fused.range.len()]);
    let weights = vec![Tensor { name: fused.name.clone(), shape, values, transposed: false }];
    let progress = Progress { step: 0, order_version: 1 };
    let folder = tempfile::tempdir().unwrap();
    Checkpoint {
        progress,
        counters: None,
        algorithms: Default::default(),
        config: &json!({}),
        weights,
        optimizer: vec![],
    }
    .write(folder.path())
    .unwrap();
    let checked = check_importable(&task, &folder.path().join("model.safetensors"));
    assert_refused(checked.or_refuse(), &["c_attn.weight", "is transposed, as nanoGPT saves it"]);
}
