use serde_json::json;

use crate::support::Sandbox;
use crate::{assert_rates, copy_fixtures, evaluation, recipe, saved_settings, start};

pub const COMMAND: &str = "./example_data --user-dir . --train-subset train --valid-subset valid --num-workers 0 --ddp-backend=c10d \
    --task bert --loss masked_lm --arch bert_base --optimizer adam --adam-betas '(0.9, 0.98)' --adam-eps 1e-6 \
    --clip-norm 1.0 --lr-scheduler polynomial_decay --lr 1e-4 --warmup-updates 100 --total-num-update 10000 \
    --batch-size 4 --update-freq 1 --seed 1 --tensorboard-logdir ./tsb/ --max-update 10000 --log-interval 100 \
    --log-format simple --save-interval-updates 5000 --validate-interval-updates 5000 --keep-interval-updates 30 \
    --no-epoch-checkpoints --save-dir ./save";
pub const SMALL: &str = "--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 24 \
    --encoder-attention-heads 2 --max-seq-len 48 --threads 1";

/// With 96 texts to train on and 14 to evaluate.
pub fn example_data() -> Sandbox {
    let sandbox = Sandbox::new();
    copy_fixtures(&sandbox, &["train.lmdb", "valid.lmdb"], "example_data");
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    let vocabulary = String::from_utf8(sandbox.read("vocab.txt")).unwrap();
    let counted: String = vocabulary.lines().map(|token| format!("{token} 1\n")).collect();
    sandbox.write("example_data/dict.txt", counted);
    sandbox
}

#[test]
fn uni_cores_command_runs_as_written_and_resumes() {
    let sandbox = example_data();
    let mut launch = start(&sandbox, &format!("{COMMAND} {SMALL}"));
    sandbox.await_steps(&mut launch, "save", 102);
    sandbox.coord("stop save").succeeds();
    let said = ["dialect: unicore", "notice: --user-dir", "notice: --ddp-backend", "96 records"];
    launch.wait().exits(0, &said);

    let last = sandbox.metrics("save").len() + 2;
    let resumed = format!("{COMMAND} {SMALL} --max-update {last} --ranks 2 --log-interval 1");
    start(&sandbox, &resumed).wait().exits(0, &[&format!("step {}/", last - 1)]);
    let share = |s: f64| if s <= 100.0 { s / 100.0 } else { 1.0 - (s - 100.0) / 9900.0 };
    assert_rates(&sandbox, "save", last, |s| 1e-4 * share(s));
    let recipe = recipe(&sandbox, "save");
    assert_eq!((&recipe["global_batch"], &recipe["seed"]), (&json!(4), &json!(1)));
    assert_eq!(recipe["model"]["task"], "unicore_bert");
    assert_eq!(recipe["model"]["config"]["intermediate_size"], 24);
    for (key, expected) in [
        ("algorithm", json!("uni_core_adam")),
        ("beta2", json!(0.98)),
        ("epsilon", json!(1e-6)),
        ("weight_decay", json!(0.0)),
        ("clip_norm", json!(1.0)),
    ] {
        assert_eq!(recipe["optimizer"][key], expected, "{key}");
    }
    assert_eq!(evaluation(&sandbox, "save")["global_step"], last as f64);
    assert_eq!(saved_settings(&sandbox, "save")["eval_every_steps"], 5000.into());
    assert_eq!(sandbox.list("tsb"), ["train", "valid"]);
}

#[test]
fn epochs_become_steps() {
    let sandbox = example_data();
    let command = "example_data --arch bert --batch-size 5 --update-freq 2 --ranks 2 --max-epoch 3 \
        --lr 1e-3 --warmup-ratio 0.2 --keep-last-epochs 2 --fp16";
    start(&sandbox, &format!("{command} {SMALL}")).wait().exits(0, &["notice: --fp16"]);
    // 96 texts are five batches of 20.
    assert_rates(&sandbox, "checkpoints", 15, |s| 1e-3 * ((s + 1.0) / 3.0).min(1.0));
    let mut saved = sandbox.list("checkpoints");
    saved.retain(|name| name.starts_with("checkpoint-"));
    assert_eq!(saved, ["checkpoint-10", "checkpoint-15"]);
}

#[test]
fn its_bert_with_a_table_of_position_biases_can_be_sharded() {
    let sandbox = example_data();
    let command = "example_data --arch bert --batch-size 5 --ranks 2 --max-update 4 --lr 1e-3";
    let [whole, sharded] = ["0", "3"].map(|stage| {
        let flags = format!("--save-dir {stage} --zero_stage {stage} --state_copies 1");
        start(&sandbox, &format!("{command} {SMALL} {flags}")).wait().succeeds();
        sandbox.metrics(stage)
    });
    crate::support::assert_same_run(&sharded, &whole, 1e-4);
}

#[test]
fn what_cannot_be_honoured_is_refused_with_the_reason() {
    let sandbox = example_data();
    let launch = |more: &str| start(&sandbox, &format!("{COMMAND} {SMALL} {more}")).wait();
    launch("--task unimol --loss unimol").refused(&["--task unimol", "coord run", "registry"]);
    launch("--ema-decay 0.999").refused(&["--ema-decay", "moving average"]);
    launch("--optimizer sgd").refused(&["sgd", "lamb"]);
    launch("--lr-scheduler fixed").refused(&["--total_num_update"]);
    launch("--valid-subset test").refused(&["test.lmdb", "--disable-validation"]);
    copy_fixtures(&sandbox, &["object.lmdb"], "example_data");
    let ended = launch("--train-subset object --ema-decay -1.0");
    let ended = ended.refused(&["object.lmdb", "key 1", "a Python object"]);
    assert!(!ended.stdout.contains("this was run") && !sandbox.path("save").exists());
}

#[test]
fn without_a_valid_subset_only_a_flag_asks_for_evaluation() {
    let sandbox = Sandbox::with_shards(1);
    let job =
        "--dialect unicore --input_file shards --bert_config_file bert.json --threads 1 --lr 1e-3";
    start(&sandbox, &format!("{job} --max-update 1 --save-dir plain")).wait().succeeds();
    assert!(!sandbox.path("plain/eval_results.txt").exists());

    let asked = "--do_eval --max_eval_steps 1 --max-epoch 1 --batch-size 200 --save-dir asked";
    start(&sandbox, &format!("{job} {asked}")).wait().succeeds();
    let steps = sandbox.metrics("asked").len();
    assert!(steps > 0);
    assert_eq!(evaluation(&sandbox, "asked")["global_step"], steps as f64);
}
