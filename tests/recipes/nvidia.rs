use crate::support::Sandbox;
use crate::{assert_rates, copy_fixtures, evaluation, recipe, start};

const WORDS: &str = "AMP and Manual Mixed Precision Training are both activated! Error";

/// What NVIDIA's scripts pass for a phase, with fewer steps and records.
fn phase(number: u32, length: u32, predictions: u32, rate: f64) -> String {
    format!(
        "--input_files_dir=data_{length}/training --eval_files_dir=data_{length}/test \
        --output_dir=results/phase_{number} --bert_config_file=bert_config.json --do_train=True --do_eval=True \
        --train_batch_size=2 --eval_batch_size=8 --max_seq_length={length} --max_predictions_per_seq={predictions} \
        --num_train_steps=6 --num_accumulation_steps=3 --num_warmup_steps=2 --save_checkpoints_steps=100 \
        --learning_rate={rate} --horovod --amp --use_xla --allreduce_post_accumulation=True \
        --ranks 2 --threads 1 --max_eval_steps 2"
    )
}

#[test]
fn both_phases_run_as_written() {
    let sandbox = Sandbox::with_shards(1);
    copy_fixtures(&sandbox, &["google/bert_config.json"], ".");
    for (length, predictions) in [(128, 20), (512, 80)] {
        for part in ["training", "test"] {
            sandbox.create_shards(&format!(
                "--output_dir data_{length}/{part} --shards 2 --dupe_factor 1 --max_seq_length {length} --max_predictions_per_seq {predictions}"
            ));
        }
    }
    let notices = ["dialect: nvidia", "notice: --amp", "notice: --use_xla", "notice: --allreduce"];
    start(&sandbox, &phase(1, 128, 20, 7.5e-2)).wait().exits(0, &notices);
    let second = phase(2, 512, 80, 5e-4) + " --init_checkpoint=results/phase_1/model.ckpt-6";
    start(&sandbox, &second).wait().succeeds();

    for (job, rate) in [("results/phase_1", 7.5e-2), ("results/phase_2", 5e-4)] {
        let share = |s: f64| if s < 2.0 { s / 2.0 } else { (1.0 - s / 6.0).sqrt() };
        assert_rates(&sandbox, job, 6, |s| 2.0 * rate * share(s));
        assert_eq!(recipe(&sandbox, job)["global_batch"], 2 * 3 * 2);
        assert_eq!(recipe(&sandbox, job)["optimizer"]["algorithm"], "lamb");
        assert_eq!(evaluation(&sandbox, job)["global_step"], 6.0);
    }
    let first_loss = |job| sandbox.metrics(job)[0]["masked_lm_loss"].as_f64().unwrap();
    assert!(first_loss("results/phase_2") < first_loss("results/phase_1") - 0.05);
}

#[test]
fn a_batch_and_rate_per_gpu_stay_those_of_the_first_launch() {
    let sandbox = Sandbox::with_shards(3);
    let launch = |more: &str| {
        sandbox.launch(&format!("--horovod --optimizer_type adam --output_dir job {more}"))
    };
    launch("--ranks 2 --num_train_steps 3").succeeds();
    launch("--ranks 3 --num_train_steps 4").exits(0, &["as at the first launch"]);
    launch("--ranks 1 --num_train_steps 5").succeeds();
    // Each launch ends one step after the last, where (T − s) / (T − W) is 1 / (s − 1).
    assert_rates(&sandbox, "job", 5, |s| 2e-3 * if s < 2.0 { s / 2.0 } else { 1.0 / (s - 1.0) });
    assert_eq!(recipe(&sandbox, "job")["global_batch"], 14);
    launch("--ranks 3 --num_train_steps 6 --train_batch_size 2").refused(&["is 14, not 4"]);
}

#[test]
fn nvidias_refusals_are_in_its_words() {
    let sandbox = Sandbox::with_shards(1);
    let launch =
        |more: &str| sandbox.launch(&format!("--output_dir job --num_train_steps 1 {more}"));
    launch("--amp --manual_fp16").refused(&[WORDS]);
    launch("--horovod --manual_fp16").refused(&[WORDS, "--noamp"]);
    launch("--horovod --ranks 2").refused(&["Input Files must be sharded"]);
    launch("--horovod --max-update 3").exits(2, &[]);
    launch("--horovod --noamp --manual_fp16").exits(0, &["notice: --manual_fp16"]);
}
