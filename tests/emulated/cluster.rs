//! Workers on emulated hosts.

use std::process::Command;

use crate::emulator::{Card, Emulator};
use crate::support::{Sandbox, Worker};

/// A sandbox whose `hosts.txt` lists a worker for each host.
pub struct Cluster {
    #[allow(dead_code, reason = "they run for as long as they are held")]
    pub workers: Vec<Worker>,
    pub sandbox: Sandbox,
    pub emulator: Emulator,
}

impl Cluster {
    /// With four shards, and workers whose state folders are `host-0`, `host-1`…
    pub fn start(hosts: &[&[Card]]) -> Self {
        Self::start_in(Sandbox::with_shards(4), hosts, |_| {})
    }

    /// `adjust` changes each worker's command.
    pub fn start_in(sandbox: Sandbox, hosts: &[&[Card]], adjust: impl Fn(&mut Command)) -> Self {
        let emulator = Emulator::new();
        let start = |(index, cards): (usize, &&[Card])| {
            let command = sandbox.worker_command(&format!("host-{index}"), "");
            let mut command = emulator.on_host(command, cards);
            adjust(&mut command);
            Worker::start(command)
        };
        let workers: Vec<_> = hosts.iter().enumerate().map(start).collect();
        sandbox.write_hosts(&workers.iter().collect::<Vec<_>>());
        Self { workers, sandbox, emulator }
    }
}
