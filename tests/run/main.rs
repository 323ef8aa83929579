//! `coord run` through the real programs, with shell scripts as the ranks.

mod accidents;
mod ending;
mod failures;
mod files;
mod output;
mod results;
mod starting;
#[path = "../support/mod.rs"]
mod support;
mod torchrun;
mod torn;

use std::fs;
use std::process::Command;

use support::{Running, Sandbox, Worker, wait_until};

const STOPPED: &str = "stopped before the program had finished";

/// What every script may call. `mark` writes a file whole, in the sandbox wherever the rank works.
const HELPERS: &str = r#"
mark() { echo "${2:-$$}" > "$SANDBOX/$1.$$" && mv "$SANDBOX/$1.$$" "$SANDBOX/$1"; }
await() { until [ -e "$SANDBOX/$1" ]; do sleep 0.02; done; }
idle() { while [ -e "$SANDBOX" ]; do sleep 0.05; done; }
"#;

impl Sandbox {
    /// Two workers of two slots each, in `hosts.txt`.
    fn two_workers(&self) -> [Worker; 2] {
        let workers = ["a", "b"].map(|name| self.worker(name, "--cpu-slots 2"));
        self.write_hosts(&workers.each_ref());
        workers
    }

    fn coord_command(&self, line: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_coord"), line);
        command.env("TMPDIR", self.path("")).env_remove("OMP_NUM_THREADS");
        command
    }

    /// Runs `script` in the job folder `out`.
    fn script_command(&self, flags: &str, script: &str) -> Command {
        let mut command = self.coord_command(&format!("run --output_dir out {flags} -- sh -c"));
        command.arg(format!("SANDBOX='{}'{HELPERS}{script}", self.path("").display()));
        command
    }

    fn start_script(&self, flags: &str, script: &str) -> Running {
        self.spawn(self.script_command(flags, script))
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// What a rank wrote with `mark`.
    #[track_caller]
    fn await_mark(&self, name: &str) -> String {
        wait_until(name, || self.path(name).exists());
        self.text(name).trim().into()
    }

    #[track_caller]
    fn await_pid(&self, name: &str) -> u32 {
        self.await_mark(name).parse().unwrap()
    }

    /// Without their timestamps.
    fn logged(&self, rank: u32) -> Vec<String> {
        let log = fs::read_to_string(self.path(format!("out/logs/rank-{rank}.log")));
        let log = log.unwrap_or_default();
        log.lines().filter_map(|line| Some(line.split_once(' ')?.1.into())).collect()
    }
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
}
