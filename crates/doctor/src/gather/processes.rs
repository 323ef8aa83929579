//! Probes as child processes, which are ended when their time is up.

use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use coord_os::probe;
use coord_os::process::{self, own_program, set_apart};
use tokio::process::Command;
use tokio::time::{Instant, timeout_at};

use super::{Prober, Question};
use crate::facts::Failure;

/// The hidden subcommand by which a program runs itself to call [`super::print_answer`].
pub const SUBCOMMAND: &str = "__doctor";

/// Probes this machine.
pub struct Processes {
    patience: Duration,
    deadline: Instant,
}

impl Processes {
    /// All its probes together have `patience`, from now.
    pub fn new(patience: Duration) -> Self {
        Self { patience, deadline: Instant::now() + patience }
    }

    async fn output(&self, mut command: Command) -> Result<String, Failure> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = set_apart(&mut command).spawn().map_err(Failure::new)?;
        let mut group = Group(process::Group::of(&child));
        let Ok(output) = timeout_at(self.deadline, probe::output_of(&mut child)).await else {
            let message = format!("no answer within {:?}", self.patience);
            return Err(Failure { message, timed_out: true });
        };
        group.0 = None;
        let Output { status, stdout, stderr } = output.map_err(Failure::new)?;
        let [stdout, stderr] = [stdout, stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        if status.success() {
            return Ok(stdout);
        }
        // nvidia-smi complains on its standard output.
        let complaint = stderr.lines().chain(stdout.lines()).find(|line| !line.trim().is_empty());
        let message = complaint.map_or(format!("it ended with {status}"), |it| it.trim().into());
        Err(Failure::new(message))
    }
}

impl Prober for Processes {
    async fn run(&self, program: &Path, arguments: &[&str]) -> Result<String, Failure> {
        let mut command = Command::new(program);
        command.args(arguments);
        self.output(command).await
    }

    async fn ask(&self, question: &Question) -> Result<String, Failure> {
        let mut command = own_program();
        command.arg(SUBCOMMAND).arg(serde_json::to_string(question).map_err(Failure::new)?);
        // NVIDIA's libraries may print lines of their own first.
        Ok(self.output(command).await?.lines().last().unwrap_or_default().into())
    }
}

/// Kills a probe and whatever it started. Nothing waits for them, since a process that is stuck in
/// a driver may never end.
struct Group(Option<process::Group>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.iter().for_each(process::Group::kill);
    }
}
