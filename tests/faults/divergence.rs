use crate::support::job::Job;
use crate::support::{Sandbox, wait_until};

/// The rate rises by 0.002 a step, so the job learns at first and blows up later.
const RISING_RATE: &str =
    "--lr_scheduler linear --learning_rate 200000 --num_warmup_steps 100000000";

fn checkpoints(sandbox: &Sandbox) -> Vec<usize> {
    let names = sandbox.list("out");
    let steps = names.iter().filter_map(|name| name.strip_prefix("checkpoint-")?.parse().ok());
    let mut steps: Vec<_> = steps.collect();
    steps.sort_unstable();
    steps
}

fn losses(sandbox: &Sandbox) -> Vec<f64> {
    sandbox.metrics("out").iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

#[test]
fn a_job_that_ends_diverged_fails_and_exports_nothing_however_often_it_is_launched() {
    let sandbox = Sandbox::with_shards(1);
    for (job, flags, cause) in [
        ("high", "--learning_rate 10 --num_train_steps 20", "far above its earlier 6."),
        ("short", "--learning_rate 10 --num_train_steps 3", "far above its earlier 6."),
        ("skipped", "--learning_rate 1e30 --num_train_steps 8", "not been finite since step 3"),
        // The first update is zero, so only the last one spoils these.
        ("last", "--learning_rate 10 --num_train_steps 2", "far above its earlier 6."),
        ("overflowed", "--learning_rate 1e30 --num_train_steps 2", "loss is not finite"),
        (
            "infinite",
            "--learning_rate 3e38 --num_warmup_steps 0 --num_train_steps 1",
            "tensor bert.",
        ),
    ] {
        for has_lost_metrics in [false, false, true] {
            if has_lost_metrics {
                sandbox.write(&format!("{job}/metrics.jsonl"), "");
            }
            let ended = sandbox.launch(&format!("--output_dir {job} {flags}"));
            let cause = if has_lost_metrics { "exports no model" } else { cause };
            assert_eq!(ended.exits(1, &["has diverged", cause]).stdout, "");
            assert!(!sandbox.path(job).join("final").exists());
            assert_eq!(sandbox.status(job)["state"], "failed");
        }
    }
    assert!(!sandbox.list("infinite").iter().any(|name| name.contains("checkpoint")));
    sandbox.launch("--output_dir next --init_checkpoint high").refused(&["job has diverged"]);
}

#[test]
fn weights_that_are_not_finite_end_the_job_at_their_first_checkpoint() {
    let sandbox = Sandbox::with_shards(2);
    // The first update is zero, and the second overflows.
    let flags = "--learning_rate 3e38 --num_warmup_steps 1 --save_checkpoints_steps 1";
    sandbox
        .launch(&format!("--output_dir out --ranks 2 --num_train_steps 1000 {flags}"))
        .exits(1, &["after step 2, tensor", "is not finite"]);
    assert_eq!(checkpoints(&sandbox), [1]);
}

#[test]
fn the_last_checkpoint_before_the_loss_rose_outlasts_any_retention_and_a_stop() {
    let sandbox = Sandbox::with_shards(1);
    let flags = format!("{RISING_RATE} --save_checkpoints_steps 2 --keep_checkpoint_max 1");
    let mut job = Job::start(&sandbox, &flags);
    let event = job.await_event("diverged", &["far above", "out/checkpoint-"]);
    job.launch().signal(rustix::process::Signal::TERM);
    job.take_launch().wait().exits(1, &["has saved and stopped, but it has diverged"]);
    let [sound, stopped] = checkpoints(&sandbox)[..] else { panic!("{:?}", sandbox.list("out")) };
    assert!(event["reason"].as_str().unwrap().contains(&format!("out/checkpoint-{sound},")));
    // An untrained model's loss is ln 300 + ln 2 = 6.4.
    let losses = losses(&sandbox);
    assert!(
        losses[sound] < 9.0 && losses[sound..sound + 4].iter().any(|&loss| loss > 7.0),
        "{sound}: {losses:?}"
    );

    job.launch_again(&format!("--num_train_steps {}", stopped + 5));
    job.take_launch().wait().exits(1, &["has diverged", &format!("out/checkpoint-{sound},")]);
    assert_eq!(checkpoints(&sandbox), [sound, stopped + 5]);
    assert!(!sandbox.path("out/final").exists());
    assert_eq!(job.events("diverged").len(), 1);

    let weights = |name: &str| sandbox.read(&format!("{name}/model.safetensors"));
    // The first update is zero.
    sandbox.launch("--output_dir again --init_checkpoint out --num_train_steps 1").succeeds();
    assert!(weights("again/final") == weights(&format!("out/checkpoint-{sound}")));
}

#[test]
fn a_sound_job_keeps_no_more_checkpoints_than_it_was_told_to() {
    let sandbox = Sandbox::with_shards(1);
    let mut job = Job::start(&sandbox, "--keep_checkpoint_max 1");
    job.trains_on(1, &[]);
    for count in [1, 2] {
        job.launch().signal(rustix::process::Signal::USR1);
        job.wait_for("a checkpoint", |job| job.events("checkpoint").len() == count);
    }
    wait_until("the older one to go", || checkpoints(&sandbox).len() == 1);
    let steps = job.stop().len();
    assert_eq!(checkpoints(&sandbox), [steps]);
    assert!(job.events("diverged").is_empty());
}

#[test]
fn weights_that_are_not_finite_are_refused_under_the_users_path() {
    let sandbox = Sandbox::with_shards(1);
    let ended = sandbox.launch("--output_dir out --num_train_steps 5 --save_checkpoints_steps 2");
    ended.exits(0, &["a checkpoint takes 3", "so the 3 to come will take", "out has"]);
    let mut weights = sandbox.read("out/final/model.safetensors");
    let middle = weights.len() / 8 * 4;
    weights[middle..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    sandbox.write("out/final/model.safetensors", weights);
    let phrases = ["out/final", "holds NaN or infinity"];
    let ended = sandbox.launch("--output_dir next --init_checkpoint out/final").refused(&phrases);
    assert!(!ended.stderr.contains("incoming") && !sandbox.path("next").exists());
    sandbox.coord("fill-mask out/final [MASK]").refused(&phrases);
}

#[test]
fn rates_that_f32_cannot_hold_are_refused() {
    let sandbox = Sandbox::new();
    for flag in ["--learning_rate", "--end_learning_rate", "--weight_decay", "--adam_eps"] {
        for number in ["1e39", "1e-50"] {
            sandbox.launch(&format!("--output_dir out {flag} {number}")).refused(&[flag, "f32"]);
        }
    }
}
