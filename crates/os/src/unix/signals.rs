//! The signals by which users and schedulers interrupt a process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGTERM, SIGUSR1};
pub use tokio::signal::unix::{Signal, SignalKind, signal};

/// False under `nohup`, whose job must outlive its terminal.
pub fn hangup_is_fatal() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = ignored.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok());
    ignored.is_some_and(|mask| mask & 1 == 0)
}

/// Makes the process survive what a scheduler sends. SIGTERM sets the flag.
pub fn survive_scheduler() -> io::Result<Arc<AtomicBool>> {
    let terminated = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTERM, terminated.clone())?;
    signal_hook::flag::register(SIGUSR1, Arc::default())?;
    Ok(terminated)
}
