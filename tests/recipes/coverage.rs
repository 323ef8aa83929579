//! Which records an evaluation reads, and what it says of them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::evaluation;
use crate::support::job::Job;
use crate::support::{Ended, Sandbox, wait_until};

/// A model that knows English, and the shards `zh` and `en`, of which it finds the first far harder.
fn two_languages() -> Sandbox {
    let sandbox = Sandbox::with_shards(2);
    sandbox.write("zh.txt", include_str!("../../samples/chinese.txt"));
    let sizes = "--max_seq_length 32 --max_predictions_per_seq 5 --shards 2 --dupe_factor 3";
    let create =
        format!("create --input_file zh.txt --vocab_file vocab.txt --output_dir zh {sizes}");
    sandbox.shard_tool(&create).succeeds();
    sandbox.create_shards("--output_dir en --shards 2 --dupe_factor 1 --random_seed 5");
    sandbox.launch("--output_dir model --num_train_steps 40 --learning_rate 1e-2").succeeds();
    sandbox
}

fn score(sandbox: &Sandbox, flags: &str) -> (f64, Ended) {
    let common = "--do_eval --init_checkpoint model/final --output_dir scores --threads 1";
    let ended = sandbox.coord(&format!("launch {common} {flags}")).succeeds();
    (evaluation(sandbox, "scores")["masked_lm_loss"], ended)
}

fn coverage(sandbox: &Sandbox, job: &str) -> Value {
    sandbox.json_lines(&format!("{job}/evaluations.jsonl")).pop().unwrap()["coverage"].take()
}

#[test]
fn a_partial_evaluation_scores_all_its_input() {
    let sandbox = two_languages();
    let whole = |input| score(&sandbox, &format!("--eval_file {input} --max_eval_steps all")).0;
    let gap = whole("zh") - whole("en");
    assert!(gap > 1.0, "{gap}");
    for input in ["zh,en", "zh.txt,sample.txt --dupe_factor 1"] {
        let expected = whole(input);
        let total = coverage(&sandbox, "scores")["total_records"].take();
        let flags = format!("--eval_file {input} --max_eval_steps 12");
        let (found, ended) = score(&sandbox, &flags);
        assert!((found - expected).abs() < 0.12 * gap, "{input}: {found} against {expected}");
        let sample = format!("an even sample of 96 of the {total} records");
        ended.exits(0, &[&sample, "may be training data"]);
        assert_eq!(
            coverage(&sandbox, "scores"),
            json!({"records": 96, "total_records": total, "order": "sample", "training_data": null})
        );
        let on_three_ranks = score(&sandbox, &format!("{flags} --ranks 3")).0;
        assert!((on_three_ranks - found).abs() < 1e-5 * found);
    }
}

#[test]
fn one_file_keeps_its_order_in_googles_dialect_alone() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir model --num_train_steps 5").succeeds();
    sandbox.create_shards("--output_file all.tfrecord --dupe_factor 1");
    // Each record is framed by its length and two checksums.
    let (all, mut end) = (sandbox.read("all.tfrecord"), 0);
    for _ in 0..16 {
        end += 16 + usize::from_le_bytes(all[end..end + 8].try_into().unwrap());
    }
    sandbox.write("first.tfrecord", &all[..end]);
    let expected = score(&sandbox, "--input_file first.tfrecord --max_eval_steps all").0;

    let flags = "--input_file all.tfrecord --max_eval_steps 2";
    let (found, ended) = score(&sandbox, flags);
    assert_eq!(found, expected);
    ended.exits(0, &["the first 16 of", "may be training data"]);
    assert_eq!(coverage(&sandbox, "scores")["training_data"], Value::Null);
    for other in ["--dialect nvidia", "--eval_order sample"] {
        assert_ne!(score(&sandbox, &format!("{flags} {other}")).0, expected);
    }
}

#[test]
fn training_data_is_called_so_under_any_name() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.create_shards("--output_dir other --shards 1 --dupe_factor 1 --random_seed 5");
    std::fs::copy(sandbox.path("shards/shard-00001.tfrecord"), sandbox.path("copy")).unwrap();
    for (flags, expected) in
        [("--do_eval", true), ("--eval_file other", false), ("--eval_file other,copy", true)]
    {
        let common = "--output_dir job --num_train_steps 1 --max_eval_steps 1";
        let ended = sandbox.launch(&format!("{common} {flags}")).succeeds();
        assert_eq!(ended.stderr.contains("holds training data"), expected, "{flags}");
        assert_eq!(coverage(&sandbox, "job")["training_data"], expected, "{flags}");
    }
}

#[test]
fn a_stored_job_keeps_its_order_only_if_that_has_scored_all_its_input() {
    let whole = [
        (3, "", "sequential"),
        (4, "", "sequential"),
        (4, "--do_train=False", "sample"),
        (5, "--eval_order sample", "sample"),
        (6, "", "sample"),
    ];
    for (batches, launches) in [(100, &whole[..]), (1, &[(3, "", "sample")])] {
        let sandbox = Sandbox::new();
        let mut copy = sandbox.command("cp", "-r");
        copy.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/job-version-2/.")).arg(".");
        sandbox.spawn(copy).wait().succeeds();
        // As the same command would, these settings name no order at any launch.
        sandbox.write("coord.toml", sandbox.read("job/coord.toml"));
        for &(steps, flags, order) in launches {
            let flags = format!("--num_train_steps {steps} --max_eval_steps {batches} {flags}");
            sandbox.coord(&format!("launch {flags}")).succeeds();
            assert_eq!(coverage(&sandbox, "job")["order"], order, "{flags}");
        }
    }
}

#[test]
fn a_worker_has_an_evaluations_blocks_before_it_begins() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.create_shards("--output_dir other --shards 5 --dupe_factor 1 --random_seed 5");
    let worker = sandbox.worker("state", "--cpu_slots 1");
    sandbox.write_hosts(&[&worker]);
    let _job = Job::start(&sandbox, "--nodes hosts.txt --eval_file other --eval_every_steps 3000");
    wait_until("a block of every shard", || {
        let names = sandbox.list("state/block-cache");
        names.iter().filter_map(|name| name.split('-').next()).collect::<BTreeSet<_>>().len() >= 6
    });
    assert!(sandbox.metrics("out").len() < 2900);
}
