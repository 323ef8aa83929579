//! The built-in models besides Google's BERT, fresh masks, the example, `coord fill-mask` and
//! `coord generate`.

mod support;

use support::{Sandbox, assert_same_run};

const RATES: &str = "--learning_rate 3e-3 --num_warmup_steps 0 --threads 1";
const SMALL: &str = r#"--model_changes {"hidden_size":32,"intermediate_size":48}"#;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    sandbox
}

fn launch(sandbox: &Sandbox, flags: &str) -> support::Ended {
    sandbox.coord(&format!(
        "launch {RATES} {SMALL} --train_batch_size 7 --vocab_file vocab.txt {flags}"
    ))
}

fn create(sandbox: &Sandbox, flags: &str) {
    let common = "--input_file sample.txt --vocab_file vocab.txt --max_seq_length 32 --shards 3";
    sandbox.shard_tool(&format!("create {common} --output_dir shards {flags}")).succeeds();
}

fn losses(sandbox: &Sandbox, job: &str) -> Vec<f64> {
    sandbox.metrics(job).iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_learned(losses: &[f64]) {
    let last = losses[losses.len() - 4..].iter().sum::<f64>() / 4.0;
    assert!(last < losses[0] - 0.15, "{losses:?}");
}

#[test]
fn each_model_learns_from_raw_text_and_gives_one_run_on_any_number_of_ranks() {
    let sandbox = sandbox();
    for arch in ["roberta_tiny", "gpt2_tiny", "unicore_bert_tiny", "llama_tiny", "modernbert_tiny"]
    {
        let job = format!(
            "--input_file sample.txt --max_seq_length 32 --arch {arch} --num_train_steps 24"
        );
        launch(&sandbox, &format!("{job} --ranks 1 --output_dir {arch}")).succeeds();
        launch(&sandbox, &format!("{job} --ranks 3 --micro_batch_size 2 --output_dir {arch}-3"))
            .succeeds();
        assert_same_run(&sandbox.metrics(&format!("{arch}-3")), &sandbox.metrics(arch), 1e-4);
        assert_learned(&losses(&sandbox, arch));
    }
}

#[test]
fn a_resumed_job_goes_on_with_the_same_masks_and_transposed_matrices() {
    let sandbox = sandbox();
    create(&sandbox, "--layout pairs --do_whole_word_mask");
    for arch in ["bert_tiny", "gpt2_tiny"] {
        let job = format!(
            "--input_file shards --arch {arch} --output_dir {arch} --ranks 1 --num_train_steps 6 --save_checkpoints_steps 3"
        );
        launch(&sandbox, &job).succeeds();
        let (whole, weights) = (sandbox.metrics(arch), format!("{arch}/final/model.safetensors"));
        assert_eq!(whole[0]["next_sentence_loss"].is_number(), arch == "bert_tiny");
        let expected = sandbox.read(&weights);
        for folder in ["final", "checkpoint-6"] {
            std::fs::remove_dir_all(sandbox.path(arch).join(folder)).unwrap();
        }
        launch(&sandbox, &job).exits(0, &["resuming from", "checkpoint-3"]);
        assert_same_run(&sandbox.metrics(arch), &whole, 0.0);
        assert!(sandbox.read(&weights) == expected);
    }
}

#[test]
fn training_masks_differ_between_epochs_and_evaluation_masks_never() {
    let sandbox = sandbox();
    sandbox.write("one.txt", "The keeper wrote down what the sea had done during the night.\n");
    let common = "--vocab_file vocab.txt --output_dir shards --shards 1 --layout sentences";
    sandbox.shard_tool(&format!("create --input_file one.txt {common}")).succeeds();
    // Nothing but the masks can change the loss of the only record.
    let changes = r#"{"hidden_dropout_prob":0,"attention_probs_dropout_prob":0}"#;
    let job = format!(
        "launch --input_file shards --arch roberta_tiny --model_changes {changes} --ranks 1 \
         --train_batch_size 1 --learning_rate 1e-30 --num_train_steps 4 --do_eval \
         --eval_order sequential"
    );
    let scores = [(1, 4), (3, 1)].map(|(batch, steps)| {
        let flags =
            format!("--eval_batch_size {batch} --max_eval_steps {steps} --output_dir {batch}");
        sandbox.coord(&format!("{job} {flags}")).succeeds();
        let results =
            String::from_utf8(sandbox.read(&format!("{batch}/eval_results.txt"))).unwrap();
        let line = results.lines().find_map(|line| line.strip_prefix("masked_lm_loss = "));
        line.unwrap().parse::<f64>().unwrap()
    });
    assert!((scores[0] / scores[1] - 1.0).abs() < 1e-5, "{scores:?}");
    let losses = losses(&sandbox, "1");
    assert!(losses.windows(2).all(|pair| (pair[0] - pair[1]).abs() > 1e-5), "{losses:?}");
}

#[test]
fn fill_mask_shows_what_a_job_has_learned() {
    let sandbox = sandbox();
    sandbox.write("one.txt", "it was in the sea\n\n".repeat(16));
    let common = "--vocab_file vocab.txt --output_dir shards --shards 1 --max_seq_length 12";
    sandbox
        .shard_tool(&format!("create --input_file one.txt {common} --layout sentences"))
        .succeeds();
    let job = "--input_file shards --ranks 1";
    launch(&sandbox, &format!("{job} --arch roberta_tiny --output_dir job --num_train_steps 300"))
        .succeeds();
    let fill = |dir: &str, text: &str| {
        let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), "fill-mask --top 3");
        command.args([dir, text]);
        sandbox.spawn(command).wait()
    };
    let shown = fill("job", "It [MASK] in <mask> sea").succeeds().stdout;
    let lines: Vec<_> = shown.lines().collect();
    assert_eq!(lines.len(), 7, "{shown}");
    assert!(lines[0].ends_with("  was") && lines[4].ends_with("  the"), "{shown}");
    for dir in ["job/final", "job/checkpoint-300"] {
        assert_eq!(fill(dir, "It [MASK] in [MASK] sea").succeeds().stdout, shown);
    }

    fill("job", "no mask").refused(&["holds no [MASK]"]);
    fill("job", &"[MASK] ".repeat(511)).refused(&["513 tokens", "512 positions"]);
    fill("./shards", "[MASK]").refused(&["shards"]);
    launch(&sandbox, &format!("{job} --arch gpt2_tiny --output_dir gpt2 --num_train_steps 1"))
        .succeeds();
    fill("gpt2", "[MASK]").refused(&["gpt2 model"]);
}

