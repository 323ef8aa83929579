use crate::support::Sandbox;
use crate::{assert_rates, copy_fixtures, evaluation, start};

const COMMAND: &str = "--input_file=tf_examples.tfrecord --output_dir=out --do_train=True --do_eval=True \
    --bert_config_file=bert_config.json --init_checkpoint=bert_model.ckpt --train_batch_size=32 \
    --max_seq_length=128 --max_predictions_per_seq=20 --num_train_steps=20 --num_warmup_steps=10 --learning_rate=2e-5";

fn googles_folder() -> Sandbox {
    let sandbox = Sandbox::new();
    let checkpoint = ["google/bert_model.ckpt.index", "google/bert_model.ckpt.data-00000-of-00001"];
    copy_fixtures(&sandbox, &[&checkpoint[..], &["google/bert_config.json"]].concat(), ".");
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    let create =
        "create --input_file=sample.txt --output_file=tf_examples.tfrecord --vocab_file=vocab.txt";
    sandbox.shard_tool(&format!("{create} --dupe_factor=1")).succeeds();
    sandbox
}

#[test]
fn googles_command_runs_as_written() {
    let sandbox = googles_folder();
    let ended = start(&sandbox, COMMAND).wait().exits(0, &["dialect: google"]);
    assert!(!ended.stderr.contains("these tensors"), "{}", ended.stderr);
    assert_rates(&sandbox, "out", 20, |s| 2e-5 * if s < 10.0 { s / 10.0 } else { 1.0 - s / 20.0 });
    let results = evaluation(&sandbox, "out");
    let keys = "global_step loss masked_lm_accuracy masked_lm_loss next_sentence_accuracy next_sentence_loss";
    assert!(results.keys().eq(keys.split(' ')), "{results:?}");
    assert_eq!(results["global_step"], 20.0);
}

#[test]
fn weights_of_another_depth_are_refused_and_tpu_flags_get_a_notice() {
    let sandbox = googles_folder();
    let short = "--num_train_steps=1 --do_eval=False --use_tpu=False --tpu_name none";
    let deeper = format!("{COMMAND} {short} --model_changes '{{\"num_hidden_layers\": 2}}'");
    start(&sandbox, &deeper).wait().refused(&["lacks tensors of the model's body", "layer.1."]);
    start(&sandbox, &deeper.replace("--init_checkpoint=bert_model.ckpt", ""))
        .wait()
        .exits(0, &["notice: --use_tpu", "notice: --tpu_name"]);
    start(&sandbox, &format!("{COMMAND} {short} --output_dir back --init_checkpoint out"))
        .wait()
        .refused(&["the model would leave out", "layer.1."]);

    // A job that has a checkpoint goes on from that, whatever it started from.
    start(&sandbox, &format!("{deeper} --num_train_steps=2")).wait().succeeds();
    assert_eq!(sandbox.metrics("out").len(), 2);
}

#[test]
fn a_config_json_beside_the_checkpoint_counts_unless_it_is_another_models() {
    let sandbox = googles_folder();
    let own = String::from_utf8(sandbox.read("bert_config.json")).unwrap();
    std::fs::rename(sandbox.path("bert_config.json"), sandbox.path("given.json")).unwrap();
    let line = COMMAND.replace("bert_config.json", "given.json") + " --num_train_steps=1";
    sandbox.write("config.json", own.replace("heads\": 2", "heads\": 4"));
    start(&sandbox, &line).wait().refused(&["num_attention_heads is 2, but 4"]);
    sandbox.write("config.json", r#"{"model_type": "gpt2"}"#);
    start(&sandbox, &line).wait().succeeds();
}

#[test]
fn lengths_that_disagree_and_a_damaged_checkpoint_are_refused() {
    let sandbox = googles_folder();
    let launch = |more: &str| start(&sandbox, &format!("{COMMAND} {more}")).wait();
    launch("--max_seq_length=512").refused(&["--max_seq_length is 512", "with 128"]);
    launch("--max_predictions_per_seq=80").refused(&["is 80", "with 20"]);
    let data = "bert_model.ckpt.data-00000-of-00001";
    let mut bytes = sandbox.read(data);
    bytes[0] ^= 1;
    sandbox.write(data, bytes);
    launch("").refused(&[data, "checksum"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn held_out_shards_or_text_are_what_is_evaluated() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.create_shards("--output_dir other --shards 1 --dupe_factor 1 --random_seed 5");
    let all = "--max_eval_steps all";
    sandbox
        .launch(&format!("--output_dir job --num_train_steps 4 --ranks 2 --eval_file other {all}"))
        .succeeds();
    let alone = |job: &str, input: &str| {
        let flags =
            format!("--do_eval --init_checkpoint job/final --output_dir {job} {input} {all}");
        sandbox.coord(&format!("launch {flags}")).succeeds();
        evaluation(&sandbox, job)["masked_lm_loss"]
    };
    let loss = evaluation(&sandbox, "job")["masked_lm_loss"];
    assert!((alone("same", "--input_file other") - loss).abs() < 1e-5 * loss);
    assert!((alone("trained-on", "--input_file shards") - loss).abs() > 1e-4 * loss);

    sandbox.launch("--output_dir job --num_train_steps 5 --eval_file sample.txt").succeeds();
    assert!(sandbox.path("job/eval-shards/manifest.json").exists());
    assert_eq!(evaluation(&sandbox, "job")["global_step"], 5.0);
}
