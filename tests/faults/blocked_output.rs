//! Pipes that nobody reads, or that are closed. `tests/peers/test_terminal.py` has Ctrl-S.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;

use crate::support::job::{ENDLESS, Job};
use crate::support::{SMALL_JOB, Sandbox, send_signal, stage_flag, wait_until};

/// A program whose streams are the test's to choose. It is killed when this is dropped.
struct Program(Child);

impl Program {
    fn start(mut command: Command, stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Self {
        Self(command.stdout(stdout).stderr(stderr).spawn().unwrap())
    }

    fn code(&mut self) -> Option<i32> {
        wait_until("the program's end", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    fn first_line(&mut self) -> String {
        BufReader::new(self.0.stdout.take().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// It is full of empty lines, so that the very first write to it blocks.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(b"\n").is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    (reader, writer)
}

fn closed_pipe() -> PipeWriter {
    io::pipe().unwrap().1
}

fn coord(sandbox: &Sandbox, line: &str) -> Command {
    sandbox.command(env!("CARGO_BIN_EXE_coord"), line)
}

fn launch(sandbox: &Sandbox, flags: &str) -> Command {
    coord(
        sandbox,
        &format!("launch {SMALL_JOB} {} --output_dir out --log_interval 1 {flags}", stage_flag()),
    )
}

/// Reads to the end, and checks that there is a line for each step, in order.
fn read_steps(mut reader: PipeReader, steps: usize) -> String {
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    let shown = text.lines().filter_map(|line| line.strip_prefix("step ")?.split_once('/'));
    assert!(shown.map(|(step, _)| step.parse::<usize>().unwrap()).eq(1..=steps), "{}", text.trim());
    text
}

#[test]
fn a_job_whose_output_is_blocked_trains_and_stops_and_loses_no_line() {
    let (sandbox, (reader, writer)) = (Sandbox::with_shards(2), full_pipe());
    let mut job = Program::start(launch(&sandbox, ENDLESS), writer.try_clone().unwrap(), writer);
    wait_until("some steps", || sandbox.metrics("out").len() >= 20);
    let stopped = sandbox.coord("stop out").succeeds().stdout;
    let steps = sandbox.metrics("out").len();
    assert_eq!(stopped, format!("stopped at step {steps}\n"));
    assert!(sandbox.path(format!("out/checkpoint-{steps}")).is_dir());
    assert!(read_steps(reader, steps).contains(&format!("\nstopped at step {steps};")));
    assert_eq!(job.code(), Some(0));
}

#[test]
fn the_models_folder_waits_behind_the_log_and_holds_no_lock() {
    let (sandbox, (reader, writer)) = (Sandbox::with_shards(2), full_pipe());
    let command = launch(&sandbox, "--num_train_steps 5");
    let mut job = Program::start(command, writer.try_clone().unwrap(), writer);
    wait_until("the model", || sandbox.path("out/final").exists());
    assert_eq!(sandbox.coord("stop out").succeeds().stdout, "finished at step 5\n");
    assert!(read_steps(reader, 5).ends_with("the model's folder is:\nout/final\n"));
    assert_eq!(job.code(), Some(0));
}

#[test]
fn a_blocked_log_holds_back_neither_the_models_folder_nor_a_signal() {
    let (sandbox, (_reader, writer)) = (Sandbox::with_shards(2), full_pipe());
    let mut job = Program::start(launch(&sandbox, "--num_train_steps 2"), Stdio::piped(), writer);
    assert_eq!(job.first_line(), "out/final");
    wait_until("the launch's end", || {
        send_signal(job.0.id(), Signal::TERM);
        job.0.try_wait().unwrap().is_some()
    });
    assert_eq!(job.code(), Some(0));
}

#[test]
fn a_reader_that_has_left_changes_no_exit_status() {
    let sandbox = Sandbox::with_shards(2);
    let code = |command| Program::start(command, closed_pipe(), closed_pipe()).code();
    assert_eq!(code(launch(&sandbox, "--dry_run")), Some(0));
    assert_eq!(code(launch(&sandbox, "--num_train_steps 3")), Some(0));
    assert_eq!(sandbox.status("out")["state"], "finished");
    assert_eq!(code(launch(&sandbox, "--num_train_steps 4 --seed 1")), Some(2));
    for line in ["stop out", "plan --arch bert_tiny --memory 24GiB", "fill-mask out/final [MASK]"] {
        assert_eq!(code(coord(&sandbox, line)), Some(0), "{line}");
    }
    assert_eq!(code(sandbox.command(env!("CARGO_BIN_EXE_shard-tool"), "verify shards")), Some(0));
}

#[test]
fn a_models_folder_that_cannot_be_written_down_is_a_failure() {
    let sandbox = Sandbox::with_shards(2);
    let full_disk = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let command = launch(&sandbox, "--num_train_steps 1");
    assert_eq!(Program::start(command, full_disk, Stdio::null()).code(), Some(1));
}

#[test]
fn a_worker_whose_log_is_blocked_serves_a_job() {
    let (sandbox, (mut reader, writer)) = (Sandbox::with_shards(2), full_pipe());
    let command = sandbox.worker_command("state", "--cpu_slots 1");
    let mut worker = Program::start(command, Stdio::piped(), writer);
    let port = worker.first_line().rsplit(':').next().unwrap().to_owned();
    sandbox.write("hosts.txt", format!("127.0.0.1 port={port}"));
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(1, &[]);
    job.stop();
    send_signal(worker.0.id(), Signal::TERM);
    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    assert!(log.contains("\nattached to the job in "), "{}", log.trim());
    assert_eq!(worker.code(), Some(0));
}