#[test]
fn generate_goes_on_with_what_a_job_has_learned() {
    let sandbox = Sandbox::new();
    // A byte-level vocabulary this small spells each Chinese character in several tokens.
    sandbox.write("one.txt", "the keeper 守着灯塔 at night\n\n".repeat(64));
    sandbox
        .shard_tool("vocab sample.txt --kind bpe --size 300 --output_file tokenizer.json")
        .succeeds();
    let job = "--input_file one.txt --tokenizer tokenizer.json --max_seq_length 48 --ranks 1 --train_batch_size 4";
    let launch = |flags: &str| sandbox.coord(&format!("launch {RATES} {SMALL} {job} {flags}"));
    let generate = |dir: &str, prompt: &str, flags: &str| {
        let mut command =
            sandbox.command(env!("CARGO_BIN_EXE_coord"), &format!("generate {flags}"));
        command.args([dir, prompt]);
        sandbox.spawn(command).wait()
    };
    launch("--arch llama_tiny --output_dir job --num_train_steps 300").succeeds();
    let text = |flags: &str| generate("job", "the keeper", flags).succeeds().stdout;
    assert_eq!(text("").trim_end(), " 守着灯塔 at night");
    assert_eq!(text("--max_new_tokens 4"), " 守\n");
    assert_eq!(text("--temperature 1e-3"), text("--temperature 0"));
    let [first, again, other] =
        [1, 1, 2].map(|seed| text(&format!("--temperature 5 --seed {seed}")));
    assert!(first == again && first != other, "{first} {again} {other}");
    assert_eq!(generate("job", "- the keeper", "").succeeds().stderr, "");
    assert_eq!(generate("job", "--- the keeper", "").succeeds().stderr, "");
    generate("job", "the", "--temperature -1").refused(&["--temperature"]);

    let short = r#"--model_changes {"hidden_size":32,"max_position_embeddings":48}"#;
    launch(&format!("--arch gpt2_tiny {short} --output_dir gpt2 --num_train_steps 1")).succeeds();
    generate("gpt2", &"守".repeat(17), "").refused(&["51 tokens", "48 positions"]);
    generate("gpt2", &"守".repeat(16), "").exits(0, &["positions end"]);
    let masked = "--input_file sample.txt --arch modernbert_tiny --num_train_steps 1 --ranks 1";
    sandbox
        .coord(&format!("launch {masked} {SMALL} --train_batch_size 1 --output_dir masked"))
        .succeeds();
    generate("masked", "the", "").refused(&["modernbert model", "fill-mask"]);
}

