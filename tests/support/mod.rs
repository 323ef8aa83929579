//! Runs the real programs in a folder of their own.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod cluster;
pub mod job;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/samples/sample.txt");
const DEADLINE: Duration = Duration::from_secs(240);

/// A BERT small enough for an emulated GPU, with dropout on.
pub const SMALL_BERT: &str = r#"{"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "intermediate_size": 48, "max_position_embeddings": 32, "type_vocab_size": 2}"#;

/// The flags that train [`SMALL_BERT`] on the shards of [`Sandbox::with_shards`].
pub const SMALL_JOB: &str = "--input_file shards --bert_config_file bert.json --train_batch_size 7 \
    --learning_rate 1e-3 --num_warmup_steps 2 --threads 1";

/// Whether these are the tests of `tests/sharded`.
pub fn is_sharded() -> bool {
    env!("CARGO_CRATE_NAME") == "sharded"
}

pub fn stage_flag() -> &'static str {
    if is_sharded() { "--zero_stage 3" } else { "" }
}

/// A working folder, which also holds the user's keys.
pub struct Sandbox {
    folder: tempfile::TempDir,
    programs_run: AtomicUsize,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox =
            Self { folder: tempfile::tempdir().unwrap(), programs_run: AtomicUsize::new(0) };
        sandbox.write("bert.json", SMALL_BERT);
        fs::copy(SAMPLE, sandbox.path("sample.txt")).unwrap();
        sandbox
    }

    /// With `vocab.txt`, and `shards/` of records of 32 tokens.
    pub fn with_shards(shards: usize) -> Self {
        let sandbox = Self::new();
        sandbox.shard_tool("vocab sample.txt --size 300 --output_file vocab.txt").succeeds();
        sandbox.create_shards(&format!("--output_dir shards --shards {shards} --dupe_factor 2"));
        sandbox
    }

    pub fn create_shards(&self, flags: &str) {
        let common = "--input_file sample.txt --vocab_file vocab.txt --max_seq_length 32 --max_predictions_per_seq 5";
        self.shard_tool(&format!("create {common} {flags}")).succeeds();
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The sorted names in a folder.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `line` is split at white space. The machine's own GPUs are hidden.
    pub fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(line.split_whitespace()).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("XDG_CACHE_HOME", self.path("cache")).env("HF_HUB_OFFLINE", "1");
        command.env("XDG_CONFIG_HOME", self.path("config")).env("CUDA_VISIBLE_DEVICES", "");
        // Tests that run inside an allocation stay on this machine.
        command.env_remove("SLURM_JOB_NODELIST");
        command
    }

    pub fn spawn(&self, mut command: Command) -> Running {
        let number = self.programs_run.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] =
            ["out", "err"].map(|stream| self.path(format!("program-{number}.{stream}")));
        command
            .stdout(fs::File::create(&stdout).unwrap())
            .stderr(fs::File::create(&stderr).unwrap());
        Running { child: command.spawn().unwrap(), stdout, stderr }
    }

    pub fn start_coord(&self, line: &str) -> Running {
        self.spawn(self.command(env!("CARGO_BIN_EXE_coord"), line))
    }

    pub fn coord(&self, line: &str) -> Ended {
        self.start_coord(line).wait()
    }

    pub fn shard_tool(&self, line: &str) -> Ended {
        self.spawn(self.command(env!("CARGO_BIN_EXE_shard-tool"), line)).wait()
    }

    /// Starts [`SMALL_JOB`] with further flags.
    pub fn start_launch(&self, flags: &str) -> Running {
        self.start_coord(&format!("launch {SMALL_JOB} {} {flags}", stage_flag()))
    }

    pub fn launch(&self, flags: &str) -> Ended {
        self.start_launch(flags).wait()
    }

    /// A worker on a free port, whose state folder is `name`.
    pub fn worker_command(&self, name: &str, flags: &str) -> Command {
        self.command(
            env!("CARGO_BIN_EXE_coord-worker"),
            &format!("--listen 127.0.0.1:0 --state-dir {name} {flags}"),
        )
    }

    pub fn worker(&self, name: &str, flags: &str) -> Worker {
        Worker::start(self.worker_command(name, flags))
    }

    pub fn write_hosts(&self, workers: &[&Worker]) {
        self.write(
            "hosts.txt",
            workers.iter().map(|worker| worker.hosts_line() + "\n").collect::<String>(),
        );
    }

    /// The whole lines of a JSON Lines file, which need not exist yet.
    pub fn json_lines(&self, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub fn metrics(&self, job: &str) -> Vec<Value> {
        self.json_lines(&format!("{job}/metrics.jsonl"))
    }

    pub fn status(&self, job: &str) -> Value {
        serde_json::from_str(&self.coord(&format!("status {job} --json")).succeeds().stdout)
            .unwrap()
    }

    /// Waits until the job has trained this many steps, and returns its ranks' process ids.
    pub fn await_steps(&self, launch: &mut Running, job: &str, steps: usize) -> Vec<u32> {
        wait_until("the job's steps", || {
            launch.assert_running();
            self.metrics(job).len() >= steps
        });
        let status = self.status(job);
        status["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|rank| rank["pid"].as_u64().unwrap() as u32)
            .collect()
    }
}

/// A program that is killed when this is dropped.
pub struct Running {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        assert!(self.child.try_wait().unwrap().is_none(), "the program ended: {}", self.stderr());
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.child.id(), signal);
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn wait(mut self) -> Ended {
        wait_until("the program's end", || self.child.try_wait().unwrap().is_some());
        let code = self.child.wait().unwrap().code();
        Ended { code, stdout: fs::read_to_string(&self.stdout).unwrap(), stderr: self.stderr() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "{phrase:?} is not in:\n{}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0, &[])
    }

    #[track_caller]
    pub fn refused(self, phrases: &[&str]) -> Self {
        self.exits(2, phrases)
    }
}

pub struct Worker {
    child: Child,
    pub port: u16,
}

impl Worker {
    pub fn start(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let mut worker = Self { child, port: 0 };
        worker.port =
            line.trim().rsplit(':').next().unwrap().parse().expect("the worker did not start");
        worker
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// As systemd does. Returns its exit status.
    pub fn stop(mut self) -> Option<i32> {
        send_signal(self.pid(), Signal::TERM);
        wait_until("the worker's end", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    pub fn hosts_line(&self) -> String {
        format!("127.0.0.1 port={}", self.port)
    }

    /// As messages and `coord status` name it.
    pub fn name(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The program of `examples/own_model.rs`.
pub fn example() -> String {
    let example = Path::new(env!("CARGO_BIN_EXE_coord")).with_file_name("examples/own_model");
    assert!(example.is_file(), "a plain `cargo test` builds it, as does `cargo build --examples`");
    example.to_str().unwrap().to_owned()
}

pub fn send_signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Also true of a process that has died and that nobody has waited for.
pub fn is_gone(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Two jobs' metrics show the same batches, and losses within a relative `tolerance`.
#[track_caller]
pub fn assert_same_run(actual: &[Value], expected: &[Value], tolerance: f64) {
    assert!(!expected.is_empty());
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!(actual["step"], index + 1);
        assert_eq!(actual["batch_digest"].as_str().unwrap(), expected["batch_digest"]);
        let parts = expected.as_object().unwrap().keys().filter(|key| key.ends_with("_loss"));
        for key in parts.map(String::as_str).chain(["loss", "grad_norm"]) {
            let (got, wanted) = (actual[key].as_f64().unwrap(), expected[key].as_f64().unwrap());
            assert!(
                (got - wanted).abs() <= tolerance * wanted.abs(),
                "{key} of step {}: {got} against {wanted}",
                index + 1
            );
        }
    }
}
