//! Which tokenizer a job trains with, and what it exports.

mod support;

use serde_json::{Value, json};
use support::{Sandbox, assert_same_run};

const NARROW: &str = r#"--model_changes {"hidden_size":8,"intermediate_size":8}"#;
const BRIEFLY: &str = "--num_train_steps 1 --train_batch_size 1 --threads 1";

fn read_json(sandbox: &Sandbox, name: &str) -> Value {
    serde_json::from_slice(&sandbox.read(name)).unwrap()
}

#[test]
fn a_causal_model_gets_a_bpe_and_its_own_context_up_to_2048() {
    let sandbox = Sandbox::new();
    for (positions, length) in [(1024, 1024), (4096, 2048)] {
        let changes = NARROW.replace('}', &format!(r#","max_position_embeddings":{positions}}}"#));
        let job = format!("--input_file sample.txt --arch gpt2_tiny --output_dir {positions}");
        sandbox.coord(&format!("launch {job} {changes} {BRIEFLY}")).succeeds();
        let file = |name: &str| read_json(&sandbox, &format!("{positions}/{name}"));
        assert_eq!(file("shards/manifest.json")["tokens"]["max_seq_length"], length);
        assert_eq!(file("final/tokenizer_config.json")["model_max_length"], length);
        assert_eq!(file("final/tokenizer.json")["model"]["type"], "BPE");
    }
}

#[test]
fn the_export_ends_texts_with_the_token_that_ended_the_documents() {
    let sandbox = Sandbox::new();
    sandbox
        .shard_tool("vocab sample.txt --kind bpe --size 300 --output_file tok/tokenizer.json")
        .succeeds();
    sandbox.write("tok/tokenizer_config.json", json!({"eos_token": "<|done|>"}).to_string());
    // Without `eos_token_id`, this file stands for GPT-2's 50256.
    let model = json!({"model_type": "gpt2", "vocab_size": 301, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 64});
    sandbox.write("gpt.json", model.to_string());
    let job =
        "--input_file sample.txt --bert_config_file gpt.json --tokenizer tok --output_dir job";
    sandbox.coord(&format!("launch {job} {BRIEFLY}")).succeeds();
    assert_eq!(read_json(&sandbox, "job/shards/manifest.json")["tokens"]["specials"]["end"], 300);
    assert_eq!(read_json(&sandbox, "job/final/config.json")["eos_token_id"], 300);
    assert_eq!(read_json(&sandbox, "job/final/tokenizer_config.json")["eos_token"], "<|done|>");

    std::fs::remove_dir_all(sandbox.path("tok")).unwrap();
    sandbox.coord("launch --output_dir job --num_train_steps 2").exits(0, &["of its shards"]);
    assert_eq!(read_json(&sandbox, "job/final/tokenizer_config.json")["eos_token"], "<|done|>");
}

#[test]
fn berts_export_names_the_padding_token_and_its_recipe_does_not() {
    let sandbox = Sandbox::new();
    let tokens = "[MASK] [CLS] [SEP] [PAD] [UNK] the a of .";
    sandbox.write("own.txt", tokens.replace(' ', "\n"));
    let job = format!("launch --input_file sample.txt {BRIEFLY} --output_dir");
    sandbox.coord(&format!("{job} first --arch bert_tiny {NARROW} --tokenizer own.txt")).succeeds();
    sandbox.coord(&format!("{job} second --init_checkpoint first")).succeeds();
    for model in ["first/checkpoint-1", "first/final", "second/final"] {
        assert_eq!(read_json(&sandbox, &format!("{model}/config.json"))["pad_token_id"], 3);
    }
    // Stored jobs lack the key, and would be other jobs if their recipes gained it.
    let recipe = &read_json(&sandbox, "first/job.json")["recipe"];
    assert_eq!(recipe["model"]["config"].get("pad_token_id"), None);
}

#[test]
fn a_new_roberta_may_not_take_another_token_for_padding() {
    let sandbox = Sandbox::new();
    sandbox.write("own.txt", "[MASK]\n[CLS]\n[SEP]\n[PAD]\n[UNK]\nthe\n");
    let create = "create --input_file sample.txt --tokenizer own.txt --shards 1";
    sandbox.shard_tool(&format!("{create} --output_dir shards")).succeeds();
    let job = format!("launch --input_file shards --arch roberta_tiny {BRIEFLY} --output_dir job");
    sandbox.coord(&job).refused(&["pad_token_id is 0, which is [MASK]", r#"{"pad_token_id": 3}"#]);
    sandbox.coord(&format!(r#"{job} --model_changes {{"pad_token_id":3}}"#)).succeeds();
    assert_eq!(read_json(&sandbox, "job/final/config.json")["pad_token_id"], 3);
}

#[test]
fn shards_are_refused_under_a_tokenizer_with_other_options() {
    let sandbox = Sandbox::with_shards(1);
    std::fs::create_dir(sandbox.path("tok")).unwrap();
    sandbox.write("tok/vocab.txt", sandbox.read("vocab.txt"));
    let launch = |config: Value, job: &str| {
        sandbox.write("tok/tokenizer_config.json", config.to_string());
        sandbox.launch(&format!("--tokenizer tok --output_dir {job} --num_train_steps 1"))
    };
    launch(json!({"do_lower_case": true}), "same").succeeds();
    launch(json!({"tokenize_chinese_chars": false}), "other")
        .refused(&["differs from tok/vocab.txt"]);
}

#[test]
fn weights_are_refused_under_another_vocabulary_but_not_under_an_edited_one() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir first --num_train_steps 1").succeeds();
    let vocabulary = String::from_utf8(sandbox.read("vocab.txt")).unwrap();
    let mut tokens: Vec<_> = vocabulary.lines().collect();
    let launch = |tokens: &[&str], job: &str| {
        sandbox.write("own.txt", tokens.join("\n"));
        let flags = "--input_file sample.txt --init_checkpoint first --tokenizer own.txt";
        sandbox.coord(&format!("launch {flags} {BRIEFLY} --output_dir {job}"))
    };
    tokens[299] = "watermill";
    launch(&tokens, "edited").succeeds();
    tokens[5..].reverse();
    launch(&tokens, "other").refused(&["own.txt is another vocabulary"]);
}

#[test]
fn a_launch_masks_whole_words_in_training_and_held_out_text() {
    let sandbox = Sandbox::new();
    sandbox.write("zh.txt", "图书馆\n\n".repeat(50));
    sandbox.write("held-out.txt", "图书馆");
    let job = format!("launch --arch roberta_tiny {NARROW} {BRIEFLY} --do_whole_word_mask");
    sandbox
        .coord(&format!("{job} --input_file zh.txt --eval_file held-out.txt --output_dir job"))
        .succeeds();
    for shards in ["shards", "eval-shards"] {
        let shown = sandbox.shard_tool(&format!("inspect job/{shards} --json")).succeeds().stdout;
        assert!(shown.contains(r#""word_starts":[1,1,0,0,1"#), "{shown}");
    }
    let create = "create --input_file zh.txt --tokenizer job/final --layout sentences --shards 1";
    sandbox.shard_tool(&format!("{create} --output_dir plain")).succeeds();
    let refusal = ["made without --do_whole_word_mask"];
    sandbox.coord(&format!("{job} --input_file plain --output_dir other")).refused(&refusal);
}

#[test]
fn a_launch_that_only_evaluates_uses_the_tokenizer_that_the_job_trained_with() {
    let sandbox = Sandbox::new();
    sandbox.write("other.txt", "Zebras graze by quiet jungles.\nOxen vex them.\n");
    sandbox.shard_tool("vocab sample.txt --kind bpe --size 300 --output_file bpe.json").succeeds();
    let create = "create --input_file sample.txt --tokenizer bpe.json --layout packed --shards 1";
    sandbox.shard_tool(&format!("{create} --output_dir shards")).succeeds();
    for (input, job) in [("sample.txt", "of-text"), ("shards", "of-shards")] {
        let common = format!(
            "launch --input_file {input} --eval_file other.txt --output_dir {job} --arch gpt2_tiny \
             {NARROW} {BRIEFLY} --max_seq_length 128"
        );
        sandbox.coord(&common).succeeds();
        let scores = sandbox.read(&format!("{job}/eval_results.txt"));
        std::fs::remove_dir_all(sandbox.path(format!("{job}/eval-shards"))).unwrap();
        sandbox.coord(&format!("{common} --do_train=False")).succeeds();
        assert_eq!(sandbox.read(&format!("{job}/eval_results.txt")), scores);
    }
}

/// The release that stored it gave every model WordPiece and 128 tokens, and BERT's tokenizer class.
#[test]
fn a_stored_causal_job_keeps_its_vocabulary_and_length_and_gets_a_mended_export() {
    let sandbox = Sandbox::new();
    let mut copy = sandbox.command("cp", "-R");
    copy.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/job-of-raw-text/.")).arg(".");
    sandbox.spawn(copy).wait().succeeds();
    let resume = "launch --config job/coord.toml --num_train_steps 4";
    sandbox.coord(resume).exits(0, &["resuming from job/checkpoint-2"]);
    assert_same_run(&sandbox.metrics("job"), &sandbox.metrics("continued"), 1e-4);
    assert_eq!(sandbox.read("job/final/vocab.txt"), sandbox.read("job/checkpoint-2/vocab.txt"));
    let config = read_json(&sandbox, "job/final/tokenizer_config.json");
    assert_eq!((&config["eos_token"], &config["model_max_length"]), (&json!("[SEP]"), &json!(128)));
    assert_eq!(config["model_input_names"], json!(["input_ids", "attention_mask"]));
    let template = &read_json(&sandbox, "job/final/tokenizer.json")["post_processor"];
    assert_eq!(template["single"], json!([{"Sequence": {"id": "A", "type_id": 0}}]));
}