#[test]
fn a_configuration_must_suit_the_vocabulary_and_the_first_weights() {
    let sandbox = sandbox();
    let config = |name: &str, keys: &str| {
        let sizes = r#""num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1"#;
        sandbox.write(
            name,
            format!(r#"{{"model_type": "qwen2", "vocab_size": 300, {sizes}, {keys}}}"#),
        );
        format!("--model_config {name}")
    };
    let job = "--input_file sample.txt --max_seq_length 16 --ranks 1 --num_train_steps 1";
    let launch = |flags: String| {
        let small = r#"--model_changes {"hidden_size":32,"head_dim":16,"intermediate_size":48}"#;
        launch(&sandbox, &format!("{job} {small} {flags}"))
    };
    // Token 70 is an ordinary one here, and [PAD] is 0.
    launch(config("first.json", r#""pad_token_id": 70"#) + " --output_dir first").succeeds();
    let exported: serde_json::Value =
        serde_json::from_slice(&sandbox.read("first/final/config.json")).unwrap();
    assert_eq!(exported["pad_token_id"], 0);

    let next = " --init_checkpoint first --output_dir next";
    launch(config("theta.json", r#""pad_token_id": 0, "rope_theta": 5e5"#) + next)
        .refused(&["rope_theta is 500000"]);
    launch(config("unused.json", r#""pad_token_id": 0, "sliding_window": 8"#) + next).succeeds();
}

#[test]
fn the_example_trains_its_own_task_model_and_loss_on_several_ranks() {
    let sandbox = sandbox();
    let launch = |flags: &str| {
        let line = format!(
            "launch {RATES} --input_file sample.txt --max_seq_length 32 --vocab_file vocab.txt {flags}"
        );
        sandbox.spawn(sandbox.command(&support::example(), &line)).wait()
    };
    let own = "--task span --arch gated --loss smoothed --num_train_steps 20";
    launch(&format!("{own} --ranks 1 --output_dir one")).succeeds();
    launch(&format!("{own} --ranks 2 --output_dir two")).succeeds();
    let metrics = sandbox.metrics("two");
    assert!(metrics[0]["world_size"] == 2 && metrics[0]["prediction_loss"].is_number());
    assert_same_run(&metrics, &sandbox.metrics("one"), 1e-4);
    assert_learned(&losses(&sandbox, "two"));
    launch(&format!("{own} --ranks 3 --zero_stage 3 --output_dir sharded")).succeeds();
    assert_same_run(&sandbox.metrics("sharded"), &metrics, 1e-4);

    // With all of the target spread evenly, no model can do better than a guess.
    let mixed = r#"--arch roberta_tiny --loss smoothed --model_changes {"smoothing":1}"#;
    launch(&format!("{mixed} --num_train_steps 4 --ranks 1 --output_dir mixed")).succeeds();
    assert!(losses(&sandbox, "mixed").iter().all(|&loss| loss > f64::ln(300.0) - 1e-4));
    launch("--arch gated --output_dir none").refused(&["needs --task", "span"]);
    sandbox
        .coord(&format!("launch --input_file sample.txt {own} --output_dir plain"))
        .refused(&["gated"]);
}
