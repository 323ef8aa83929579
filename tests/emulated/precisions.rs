//! A job on two emulated hosts gives the CPU's losses, in each precision and on each kind of card.

use crate::cluster::Cluster;
use crate::emulator::Card;
use crate::support::{SMALL_BERT, Sandbox, assert_same_run};

/// Returns the cluster, on which the job `gpu` has trained in `expected`.
fn trains(hosts: &[&[Card]], asked: &str, expected: &str) -> Cluster {
    let sandbox = Sandbox::with_shards(4);
    // Only short sentences give records of varying length.
    let text = String::from_utf8(sandbox.read("sample.txt")).unwrap();
    sandbox.write("sample.txt", text.replace(' ', "\n"));
    sandbox.create_shards(
        "--output_dir shards --overwrite --shards 4 --short_seq_prob 0.7 --dupe_factor 1",
    );
    // One head of this width takes the fused attention where the card has it.
    sandbox.write("bert.json", SMALL_BERT.replace(r#"heads": 2"#, r#"heads": 1"#));
    let cluster = Cluster::start_in(sandbox, hosts, |_| {});
    let (sandbox, flags) = (&cluster.sandbox, "--num_train_steps 12 --micro_batch_size 2");
    sandbox.launch(&format!("--output_dir cpu {flags}")).succeeds();
    let on_gpus = format!("--output_dir gpu --nodes hosts.txt --precision {asked} {flags}");
    sandbox.launch(&on_gpus).succeeds();

    let (gpu, cpu) = (sandbox.metrics("gpu"), sandbox.metrics("cpu"));
    assert_same_run(&gpu, &cpu, if expected == "f32" { 1e-4 } else { 2e-2 });
    assert!(gpu.iter().all(|step| step["world_size"] == hosts.concat().len()));
    assert!(gpu.iter().any(|step| step["tokens"] != gpu[0]["tokens"]), "the lengths vary");
    assert_eq!(gpu[0].get("loss_scale").is_some(), expected == "fp16");
    let settings = String::from_utf8(sandbox.read("gpu/coord.toml")).unwrap();
    assert!(settings.contains(&format!("precision = {expected:?}")), "{settings}");
    cluster
}

fn ranks_with_fused_attention(cluster: &Cluster) -> usize {
    cluster.emulator.events("launched fused_key_value_grad_32").len()
}

#[test]
fn ampere_and_later_take_bf16() {
    let cluster = trains(&[&[(0, 80), (1, 89)], &[(2, 120)]], "auto", "bf16");
    assert_eq!(ranks_with_fused_attention(&cluster), 3);
}

#[test]
fn ampere_and_hopper_train_in_fp16_if_asked() {
    let cluster = trains(&[&[(0, 86)], &[(1, 90)]], "fp16", "fp16");
    assert_eq!(ranks_with_fused_attention(&cluster), 2);
}

#[test]
fn turing_and_volta_take_fp16() {
    let cluster = trains(&[&[(0, 75)], &[(1, 70)]], "auto", "fp16");
    assert_eq!(ranks_with_fused_attention(&cluster), 1);
}

#[test]
fn pascal_takes_f32() {
    let cluster = trains(&[&[(0, 61)], &[(1, 60)]], "auto", "f32");
    assert_eq!(ranks_with_fused_attention(&cluster), 0);
}
