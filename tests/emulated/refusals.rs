//! A GPU that cannot be used is refused with the cause and the fix, and never replaced by the CPU.

use std::fs;
use std::os::unix::fs::symlink;

use crate::emulator::{Card, Emulator, Fault, libraries, uuid};
use crate::support::{Ended, SMALL_JOB, Sandbox};

/// A machine on which a job is launched without a hosts file.
pub struct Machine {
    pub sandbox: Sandbox,
    pub emulator: Emulator,
    cards: Vec<Card>,
    variables: Vec<(&'static str, String)>,
}

impl Machine {
    pub fn with(cards: &[Card]) -> Self {
        let (sandbox, emulator) = (Sandbox::with_shards(2), Emulator::new());
        Self { sandbox, emulator, cards: cards.into(), variables: Vec::new() }
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// Makes the file useless. If it were absent, one that this machine has would be found.
    pub fn with_broken(self, library: &str) -> Self {
        let folder = self.sandbox.path("libraries");
        fs::create_dir(&folder).unwrap();
        for entry in fs::read_dir(libraries(13)).unwrap().map(Result::unwrap) {
            let path = folder.join(entry.file_name());
            match entry.file_name().to_string_lossy().starts_with(library) {
                true => fs::write(path, "").unwrap(),
                false => symlink(entry.path(), path).unwrap(),
            }
        }
        self.set("LD_LIBRARY_PATH", folder.display())
    }

    pub fn coord(&self, line: &str) -> Ended {
        let command = self.sandbox.command(env!("CARGO_BIN_EXE_coord"), line);
        let mut command = self.emulator.on_host(command, &self.cards);
        command.envs(self.variables.clone());
        self.sandbox.spawn(command).wait()
    }

    #[track_caller]
    pub fn refuses(&self, flags: &str, phrases: &[&str]) {
        let line = format!("launch {SMALL_JOB} --output_dir job --num_train_steps 2 {flags}");
        let stderr = self.coord(&line).refused(phrases).stderr;
        assert!(!stderr.contains("panicked"), "{stderr}");
        assert!(self.sandbox.metrics("job").is_empty());
    }
}

#[test]
fn a_missing_library() {
    for (library, phrases) in [
        ("libcuda", ["libcuda.so.1", "install the driver"]),
        ("libnvrtc", ["cannot load NVRTC", "LD_LIBRARY_PATH"]),
        ("libcublasLt", ["cannot load cuBLASLt", "LD_LIBRARY_PATH"]),
        ("libnccl", ["cannot load NCCL", "pip install nvidia-nccl"]),
    ] {
        Machine::with(&[(0, 80), (1, 80)]).with_broken(library).refuses("", &phrases);
    }
}

#[test]
fn a_driver_that_is_too_old_or_half_upgraded() {
    let machine = || Machine::with(&[(0, 80)]);
    machine().set("COORD_EMULATOR_DRIVER", 11080).refuses("", &["install driver 525 or newer"]);
    machine().set("COORD_EMULATOR_DRIVER_MISMATCH", 1).refuses("", &["mismatch", "reboot"]);
}

#[test]
fn a_card_too_old_for_the_kernels_the_precision_or_cuda_13() {
    Machine::with(&[(0, 52)]).refuses("", &["sm_52", "too old", "--device cpu"]);
    Machine::with(&[(0, 75)]).refuses("--precision bf16", &["sm_75", "--precision fp16"]);
    Machine::with(&[(0, 70)])
        .set("LD_LIBRARY_PATH", libraries(13).display())
        .set("COORD_EMULATOR_NVRTC", 13)
        .refuses("", &["sm_70", "those of CUDA 12"]);
}

#[test]
fn cards_that_are_hidden() {
    let machine = Machine::with(&[(0, 80), (1, 80)]).set("CUDA_VISIBLE_DEVICES", "-1");
    machine.refuses("--device cuda", &[r#"CUDA_VISIBLE_DEVICES="-1" selects none of the 2"#]);
}

#[test]
fn a_card_named_twice() {
    Machine::with(&[(0, 80)]).set("CUDA_VISIBLE_DEVICES", "0,0").refuses("", &["name each once"]);
}

#[test]
fn a_mig_slice_trains_only_alone() {
    let machine = Machine::with(&[]).set("LD_LIBRARY_PATH", libraries(13).display());
    let machine = machine.set("COORD_EMULATOR_GPUS", format!("{}:80:mig", uuid(0)));
    machine.refuses("", &["MIG slice", "--ranks 1"]);
    let alone = format!("launch {SMALL_JOB} --output_dir alone --num_train_steps 1 --ranks 1");
    machine.coord(&alone).succeeds();
    assert!(machine.emulator.events("kernels ran on ")[0].starts_with("MIG-"));
}

#[test]
fn too_little_memory() {
    let machine = Machine::with(&[(0, 80)]);
    machine.emulator.fail(0, Fault::Full);
    machine.refuses("", &["cannot allocate", "free the card of other programs"]);

    let machine = Machine::with(&[(0, 80)]).set("COORD_EMULATOR_MEMORY_MIB", 64);
    let flags = "--train_batch_size 20000 --micro_batch_size 20000";
    machine.refuses(flags, &["--micro_batch_size"]);
    let wide = r#"{"vocab_size": 300, "hidden_size": 768, "num_hidden_layers": 1}"#;
    machine.sandbox.write("bert.json", wide);
    machine.refuses("", &["needs", "choose a smaller model"]);
}
