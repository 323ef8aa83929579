use rustix::process::Signal;

use crate::support::job::Job;
use crate::support::{Sandbox, is_sharded, send_signal};

fn checkpoints(sandbox: &Sandbox) -> Vec<String> {
    sandbox.list("out").into_iter().filter(|name| name.starts_with("checkpoint-")).collect()
}

#[test]
fn only_the_newest_checkpoints_are_kept() {
    let sandbox = Sandbox::with_shards(1);
    let job = "--output_dir out --save_checkpoints_steps 2";
    sandbox.launch(&format!("{job} --num_train_steps 5")).succeeds();
    assert_eq!(checkpoints(&sandbox), ["checkpoint-2", "checkpoint-4", "checkpoint-5"]);
    sandbox.launch(&format!("{job} --num_train_steps 9 --keep_checkpoint_max 2")).succeeds();
    assert_eq!(checkpoints(&sandbox), ["checkpoint-8", "checkpoint-9"]);
}

#[test]
fn a_lone_rank_goes_back_past_a_checkpoint_that_was_damaged_meanwhile_as_often_as_it_is_killed() {
    let sandbox = Sandbox::with_shards(1);
    let mut job = Job::start(&sandbox, "");
    let mut pids = job.trains_on(1, &[]);
    for count in [1, 2] {
        job.launch().signal(Signal::USR1);
        job.wait_for("a checkpoint", |job| job.events("checkpoint").len() == count);
    }
    let [whole, damaged] =
        [0, 1].map(|index| job.events("checkpoint")[index]["step"].as_u64().unwrap());
    sandbox.write(&format!("out/checkpoint-{damaged}/model.safetensors"), "");
    for _ in 0..4 {
        let from = job.step().max(damaged);
        job.wait_for("a clean record", |job| job.step() > from + 25);
        send_signal(pids[0], Signal::KILL);
        pids = job.trains_on(1, &pids);
    }
    let returns: Vec<_> =
        job.events("rewound").iter().filter_map(|it| it["step"].as_u64()).collect();
    if is_sharded() {
        // It has a backup, which may be newer than either checkpoint.
        assert!(returns.iter().all(|&step| step >= whole), "{returns:?}");
    } else {
        assert!(job.launch().stderr().contains(&format!("passing over out/checkpoint-{damaged}")));
        assert_eq!(returns, [whole; 4]);
    }
    job.ends_with_the_same_bits("");
}
