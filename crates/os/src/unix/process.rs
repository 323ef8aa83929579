//! This process and its children.

use std::path::PathBuf;

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};
use tokio::process::{Child, Command};

/// Leads to the executable that is running. On Linux it does so even after an upgrade has replaced
/// its file.
pub fn own_executable() -> PathBuf {
    match cfg!(target_os = "linux") {
        true => "/proc/self/exe".into(),
        false => std::env::current_exe().unwrap_or_default(),
    }
}

/// Runs the executable that is running, since a worker and its ranks must be of one release. Its
/// path is preferred to [`own_executable`], because that gives a process its name.
pub fn own_program() -> Command {
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    Command::new(path.unwrap_or_else(own_executable))
}

/// Gives the child a group of its own, in which it is spared the terminal's Ctrl-C.
pub fn set_apart(command: &mut Command) -> &mut Command {
    command.process_group(0)
}

/// A child that was set apart, and whatever it starts.
pub struct Group(Pid);

impl Group {
    pub fn of(child: &Child) -> Option<Self> {
        Pid::from_raw(child.id()? as i32).map(Self)
    }

    pub fn kill(&self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

/// Ends this process without running any exit handler.
pub fn kill_self() {
    let _ = kill_process(getpid(), Signal::KILL);
}

/// Tells any thread how much processor time the main thread has used.
pub struct MainThread(u32);

impl MainThread {
    /// To be called on the main thread.
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// `None` where the system does not tell.
    pub fn ticks(&self) -> Option<u64> {
        let stat = std::fs::read_to_string(format!("/proc/self/task/{}/stat", self.0)).ok()?;
        // User and system time are the 12th and 13th fields after the program's name.
        stat.rsplit_once(')')?
            .1
            .split_whitespace()
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().ok())
            .sum()
    }
}

/// The same for processes that share their network interfaces, which containers with one host name
/// need not do. `None` where the host name must serve.
pub fn network_stack() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/self/ns/net").ok()?;
    Some(format!("{} {}", boot.trim(), namespace.display()))
}
