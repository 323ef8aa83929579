//! However its state is sharded, a job trains the run of one unsharded rank.

use serde_json::json;

use crate::support::{Sandbox, assert_same_run};

const TOLERANCE: f64 = 1e-4;

#[test]
fn every_stage_and_number_of_copies_on_one_to_five_ranks() {
    let sandbox = Sandbox::with_shards(5);
    for optimizer in ["adamw", "lamb", "muon"] {
        let launch = |job: &str, flags: &str| {
            let usual = "--num_train_steps 6 --num_warmup_steps 1 --learning_rate 3e-3 --threads 1";
            sandbox
                .launch(&format!("--output_dir {job} --optimizer {optimizer} {usual} {flags}"))
                .succeeds();
            sandbox.metrics(job)
        };
        let expected = launch(optimizer, "--zero_stage 0");
        for ranks in 1..=5 {
            for (stage, copies) in [(1, 1), (1, 2), (3, 1), (3, 2)] {
                let flags = format!("--ranks {ranks} --zero_stage {stage} --state_copies {copies}");
                let found = launch(&format!("{optimizer}-{ranks}-{stage}-{copies}"), &flags);
                assert_same_run(&found, &expected, TOLERANCE);
            }
        }
    }
}

#[test]
fn every_architecture_with_recomputation_accumulation_and_evaluation() {
    let sandbox = Sandbox::new();
    let sizes = json!({"vocab_size": 300, "hidden_size": 16, "intermediate_size": 24,
        "num_hidden_layers": 3, "num_attention_heads": 2, "pad_token_id": 0});
    let with = |more: serde_json::Value| {
        let mut config = sizes.clone();
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        config
    };
    let configs = [
        with(json!({"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 8})),
        with(json!({"model_type": "llama", "tie_word_embeddings": true})),
        with(json!({"model_type": "modernbert"})),
        json!({"model_type": "gpt2", "vocab_size": 300, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    ];
    for (index, config) in configs.iter().enumerate() {
        sandbox.write("model.json", config.to_string());
        let [whole, sharded] =
            ["--zero_stage 0", "--zero_stage 3 --state_copies 1 --ranks 3"].map(|flags| {
                let job = format!("job-{index}-{}", flags.len());
                let usual = "--input_file sample.txt --model_config model.json --max_seq_length 32 \
                --num_train_steps 4 --train_batch_size 7 --micro_batch_size 2 \
                --recompute_activations --do_eval --max_eval_steps 2";
                sandbox.coord(&format!("launch {usual} --output_dir {job} {flags}")).succeeds();
                let scores = sandbox.json_lines(&format!("{job}/evaluations.jsonl"));
                (sandbox.metrics(&job), scores.last().unwrap()["loss"].as_f64().unwrap())
            });
        assert_same_run(&sharded.0, &whole.0, TOLERANCE);
        assert!((sharded.1 / whole.1 - 1.0).abs() < TOLERANCE, "{config}");
    }
}

#[test]
fn the_stage_the_copies_and_the_ranks_may_change_at_every_resume() {
    let sandbox = Sandbox::with_shards(5);
    let usual = "--lr_scheduler fixed --optimizer muon";
    sandbox
        .launch(&format!("--output_dir calm {usual} --zero_stage 0 --num_train_steps 12"))
        .succeeds();
    let stages = [
        ("--zero_stage 3 --state_copies 1 --ranks 3", "(stage 3), with one copy"),
        ("--zero_stage auto --ranks 2", "resuming from"),
        ("--zero_stage 1 --state_copies auto --ranks 5", "(stage 1), with two copies"),
        ("--zero_stage 3 --ranks 4", "costs at most one step"),
    ];
    for ((flags, phrase), steps) in stages.into_iter().zip([3, 6, 9, 12]) {
        let flags = format!("--output_dir out {usual} {flags} --num_train_steps {steps}");
        sandbox.launch(&flags).exits(0, &[phrase]);
    }
    assert_same_run(&sandbox.metrics("out"), &sandbox.metrics("calm"), TOLERANCE);
    assert_eq!(sandbox.list("out/checkpoint-12"), sandbox.list("calm/checkpoint-12"));
}

#[test]
fn first_weights_are_read_a_piece_at_a_time() {
    let sandbox = Sandbox::with_shards(3);
    sandbox.launch("--output_dir first --zero_stage 0 --num_train_steps 2").succeeds();
    let [whole, sharded] =
        [("whole", "--zero_stage 0"), ("sharded", "--ranks 3")].map(|(job, flags)| {
            let flags = format!(
                "--output_dir {job} --init_checkpoint first/final --num_train_steps 3 {flags}"
            );
            sandbox.launch(&flags).succeeds();
            sandbox.metrics(job)
        });
    assert_same_run(&sharded, &whole, TOLERANCE);
    assert_ne!(whole[0]["loss"], sandbox.metrics("first")[0]["loss"]);
}

#[test]
fn hosts_that_cannot_reach_the_jobs_folder_save_and_resume_through_the_coordinator() {
    let sandbox = Sandbox::with_shards(4);
    let workers =
        [("a", "--stream_only"), ("b", "--stream_only"), ("c", "")].map(|(name, flag)| {
            sandbox.worker(name, &format!("--cpu-slots {} {flag}", 1 + u8::from(name == "b")))
        });
    sandbox.write_hosts(&workers.each_ref());
    let launch = |job: &str, steps: u32| {
        let flags = "--nodes hosts.txt --state_copies 1 --lr_scheduler fixed";
        sandbox.launch(&format!("--output_dir {job} {flags} --num_train_steps {steps}")).succeeds();
    };
    launch("calm", 6);
    launch("out", 3);
    launch("out", 6);
    for file in ["model.safetensors", "optimizer.safetensors"] {
        let [calm, out] =
            ["calm", "out"].map(|job| sandbox.read(&format!("{job}/checkpoint-6/{file}")));
        assert!(calm == out, "{file}");
    }
}
