//! Runs `shard-tool` in a folder of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use coord_records::Dataset;
use coord_shard_tool::expand_inputs;
use serde_json::Value;
use tempfile::TempDir;

pub const CREATE: &str = "create --input_file text.txt --vocab_file vocab.txt";
/// With these, Google's script made `google.tfrecord`.
pub const GOOGLES_FLAGS: &str =
    "--max_seq_length=64 --max-predictions-per-seq 8 --dupe_factor 2 --random_seed 7";

/// A working folder that starts with the fixtures and the samples.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for source in ["tests/fixtures/shards", "samples"] {
            for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(source).read_dir().unwrap() {
                let entry = entry.unwrap();
                fs::copy(entry.path(), folder.0.path().join(entry.file_name())).unwrap();
            }
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn files(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = self.path(name).read_dir().unwrap().map(Result::unwrap);
        let contents = |path| fs::read(path).unwrap_or_default();
        entries.map(|e| (e.file_name().into_string().unwrap(), contents(e.path()))).collect()
    }

    pub fn run(&self, line: &str, threads: usize) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shard-tool"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.env("RAYON_NUM_THREADS", threads.to_string()).output().unwrap()
    }

    /// Runs a line of the shell on one thread. `$0` in it is `shard-tool`.
    pub fn shell(&self, line: &str) -> Output {
        let mut command = Command::new("sh");
        command.args(["-c", line, env!("CARGO_BIN_EXE_shard-tool")]).current_dir(self.0.path());
        command.env("RAYON_NUM_THREADS", "1").output().unwrap()
    }

    /// Runs a command that must end with `status` and say `message`, and returns its results.
    #[track_caller]
    pub fn expect(&self, line: &str, status: i32, message: &str) -> String {
        let output = self.run(line, 2);
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && errors.contains(message),
            "{line}: {errors}"
        );
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.expect(line, 0, "")
    }

    pub fn records(&self, pattern: &str) -> Vec<Value> {
        let lines = self.ok(&format!("inspect {pattern} --json"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn dataset(&self, name: &str) -> Dataset {
        Dataset::open(&expand_inputs(&[self.path(name).display().to_string()]).unwrap()).unwrap()
    }

    #[track_caller]
    pub fn assert_balanced(&self, name: &str, shards: usize) {
        let counts: Vec<_> = self.dataset(name).spec().shards.iter().map(|s| s.records).collect();
        assert_eq!(counts.len(), shards);
        assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "{counts:?}");
    }
}

pub fn numbers(record: &Value, feature: &str) -> Vec<usize> {
    record[feature].as_array().unwrap().iter().map(|n| n.as_f64().unwrap() as usize).collect()
}

/// A record's tokens before masking, without padding.
pub fn original_tokens(record: &Value) -> Vec<usize> {
    let mut tokens = numbers(record, "input_ids");
    tokens.truncate(numbers(record, "input_mask").iter().sum());
    let masked = numbers(record, "masked_lm_positions").into_iter().take_while(|&at| at > 0);
    masked.zip(numbers(record, "masked_lm_ids")).for_each(|(at, token)| tokens[at] = token);
    tokens
}
