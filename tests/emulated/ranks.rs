//! Runs a test's body on emulated GPUs. The libraries' path is read when a process starts, so the
//! test runs itself again as a host, and from there in a process for each rank.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::Result;

use crate::emulator::{Card, Emulator};

pub const PATIENT: Duration = Duration::from_secs(120);

/// Runs `body` with each rank below `ranks`, on a host with three GPUs of compute capability 8.0.
pub fn on_ranks(ranks: usize, body: impl FnOnce(usize) -> Result<()>) {
    on_cards(&[(0, 80), (1, 80), (2, 80)], &[], ranks, body);
}

/// Runs `body` with each rank below `ranks`, on a host with these cards and further variables.
/// NCCL takes each rank for a host of its own, unless the variables set `NCCL_HOSTID`.
/// A test can call this only once.
pub fn on_cards(
    cards: &[Card],
    variables: &[(&str, &str)],
    ranks: usize,
    body: impl FnOnce(usize) -> Result<()>,
) {
    const FINISHED: &str = "the rank has finished";
    if let Ok(rank) = env::var("TEST_RANK") {
        body(rank.parse().unwrap()).unwrap();
        return println!("{FINISHED}");
    }
    let Some(emulator) = Emulator::inherited() else {
        let emulator = Emulator::new();
        let mut host = emulator.on_host(this_test(), cards);
        let output = host.envs(variables.iter().copied()).output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let libraries = coord_nvidia::rank_libraries().unwrap();
    let environment = coord_nvidia::rank_environment(&libraries, emulator.folder()).unwrap();
    let start = |rank: usize| {
        let mut command = this_test();
        command.envs(environment.clone()).env("TEST_RANK", rank.to_string());
        command.env("NCCL_HOSTID", rank.to_string()).envs(variables.iter().copied());
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = (0..ranks).map(start).collect();
    let outputs: Vec<_> = children.into_iter().map(|it| it.wait_with_output().unwrap()).collect();
    for output in outputs {
        assert!(output.status.success(), "a rank ended with {}", output.status);
        assert!(String::from_utf8_lossy(&output.stdout).contains(FINISHED));
    }
}

fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command
}

/// Within a rank, the emulator that it runs on.
pub fn emulator() -> Emulator {
    Emulator::inherited().unwrap()
}

/// Rank 0 leaves the message that it makes for the others, who wait for it.
pub fn from_rank_0(
    rank: usize,
    name: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = emulator().folder().join(name);
    let started = Instant::now();
    if rank == 0 {
        fs::write(path.with_extension("new"), make()?)?;
        fs::rename(path.with_extension("new"), &path)?;
    }
    while !path.exists() && started.elapsed() < PATIENT {
        thread::sleep(Duration::from_millis(2));
    }
    Ok(fs::read(path)?)
}

#[track_caller]
pub fn failure<T>(result: Result<T>) -> String {
    format!("{:#}", result.err().expect("it should have failed"))
}
