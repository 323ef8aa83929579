//! The models besides Google's BERT, on an emulated GPU.

use crate::emulator::Emulator;
use crate::support::{self, Sandbox, assert_same_run};

/// Trains on the CPU, and on a GPU in `f32` and in `bf16`.
fn assert_alike(sandbox: &Sandbox, emulator: &Emulator, program: &str, name: &str, model: &str) {
    let run = |device: &str, precision: &str| {
        let job = format!("{name}-{device}-{precision}");
        let line = format!(
            "launch --input_file shards {model} --train_batch_size 3 --learning_rate 1e-3 \
             --num_warmup_steps 0 --num_train_steps 3 --threads 1 --device {device} \
             --precision {precision} --output_dir {job}"
        );
        sandbox
            .spawn(emulator.on_host(sandbox.command(program, &line), &[(0, 80)]))
            .wait()
            .succeeds();
        sandbox.metrics(&job)
    };
    let expected = run("cpu", "f32");
    assert_same_run(&run("cuda", "f32"), &expected, 1e-4);
    assert_same_run(&run("cuda", "bf16"), &expected, 2e-2);
}

#[test]
fn every_model_gives_the_cpus_losses() {
    let (sandbox, emulator) = (Sandbox::new(), Emulator::new());
    sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
    sandbox.create_shards("--output_dir shards --shards 1 --layout sentences");
    let small =
        r#"--model_changes {"hidden_size":64,"num_attention_heads":1,"intermediate_size":48}"#;
    for arch in ["roberta_tiny", "gpt2_tiny", "unicore_bert_tiny"] {
        let model = format!("--arch {arch} {small}");
        assert_alike(&sandbox, &emulator, env!("CARGO_BIN_EXE_coord"), arch, &model);
    }
    let own = "--task span --arch gated --loss smoothed";
    assert_alike(&sandbox, &emulator, &support::example(), "own", own);
    assert!(!emulator.events("kernels ran on ").is_empty());
}
